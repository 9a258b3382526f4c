//! What confines a monitor, for root and for a user who is only in the `kvm` group.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

use serde_json::{Value, json};
use warmfork_tests::{
    Daemon, Finish, children_of, memory_limit, scratch, tool, variable, warmfork,
};

use crate::world::{World, assert_all_differ, needs_root, needs_the_lab, text};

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
pub fn assert_unprivileged(pid: u32) {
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

/// For each of its descriptors and mappings of these files, whether it could change the file.
fn holds_on(pid: u32, files: &[fs::Metadata]) -> Vec<bool> {
    let inode = |file: &fs::Metadata| (file.dev(), file.ino());
    let links =
        ["fd", "map_files"].map(|kind| fs::read_dir(format!("/proc/{pid}/{kind}")).unwrap());
    let links = links.into_iter().flatten().map(|link| link.unwrap().path());
    let is_one = |link: &PathBuf| {
        fs::metadata(link).is_ok_and(|held| files.iter().any(|file| inode(file) == inode(&held)))
    };
    // Such a link's mode is that with which its file was opened.
    links.filter(is_one).map(|link| link.symlink_metadata().unwrap().mode() & 0o200 != 0).collect()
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

    let helpers = children_of(pids[0]);
    assert_eq!(
        helpers.len(),
        usize::from(world.engine == "firecracker"),
        "only Firecracker has a disk server"
    );
    let stored = fs::read_dir(world.data_dir().join("blobs")).unwrap();
    let stored: Vec<_> = stored.map(|file| file.unwrap().metadata().unwrap()).collect();
    for pid in helpers.into_iter().chain([pids[0]]) {
        let could_write = holds_on(pid, &stored);
        assert!(!could_write.is_empty() && !could_write.contains(&true), "{could_write:?}");
        assert_unprivileged(pid);
        assert_eq!(
            (status(pid, "Uid"), status(pid, "Groups")),
            (status(pids[0], "Uid"), String::new())
        );
        let root = tool("ls", &["-A", &format!("/proc/{pid}/root/")]);
        let own_files = ["dev", "disk", "lib", "lib64", "memory", "run", "spill", "state", "usr"];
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

/// The plain user's home, and a data folder in it with the small snapshot.
fn plain_home(world: &World, home: TempDir) -> (TempDir, PathBuf) {
    let data_dir = home.path().join("data");
    world.copy_snapshot(&world.small(), &data_dir);
    tool("chown", &["-R", &PLAIN_UID.to_string(), text(home.path())]);
    (home, data_dir)
}

/// Forks, writes, branches and forks again as a plain user. Returns the names of `doctor`'s
/// warnings about the jail, and whether the monitor had namespaces of its own.
fn try_as_plain_user(world: &World, home: TempDir) -> (Vec<String>, bool) {
    let ((home, data_dir), tag) = (plain_home(world, home), world.small());
    let daemon = Daemon::start(&mut as_plain_user(Daemon::command(&data_dir), home.path()));
    let source = daemon.fork_with(json!({"snapshot_tag": tag, "memory_limit_mib": 200})).remove(0);
    assert!(source.info["warning"].as_str().unwrap().contains("only inside the guest"));
    assert!(status(source.pid(), "Uid").starts_with(&PLAIN_UID.to_string()));
    assert_unprivileged(source.pid());
    source.sh("seq 200000 > /srv/long; echo first > /srv/note; sync");
    source.branch();
    source.sh("echo kept > /srv/note; sync");
    let second = source.post("branch", json!({})).json(201);
    assert!(second["disk_changed_bytes"].as_u64() < Some(256 << 10), "{second}");
    // The lab denies this user userfaultfd, so compressed memory is unpacked.
    let tag = second["tag"].as_str().unwrap();
    daemon
        .post(&format!("/v1/snapshots/{tag}/compact"), json!({"to": "packed", "compress": true}))
        .json(200);
    for child in [tag, "packed"].map(|tag| daemon.fork(tag)) {
        let read = "echo 3 > /proc/sys/vm/drop_caches; tail -qn 1 /srv/note /srv/long";
        assert_eq!(child.sh(read), "kept\n200000");
    }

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

pub fn a_plain_user_gets_namespaces(world: &World) {
    needs_the_lab();
    assert_eq!(
        try_as_plain_user(world, scratch()),
        (vec!["own_uid".into(), "cgroup".into()], true)
    );
}

/// As under systemd's `Delegate=yes`, where the daemon starts in the one cgroup that is its own.
pub fn a_plain_user_with_a_delegated_cgroup_gets_limits(world: &World) {
    needs_the_lab();
    let (home, data_dir) = plain_home(world, scratch());
    let unit = format!("/sys/fs/cgroup/unit-{}", world.engine);
    fs::create_dir(&unit).unwrap();
    tool("chown", &["-R", &PLAIN_UID.to_string(), &unit]);
    let members = fs::File::options().write(true).open(format!("{unit}/cgroup.procs")).unwrap();
    let mut command = as_plain_user(Daemon::command(&data_dir), home.path());
    // SAFETY: between fork and exec this makes one `write`, and allocates nothing.
    unsafe { command.pre_exec(move || (&members).write_all(b"0")) };

    let daemon = Daemon::start(&mut command);
    let sandbox =
        daemon.fork_with(json!({"snapshot_tag": world.small(), "memory_limit_mib": 200})).remove(0);
    assert_eq!(sandbox.info.get("warning"), None, "{}", daemon.log());
    assert_eq!(memory_limit(sandbox.pid()), 200 << 20);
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
    // Without FUSE, Firecracker's disk is a plain file, whose changes are found in two ways.
    let xfs = tempfile::tempdir_in(variable("WARMFORK_TEST_XFS_DIR")).unwrap();
    for home in [scratch(), xfs].into_iter().take(1 + usize::from(world.engine == "firecracker")) {
        assert_eq!(try_as_plain_user(world, home), (weaker.to_vec(), false));
    }
}
