//! Daemons that are killed or upgraded, tested the same way on each rung that has sandboxes.

pub mod adoption;
pub mod kills;
pub mod operations;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;
use warmfork_tests::{Api, Daemon, Footprint, is_alive, parents, scaled};

/// Calls `$consumer` with its own arguments, and then each test as `module::name,`.
#[macro_export]
macro_rules! recovery_tests {
    ($consumer:ident $(, $argument:ident)?) => {
        $consumer! {
            $($argument,)?
            adoption::sandboxes_outlive_a_kill_and_an_upgrade,
            adoption::a_network_is_restored,
            adoption::what_is_not_adopted_is_reported_as_lost,
            adoption::custody_passes_between_keepers_and_daemons,
            kills::a_kill_at_any_step_loses_and_leaks_nothing,
            kills::a_kill_at_any_moment_loses_and_leaks_nothing,
        }
    };
}

/// A data folder that no other daemon serves.
pub struct Site<'a> {
    pub data_dir: &'a Path,
    /// A snapshot with Python.
    pub tag: &'a str,
    pub is_microvm: bool,
}

/// What a daemon with no sandboxes has.
pub struct Idle {
    footprint: Footprint,
    keeper_descriptors: usize,
    host_names: BTreeSet<String>,
}

impl Site<'_> {
    pub fn command(&self) -> Command {
        let mut command = Daemon::command(self.data_dir);
        command.env("WARMFORK_MIN_ISOLATION", "process").env("WARMFORK_MIN_FREE_DISK_MIB", "0");
        command
    }

    pub fn start(&self) -> Daemon {
        Daemon::start(&mut self.command())
    }

    pub fn keeper(&self) -> Option<u32> {
        let is_ours = |process: &fs::DirEntry| {
            fs::read_link(process.path().join("cwd")).ok() == Some(self.data_dir.join("keeper"))
        };
        let found = fs::read_dir("/proc").unwrap().flatten().find(is_ours)?;
        found.file_name().to_str()?.parse().ok()
    }

    pub fn parents(&self) -> Vec<u32> {
        parents(self.data_dir).into_iter().map(|(_, pid)| pid).collect()
    }

    pub fn idle(&self) -> Idle {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.keeper().unwrap()));
        let keeper_descriptors = descriptors.unwrap().count();
        let host_names = self.host_names();
        Idle { footprint: Footprint::of(self.data_dir), keeper_descriptors, host_names }
    }

    /// Cgroups and named namespaces that no folder of this site accounts for. Only tests of microVMs
    /// make these, and they run one at a time.
    fn host_names(&self) -> BTreeSet<String> {
        let folders = ["/sys/fs/cgroup", "/run/netns"].into_iter().filter(|_| self.is_microvm);
        let entries = folders.flat_map(fs::read_dir).flatten().flatten();
        let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
        let runs = self.data_dir.join("run");
        names.filter(|name| name.starts_with("warmfork-") && !runs.join(name).exists()).collect()
    }

    /// `pids` are of earlier daemons' processes.
    #[track_caller]
    pub fn await_idle(&self, before: &Idle, pids: &[u32]) {
        let deadline = Instant::now() + Duration::from_secs(scaled(30));
        loop {
            let (now, runs) = (self.idle(), self.data_dir.join("run"));
            let mut left = now.footprint.since(&before.footprint);
            // The daemon's own folder, and the note in each.
            left.retain(|it| !it.ends_with("/.cgroup"));
            let own = left.iter().position(|it| Path::new(it).parent() == Some(&runs));
            own.map(|own| left.remove(own));
            left.extend(now.host_names.difference(&before.host_names));
            let alive: Vec<_> = pids.iter().filter(|pid| is_alive(**pid)).collect();
            let kept = now.keeper_descriptors.abs_diff(before.keeper_descriptors);
            if left.is_empty() && alive.is_empty() && kept == 0 {
                return;
            }
            assert!(
                Instant::now() < deadline,
                "left: {left:?}, pids {alive:?}, {kept} descriptors"
            );
            std::thread::sleep(Duration::from_millis(scaled(20)));
        }
    }
}

pub fn listed(api: &Api, route: &str) -> Vec<Value> {
    api.get(route).json(200).as_array().unwrap().clone()
}

pub fn delete_sandboxes(api: &Api) {
    for info in listed(api, "/v1/sandboxes") {
        api.delete(&format!("/v1/sandboxes/{}", info["id"].as_str().unwrap())).json(204);
    }
}
