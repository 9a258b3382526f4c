//! Memory whose pages another process supplies, through userfaultfd.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{
    UFFD_API, UFFDIO_REGISTER_MODE_MISSING, USERFAULTFD_IOC, uffdio_api, uffdio_range,
    uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER};
use warmfork_control::servers::Region;

use crate::error::{During, Result};
use crate::memory::{self, Memory};

const USERFAULTFD_IOC_NEW: libc::Ioctl = (USERFAULTFD_IOC as libc::Ioctl) << 8;

/// From now on, a touch of a missing page waits for whoever reads the descriptor.
pub fn register(memory: &Memory, device: Option<File>) -> Result<(Vec<Region>, OwnedFd)> {
    let faults = create(device).during("making a userfaultfd")?;
    let mut api = uffdio_api { api: UFFD_API.into(), features: 0, ioctls: 0 };
    // SAFETY: this request reads and writes one `uffdio_api`.
    check(unsafe { libc::ioctl(faults.as_raw_fd(), UFFDIO_API.into(), &mut api) })
        .during("UFFDIO_API")?;
    let mut regions = Vec::new();
    for span in memory::spans(memory, 0..u64::MAX) {
        let (address, size) = (span.pointer as u64, span.length as u64);
        let (range, mode) =
            (uffdio_range { start: address, len: size }, UFFDIO_REGISTER_MODE_MISSING);
        let mut request = uffdio_register { range, mode: mode.into(), ioctls: 0 };
        // SAFETY: this request reads and writes one `uffdio_register`, whose range is guest memory.
        check(unsafe { libc::ioctl(faults.as_raw_fd(), UFFDIO_REGISTER.into(), &mut request) })
            .during("UFFDIO_REGISTER")?;
        regions.push(Region { address, offset: span.offset, size });
    }
    Ok((regions, faults))
}

fn create(device: Option<File>) -> io::Result<OwnedFd> {
    let flags = libc::O_CLOEXEC | libc::O_NONBLOCK;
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
