//! The host's hold on one worker process.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::process::{Signal, pidfd_send_signal};
use warmfork_monty_wire::STDOUT_HEADER_BYTES;

/// Dropping it kills the process.
pub struct Child {
    pid: i32,
    pidfd: OwnedFd,
    stdout: File,
}

impl Child {
    pub fn new(pid: i32, pidfd: OwnedFd, stdout: OwnedFd) -> Self {
        Self { pid, pidfd, stdout: stdout.into() }
    }

    /// Zero once the process has gone.
    pub fn cpu_time(&self) -> Duration {
        let mut clock = 0;
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call only writes to `clock`.
        if unsafe { libc::clock_getcpuclockid(self.pid, &mut clock) } == 0 {
            // SAFETY: the call only writes to `time`.
            unsafe { libc::clock_gettime(clock, &mut time) };
        }
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    /// What it has printed, up to `limit`, and whether it printed more.
    pub fn printed(&self, limit: usize) -> (Vec<u8>, bool) {
        let mut header = [0; STDOUT_HEADER_BYTES];
        // The file is empty if the child ended before it began its job.
        let _ = self.stdout.read_exact_at(&mut header, 0);
        let count = u64::from_ne_bytes(header);
        let mut bytes = vec![0; count.min(limit as u64) as usize];
        if self.stdout.read_exact_at(&mut bytes, STDOUT_HEADER_BYTES as u64).is_err() {
            bytes.clear();
        }
        (bytes, count > limit as u64)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }
}
