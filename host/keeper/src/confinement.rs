//! The keeper opens no file and starts nothing.

use anyhow::Result;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

const ALLOWED_CALLS: &[libc::c_long] = &[
    libc::SYS_accept4,
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_exit_group,
    libc::SYS_fstat,
    libc::SYS_madvise,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_ppoll,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_restart_syscall,
    libc::SYS_sendmsg,
    libc::SYS_sigaltstack,
];

pub fn confine() -> Result<()> {
    // Its records hold sandboxes' secrets.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(seccompiler::apply_filter(&filter()?)?)
}

fn filter() -> Result<BpfProgram> {
    let rules = ALLOWED_CALLS.iter().map(|call| (*call, Vec::new())).collect();
    let (otherwise, allow) = (SeccompAction::KillProcess, SeccompAction::Allow);
    let architecture = std::env::consts::ARCH.try_into()?;
    Ok(SeccompFilter::new(rules, otherwise, allow, architecture)?.try_into()?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::Command;

    #[test]
    fn starting_a_program_is_fatal() {
        let (filter, mut command) = (super::filter().unwrap(), Command::new("true"));
        let confine = move || seccompiler::apply_filter(&filter).map_err(std::io::Error::other);
        // SAFETY: it only makes two system calls.
        unsafe { command.pre_exec(confine) };
        assert_eq!(command.status().unwrap().signal(), Some(libc::SIGSYS));
    }
}
