//! The system calls left to the monitor once a guest can talk to it.
//!
//! The machine and its threads exist by then, so nothing here opens or executes anything.

use std::collections::BTreeMap;

use kvm_bindings::*;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

use crate::error::{During, Result};

const NO_DATA: u64 = 0;
const TO_KVM: u64 = 1;
const FROM_KVM: u64 = 2;

const fn request<T>(direction: u64, number: u64) -> u64 {
    direction << 30 | (size_of::<T>() as u64) << 16 | (KVMIO as u64) << 8 | number
}

pub const KVM_CLEAR_DIRTY_LOG: u64 = request::<kvm_clear_dirty_log>(TO_KVM | FROM_KVM, 0xc0);
pub const KVM_PRE_FAULT_MEMORY: u64 = request::<kvm_pre_fault_memory>(TO_KVM | FROM_KVM, 0xd5);

#[derive(Clone, Copy)]
pub enum Thread {
    /// It takes commands, and saves the guest.
    Main,
    /// It runs the guest, and reads what that puts in its devices' queues.
    Vcpu,
}

const KVM_RUN: u64 = request::<()>(NO_DATA, 0x80);
const SHARED_REQUESTS: [u64; 3] = [
    request::<kvm_msi>(TO_KVM, 0xa5),    // KVM_SIGNAL_MSI
    request::<kvm_regs>(FROM_KVM, 0x81), // KVM_GET_REGS
    KVM_CLEAR_DIRTY_LOG,
];
const MAIN_REQUESTS: [u64; 14] = [
    // Stopping and starting the clocks.
    request::<kvm_msrs>(TO_KVM | FROM_KVM, 0x88), // KVM_GET_MSRS
    request::<kvm_msrs>(TO_KVM, 0x89),            // KVM_SET_MSRS
    request::<kvm_clock_data>(FROM_KVM, 0x7c),    // KVM_GET_CLOCK
    request::<kvm_clock_data>(TO_KVM, 0x7b),      // KVM_SET_CLOCK
    request::<()>(NO_DATA, 0xad),                 // KVM_KVMCLOCK_CTRL
    // Saving.
    request::<kvm_dirty_log>(TO_KVM, 0x42), // KVM_GET_DIRTY_LOG
    request::<kvm_sregs>(FROM_KVM, 0x83),   // KVM_GET_SREGS
    request::<kvm_lapic_state>(FROM_KVM, 0x8e), // KVM_GET_LAPIC
    request::<kvm_mp_state>(FROM_KVM, 0x98), // KVM_GET_MP_STATE
    request::<kvm_vcpu_events>(FROM_KVM, 0x9f), // KVM_GET_VCPU_EVENTS
    request::<kvm_debugregs>(FROM_KVM, 0xa1), // KVM_GET_DEBUGREGS
    request::<kvm_xsave>(FROM_KVM, 0xa4),   // KVM_GET_XSAVE
    request::<kvm_xcrs>(FROM_KVM, 0xa6),    // KVM_GET_XCRS
    request::<kvm_xsave>(FROM_KVM, 0xcf),   // KVM_GET_XSAVE2
];

const MAIN_CALLS: &[libc::c_long] = &[
    libc::SYS_epoll_pwait,
    libc::SYS_getpid,
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_timerfd_create,
    libc::SYS_vmsplice,
    // A copy of the process, under this filter and in this jail, holds a busy guest's pages still.
    libc::SYS_fork,
];

const SHARED_CALLS: &[libc::c_long] = &[
    // Descriptors that the monitor was given.
    libc::SYS_close,
    libc::SYS_epoll_ctl,
    libc::SYS_lseek,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_recvfrom,
    libc::SYS_sendto,
    libc::SYS_shutdown,
    libc::SYS_write,
    // A disk's limit.
    libc::SYS_timerfd_settime,
    // The allocator, and for `madvise` the balloon too.
    libc::SYS_brk,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    // Threads, signals and the end.
    libc::SYS_clock_nanosleep,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_gettid,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sigaltstack,
    // Hosts whose clock is not in the vDSO, and the seeds of hash maps.
    libc::SYS_clock_gettime,
    libc::SYS_getrandom,
];

