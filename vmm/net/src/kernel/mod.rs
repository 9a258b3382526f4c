//! Namespaces, taps and routes.

mod namespace;
mod netlink;
mod publish;
mod routes;
mod tap;
mod visit;

pub(crate) use namespace::{Namespace, join};
pub(crate) use publish::Publication;
pub use publish::{unpublish, unpublish_abandoned};
pub(crate) use routes::{ensure_remote, overlaps};
pub(crate) use tap::Tap;

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use crate::{Error, Result};

/// Setting up a namespace waits for locks in the kernel.
pub(crate) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::during("setting up a network"))?
}

/// The ioctls that lead from a descriptor to a namespace.
#[derive(Clone, Copy)]
enum NamespaceOf {
    Socket = 0x894c,
    /// The user namespace that owns another.
    Namespace = 0xb701,
}

impl NamespaceOf {
    fn open(self, fd: impl AsFd) -> io::Result<OwnedFd> {
        // SAFETY: neither request takes an argument.
        match unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), self as _) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: both return a new descriptor.
            fd => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        }
    }
}

fn is_same_file(one: &rustix::fs::Stat, other: &rustix::fs::Stat) -> bool {
    (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino)
}
