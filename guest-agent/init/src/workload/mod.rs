//! All user code, and its jobs: in cgroups where the kernel is the sandbox's own, and else marked.

mod cgroup;
mod marked;
mod memory;
#[cfg(target_arch = "x86_64")]
mod shared_memory;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

use crate::launch::Plan;
use crate::process::Plumbing;

pub enum Workload {
    Cgroups(cgroup::Workload),
    Marked(marked::Workload),
}

/// One command or interpreter, with all its descendants.
pub enum Job {
    Cgroup(cgroup::Job),
    Marked(marked::Job),
}

impl Workload {
    pub fn in_cgroups() -> Result<Self> {
        cgroup::Workload::new().map(Self::Cgroups)
    }

    /// `adopted` is a process that is not our child, and the pipe that will tell of its end.
    pub fn marked(
        memory_bytes: u64,
        adopted: Option<(Pid, OwnedFd)>,
    ) -> io::Result<(Self, Option<Job>)> {
        let mut workload = marked::Workload::new(memory_bytes);
        let job = adopted.map(|(pid, notices)| workload.adopt(pid, notices)).transpose()?;
        Ok((Self::Marked(workload), job.map(Job::Marked)))
    }

    /// Only a VM is ever captured, so nothing else is frozen.
    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        match self {
            Self::Cgroups(workload) => workload.set_frozen(frozen),
            Self::Marked(_) => Ok(()),
        }
    }

    /// Marked code has its limit from the start.
    pub fn limit_memory(&mut self, bytes: Option<u64>) -> Result<()> {
        match self {
            Self::Cgroups(workload) => workload.limit_memory(bytes),
            Self::Marked(_) => Ok(()),
        }
    }

    pub fn limit_processes(&mut self, count: u64) -> Result<()> {
        match self {
            Self::Cgroups(workload) => workload.limit_processes(count),
            Self::Marked(workload) => Ok(workload.limit_processes(count)?),
        }
    }

    /// Whether something runs on from a job that has been retired.
    pub fn has_stragglers(&mut self) -> bool {
        match self {
            Self::Cgroups(workload) => workload.sweep(),
            Self::Marked(_) => false,
        }
    }

    pub fn new_job(&mut self) -> io::Result<Job> {
        match self {
            Self::Cgroups(workload) => workload.new_job().map(Job::Cgroup),
            Self::Marked(workload) => Ok(Job::Marked(workload.new_job())),
        }
    }

    pub fn new_plumbing(&mut self) -> io::Result<Plumbing> {
        let spare = if let Self::Cgroups(it) = self { it.spare_plumbing.take() } else { None };
        spare.map_or_else(Plumbing::new, Ok)
    }

    pub fn retire(&mut self, job: Job) {
        if let (Self::Cgroups(workload), Job::Cgroup(job)) = (self, job) {
            workload.retire(job);
        }
    }

    /// Collects a process that has exited.
    pub fn reap(&mut self) -> Option<(Pid, ExitStatus)> {
        match self {
            Self::Cgroups(_) => {
                let (pid, status) = wait(WaitOptions::NOHANG).ok()??;
                Some((pid, ExitStatus::from_raw(status.as_raw())))
            }
            Self::Marked(workload) => workload.reap(),
        }
    }

    /// Readable when there is something to reap that no signal announces.
    pub fn exit_notices(&self) -> Option<BorrowedFd<'_>> {
        if let Self::Marked(workload) = self { workload.exit_notices() } else { None }
    }

    pub fn next_patrol(&self) -> Option<Instant> {
        match self {
            Self::Cgroups(workload) => workload.tidy_at,
            Self::Marked(workload) => workload.watchdog.due,
        }
    }

    /// Tidies when that is due, and enforces the memory limit where the kernel does not.
    pub fn patrol(&mut self, now: Instant, is_busy: bool) {
        match self {
            Self::Cgroups(workload) if workload.tidy_at.is_some_and(|at| at <= now) => {
                workload.tidy()
            }
            Self::Cgroups(_) => {}
            Self::Marked(workload) => workload.patrol(now, is_busy),
        }
    }

    /// Before a snapshot, or each child would.
    pub fn tidy(&mut self) {
        if let Self::Cgroups(workload) = self {
            workload.tidy();
        }
    }
}

macro_rules! either {
    ($job:expr, $name:ident => $call:expr) => {
        match $job {
            Job::Cgroup($name) => $call,
            Job::Marked($name) => $call,
        }
    };
}

impl Job {
    /// Like `fork`, with the child as the job's first process.
    pub fn fork(&mut self) -> io::Result<Option<Pid>> {
        either!(self, job => job.fork())
    }

    /// Starts a program as the job's first process.
    pub fn launch(&mut self, plan: Plan) -> io::Result<Pid> {
        #[cfg(target_arch = "x86_64")]
        if let Self::Cgroup(job) = self
            && *shared_memory::IS_SAFE
        {
            return job.launch(plan);
        }
        Ok(self.fork()?.unwrap_or_else(|| plan.carry_out()))
    }

    pub fn cpu_time(&self) -> Duration {
        either!(self, job => job.cpu_time())
    }

    pub fn ran_out_of_memory(&self) -> bool {
        either!(self, job => job.ran_out_of_memory())
    }

    pub fn is_empty(&self) -> bool {
        either!(self, job => job.is_empty())
    }

    pub fn kill(&self) {
        either!(self, job => job.kill());
    }

    /// Returns whether any of its processes was chosen.
    pub fn signal_those(&self, signal: Signal, is_chosen: impl Fn(Pid) -> bool) -> bool {
        let mut members: Vec<_> = either!(self, job => job.members().collect());
        members.retain(|pid| is_chosen(*pid) && kill_process(*pid, signal).is_ok());
        !members.is_empty()
    }
}
