use std::sync::Barrier;
use std::{ptr, thread};

use anyhow::bail;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{DumpableBehavior, Pid, WaitOptions, set_dumpable_behavior, waitpid};

use super::*;

const SURVIVED: i32 = 42;

/// Whether the filter kills a server that makes `call`, on a thread that is older than the filter,
/// as a FUSE session's is.
fn is_fatal(ioctls: &[u32], call: fn()) -> bool {
    let serve = |_| {
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let step = Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(|| {
                step.wait();
                step.wait();
                call();
                exit(SURVIVED)
            });
            step.wait();
            install_filter(ioctls).unwrap_or_else(|_| exit(1));
            step.wait();
        });
        bail!("the thread did not end the process")
    };
    // SAFETY: the copy takes no lock but the C library's, which `fork` leaves free.
    let Some(server) = Pid::from_raw(unsafe { libc::fork() }) else {
        become_server(c"warmfork-test", Vec::new(), serve)
    };
    let (_, status) = waitpid(Some(server), WaitOptions::empty()).unwrap().unwrap();
    let is_killed = status.terminating_signal() == Some(libc::SIGSYS);
    assert!(is_killed || status.exit_status() == Some(SURVIVED), "{status:?}");
    is_killed
}

#[test]
fn a_forbidden_call_kills_a_server() {
    fn map<const ACCESS: u32>() {
        let access = ProtFlags::from_bits_retain(ACCESS);
        // SAFETY: the kernel picks the address, so no other mapping is replaced.
        let _ = unsafe { mmap_anonymous(ptr::null_mut(), 4096, access, MapFlags::PRIVATE) };
    }
    assert!(!is_fatal(&[], map::<{ ProtFlags::WRITE.bits() }>));
    assert!(is_fatal(&[], map::<{ ProtFlags::EXEC.bits() }>));
    assert!(is_fatal(&[], || drop(std::fs::File::open("/"))));

    let ask = || _ = rustix::io::ioctl_fionread(rustix::stdio::stderr());
    assert!(!is_fatal(&[libc::FIONREAD as u32], ask));
    assert!(is_fatal(&[linux_raw_sys::ioctl::UFFDIO_COPY], ask));
    assert!(is_fatal(&[], ask));
}
