//! What warmfork has left on the host.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

/// The processes, cgroups and files of every controller on one data folder, but for idle monitors.
#[derive(Debug, PartialEq)]
pub struct Footprint(BTreeSet<String>);

impl Footprint {
    pub fn of(data_dir: &Path) -> Self {
        let controllers = children(&data_dir.join("run"));
        let mut found: BTreeSet<String> = BTreeSet::new();
        for controller in &controllers {
            let cgroup = cgroup_of(controller);
            let mut paths = [jails_of(controller), children(controller)].concat();
            paths.retain(|path| !is_for_an_idle_monitor(path, &cgroup.join(name_of(path))));
            found.extend(paths.iter().chain([controller]).map(|path| path.display().to_string()));
        }
        found.extend(children(&data_dir.join("blobs")).iter().filter_map(|path| blob(path)));
        Self(found)
    }

    pub fn without_blobs<'a>(mut self, paths: impl Iterator<Item = &'a Path>) -> Self {
        paths.filter_map(blob).for_each(|blob| _ = self.0.remove(&blob));
        self
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// What is here, and was not in `earlier`.
    pub fn since<'a>(&'a self, earlier: &'a Self) -> Vec<&'a String> {
        self.0.difference(&earlier.0).collect()
    }
}

/// By inode, since a blob is renamed when it becomes durable.
fn blob(path: &Path) -> Option<String> {
    path.metadata().ok().map(|blob| format!("blob {} of {} bytes", blob.ino(), blob.len()))
}

fn members(cgroup: &Path) -> String {
    fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default()
}

/// `path` is a jail's cgroup or folder. One with no process must soon get one, or go.
fn is_for_an_idle_monitor(path: &Path, jail: &Path) -> bool {
    let deadline = Instant::now() + Duration::from_secs(crate::scaled(1));
    while is_idle(jail) && Instant::now() < deadline {
        if !members(jail).is_empty() || !path.exists() {
            return true;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    false
}

/// Whether it was made ahead, and has no guest that runs.
fn is_idle(jail: &Path) -> bool {
    let threads = fs::read_to_string(jail.join("cgroup.threads")).unwrap_or_default();
    let mut names = threads.lines().flat_map(|id| fs::read_to_string(format!("/proc/{id}/comm")));
    ["after-", "ready-"].iter().any(|prefix| name_of(jail).starts_with(prefix))
        && !names.any(|name| name == "warmfork-vm\n" || name.starts_with("fc_vcpu"))
}

/// By their jails' names, the monitors that have been started and wait for a fork.
pub fn idle_monitors(data_dir: &Path) -> BTreeMap<String, u32> {
    let waits = |pid: &u32| {
        let threads = children(format!("/proc/{pid}/task").as_ref());
        let mut names = threads.iter().flat_map(|thread| fs::read_to_string(thread.join("comm")));
        names.any(|name| name == "warmfork-idle\n" || name == "fc_api\n")
    };
    let monitor = |jail: PathBuf| {
        Some((name_of(&jail), members(&jail).lines().flat_map(str::parse).find(waits)?))
    };
    all_jails(data_dir).filter(|jail| is_idle(jail)).filter_map(monitor).collect()
}

fn cgroup_of(controller: &Path) -> PathBuf {
    Path::new("/sys/fs/cgroup").join(name_of(controller))
}

fn jails_of(controller: &Path) -> Vec<PathBuf> {
    children(&cgroup_of(controller)).into_iter().filter(|path| path.is_dir()).collect()
}

fn all_jails(data_dir: &Path) -> impl Iterator<Item = PathBuf> {
    children(&data_dir.join("run")).into_iter().flat_map(|controller| jails_of(&controller))
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap().to_string_lossy().into()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn children_of(pid: u32) -> Vec<u32> {
    let list = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    list.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

/// The processes of a data folder's servers whose jails' names start with `prefix`.
pub fn servers(data_dir: &Path, prefix: &str) -> Vec<u32> {
    let jails = all_jails(data_dir).filter(|jail| name_of(jail).starts_with(prefix));
    jails.filter_map(|jail| members(&jail).trim().parse().ok()).collect()
}

/// The rung and the pid of each parent that has a label in a data folder.
pub fn parents(data_dir: &Path) -> Vec<(String, u32)> {
    let read = |path: PathBuf| {
        let label: serde_json::Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        Some((label["rung"].as_str()?.into(), label["pid"].as_u64()? as u32))
    };
    children(&data_dir.join("parents")).into_iter().filter_map(read).collect()
}

/// The space that a data folder's blobs take.
pub fn stored_bytes(data_dir: &Path) -> u64 {
    bytes_beside(&data_dir.join("blobs"), &[])
}

/// Gives a measure of the blobs made from now on. Earlier ones are left out, since those of a
/// deleted snapshot go in the background, when its last child has been cleared away.
pub fn watch_growth(data_dir: &Path) -> impl Fn() -> u64 + use<> {
    let blobs = data_dir.join("blobs");
    // The store renames no blob while this is held.
    let names = File::open(&blobs).unwrap();
    names.lock_shared().unwrap();
    // While they are open, no new blob can get one of their inodes.
    let earlier: Vec<_> = children(&blobs).iter().flat_map(File::open).collect();
    move || bytes_beside(&blobs, &earlier)
}

fn bytes_beside(folder: &Path, left_out: &[File]) -> u64 {
    let left_out: Vec<_> = left_out.iter().map(|file| file.metadata().unwrap().ino()).collect();
    let files = children(folder).into_iter().filter_map(|path| path.metadata().ok());
    files.filter(|file| !left_out.contains(&file.ino())).map(|file| file.blocks() * 512).sum()
}

pub fn private_kib(pid: u32) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// The `memory.max` of a process's cgroup.
pub fn memory_limit(pid: u32) -> u64 {
    let cgroup = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let file = format!("/sys/fs/cgroup{}/memory.max", cgroup.trim().strip_prefix("0::").unwrap());
    fs::read_to_string(file).unwrap().trim().parse().unwrap()
}

/// Signals a process that the test started, itself or through warmfork.
pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Holds what `command` starts to that many descriptors, even as root.
pub fn limit_descriptors(command: &mut Command, count: u64) {
    let restrict = move || {
        setrlimit(Resource::Nofile, Rlimit { current: Some(count), maximum: Some(count) })?;
        // Root would raise it again.
        let _ = remove_capability_from_bounding_set(CapabilitySet::SYS_RESOURCE);
        Ok(())
    };
    // SAFETY: between fork and exec this makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(restrict) };
}
