//! A timer by which the kernel kills this process.

use std::time::Duration;
use std::{io, mem, ptr};

pub struct KillTimer(libc::timer_t);

impl KillTimer {
    pub fn new() -> io::Result<Self> {
        // SAFETY: all zeroes is a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { mem::zeroed() };
        event.sigev_notify = libc::SIGEV_SIGNAL;
        event.sigev_signo = libc::SIGKILL;
        let mut timer = ptr::null_mut();
        // SAFETY: both pointers are to locals that outlive the call.
        match unsafe { libc::timer_create(libc::CLOCK_BOOTTIME, &mut event, &mut timer) } {
            0 => Ok(Self(timer)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub fn fire_at(&self, boot_time: Duration) -> io::Result<()> {
        self.set(libc::TIMER_ABSTIME, boot_time)
    }

    pub fn fire_after(&self, delay: Duration) -> io::Result<()> {
        self.set(0, delay)
    }

    fn set(&self, flags: i32, time: Duration) -> io::Result<()> {
        let setting = libc::itimerspec {
            it_interval: libc::timespec { tv_sec: 0, tv_nsec: 0 },
            it_value: libc::timespec {
                tv_sec: time.as_secs().min(i32::MAX as u64) as _,
                // A time of zero would disarm it.
                tv_nsec: time.subsec_nanos().max(1) as _,
            },
        };
        // SAFETY: the timer is never deleted, and `setting` outlives the call.
        match unsafe { libc::timer_settime(self.0, flags, &setting, ptr::null_mut()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
