//! Starts a parent as an OCI container. Its bundle and the runtime's state are in a mount namespace
//! that ends with it, so nothing of it is ever left on the host.

use std::convert::Infallible;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::mount::MountFlags;
use serde_json::json;

use super::SERVE_ARGUMENT;
use super::launcher::{IMAGE, STAGE};
use crate::boot::mount_at;

const AGENT: &str = "/dev/warmfork-agent";
/// In the parent's user namespace, what it takes to make a sandbox and to copy its files up.
const CAPABILITIES: [&str; 10] = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_MKNOD",
    "CAP_NET_ADMIN",
    "CAP_SETFCAP",
    "CAP_SYS_ADMIN",
    "CAP_SYS_CHROOT",
    "CAP_SYS_PTRACE",
];

/// Becomes the runtime, with the working directory as the bundle.
pub fn start(runtime: File) -> Result<Infallible> {
    // The runtime looks its children up by their pids in this namespace.
    mount_at("/proc", "proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, c"")?;
    fs::copy("/proc/self/exe", "agent").context("copying the agent")?;
    let namespaces = ["pid", "mount", "network", "ipc", "uts"].map(|kind| json!({"type": kind}));
    let config = json!({
        "ociVersion": "1.0.2",
        "hostname": "parent",
        "root": {"path": IMAGE, "readonly": true},
        "process": {
            "args": [AGENT, SERVE_ARGUMENT],
            "cwd": "/",
            "env": ["HOME=/root"],
            "user": {"uid": 0, "gid": 0},
            "noNewPrivileges": true,
            "capabilities": {
                "bounding": CAPABILITIES, "effective": CAPABILITIES, "permitted": CAPABILITIES,
            },
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc", "options": ["nosuid", "nodev", "noexec"]},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["nosuid", "mode=755"]},
            {"destination": AGENT, "type": "bind", "source": format!("{STAGE}/agent"), "options": ["bind", "ro"]},
        ],
        "linux": {"namespaces": namespaces},
    });
    fs::write("config.json", config.to_string())?;

    let program = format!("/proc/self/fd/{}", runtime.as_raw_fd());
    let version =
        Command::new(&program).arg("--version").output().context("running the runtime")?;
    let is_crun = version.stdout.starts_with(b"crun");
    // The parent's user has no cgroup to give.
    let without_cgroups = if is_crun { "--cgroup-manager=disabled" } else { "--rootless=true" };
    if is_crun {
        // Even so, it refuses a host that mounts both versions of cgroups, unless it sees neither.
        let _ = mount_at("/sys/fs/cgroup", "tmpfs", MountFlags::RDONLY, c"");
    }
    let mut command = Command::new(program);
    command.arg0(if is_crun { "crun" } else { "runc" }).arg(format!("--root={STAGE}/state"));
    command.args([without_cgroups, "run", "--no-new-keyring", "--preserve-fds=1", "parent"]);
    Err(command.exec()).context("running the runtime")
}
