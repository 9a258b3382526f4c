//! What warmfork has left on the host.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

/// The processes, cgroups and files of every controller on one data folder.
#[derive(Debug, PartialEq)]
pub struct Footprint(BTreeSet<String>);

impl Footprint {
    pub fn of(data_dir: &Path) -> Self {
        let controllers = children(&data_dir.join("run"));
        let names: Vec<_> =
            controllers.iter().filter_map(|path| path.file_name()?.to_str()).collect();
        let mut found: BTreeSet<String> = BTreeSet::new();
        let cgroups = children("/sys/fs/cgroup".as_ref());
        let ours = cgroups.iter().filter(|path| names.iter().any(|name| path.ends_with(name)));
        for parent in ours {
            let mut jails = children(parent);
            jails.retain(|path| path.is_dir());
            // A controller may keep one jail ready for its next fork.
            if let Some(spare) = jails.iter().position(|jail| is_idle_spare(jail)) {
                jails.remove(spare);
            }
            found.extend(
                jails.iter().map(|jail| format!("{} with {:?}", jail.display(), members(jail))),
            );
        }
        let files = controllers.iter().flat_map(|path| children(path)).chain(controllers.clone());
        found.extend(files.map(|path| path.display().to_string()));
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

/// A monitor with a guest has a thread for each vCPU.
fn is_idle_spare(cgroup: &Path) -> bool {
    let threads = fs::read_to_string(cgroup.join("cgroup.threads")).unwrap_or_default();
    cgroup.file_name().is_some_and(|name| name.to_string_lossy().starts_with("after-"))
        && threads.lines().count() <= 1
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
    let cgroup = |run: &PathBuf| Path::new("/sys/fs/cgroup").join(run.file_name().unwrap());
    let jails = children(&data_dir.join("run")).into_iter().flat_map(|run| children(&cgroup(&run)));
    let named = |jail: &PathBuf| {
        jail.is_dir() && jail.file_name().unwrap().to_string_lossy().starts_with(prefix)
    };
    jails.filter(named).filter_map(|jail| members(&jail).trim().parse().ok()).collect()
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
    let files =
        children(&data_dir.join("blobs")).into_iter().filter_map(|path| path.metadata().ok());
    files.map(|file| file.blocks() * 512).sum()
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
