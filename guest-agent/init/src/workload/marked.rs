//! Jobs without cgroups. Each process bears its job's number as its limit on file locks, which
//! Linux hands down through every `fork`, `setsid` and `exec`, and does not enforce.

use std::cell::Cell;
use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};
use std::{fs, io, mem, ptr};

use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};

use super::memory::{Watchdog, processes};
use crate::parent::drop_capabilities;

/// Threads count too.
const MAX_PROCESSES: u64 = 256;
const MAX_DESCRIPTORS: u64 = 1024;
/// Address space that is reserved and hardly used: the stacks of that many threads.
const UNTOUCHED_BYTES: u64 = 2 << 30;

pub struct Workload {
    pub watchdog: Watchdog,
    memory_bytes: u64,
    jobs_made: u64,
    accounts: HashMap<u64, Weak<Account>>,
    adopted: Option<(Pid, u64, OwnedFd)>,
}

#[derive(Default)]
struct Account {
    first: Cell<Option<Pid>>,
    reaped_cpu_time: Cell<Duration>,
    ran_out_of_memory: Cell<bool>,
}

pub struct Job {
    mark: u64,
    memory_bytes: u64,
    account: Rc<Account>,
}

impl Workload {
    pub fn new(memory_bytes: u64) -> Self {
        let watchdog = Watchdog::new(memory_bytes);
        Self { watchdog, memory_bytes, jobs_made: 0, accounts: HashMap::new(), adopted: None }
    }

    pub fn new_job(&mut self) -> Job {
        self.jobs_made += 1;
        let account = Rc::default();
        self.accounts.retain(|_, account| account.strong_count() > 0);
        self.accounts.insert(self.jobs_made, Rc::downgrade(&account));
        Job { mark: self.jobs_made, memory_bytes: self.memory_bytes, account }
    }

    /// New jobs inherit the agent's own limit.
    pub fn limit_processes(&self, count: u64) -> io::Result<()> {
        let most = Some(count.min(MAX_PROCESSES));
        let limit = Rlimit { current: most, maximum: most };
        processes().into_iter().for_each(|pid| _ = prlimit(Some(pid), Resource::Nproc, limit));
        Ok(rustix::process::setrlimit(Resource::Nproc, limit)?)
    }

    pub fn adopt(&mut self, pid: Pid, notices: OwnedFd) -> io::Result<Job> {
        let job = self.new_job();
        job.bind(Some(pid))?;
        job.account.first.set(Some(pid));
        rustix::io::ioctl_fionbio(&notices, true)?;
        self.adopted = Some((pid, job.mark, notices));
        Ok(job)
    }

