//! What a copy of the forker does to become the agent of a new sandbox.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount_bind, mount_bind_recursive};
use rustix::stdio::{dup2_stderr, dup2_stdout};
use rustix::thread::{
    CapabilitySet, CapabilitySets, UnshareFlags, set_capabilities, unshare_unsafe,
};

use super::{Forker, clone, enter_root, make_read_only, map_ids, set_child_signal};
use crate::agent::Agent;
use crate::boot::{AGENT_DIR, mount_at, raise_loopback};
use crate::edits::Written;
use crate::host::Host;
use crate::interpreter::Interpreter;
use crate::process::Process;
use crate::runner::Runner;
use crate::workload::Workload;

/// Made before the user namespace, so that nothing in the sandbox has any power over them.
const NAMESPACES: libc::c_int =
    libc::CLONE_NEWPID | libc::CLONE_NEWNS | libc::CLONE_NEWNET | libc::CLONE_NEWIPC;
/// What `/proc` would tell anyone of the host's own settings.
const MASKED: [&str; 2] = ["proc/cmdline", "proc/keys"];
const MAX_FILES: u64 = 200_000;

/// Returns the sandbox's pidfd.
pub(super) fn spawn(forker: &Forker, host: OwnedFd, memory_bytes: u64) -> Result<OwnedFd> {
    if let Some((_, pidfd)) = clone(NAMESPACES).context("making a sandbox's namespaces")? {
        return Ok(pidfd);
    }
    let Err(error) = run(forker, host, memory_bytes);
    eprintln!("{error:#}");
    // SAFETY: `_exit` runs nothing of the forker's, whose copy this process is.
    unsafe { libc::_exit(1) }
}

fn run(forker: &Forker, host: OwnedFd, memory_bytes: u64) -> Result<Infallible> {
    set_child_signal(libc::SIG_DFL);
    let written = build_root(memory_bytes, forker.is_for_build)?;
    if forker.environment.setting.workdir.is_some() {
        forker.environment.make_workdir()?;
    }
    raise_loopback().context("bringing up the loopback interface")?;
    // SAFETY: the descriptor table is not among what is unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWUTS) }
        .map_err(io::Error::from)
        .and_then(|()| map_ids("self", forker.ids, (0, 0)))
        .context("making a sandbox's user namespace")?;
    seccompiler::apply_filter(&forker.filters.sandbox).context("installing the seccomp filter")?;

    let forked = forker.zygote.as_ref().map(|zygote| zygote.fork()).transpose()?;
    let (adopted, streams) =
        forked.map(|it| ((it.pid, it.notices), (it.pid, it.pipes, it.lanes))).unzip();
    let (workload, job) = Workload::marked(memory_bytes, adopted).context("setting limits")?;
    let runner = streams
        .zip(job)
        .map(|((pid, pipes, lanes), job)| Runner::new(Process::adopt(pid, job, pipes), lanes));
    // If the host runs short of memory, user code goes first.
    for pid in runner.iter().map(|runner| runner.process.pid.to_string()).chain(["self".into()]) {
        fs::write(format!("/proc/{pid}/oom_score_adj"), "1000")?;
    }
    let interpreter = Interpreter::forked(runner, forker.preload.clone(), forker.status.clone());
    let (host, environment) = (Host::behind(host.into()), forker.environment.clone());
    let mut agent = Agent::new(host, environment, workload, interpreter)?;
    agent.written = written;

    // No way back to the parent may outlast this point.
    for inherited in forker.zygote.iter().map(AsFd::as_fd).chain([forker.orders.as_fd()]) {
        // SAFETY: their owner is never used or dropped again, as this process ends in `_exit`.
        unsafe { libc::close(inherited.as_raw_fd()) };
    }
    let null = File::options().write(true).open("/dev/null")?;
    dup2_stdout(&null).and_then(|()| dup2_stderr(&null))?;
    drop(null);
    agent.run()
}

/// The image, with all that is written to it kept in the sandbox's own memory.
fn build_root(memory_bytes: u64, is_for_build: bool) -> Result<Option<Written>> {
    let inert = MountFlags::NOSUID | MountFlags::NODEV;
    let size = CString::new(format!("mode=755,size={memory_bytes},nr_inodes={MAX_FILES}"))?;
    mount_at("/tmp", "tmpfs", inert, &size)?;
    for folder in ["/tmp/upper", "/tmp/work", "/tmp/shm", "/tmp/agent"] {
        fs::create_dir(folder)?;
    }
    fs::set_permissions("/tmp/shm", Permissions::from_mode(0o1777))?;
    let layers = c"lowerdir=/,upperdir=/tmp/upper,workdir=/tmp/work,userxattr";
    mount_at("/tmp/root", "overlay", inert, layers)?;
    std::env::set_current_dir("/tmp/root")?;

    // Both read as zeros, but a shared mapping of the real one would be memory that nobody counts.
    mount_bind_recursive("/dev", "dev")
        .and_then(|()| mount_bind("/dev/full", "dev/zero"))
        .context("mounting /dev")?;
    // The devices can still be written to, but their times, which are the host's, not changed.
    make_read_only(c"dev", libc::AT_RECURSIVE)?;
    mount_bind("/tmp/shm", "dev/shm")
        .and_then(|()| mount_bind("/tmp/agent", &AGENT_DIR[1..]))
        .context("mounting in /dev")?;
    mount_at("dev/pts", "devpts", MountFlags::NOSUID, c"mode=620,ptmxmode=666,max=32")?;
    mount_at("proc", "proc", inert | MountFlags::NOEXEC, c"")?;
    for file in MASKED {
        match mount_bind("dev/null", file) {
            Ok(()) | Err(rustix::io::Errno::NOENT) => {}
            Err(error) => return Err(error).context(format!("masking /{file}")),
        }
    }
    let written = is_for_build.then(|| Written::open("/tmp/upper")).transpose()?;
    enter_root().map(|()| written)
}

/// With `no_new_privs`, which a seccomp filter sets, no later `exec` brings any back.
pub fn drop_capabilities() -> io::Result<()> {
    let none = CapabilitySet::empty();
    Ok(set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?)
}
