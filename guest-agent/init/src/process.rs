//! Starting a program as a job, and telling how it ended.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{io, mem, ptr};

use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Pid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use warmfork_protocol::Ending;

use crate::boot::AGENT_DIR;
use crate::environment::Surroundings;
use crate::output::OutputPipes;
use crate::workload::{Job, Workload};

/// Above any number that a child's descriptors are moved to.
const SPARE_DESCRIPTOR: libc::c_int = 10;

pub struct Process {
    pub pid: Pid,
    pub job: Job,
    pub pipes: OutputPipes,
    program: String,
    /// Says why, if it did not start. Read after the exit, since a frozen child cannot write.
    exec_error: Option<OwnedFd>,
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
        let program = argv.first().ok_or(io::ErrorKind::InvalidInput)?;
        let path = surroundings.find_program(program).ok_or(rustix::io::Errno::NOENT)?;
        let (path, arguments) = (CString::new(path)?, CStrings::new(argv.iter().cloned())?);
        let variables = surroundings.variables.iter().map(|(name, text)| format!("{name}={text}"));
        let variables = CStrings::new(variables)?;
        let stdin = stdin.map_or_else(|| File::open("/dev/null").map(Into::into), Ok)?;
        Self::fork(program, workload, |pipes| {
            let [stdout, stderr] = if is_terminal { [stdin.as_fd(); 2] } else { pipes };
            rustix::process::setsid()?;
            if is_terminal {
                rustix::process::ioctl_tiocsctty(&stdin)?;
            }
            enter(surroundings, &[stdout, stderr])?;
            let descriptors = [&[stdin.as_fd(), stdout, stderr], extra].concat();
            Err(become_program(&path, &arguments, &variables, &descriptors))
        })
    }

    /// Runs `work` in a copy of the agent, with its output's pipes. It gives the exit status.
    pub fn fork(
        name: &str,
        workload: &mut Workload,
        work: impl FnOnce([BorrowedFd<'_>; 2]) -> io::Result<i32>,
    ) -> io::Result<Self> {
        let (pipes, writers) = OutputPipes::new()?;
        let (exec_error, error_writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let mut job = workload.new_job()?;
        match job.fork() {
            Ok(Some(pid)) => {
                Ok(Self { pid, job, pipes, program: name.into(), exec_error: Some(exec_error) })
            }
            Ok(None) => {
                let status = work(writers.each_ref().map(AsFd::as_fd)).unwrap_or_else(|error| {
                    let _ = rustix::io::write(&error_writer, error.to_string().as_bytes());
                    127
                });
                // SAFETY: `_exit` runs nothing of the agent's, whose copy this process is.
                unsafe { libc::_exit(status) }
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
        let mut reason = [0; 512];
        let read = self.exec_error.as_ref().map(|pipe| rustix::io::read(pipe, &mut reason));
        if let Some(Ok(length @ 1..)) = read {
            return not_started(&self.program, &String::from_utf8_lossy(&reason[..length]));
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

fn signal_set(signals: &[libc::c_int]) -> libc::sigset_t {
    // SAFETY: it is plain data, and on Linux zeros are the empty set.
    let mut set = unsafe { mem::zeroed() };
    for &signal in signals {
        // SAFETY: the call only writes to `set`, and checks the signal's number.
        unsafe { libc::sigaddset(&mut set, signal) };
    }
    set
}

fn change_signal_mask(how: libc::c_int, signals: &libc::sigset_t) {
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

/// Becomes the user, in the working directory.
pub fn enter(surroundings: &Surroundings, output: &[BorrowedFd<'_>]) -> io::Result<()> {
    if let Some(user) = &surroundings.user {
        let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
        // Or it could not open `/dev/stdout`.
        output.iter().try_for_each(|pipe| rustix::fs::fchown(pipe, Some(uid), Some(gid)))?;
        set_thread_groups(&user.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        set_thread_res_gid(gid, gid, gid)?;
        set_thread_res_uid(uid, uid, uid)?;
    }
    let workdir = &surroundings.workdir;
    std::env::set_current_dir(workdir)
        .map_err(|error| io::Error::other(format!("cannot enter {workdir}: {error}")))
}

/// In a copy of the agent that runs no program: keeps these as descriptors 0 and up, and no others.
pub fn keep_only<const N: usize>(kept: [BorrowedFd<'_>; N]) -> io::Result<[OwnedFd; N]> {
    renumber(&kept)?;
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

fn renumber(descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let spare = |source| rustix::io::fcntl_dupfd_cloexec(source, SPARE_DESCRIPTOR);
    let spares = descriptors.iter().map(spare).collect::<Result<Vec<_>, _>>()?;
    for (target, spare) in (0..).zip(&spares) {
        // SAFETY: what `dup2` replaces belongs to a copy of the agent that never runs again.
        if unsafe { libc::dup2(spare.as_raw_fd(), target) } == -1 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// A file that holds `bytes`, to be a program's input.
pub fn input_file(bytes: &[u8]) -> io::Result<OwnedFd> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(AGENT_DIR, flags, Mode::from_raw_mode(0o644))?);
    file.write_all_at(bytes, 0).map(|()| file.into())
}

fn become_program(
    path: &CString,
    arguments: &CStrings,
    environment: &CStrings,
    descriptors: &[BorrowedFd<'_>],
) -> io::Error {
    if let Err(error) = renumber(descriptors) {
        return error;
    }
    change_signal_mask(libc::SIG_SETMASK, &signal_set(&[]));
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    // SAFETY: all pointers are to live, NUL-terminated data.
    unsafe {
        libc::execve(path.as_ptr(), arguments.pointers.as_ptr(), environment.pointers.as_ptr())
    };
    io::Error::last_os_error()
}

/// A NULL-terminated array of C strings.
struct CStrings {
    pointers: Vec<*const libc::c_char>,
    _strings: Vec<CString>,
}

impl CStrings {
    fn new(texts: impl IntoIterator<Item = String>) -> io::Result<Self> {
        let strings = texts.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers = strings.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect();
        Ok(Self { pointers, _strings: strings })
    }
}