    pub fn exit_notices(&self) -> Option<BorrowedFd<'_>> {
        self.adopted.as_ref().map(|(.., notices)| notices.as_fd())
    }

    pub fn reap(&mut self) -> Option<(Pid, ExitStatus)> {
        let (pid, mark, status, cpu_time) = self.reap_adopted().or_else(reap_child)?;
        if let Some(account) = self.account(mark) {
            account.reaped_cpu_time.update(|earlier| earlier + cpu_time);
            account.first.update(|first| first.filter(|first| *first != pid));
        }
        Some((pid, ExitStatus::from_raw(status)))
    }

    pub fn patrol(&mut self, now: Instant, is_busy: bool) {
        for pid in self.watchdog.victims(now, is_busy) {
            self.account(mark_of(pid)).inspect(|account| account.ran_out_of_memory.set(true));
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    fn account(&self, mark: Option<u64>) -> Option<Rc<Account>> {
        self.accounts.get(&mark?)?.upgrade()
    }

    /// `zygote.py` writes the notice.
    fn reap_adopted(&mut self) -> Option<(Pid, Option<u64>, i32, Duration)> {
        let mut notice = [0; 12];
        let read = rustix::io::read(self.exit_notices()?, &mut notice);
        let (pid, mark, _) = self.adopted.take_if(|_| read != Err(Errno::AGAIN))?;
        let [a, b, c, d, micros @ ..] = notice;
        let status = if read == Ok(12) { i32::from_le_bytes([a, b, c, d]) } else { libc::SIGKILL };
        Some((pid, Some(mark), status, Duration::from_micros(u64::from_le_bytes(micros))))
    }
}

impl Job {
    pub fn fork(&self) -> io::Result<Option<Pid>> {
        // SAFETY: the agent has one thread, so the child's copy of its memory is consistent.
        let pid = match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error()),
            pid => Pid::from_raw(pid),
        };
        if pid.is_none() && self.bind(None).and_then(|()| drop_capabilities()).is_err() {
            // SAFETY: `_exit` runs nothing of the agent's, whose copy this process is.
            unsafe { libc::_exit(127) }
        }
        self.account.first.set(pid);
        Ok(pid)
    }

    /// Leaves out processes that still run, but for the first.
    pub fn cpu_time(&self) -> Duration {
        let running = self.account.first.get().and_then(cpu_time_with_children);
        self.account.reaped_cpu_time.get() + running.unwrap_or_default()
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.account.ran_out_of_memory.get()
    }

    pub fn is_empty(&self) -> bool {
        self.members().next().is_none()
    }

    pub fn kill(&self) {
        // First stopped, as a fork bomb would refill each place that a kill frees.
        for signal in [Signal::STOP, Signal::STOP, Signal::KILL] {
            for pid in self.members() {
                let _ = kill_process(pid, signal);
            }
        }
    }

    pub fn members(&self) -> impl Iterator<Item = Pid> {
        let is_first = |pid| self.account.first.get() == Some(pid);
        processes()
            .into_iter()
            .filter(move |pid| is_first(*pid) || mark_of(*pid) == Some(self.mark))
    }

    fn bind(&self, pid: Option<Pid>) -> io::Result<()> {
        let limits = [
            (Resource::Locks, self.mark),
            (Resource::Nproc, MAX_PROCESSES),
            (Resource::Nofile, MAX_DESCRIPTORS),
            (Resource::Data, 2 * self.memory_bytes + UNTOUCHED_BYTES),
        ];
        for (resource, wanted) in limits {
            let most =
                Some(wanted.min(rustix::process::getrlimit(resource).maximum.unwrap_or(wanted)));
            prlimit(pid, resource, Rlimit { current: most, maximum: most })?;
        }
        Ok(())
    }
}

fn mark_of(pid: Pid) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call sets nothing, and writes one `rlimit`.
    let read =
        unsafe { libc::prlimit(pid.as_raw_pid(), libc::RLIMIT_LOCKS, ptr::null(), &mut limit) };
    (read == 0).then_some(limit.rlim_max)
}

fn reap_child() -> Option<(Pid, Option<u64>, i32, Duration)> {
    // SAFETY: both are plain data, for which zeros are valid.
    let (mut exited, mut usage): (libc::siginfo_t, libc::rusage) = unsafe { mem::zeroed() };
    // Its mark goes when it is reaped.
    let only_look = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: the call only writes to `exited`.
    unsafe { libc::waitid(libc::P_ALL, 0, &mut exited, only_look) };
    // SAFETY: `waitid` has set this member of the union, or left it zero.
    let pid = Pid::from_raw(unsafe { exited.si_pid() })?;
    let (mark, mut status) = (mark_of(pid), 0);
    // SAFETY: the call only writes to `status` and `usage`.
    unsafe { libc::wait4(pid.as_raw_pid(), &mut status, 0, &mut usage) };
    let time = |time: libc::timeval| Duration::new(time.tv_sec as _, time.tv_usec as u32 * 1000);
    Some((pid, mark, status, time(usage.ru_utime) + time(usage.ru_stime)))
}

fn cpu_time_with_children(pid: Pid) -> Option<Duration> {
    let (mut clock, mut own) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: the call only writes to `clock`.
    let has_clock = unsafe { libc::clock_getcpuclockid(pid.as_raw_pid(), &mut clock) } == 0;
    // SAFETY: the call only writes to `own`.
    let is_read = has_clock && unsafe { libc::clock_gettime(clock, &mut own) } == 0;
    let stat = fs::read(format!("/proc/{pid}/stat")).ok().filter(|_| is_read)?;
    let stat = String::from_utf8_lossy(&stat);
    // `cutime` and `cstime`, in hundredths of a second.
    let children = stat.rsplit_once(") ")?.1.split(' ').skip(13).take(2);
    let ticks: u64 = children.filter_map(|field| field.parse::<u64>().ok()).sum();
    Some(Duration::new(own.tv_sec as _, own.tv_nsec as _) + Duration::from_millis(10 * ticks))
}
