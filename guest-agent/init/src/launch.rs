//! What a new process does to become a program.
//!
//! In a VM it shares the agent's memory until then, as a copy would touch hundreds of pages. The
//! agent does not wait for it, since it may be frozen. So it only reads its [`Plan`]: it allocates
//! nothing, and makes no call of libc's that could set `errno`.

use std::convert::Infallible;
use std::ffi::{CStr, CString};
use std::io::{self, IoSlice};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::environment::Surroundings;
use crate::process::{change_signal_mask, signal_set};

pub const NOT_STARTED: i32 = 127;
/// Above any number that a child's descriptors are moved to.
const SPARE_DESCRIPTOR: RawFd = 10;

pub struct Plan {
    path: CString,
    arguments: CStrings,
    variables: CStrings,
    entrance: Entrance,
    is_terminal: bool,
    /// What become its descriptors from 0 on. They must be open when it is started.
    descriptors: Vec<RawFd>,
    error_pipe: RawFd,
}

/// A user to become, and a working directory.
pub struct Entrance {
    user: Option<(Uid, Gid, Vec<Gid>)>,
    workdir: CString,
    cannot_enter: String,
}

/// An error, and the words that go before it.
pub struct Failure<'a>(&'a str, Errno);

impl Plan {
    pub fn new(
        argv: &[String],
        surroundings: &Surroundings,
        is_terminal: bool,
    ) -> io::Result<Self> {
        let program = argv.first().ok_or(io::ErrorKind::InvalidInput)?;
        let variables = surroundings.variables.iter().map(|(name, text)| format!("{name}={text}"));
        Ok(Self {
            path: CString::new(surroundings.find_program(program).ok_or(Errno::NOENT)?)?,
            arguments: CStrings::new(argv.iter().cloned())?,
            variables: CStrings::new(variables)?,
            entrance: Entrance::new(surroundings)?,
            is_terminal,
            descriptors: Vec::new(),
            error_pipe: -1,
        })
    }

    pub fn with(self, descriptors: &[BorrowedFd<'_>], error_pipe: BorrowedFd<'_>) -> Self {
        let descriptors = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        Self { descriptors, error_pipe: error_pipe.as_raw_fd(), ..self }
    }

    pub fn carry_out(&self) -> ! {
        let Err(Failure(words, errno)) = self.become_program();
        report(borrow(self.error_pipe), words, errno.raw_os_error());
        // SAFETY: `_exit` runs nothing of the agent's.
        unsafe { libc::_exit(NOT_STARTED) }
    }

    fn become_program(&self) -> Result<Infallible, Failure<'_>> {
        rustix::process::setsid()?;
        if self.is_terminal {
            rustix::process::ioctl_tiocsctty(borrow(self.descriptors[0]))?;
        }
        self.entrance.enter(&[1, 2].map(|index| borrow(self.descriptors[index])))?;
        renumber(&self.descriptors)?;
        change_signal_mask(libc::SIG_SETMASK, &signal_set(&[]));
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        Err(execute(&self.path, &self.arguments, &self.variables).into())
    }
}

impl Entrance {
    pub fn new(Surroundings { user, workdir, .. }: &Surroundings) -> io::Result<Self> {
        let user = user.as_ref().map(|user| {
            let groups = user.groups.iter().copied().map(Gid::from_raw).collect();
            (Uid::from_raw(user.uid), Gid::from_raw(user.gid), groups)
        });
        let cannot_enter = format!("cannot enter {workdir}: ");
        Ok(Self { user, workdir: CString::new(workdir.as_str())?, cannot_enter })
    }

    pub fn enter(&self, output: &[BorrowedFd<'_>]) -> Result<(), Failure<'_>> {
        if let &Some((uid, gid, ref groups)) = &self.user {
            // Or it could not open `/dev/stdout`.
            output.iter().try_for_each(|pipe| rustix::fs::fchown(pipe, Some(uid), Some(gid)))?;
            set_thread_groups(groups)?;
            set_thread_res_gid(gid, gid, gid)?;
            set_thread_res_uid(uid, uid, uid)?;
        }
        rustix::process::chdir(&*self.workdir).map_err(|errno| Failure(&self.cannot_enter, errno))
    }
}

impl From<Errno> for Failure<'_> {
    fn from(errno: Errno) -> Self {
        Self("", errno)
    }
}

impl From<Failure<'_>> for io::Error {
    fn from(Failure(words, errno): Failure<'_>) -> Self {
        if words.is_empty() { errno.into() } else { Self::other(format!("{words}{errno}")) }
    }
}

/// Says why a process did not start: `words`, and then `errno` unless that is 0.
pub fn report(pipe: BorrowedFd<'_>, words: &str, errno: i32) {
    let _ = rustix::io::writev(pipe, &[&errno.to_le_bytes(), words.as_bytes()].map(IoSlice::new));
}

pub fn read_report(pipe: &OwnedFd) -> Option<String> {
    let mut bytes = [0; 512];
    let length = rustix::io::read(pipe, &mut bytes).ok()?;
    let (errno, words) = bytes[..length].split_first_chunk()?;
    let words = String::from_utf8_lossy(words);
    Some(match i32::from_le_bytes(*errno) {
        0 => words.into(),
        errno => format!("{words}{}", io::Error::from_raw_os_error(errno)),
    })
}

/// In a process that the agent has started: makes these its descriptors 0 and up.
pub fn renumber(descriptors: &[RawFd]) -> Result<(), Errno> {
    let Some((&last, others)) = descriptors.split_last() else { return Ok(()) };
    let spare = rustix::io::fcntl_dupfd_cloexec(borrow(last), SPARE_DESCRIPTOR)?;
    renumber(others)?;
    // SAFETY: what it replaces is this process's copy of a descriptor, which it never uses again.
    let mut target = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(others.len() as RawFd) });
    rustix::io::dup2(spare, &mut target)
}

fn borrow(descriptor: RawFd) -> BorrowedFd<'static> {
    // SAFETY: a new process has its own copies of the descriptors, and closes none that it needs.
    unsafe { BorrowedFd::borrow_raw(descriptor) }
}

#[cfg(target_arch = "x86_64")]
fn execute(path: &CStr, arguments: &CStrings, variables: &CStrings) -> Errno {
    let result: libc::c_long;
    // SAFETY: all pointers are to live, NUL-terminated data, and the call only reads it.
    unsafe {
        std::arch::asm!(
            "syscall",
            inlateout("rax") libc::SYS_execve => result,
            in("rdi") path.as_ptr(),
            in("rsi") arguments.pointers.as_ptr(),
            in("rdx") variables.pointers.as_ptr(),
            out("rcx") _,
            out("r11") _,
        );
    }
    Errno::from_raw_os_error(-result as i32)
}

/// No process shares the agent's memory here.
#[cfg(not(target_arch = "x86_64"))]
fn execute(path: &CStr, arguments: &CStrings, variables: &CStrings) -> Errno {
    // SAFETY: all pointers are to live, NUL-terminated data.
    unsafe {
        libc::execve(path.as_ptr(), arguments.pointers.as_ptr(), variables.pointers.as_ptr())
    };
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::INVAL)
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
