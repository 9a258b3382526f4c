//! Memory whose pages another process supplies or watches, through userfaultfd.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{
    UFFD_API, UFFD_FEATURE_WP_ASYNC, UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_MISSING,
    UFFDIO_REGISTER_MODE_WP, USERFAULTFD_IOC, uffdio_api, uffdio_range, uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER};
use warmfork_control::servers::Region;

use crate::error::{During, Result};
use crate::memory::{self, Memory, Span};

const USERFAULTFD_IOC_NEW: libc::Ioctl = (USERFAULTFD_IOC as libc::Ioctl) << 8;

/// From now on, a touch of a missing page waits for whoever reads the descriptor.
pub fn register(memory: &Memory, device: Option<File>) -> Result<OwnedFd> {
    let faults = create(device, 0).during("making a userfaultfd")?;
    attach(memory, faults, 0, UFFDIO_REGISTER_MODE_MISSING)
}

/// While the descriptor is open, a fault maps no page but its own. It protects none, so nothing
/// ever waits for it. Any user may do this, from Linux 6.7.
pub fn stop_faulting_around(memory: &Memory) -> Result<OwnedFd> {
    let faults = create(None, UFFD_USER_MODE_ONLY).during("making a userfaultfd")?;
    attach(memory, faults, UFFD_FEATURE_WP_ASYNC, UFFDIO_REGISTER_MODE_WP)
}

pub fn regions(memory: &Memory) -> Vec<Region> {
    let region = |Span { offset, pointer, length }| Region {
        address: pointer as u64,
        offset,
        size: length as u64,
    };
    memory::spans(memory, 0..u64::MAX).map(region).collect()
}

fn attach(memory: &Memory, faults: OwnedFd, features: u32, mode: u32) -> Result<OwnedFd> {
    let mut api = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
    // SAFETY: this request reads and writes one `uffdio_api`.
    check(unsafe { libc::ioctl(faults.as_raw_fd(), UFFDIO_API.into(), &mut api) })
        .during("UFFDIO_API")?;
    for Region { address, size, .. } in regions(memory) {
        let range = uffdio_range { start: address, len: size };
        let mut request = uffdio_register { range, mode: mode.into(), ioctls: 0 };
        // SAFETY: this request reads and writes one `uffdio_register`, whose range is guest memory.
        check(unsafe { libc::ioctl(faults.as_raw_fd(), UFFDIO_REGISTER.into(), &mut request) })
            .during("UFFDIO_REGISTER")?;
    }
    Ok(faults)
}

fn create(device: Option<File>, flags: u32) -> io::Result<OwnedFd> {
    let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | flags as libc::c_int;
    let descriptor = match device {
        // SAFETY: this request takes only flags.
        Some(device) => unsafe { libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW, flags) },
        // SAFETY: this call takes only flags.
        None => unsafe { libc::syscall(libc::SYS_userfaultfd, flags) as libc::c_int },
    };
    check(descriptor)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
