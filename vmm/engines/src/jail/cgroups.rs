//! Finding a place in the host's cgroup tree for the jails, and limiting their CPU time.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Access, access};

const ROOT: &str = "/sys/fs/cgroup";

/// A delegated cgroup that outlasts the controller's own, for jails and for helpers.
#[derive(Debug, Clone)]
pub struct Shelter(PathBuf);

impl Shelter {
    /// Its own processes move to a leaf, so that it can hand controllers down.
    pub fn open(cgroup: &Path) -> io::Result<Self> {
        let members = fs::read_to_string(cgroup.join("cgroup.procs"))?;
        fs::create_dir_all(cgroup.join("helpers"))?;
        let shelter = Self(cgroup.into());
        members.lines().flat_map(str::parse).try_for_each(|pid| shelter.take_in(pid))?;
        Ok(shelter)
    }

    /// For a child that has not been reaped, and has yet to start any of its own.
    pub fn take_in(&self, pid: u32) -> io::Result<()> {
        fs::write(self.0.join("helpers/cgroup.procs"), pid.to_string())
    }
}

/// Makes a cgroup called `name` to hold each jail's own, or says why there can be none.
pub(super) fn create_parent(name: &str, shelter: Option<&Shelter>) -> Result<PathBuf, String> {
    if !Path::new(ROOT).join("cgroup.controllers").exists() {
        return Err(format!("cgroup v2 is not mounted at {ROOT}"));
    }
    let base = match shelter {
        Some(shelter) => shelter.0.clone(),
        None if rustix::process::geteuid().is_root() => ROOT.into(),
        None => delegated()?,
    };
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

/// `None` lifts the limit of `jail`, a jail's own cgroup.
pub(super) fn limit_cpu(jail: &Path, millicores: Option<NonZeroU32>) -> io::Result<()> {
    let setting = jail.join("cpu.max");
    if !setting.exists() {
        if millicores.is_none() {
            return Ok(());
        }
        // Only now, since the controller adds to the cost of every jail.
        let above: Vec<_> = jail.ancestors().skip(1).take(2).collect();
        for group in above.into_iter().rev() {
            fs::write(group.join("cgroup.subtree_control"), "+cpu")?;
        }
    }
    fs::write(setting, millicores.map_or("max".into(), cpu_quota))
}

/// Microseconds, and the period in which they may be used. Linux takes no quota under 1,000.
fn cpu_quota(millicores: NonZeroU32) -> String {
    let period: u64 = if millicores.get() < 10 { 1_000_000 } else { 100_000 };
    format!("{} {period}", u64::from(millicores.get()) * period / 1000)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_controller_is_enabled_only_for_a_limit() {
        let base = tempfile::tempdir().unwrap();
        let (parent, jail) = (base.path().join("parent"), base.path().join("parent/jail"));
        fs::create_dir_all(&jail).unwrap();
        let read = |group: &Path, name| fs::read_to_string(group.join(name)).unwrap_or_default();
        let enabled = || [base.path(), &parent].map(|group| read(group, "cgroup.subtree_control"));
        let limit = |millicores| {
            limit_cpu(&jail, NonZeroU32::new(millicores)).unwrap();
            read(&jail, "cpu.max")
        };
        assert_eq!(limit(0), "");
        assert_eq!(enabled(), [""; 2]);
        assert_eq!(limit(1500), "150000 100000");
        assert_eq!(enabled(), ["+cpu"; 2]);
        assert_eq!([limit(10), limit(9), limit(0)], ["1000 100000", "9000 1000000", "max"]);
    }
}
