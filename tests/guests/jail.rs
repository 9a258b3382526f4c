//! What confines a monitor, for root and for a user who is only in the `kvm` group.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use warmfork_tests::{Daemon, Finish, scratch, tool, warmfork};

use crate::world::{World, assert_all_differ, needs_root, skip_unless, text};

const NAMESPACES: [&str; 6] = ["cgroup", "ipc", "mnt", "net", "pid", "uts"];
const PLAIN_UID: u32 = 54321;
const USER_NAMESPACE_LIMIT: &str = "/proc/sys/user/max_user_namespaces";

fn status(pid: u32, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        .unwrap()
        .trim()
        .into()
}

fn namespace(pid: u32, kind: &str) -> u64 {
    fs::metadata(format!("/proc/{pid}/ns/{kind}")).unwrap().ino()
}

fn numbers(folder: String) -> Vec<u32> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.to_str().unwrap().parse().unwrap()).collect()
}

#[track_caller]
fn assert_unprivileged(pid: u32) {
    for thread in numbers(format!("/proc/{pid}/task")) {
        // KVM's own helper shows as a thread, and never leaves the kernel.
        if !status(thread, "Name").starts_with("kvm-") {
            let seen =
                ["CapEff", "CapPrm", "NoNewPrivs", "Seccomp"].map(|field| status(thread, field));
            assert_eq!(
                seen,
                ["0000000000000000", "0000000000000000", "1", "2"],
                "{}",
                status(thread, "Name")
            );
        }
    }
}

pub fn each_monitor_is_confined(world: &World) {
    needs_root();
    let children = world.daemon().fork_many(&world.python(), 2);
    let pids = [children[0].pid(), children[1].pid(), world.daemon().pid()];
    for kind in NAMESPACES {
        assert_all_differ(pids.map(|pid| namespace(pid, kind)));
    }
    assert_all_differ(pids.map(|pid| status(pid, "Uid")));
    assert_all_differ(pids.map(|pid| fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap()));

    let helpers = fs::read_to_string(format!("/proc/{0}/task/{0}/children", pids[0])).unwrap();
    let helpers: Vec<u32> = helpers.split_whitespace().map(|pid| pid.parse().unwrap()).collect();
    assert_eq!(
        helpers.len(),
        usize::from(world.engine == "firecracker"),
        "only Firecracker has a disk server"
    );
    for pid in helpers.into_iter().chain([pids[0]]) {
        assert_unprivileged(pid);
        assert_eq!(
            (status(pid, "Uid"), status(pid, "Groups")),
            (status(pids[0], "Uid"), String::new())
        );
        let root = tool("ls", &["-A", &format!("/proc/{pid}/root/")]);
        let own_files = ["dev", "disk", "lib", "lib64", "memory", "run", "state", "usr"];
        assert!(
            root.lines().all(|name| world.engine == "firecracker" && own_files.contains(&name)),
            "{root}"
        );
        assert!(fs::write(format!("/proc/{pid}/root/memory"), "").is_err());
    }
}

/// The command as a user whose only group is that of `/dev/kvm`.
fn as_plain_user(mut command: Command, home: &Path) -> Command {
    command
        .uid(PLAIN_UID)
        .gid(fs::metadata("/dev/kvm").unwrap().gid())
        .env("HOME", home)
        .current_dir(home);
    command.env_remove("WARMFORK_CACHE_DIR");
    command
}

/// Forks, writes, branches and forks again as a plain user. Returns the names of `doctor`'s
/// warnings about the jail, and whether the monitor had namespaces of its own.
fn try_as_plain_user(world: &World) -> (Vec<String>, bool) {
    let (home, tag) = (scratch(), world.small());
    let data_dir = home.path().join("data");
    world.copy_snapshot(&tag, &data_dir);
    tool("chown", &["-R", &PLAIN_UID.to_string(), text(home.path())]);

    let daemon = Daemon::start(&mut as_plain_user(Daemon::command(&data_dir), home.path()));
    let source = daemon.fork_with(json!({"snapshot_tag": tag, "memory_limit_mib": 200})).remove(0);
    assert!(source.info["warning"].as_str().unwrap().contains("only inside the guest"));
    assert!(status(source.pid(), "Uid").starts_with(&PLAIN_UID.to_string()));
    assert_unprivileged(source.pid());
    source.sh("echo kept > /srv/note; sync");
    let child = daemon.fork(&source.branch());
    assert_eq!(child.sh("echo 3 > /proc/sys/vm/drop_caches; cat /srv/note"), "kept");

    let report = as_plain_user(warmfork(&data_dir, &["doctor", "--json"]), home.path()).finish();
    let report: Value = serde_json::from_str(&report.stdout).unwrap();
    let about_jail = |check: &&Value| {
        ["namespaces", "own_uid", "cgroup", "fuse"].iter().any(|name| check["name"] == *name)
    };
    let weaker = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(about_jail)
        .filter(|check| check["status"] == "warn");
    let weaker = weaker.inspect(|check| assert!(check["remediation"].is_string(), "{check}"));
    let is_apart = NAMESPACES
        .iter()
        .all(|kind| namespace(source.pid(), kind) != namespace(daemon.pid(), kind));
    (weaker.map(|check| check["name"].as_str().unwrap().into()).collect(), is_apart)
}

fn needs_the_lab() {
    skip_unless(
        std::env::var_os("WARMFORK_IN_LAB").is_some(),
        "it needs the lab's known settings, and changes them",
    );
}

pub fn a_plain_user_gets_namespaces(world: &World) {
    needs_the_lab();
    assert_eq!(try_as_plain_user(world), (vec!["own_uid".into(), "cgroup".into()], true));
}

pub fn a_plain_user_without_user_namespaces_is_told(world: &World) {
    needs_the_lab();
    struct Restore(String);
    impl Drop for Restore {
        fn drop(&mut self) {
            fs::write(USER_NAMESPACE_LIMIT, &self.0).unwrap();
        }
    }
    let _restore = Restore(fs::read_to_string(USER_NAMESPACE_LIMIT).unwrap());
    fs::write(USER_NAMESPACE_LIMIT, "0").unwrap();
    let weaker = ["namespaces", "own_uid", "cgroup", "fuse"].map(String::from);
    assert_eq!(try_as_plain_user(world), (weaker.into(), false));
}
