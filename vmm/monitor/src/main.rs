//! The static program behind every microVM. A controller starts it once as a launcher; the
//! launcher builds a jail for each VM and starts it again there as the built-in monitor, or starts
//! Firecracker or a server.

mod cgroup;
mod jail;
mod launcher;
mod root;
mod servers;
mod shared_mount;

use std::os::fd::{FromRawFd, OwnedFd};
use std::process::ExitCode;

use warmfork_control::Channel;
use warmfork_control::launcher::LAUNCHER_ARGUMENT;

const BUILTIN_ARGUMENT: &str = "builtin";

fn main() -> ExitCode {
    // SAFETY: standard input is this process's channel, and nothing else here uses it.
    let channel = Channel::from(unsafe { OwnedFd::from_raw_fd(libc::STDIN_FILENO) });
    let result = match std::env::args().nth(1).as_deref() {
        Some(BUILTIN_ARGUMENT) => {
            let _ = rustix::thread::set_name(c"warmfork-idle");
            warmfork_builtin::serve(channel)
        }
        Some(LAUNCHER_ARGUMENT) => {
            let _ = rustix::thread::set_name(c"warmfork-launch");
            launcher::serve(&channel)
        }
        _ => Err(anyhow::anyhow!("only warmfork starts this program")),
    };
    result.map_or_else(
        |error| {
            eprintln!("warmfork-monitor: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