/// From now on any other call by this thread kills the process. Each thread must call it.
pub fn confine(thread: Thread) -> Result<()> {
    let program = compile(thread).during("compiling the seccomp filter")?;
    seccompiler::apply_filter(&program).during("installing the seccomp filter")
}

fn compile(thread: Thread) -> Result<BpfProgram, BackendError> {
    let not_executable = || argument(2, MaskedEq(libc::PROT_EXEC as u64), 0);
    let (requests, calls): (&[u64], &[libc::c_long]) = match thread {
        Thread::Main => (&MAIN_REQUESTS, MAIN_CALLS),
        Thread::Vcpu => (&[KVM_RUN], &[]),
    };
    let kvm_requests =
        requests.iter().chain(&SHARED_REQUESTS).map(|&request| argument(1, Eq, request));
    let mut rules = BTreeMap::from([
        (libc::SYS_ioctl, kvm_requests.collect::<Result<_, _>>()?),
        (libc::SYS_mmap, vec![not_executable()?]),
        (libc::SYS_mprotect, vec![not_executable()?]),
        (libc::SYS_tgkill, vec![argument(0, Eq, std::process::id().into())?]),
        // Debug builds check a descriptor before they close it.
        (libc::SYS_fcntl, vec![argument(1, Eq, libc::F_GETFD as u64)?]),
    ]);
    if let Thread::Main = thread {
        rules.insert(libc::SYS_prctl, vec![argument(0, Eq, libc::PR_SET_NAME as u64)?]);
    }
    rules.extend(SHARED_CALLS.iter().chain(calls).map(|&call| (call, Vec::new())));
    SeccompFilter::new(rules, SeccompAction::KillProcess, SeccompAction::Allow, TargetArch::x86_64)?
        .try_into()
}

fn argument(index: u8, test: SeccompCmpOp, value: u64) -> Result<SeccompRule, BackendError> {
    SeccompRule::new(vec![SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value)?])
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Command, exit};

    use rustix::process::{DumpableBehavior, set_dumpable_behavior};
    use vm_memory::MmapRegion;
    use warmfork_control::Channel;
    use warmfork_control::builtin::DiskRates;

    use super::Thread;
    use crate::devices::Limiter;

    const ATTEMPT: &str = "WARMFORK_TEST_SECCOMP_ATTEMPT";
    const SURVIVED: i32 = 42;

    fn attempt_confined(attempt: &str) {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        let map = |protection| {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            drop(MmapRegion::<()>::build(None, 4096, protection, flags));
        };
        let ((thread, attempt), (channel, _far)) =
            (attempt.split_once(": ").unwrap(), Channel::pair().unwrap());
        super::confine(if thread == "main" { Thread::Main } else { Thread::Vcpu }).unwrap();
        match attempt {
            "open" => drop(std::fs::File::open("/")),
            "ioctl" => drop(rustix::io::ioctl_fionread(rustix::stdio::stdout())),
            "map code" => map(libc::PROT_READ | libc::PROT_EXEC),
            "answer" => channel.send(&0, &[]).unwrap(),
            "limit" => {
                let bytes_per_second = std::num::NonZeroU64::new(1);
                let rates = DiskRates { bytes_per_second, ..Default::default() };
                let mut limiter = Limiter::new(rates).unwrap().unwrap();
                assert!(limiter.admits(512) && !limiter.admits(512));
            }
            _ => map(libc::PROT_READ | libc::PROT_WRITE),
        }
        exit(SURVIVED)
    }

    #[test]
    fn a_forbidden_call_kills_the_process() {
        if let Ok(attempt) = std::env::var(ATTEMPT) {
            return attempt_confined(&attempt);
        }
        let status_after = |attempt| {
            let mut this_test = Command::new(std::env::current_exe().unwrap());
            this_test.args(["a_forbidden_call_kills_the_process", "--test-threads=1"]);
            this_test.env(ATTEMPT, attempt).output().unwrap().status
        };
        for attempt in ["main: map data", "main: limit", "main: answer", "vcpu: map data"] {
            assert_eq!(status_after(attempt).code(), Some(SURVIVED), "{attempt}");
        }
        for attempt in ["main: open", "main: ioctl", "main: map code", "vcpu: open", "vcpu: answer"]
        {
            assert_eq!(status_after(attempt).signal(), Some(libc::SIGSYS), "{attempt}");
        }
    }
}
