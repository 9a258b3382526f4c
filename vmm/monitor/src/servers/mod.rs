//! The processes that serve a guest's disk or memory. Each is a copy of the launcher, in a jail.

pub mod disk;
mod fuse_file;
pub mod memory;
pub mod pages;

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Result;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

const ALLOWED_CALLS: &[libc::c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_getrandom,
    libc::SYS_lseek,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_read,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_sched_yield,
    libc::SYS_sendmsg,
    libc::SYS_sigaltstack,
    libc::SYS_write,
    libc::SYS_writev,
];

/// Makes this process the server `name`, which has only `files` and ends when `serve` does.
fn become_server(
    name: &CStr,
    files: Vec<OwnedFd>,
    serve: impl FnOnce(Vec<OwnedFd>) -> Result<()>,
) -> ! {
    close_all_but(&files);
    let _ = rustix::thread::set_name(name);
    // The first byte in a large buffer would otherwise cost 2 MiB.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    let served = serve(files);
    if let Err(error) = &served {
        eprintln!("{}: {error:#}", name.to_string_lossy());
    }
    exit(served.is_err().into())
}

fn exit(status: libc::c_int) -> ! {
    // SAFETY: `_exit` runs none of the launcher's clean-up, whose copy this process is.
    unsafe { libc::_exit(status) }
}

/// With no `exec` to do it, this is what drops the launcher's descriptors, other jails' included.
fn close_all_but(files: &[OwnedFd]) {
    let mut kept: Vec<_> =
        files.iter().map(AsRawFd::as_raw_fd).chain([libc::STDERR_FILENO]).collect();
    kept.sort_unstable();
    let mut first = 0;
    for end in kept.into_iter().map(|descriptor| descriptor as u32).chain([u32::MAX]) {
        if first < end {
            // SAFETY: the owners of these descriptors are in frames that are never returned to.
            unsafe { libc::close_range(first, end - 1, 0) };
        }
        first = end.saturating_add(1);
    }
}

/// Confines every thread, to a few calls on its descriptors and these `ioctls`.
fn install_filter(ioctls: &[u32]) -> Result<()> {
    let argument = |index, test: SeccompCmpOp, value: u32| {
        let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value.into())?;
        SeccompRule::new(vec![condition])
    };
    let mut rules: BTreeMap<_, _> = ALLOWED_CALLS.iter().map(|call| (*call, Vec::new())).collect();
    for call in [libc::SYS_mmap, libc::SYS_mprotect] {
        rules.insert(call, vec![argument(2, MaskedEq(libc::PROT_EXEC as u64), 0)?]);
    }
    for &request in ioctls {
        rules.entry(libc::SYS_ioctl).or_default().push(argument(1, Eq, request)?);
    }
    let (otherwise, allow) = (SeccompAction::KillProcess, SeccompAction::Allow);
    let program: BpfProgram =
        SeccompFilter::new(rules, otherwise, allow, TargetArch::x86_64)?.try_into()?;
    Ok(seccompiler::apply_filter_all_threads(&program)?)
}

#[cfg(test)]
mod tests;
