//! Stock hosts: systemd, and what a plain user is denied. These change the lab's own settings.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};
use warmfork_tests::{
    Api, Finish, assert_fields, children_of, eventually, is_alive, scratch, signal, tool, variable,
    warmfork,
};

use crate::world::{World, needs_the_lab, text};

const UNITS: [&str; 2] = ["warmfork.service", "warmfork-sandboxes.service"];
const ADDRESS: &str = "127.0.0.1:8890";
/// It is PID 1 of namespaces of its own, as in a container.
const BOOT: &str = "echo 0 > $1/cgroup.procs; exec unshare --mount --cgroup --mount-proc sh -ec '
    umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup
    mkdir -p /etc/warmfork /usr/local/bin
    mount -t tmpfs none /run; mount --bind $0/settings /etc/warmfork; mount --bind $0/bin /usr/local/bin
    exec env -i container=lab SYSTEMD_UNIT_PATH=$0/units /lib/systemd/systemd --unit=warmfork.service --log-target=null --show-status=no' $0";

struct Systemd {
    unshare: Child,
    pid: u32,
}

impl Systemd {
    fn boot(folder: &Path, settings: &str, name: &str) -> Self {
        for name in ["units", "settings", "bin"] {
            fs::create_dir(folder.join(name)).unwrap();
        }
        for unit in UNITS {
            fs::copy(Path::new("../packaging").join(unit), folder.join("units").join(unit))
                .unwrap();
        }
        // A distribution's own would start all its services.
        for target in ["sysinit.target", "basic.target"] {
            fs::write(folder.join("units").join(target), "[Unit]\nDefaultDependencies=no\n")
                .unwrap();
        }
        fs::write(folder.join("settings/environment"), settings).unwrap();
        symlink(variable("WARMFORK_BIN"), folder.join("bin/warmfork")).unwrap();
        let cgroup = format!("/sys/fs/cgroup/{name}");
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +memory +pids").unwrap();
        fs::create_dir(&cgroup).unwrap();
        let unshare = Command::new("unshare")
            .args(["--pid", "--fork", "sh", "-ec", BOOT, text(folder), &cgroup])
            .stdin(Stdio::null())
            .spawn()
            .unwrap();
        eventually("it has begun", || !children_of(unshare.id()).is_empty());
        Self { pid: children_of(unshare.id())[0], unshare }
    }

    fn control(&self, arguments: &[&str]) -> warmfork_tests::Finished {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.pid.to_string(), "--pid", "--mount", "systemctl"]);
        command.args(arguments).finish()
    }

    fn show(&self, unit: &str, property: &str) -> String {
        self.control(&["show", "--value", "--property", property, unit]).stdout.trim().into()
    }
}

impl Drop for Systemd {
    fn drop(&mut self) {
        signal(self.pid, Signal::KILL);
        self.unshare.wait().unwrap();
    }
}

