//! Starting a program as a job, and telling how it ended.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{io, mem, ptr};

use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;
use warmfork_protocol::Ending;

use crate::boot::AGENT_DIR;
use crate::environment::Surroundings;
use crate::launch::{self, NOT_STARTED, Plan};
use crate::output::OutputPipes;
use crate::workload::{Job, Workload};

pub struct Process {
    pub pid: Pid,
    pub job: Job,
    pub pipes: OutputPipes,
    program: String,
    /// Says why, if it did not start. Read after the exit, since a frozen child cannot write.
    exec_error: Option<OwnedFd>,
}

/// The descriptors that a new process needs.
pub struct Plumbing {
    null: io::Result<File>,
    output: (OutputPipes, [OwnedFd; 2]),
    /// For why it did not start.
    error_pipe: (OwnedFd, OwnedFd),
}

impl Plumbing {
    pub fn new() -> io::Result<Self> {
        let error_pipe = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        Ok(Self { null: File::open("/dev/null"), output: OutputPipes::new()?, error_pipe })
    }
}

impl Process {
    /// Starts `argv`. Its input is `stdin`, or else empty, and `extra` are its descriptors from 3 on.
    pub fn spawn(
        argv: &[String],
        surroundings: &Surroundings,
        (stdin, extra): (Option<OwnedFd>, &[BorrowedFd<'_>]),
        workload: &mut Workload,
    ) -> io::Result<Self> {
        Self::start(argv, surroundings, (stdin, extra), false, workload)
    }

    /// Starts `argv` in a session that has this terminal, whose master the caller reads.
    pub fn spawn_on_terminal(
        argv: &[String],
        surroundings: &Surroundings,
        terminal: OwnedFd,
        workload: &mut Workload,
    ) -> io::Result<Self> {
        Self::start(argv, surroundings, (Some(terminal), &[]), true, workload)
    }

    fn start(
        argv: &[String],
        surroundings: &Surroundings,
        (stdin, extra): (Option<OwnedFd>, &[BorrowedFd<'_>]),
        is_terminal: bool,
        workload: &mut Workload,
    ) -> io::Result<Self> {
        let plan = Plan::new(argv, surroundings, is_terminal)?;
        Self::in_new_job(&argv[0], workload, |job, null, pipes, error_pipe| {
            let stdin = stdin.map_or_else(|| null.map(Into::into), Ok)?;
            let [stdout, stderr] = if is_terminal { [stdin.as_fd(); 2] } else { pipes };
            job.launch(plan.with(&[&[stdin.as_fd(), stdout, stderr], extra].concat(), error_pipe))
        })
    }

    /// Runs `work` in a copy of the agent, with its output's pipes. It gives the exit status.
    pub fn fork(
        name: &str,
        workload: &mut Workload,
        work: impl FnOnce([BorrowedFd<'_>; 2]) -> io::Result<i32>,
    ) -> io::Result<Self> {
        Self::in_new_job(name, workload, |job, _, pipes, error_pipe| {
            if let Some(pid) = job.fork()? {
                return Ok(pid);
            }
            let status = work(pipes).unwrap_or_else(|error| {
                launch::report(error_pipe, &error.to_string(), 0);
                NOT_STARTED
            });
            // SAFETY: `_exit` runs nothing of the agent's, whose copy this process is.
            unsafe { libc::_exit(status) }
        })
    }

    /// `start` is given an empty input, the pipes for its output, and one for why it did not start.
    fn in_new_job(
        name: &str,
        workload: &mut Workload,
        start: impl FnOnce(
            &mut Job,
            io::Result<File>,
            [BorrowedFd<'_>; 2],
            BorrowedFd<'_>,
        ) -> io::Result<Pid>,
    ) -> io::Result<Self> {
        let Plumbing { null, output: (pipes, writers), error_pipe: (exec_error, error_writer) } =
            workload.new_plumbing()?;
        let mut job = workload.new_job()?;
        match start(&mut job, null, writers.each_ref().map(AsFd::as_fd), error_writer.as_fd()) {
            Ok(pid) => {
                Ok(Self { pid, job, pipes, program: name.into(), exec_error: Some(exec_error) })
            }
            Err(error) => {
                workload.retire(job);
                Err(error)
            }
        }
    }

    /// One that another process has started for us.
    pub fn adopt(pid: Pid, job: Job, pipes: OutputPipes) -> Self {
        Self { pid, job, pipes, program: String::new(), exec_error: None }
    }

    /// Kills all that it started, and returns the pipes that it leaves.
    pub fn end(self, workload: &mut Workload) -> OutputPipes {
        self.job.kill();
        workload.retire(self.job);
        self.pipes
    }

    pub fn ending(&self, status: ExitStatus) -> Ending {
        if let Some(reason) = self.exec_error.as_ref().and_then(launch::read_report) {
            return not_started(&self.program, &reason);
        }
        match plain_ending(status) {
            Ending::Exited(0) => Ending::Exited(0),
            // A shell passes on its killed child's fate as a plain status.
            _ if self.job.ran_out_of_memory() => Ending::OutOfMemory,
            ending => ending,
        }
    }
}

pub fn plain_ending(status: ExitStatus) -> Ending {
    let signaled = Ending::Signaled(status.signal().unwrap_or(0));
    status.code().map_or(signaled, Ending::Exited)
}

pub fn not_started(program: &str, error: &impl std::fmt::Display) -> Ending {
    Ending::NotStarted(cannot_run(program, error))
}

pub fn cannot_run(program: &str, error: &impl std::fmt::Display) -> String {
    let name: String = program.chars().take(256).collect();
    format!("cannot run {name:?}: {error}")
}

/// A descriptor that is readable when a child has exited.
pub fn watch_exits() -> io::Result<OwnedFd> {
    let signals = signal_set(&[libc::SIGCHLD]);
    change_signal_mask(libc::SIG_BLOCK, &signals);
    // SAFETY: the call only reads the set.
    match unsafe { libc::signalfd(-1, &signals, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor) }),
    }
}

pub fn signal_set(signals: &[libc::c_int]) -> libc::sigset_t {
    // SAFETY: it is plain data, and on Linux zeros are the empty set.
    let mut set = unsafe { mem::zeroed() };
    for &signal in signals {
        // SAFETY: the call only writes to `set`, and checks the signal's number.
        unsafe { libc::sigaddset(&mut set, signal) };
    }
    set
}

pub fn change_signal_mask(how: libc::c_int, signals: &libc::sigset_t) {
    // SAFETY: the call only reads the set, and may be given no place for the old one.
    unsafe { libc::sigprocmask(how, signals, ptr::null_mut()) };
}

/// Puts the agent ahead of any busy user code, without handing that on to its children.
pub fn take_priority() -> io::Result<()> {
    set_real_time(false)?;
    Ok(rustix::process::setpriority_process(None, -20)?)
}

pub fn set_real_time(real_time: bool) -> io::Result<()> {
    let policy = if real_time { libc::SCHED_FIFO } else { libc::SCHED_OTHER };
    let parameters = libc::sched_param { sched_priority: real_time.into() };
    // SAFETY: the parameter block outlives the call.
    match unsafe { libc::sched_setscheduler(0, policy | libc::SCHED_RESET_ON_FORK, &parameters) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// In a copy of the agent that runs no program: keeps these as descriptors 0 and up, and no others.
pub fn keep_only<const N: usize>(kept: [BorrowedFd<'_>; N]) -> io::Result<[OwnedFd; N]> {
    launch::renumber(&kept.map(|it| it.as_raw_fd()))?;
    let first = N as libc::c_int;
    // SAFETY: the descriptors' owners belong to a copy of the agent that never runs again.
    if unsafe { libc::syscall(libc::SYS_close_range, first, libc::c_uint::MAX, 0) } != 0 {
        // Kernels before 5.9 have no such call.
        // SAFETY: it takes no argument, and cannot fail.
        for number in first..unsafe { libc::getdtablesize() } {
            // SAFETY: its owner, if it has one, never runs again.
            unsafe { libc::close(number) };
        }
    }
    // SAFETY: `renumber` opened each of these, and any earlier owner never runs again.
    Ok(std::array::from_fn(|number| unsafe { OwnedFd::from_raw_fd(number as _) }))
}

/// A file that holds `bytes`, to be a program's input.
pub fn input_file(bytes: &[u8]) -> io::Result<OwnedFd> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(AGENT_DIR, flags, Mode::from_raw_mode(0o644))?);
    file.write_all_at(bytes, 0).map(|()| file.into())
}
