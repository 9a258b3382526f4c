//! A child's seccomp filter. No snippet can make a system call, so these children are the test's.

use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::ptr;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::confine::Confinement;

const SURVIVED: i32 = 42;

/// Runs `work` in a copy of this process, and gives its status as a shell would.
fn in_copy(work: impl FnOnce() -> i32) -> i32 {
    // SAFETY: the copy takes no lock but the allocator's, which `fork` leaves free.
    let Some(copy) = Pid::from_raw(unsafe { libc::fork() }) else {
        let code = catch_unwind(AssertUnwindSafe(work)).unwrap_or(1);
        // SAFETY: it ends the copy, without the test harness's clean-up.
        unsafe { libc::_exit(code) }
    };
    let (_, status) = waitpid(Some(copy), WaitOptions::empty()).unwrap().unwrap();
    let status = ExitStatus::from_raw(status.as_raw());
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap())
}

fn status_after(call: fn()) -> i32 {
    in_copy(|| {
        let confinement = Confinement::prepare().unwrap();
        in_copy(|| confinement.enter().map(|_| call()).map_or(1, |()| SURVIVED))
    })
}

fn map(access: ProtFlags) {
    // SAFETY: the kernel picks the address, so no other mapping is replaced.
    let _ = unsafe { mmap_anonymous(ptr::null_mut(), 4096, access, MapFlags::PRIVATE) };
}

#[test]
fn a_forbidden_call_kills_a_child() {
    let killed = 128 + libc::SIGSYS;
    assert_eq!(status_after(|| map(ProtFlags::WRITE)), SURVIVED);
    assert_eq!(status_after(|| map(ProtFlags::EXEC)), killed);
    assert_eq!(status_after(|| drop(std::fs::File::open("/"))), killed);
    assert_eq!(status_after(|| drop(std::os::unix::net::UnixStream::pair())), killed);
}
