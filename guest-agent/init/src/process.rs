//! Starting a program as a job, and telling how it ended.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{io, mem, ptr};

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;
use warmfork_protocol::Ending;

use crate::output::OutputPipes;
use crate::workload::{Job, Workload};

const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Above any number that a child's descriptors are moved to.
const SPARE_DESCRIPTOR: libc::c_int = 10;

pub struct Process {
    pub pid: Pid,
    pub job: Job,
    pub pipes: OutputPipes,
    program: String,
    /// Holds an `errno` if `execve` failed. Read after the exit, since a frozen child cannot write.
    exec_error: Option<OwnedFd>,
}

impl Process {
    /// Starts `argv` as root in `/`, with `extra` as its descriptors from 3 on.
    pub fn spawn(
        argv: &[String],
        sandbox_id: &str,
        extra: &[BorrowedFd<'_>],
        workload: &mut Workload,
    ) -> io::Result<Self> {
        let program = argv.first().ok_or(io::ErrorKind::InvalidInput)?;
        let path = CString::new(find_program(program).ok_or(rustix::io::Errno::NOENT)?)?;
        let arguments = CStrings::new(argv.iter().cloned())?;
        let environment = CStrings::new(environment(sandbox_id))?;
        let stdin = File::open("/dev/null")?;
        let (pipes, [stdout, stderr]) = OutputPipes::new()?;
        let (exec_error, error_writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let descriptors = [&[stdin.as_fd(), stdout.as_fd(), stderr.as_fd()], extra].concat();

        let mut job = workload.new_job()?;
        match job.fork() {
            Ok(Some(pid)) => {
                Ok(Self { pid, job, pipes, program: program.clone(), exec_error: Some(exec_error) })
            }
            Ok(None) => {
                let error = become_program(&path, &arguments, &environment, &descriptors);
                let errno = error.raw_os_error().unwrap_or(libc::EINVAL);
                let _ = rustix::io::write(&error_writer, &errno.to_ne_bytes());
                // SAFETY: `_exit` runs nothing of the agent's, whose copy this process is.
                unsafe { libc::_exit(127) }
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

    pub fn ending(&self, status: ExitStatus) -> Ending {
        let mut errno = [0; 4];
        if self.exec_error.iter().any(|pipe| rustix::io::read(pipe, &mut errno) == Ok(4)) {
            let error = io::Error::from_raw_os_error(i32::from_ne_bytes(errno));
            return not_started(&self.program, &error);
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

pub fn not_started(program: &str, error: &io::Error) -> Ending {
    let name: String = program.chars().take(256).collect();
    Ending::NotStarted(format!("cannot run {name:?}: {error}"))
}

pub fn find_program(name: &str) -> Option<String> {
    if name.contains('/') {
        return Some(name.to_owned());
    }
    SEARCH_PATH.split(':').map(|directory| format!("{directory}/{name}")).find(|path| {
        std::fs::metadata(path)
            .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    })
}

/// A descriptor that is readable when a child has exited.
pub fn watch_exits() -> io::Result<OwnedFd> {
    // SAFETY: the set is initialised before use, and `signalfd` returns a descriptor of our own.
    unsafe {
        let mut signals: libc::sigset_t = mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_BLOCK, &signals, ptr::null_mut());
        match libc::signalfd(-1, &signals, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor)),
        }
    }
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

pub fn environment(sandbox_id: &str) -> [String; 5] {
    [
        format!("PATH={SEARCH_PATH}"),
        "HOME=/root".into(),
        "LANG=C.UTF-8".into(),
        format!("HOSTNAME={sandbox_id}"),
        format!("WARMFORK_SANDBOX_ID={sandbox_id}"),
    ]
}

fn become_program(
    path: &CString,
    arguments: &CStrings,
    environment: &CStrings,
    descriptors: &[BorrowedFd<'_>],
) -> io::Error {
    // SAFETY: all pointers are to live, NUL-terminated data, and the descriptors that `dup2`
    // replaces belong to a copy of the agent that never runs again.
    unsafe {
        let mut no_signals: libc::sigset_t = mem::zeroed();
        libc::sigemptyset(&mut no_signals);
        libc::sigprocmask(libc::SIG_SETMASK, &no_signals, ptr::null_mut());
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::setsid();
        let spares: Vec<_> = descriptors
            .iter()
            .map(|source| libc::fcntl(source.as_raw_fd(), libc::F_DUPFD_CLOEXEC, SPARE_DESCRIPTOR))
            .collect();
        if (0..).zip(spares).all(|(target, spare)| libc::dup2(spare, target) != -1) {
            libc::execve(path.as_ptr(), arguments.pointers.as_ptr(), environment.pointers.as_ptr());
        }
    }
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
