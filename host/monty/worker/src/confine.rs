//! Leaves a child with memory, the time, its socket and its output, and nothing else.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use rustix::process::{
    DumpableBehavior, Pid, Resource, Rlimit, Signal, getpid, getppid, getrlimit,
    set_dumpable_behavior, set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};
use warmfork_monty_wire::{Job, STDOUT_HEADER_BYTES};

use crate::kill_timer::KillTimer;

const KILL_GRACE: Duration = Duration::from_secs(5);
const STACK_BYTES: u64 = 8 << 20;
/// The address space of the program and its stack, which is not the snippet's to pay for.
const OWN_BYTES: u64 = 16 << 20;

const ALLOWED: [libc::c_long; 10] = [
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_exit_group,
    libc::SYS_ftruncate,
    libc::SYS_getrandom,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_recvfrom,
    libc::SYS_sendto,
    libc::SYS_timer_settime,
];

pub struct Confinement {
    parent: Pid,
    filter: BpfProgram,
}

impl Confinement {
    /// Does in the parent all that a child can inherit.
    pub fn prepare() -> io::Result<Self> {
        // SAFETY: nothing in this process owns a descriptor above the standard three yet.
        if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } != 0 {
            let error = io::Error::last_os_error();
            return Err(io::Error::other(format!("close_range: {error}. Fix: use Linux 5.9+")));
        }
        // Root could otherwise raise its limits again.
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        set_capabilities(None, sets)?;
        lower(Resource::Core, 0)?;
        lower(Resource::Stack, STACK_BYTES)?;
        Ok(Self { parent: getpid(), filter: filter().map_err(io::Error::other)? })
    }

    /// Confines a new child, and returns its timer, which is not yet set.
    pub fn enter(&self) -> io::Result<KillTimer> {
        // SAFETY: this is the parent's control socket, which a child never uses.
        unsafe { rustix::io::close(libc::STDIN_FILENO) };
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(self.parent) {
            return Err(io::Error::other("the parent has ended"));
        }
        // A core handler that is a pipe ignores the limit on cores.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let timer = KillTimer::new()?;
        // This sets no_new_privs too.
        seccompiler::apply_filter(&self.filter).map_err(io::Error::other)?;
        Ok(timer)
    }
}

pub fn limit(job: &Job, timer: &KillTimer) -> io::Result<()> {
    timer.fire_after(job.timeout.saturating_add(KILL_GRACE))?;
    let stdout_bytes = (STDOUT_HEADER_BYTES + job.output_bytes) as u64;
    lower(Resource::Fsize, stdout_bytes)?;
    lower(Resource::As, job.memory_bytes.saturating_add(stdout_bytes + OWN_BYTES))
}

fn lower(resource: Resource, limit: u64) -> io::Result<()> {
    let limit = Some(limit.min(getrlimit(resource).maximum.unwrap_or(u64::MAX)));
    Ok(setrlimit(resource, Rlimit { current: limit, maximum: limit })?)
}

fn filter() -> Result<BpfProgram, BackendError> {
    let if_zero = |argument, comparison| {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, 0)?;
        SeccompRule::new(vec![condition])
    };
    let mut rules = BTreeMap::from(ALLOWED.map(|call| (call, Vec::new())));
    rules.insert(libc::SYS_mmap, vec![if_zero(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64))?]);
    rules.insert(libc::SYS_prlimit64, vec![if_zero(0, SeccompCmpOp::Eq)?]);
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(rules, SeccompAction::KillProcess, SeccompAction::Allow, architecture)?
        .try_into()
}
