//! How the `forkserver` and `container` rungs confine, as the host sees it, for root and without.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use warmfork_rootfs::Cache;
use warmfork_tests::{Daemon, Finish, Sandbox, assert_fields, scratch, tool, variable};

use crate::{LINUX_RUNGS, command, daemon, default_tag, shared_data_dir};

const PLAIN_UID: u32 = 54321;

/// Each of the two kinds of process: the interpreter, and a command.
fn assert_confined(daemon: &Daemon, rung: &str) {
    let children = daemon.fork_many(&default_tag(daemon, rung), 2);
    for kind in ["user", "pid", "mnt", "net", "ipc", "uts"] {
        let path = format!("/proc/self/ns/{kind}");
        let of = |child: &Sandbox| {
            let own = child.sh(&format!("readlink {path}"));
            assert_eq!(
                child.python(&format!("import os; os.readlink('{path}')")),
                format!("'{own}'")
            );
            own
        };
        let ours = fs::read_link(&path).unwrap().display().to_string();
        assert_eq!(
            children.iter().map(of).chain([ours]).collect::<BTreeSet<_>>().len(),
            3,
            "{kind}"
        );
    }
    let on_host = fs::read_to_string(format!("/proc/{}/status", children[0].pid())).unwrap();
    assert!(!on_host.contains("Uid:\t0\t"), "{on_host}");

    let probe = "import ctypes, mmap, os, resource, socket\n\
        status = dict(line.split(':\\t') for line in open('/proc/self/status').read().splitlines() if ':\\t' in line)\n\
        def fails(call):\n    try: call()\n    except OSError: return True\n\
        libc = ctypes.CDLL(None)\n\
        print(int(status['CapPrm'], 16), status['NoNewPrivs'], status['Seccomp'], resource.getrlimit(resource.RLIMIT_NPROC),\n\
            libc.unshare(0x10000000), libc.ptrace(0, 0, 0, 0), libc.umount2(b'/proc', 2), libc.chroot(b'/tmp'),\n\
            fails(lambda: socket.socket(socket.AF_VSOCK)), fails(lambda: os.memfd_create('m')),\n\
            fails(lambda: open('/proc/1/mem', 'rb')), fails(lambda: os.readlink('/proc/1/fd/0')),\n\
            fails(lambda: resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))), fails(lambda: open('/dev/new', 'w')),\n\
            fails(lambda: mmap.mmap(-1, 4096)), fails(lambda: mmap.mmap(os.open('/dev/zero', os.O_RDWR), 4096)),\n\
            fails(lambda: os.utime('/dev/null')), open('/dev/zero', 'rb').read(1), open('/dev/null', 'w').write('x'),\n\
            repr(open('/proc/cmdline').read()), sorted(set(os.environ) - {'LC_CTYPE'}))";
    let expected = "0 1 2 (256, 256) -1 -1 -1 -1 True True True True True True True True True b'\\x00' 1 '' ['HOME', 'HOSTNAME', 'LANG', 'PATH', 'WARMFORK_SANDBOX_ID']\n";
    assert_fields!(children[0].eval(probe), {"stdout": expected});
    assert_fields!(children[0].exec(&["python3", "-c", probe]), {"stdout": expected});
    // This link leads past the overlay, to the parent's own view of the image.
    assert_fields!(children[0].eval("os.chmod('/proc/self/exe', 0o755)"), {"error": "OSError: [Errno 30] Read-only file system: '/proc/self/exe'"});
    // The standard three, the two lanes, and the listing's own.
    assert_eq!(
        children[1].python("sorted(os.listdir('/proc/self/fd'))"),
        "['0', '1', '2', '3', '4', '5']"
    );
}

#[test]
fn each_child_has_its_own_namespaces_and_no_privilege() {
    let daemon = daemon();
    LINUX_RUNGS.iter().for_each(|rung| assert_confined(&daemon, rung));
}

#[test]
fn runc_serves_as_well_as_crun() {
    let runc = tool("sh", &["-c", "PATH=$PATH:/usr/sbin command -v runc"]);
    let daemon =
        Daemon::start(command(&shared_data_dir()).env("WARMFORK_OCI_RUNTIME", runc.trim()));
    assert_confined(&daemon, "container");
}

/// `warmfork` as a user who is not root, with a home of their own that has the default image.
fn as_plain_user(home: &Path) -> Command {
    let cache = Cache::at(Cache::default_dir().unwrap());
    let image = cache.default_image(&[], &|_| {}).unwrap();
    let copy = home.join(".cache/warmfork").join(image.strip_prefix(cache.dir()).unwrap());
    fs::create_dir_all(copy.parent().unwrap()).unwrap();
    tool("cp", &["--sparse=always", image.to_str().unwrap(), copy.to_str().unwrap()]);
    fs::copy(variable("WARMFORK_BIN"), home.join("warmfork")).unwrap();
    let mut command = Command::new(home.join("warmfork"));
    command.env_clear().env("HOME", home).env("PATH", "/usr/bin").current_dir(home);
    if rustix::process::geteuid().is_root() {
        tool("chown", &["-R", &format!("{PLAIN_UID}:{PLAIN_UID}"), home.to_str().unwrap()]);
        command.uid(PLAIN_UID).gid(PLAIN_UID);
    }
    command
}

#[test]
fn no_rung_needs_root() {
    let home = scratch();
    let serve = ["serve", "--bind", "127.0.0.1:0", "--min-isolation", "process"];
    let daemon = Daemon::start(as_plain_user(home.path()).args(serve));
    LINUX_RUNGS.iter().for_each(|rung| assert_confined(&daemon, rung));
    assert_fields!(daemon.post("/v1/run", json!({"code": "print(6 * 7)"})).json(200), {"stdout": "42\n", "rung": "monty"});
}

#[test]
fn without_user_namespaces_those_rungs_are_unavailable_and_say_why() {
    let folder = scratch();
    // The limit is that of a namespace made here, and allows only the one that makes a plain user.
    let script = "echo 1 > /proc/sys/user/max_user_namespaces && exec unshare --map-user=1 --map-group=1 \"$@\"";
    let warmfork = |arguments: &[&str]| {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "sh", "-c", script, "sh", &variable("WARMFORK_BIN")]);
        command.env("WARMFORK_DATA_DIR", folder.path()).env("WARMFORK_MIN_ISOLATION", "process");
        command.args(arguments).finish()
    };
    for rung in LINUX_RUNGS {
        let refused = warmfork(&["run", "--rung", rung, "-c", "print(6 * 7)"]);
        refused.fails(125, &["cannot confine", "making a user namespace", "Fix:"]);
        assert_eq!(refused.stdout, "");
    }
    assert_eq!(warmfork(&["run", "-c", "print(6 * 7)"]).ok(), "42\n");
}
