//! Finding a place in the host's cgroup tree for the jails.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

const ROOT: &str = "/sys/fs/cgroup";

/// Makes a cgroup called `name` to hold each jail's own, or says why there can be none.
pub(super) fn create_parent(name: &str) -> Result<PathBuf, String> {
    if !Path::new(ROOT).join("cgroup.controllers").exists() {
        return Err(format!("cgroup v2 is not mounted at {ROOT}"));
    }
    let base = if rustix::process::geteuid().is_root() { ROOT.into() } else { delegated()? };
    let parent = base.join(name);
    fs::create_dir(&parent)
        .map_err(|error| format!("cannot make {}: {error}", parent.display()))?;
    let enable = |group: &Path, controller| {
        fs::write(group.join("cgroup.subtree_control"), controller).is_ok()
    };
    // Alone, `pids` is accepted where there are processes, and then no child can be joined.
    if enable(&base, "+memory") || step_aside(&base) && enable(&base, "+memory") {
        enable(&base, "+pids");
        enable(&parent, "+memory");
        enable(&parent, "+pids");
    }
    Ok(parent)
}

/// A cgroup with processes cannot hand controllers down. In one that is ours alone, as systemd's
/// `Delegate=yes` and a container give, this process moves to a leaf.
fn step_aside(group: &Path) -> bool {
    let (own_pid, leaf) = (std::process::id().to_string(), group.join("controller"));
    fs::read_to_string(group.join("cgroup.procs")).is_ok_and(|members| members.trim() == own_pid)
        && fs::create_dir_all(&leaf)
            .and_then(|()| fs::write(leaf.join("cgroup.procs"), own_pid))
            .is_ok()
}

pub(super) fn limits_memory(parent: &Path) -> bool {
    let enabled = fs::read_to_string(parent.join("cgroup.subtree_control")).unwrap_or_default();
    enabled.split_whitespace().any(|controller| controller == "memory")
}

/// Removes a parent that its controller left behind, with its jails' empty cgroups.
pub(super) fn remove_parent(parent: &Path) {
    if parent.starts_with(ROOT) {
        remove_children(parent);
        let _ = fs::remove_dir(parent);
    }
}

/// Removes those of a parent's cgroups that are empty.
pub(super) fn remove_children(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let _ = fs::remove_dir(entry.path());
    }
}

/// The nearest cgroup above ours that we may add to, or else our own.
fn delegated() -> Result<PathBuf, String> {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let own = Path::new(ROOT).join(own);
    let is_ours = |group: &&Path| access(group.join("cgroup.procs"), Access::WRITE_OK).is_ok();
    let group = own.ancestors().skip(1).find(is_ours).or(Some(own.as_path()).filter(is_ours));
    group.map(Into::into).ok_or_else(|| "no cgroup is delegated to this user".into())
}