pub fn sandboxes_outlive_systemds_restarts_and_each_other(world: &World) {
    needs_the_lab();
    world.at_site(|site| {
        let (folder, data_dir) = (scratch(), text(site.data_dir));
        let passed = ["WARMFORK_TIME_SCALE", "WARMFORK_FIRECRACKER"].into_iter();
        let passed: String = passed.filter_map(|it| Some(format!("{it}={}\n", std::env::var(it).ok()?))).collect();
        let settings = format!("{passed}WARMFORK_BIND={ADDRESS}\nWARMFORK_DATA_DIR={data_dir}\n");
        let systemd = Systemd::boot(folder.path(), &settings, &world.tag("systemd"));
        let api = Api { address: ADDRESS.into(), headers: Vec::new() };
        eventually("it is ready", || systemd.show(UNITS[0], "SubState") == "running");
        let limited = json!({"snapshot_tag": site.tag, "n": 2, "memory_limit_mib": 128, "limits": {"cpu_millicores": 900}});
        let [kept, greedy] = &api.fork_with(limited)[..] else { unreachable!() };
        kept.python("x = 'kept'");

        let first = systemd.show(UNITS[0], "MainPID");
        systemd.control(&["restart", UNITS[0]]).ok();
        assert_ne!(systemd.show(UNITS[0], "MainPID"), first);
        assert_eq!(kept.python("x"), "'kept'");
        // Root in a guest can lift the limit that its own kernel keeps.
        let grow = "find /sys/fs/cgroup -name memory.max -exec sh -c 'echo max > $0' {} ';'; tail /dev/zero";
        assert_fields!(greedy.exec(&["sh", "-c", grow]), {"outcome": "out_of_memory"});
        assert_fields!(greedy.get("").json(200), {"status": "stopped", "reason": "the VM went over its memory limit"});
        assert_eq!(UNITS.map(|unit| systemd.show(unit, "SubState")), ["running"; 2]);

        systemd.control(&["kill", "--signal=KILL", UNITS[0]]).ok();
        eventually("it is back", || systemd.show(UNITS[0], "NRestarts") == "1" && systemd.show(UNITS[0], "SubState") == "running");
        assert_eq!(kept.python("x"), "'kept'");

        systemd.control(&["stop", UNITS[1]]).ok();
        assert_eq!(children_of(systemd.pid).into_iter().filter(|pid| is_alive(*pid)).count(), 0);
        systemd.control(&["start", UNITS[0]]).ok();
        assert_fields!(kept.get("").json(200), {"status": "lost"});
    });
}

pub fn setup_grants_what_a_plain_user_lacks(world: &World) {
    needs_the_lab();
    const LIMIT: &str = "/proc/sys/user/max_user_namespaces";
    struct Restore(String);
    impl Drop for Restore {
        fn drop(&mut self) {
            fs::write(LIMIT, &self.0).unwrap();
            tool("chmod", &["600", "/dev/userfaultfd"]);
        }
    }
    let (home, user, _restore) =
        (scratch(), world.tag("plain"), Restore(fs::read_to_string(LIMIT).unwrap()));
    fs::write(LIMIT, "0").unwrap();
    tool("useradd", &["--no-log-init", &user]);
    tool("chown", &[&user, text(home.path())]);
    let as_user = |arguments: &[&str]| {
        let mut command = Command::new("setpriv");
        command.args([
            "--reuid",
            &user,
            "--regid",
            &user,
            "--init-groups",
            &variable("WARMFORK_BIN"),
        ]);
        command.env("HOME", home.path()).env_remove("WARMFORK_CACHE_DIR").args(arguments).finish()
    };
    let working = || {
        let report: Value = serde_json::from_str(&as_user(&["doctor", "--json"]).stdout).unwrap();
        let works = |name| {
            report["checks"]
                .as_array()
                .unwrap()
                .iter()
                .any(|it| it["name"] == name && it["status"] == "ok")
        };
        ["kvm", "namespaces", "fuse", "userfaultfd", "network"].map(works)
    };
    let setup = |more: &[&str]| {
        warmfork(home.path(), &["setup", "host", "--user", &user]).args(more).finish()
    };

    as_user(&["setup", "host", "--user", &user, "--yes"])
        .fails(1, &["nothing was changed", "sudo"]);
    let asked = setup(&[]);
    asked.fails(1, &["nothing was changed", "--yes"]);
    for change in ["usermod", "/dev/userfaultfd", "user.max_user_namespaces = 65536"] {
        assert!(asked.stdout.contains(change), "{}", asked.stdout);
    }
    assert_eq!(working(), [false; 5]);
    assert_eq!(setup(&["--yes"]).ok(), asked.stdout);
    assert_eq!(working(), [true; 5]);
    assert!(setup(&[]).ok().contains("has all"));
    assert_eq!(fs::read_to_string("/etc/sysctl.d/60-warmfork.conf").unwrap().lines().count(), 1);
    warmfork(home.path(), &["setup", "host", "--user=--help"]).finish().fails(1, &["no user"]);
}
