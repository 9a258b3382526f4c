//! A control channel on the async runtime.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use warmfork_control::Channel;

#[derive(Debug)]
pub(crate) struct AsyncChannel(AsyncFd<Channel>);

impl AsyncChannel {
    /// Our end, and a blocking end for another process.
    pub fn pair() -> io::Result<(Self, Channel)> {
        let (near, far) = Channel::pair()?;
        rustix::io::ioctl_fionbio(&near, true)?;
        // SAFETY: a `Channel` owns its descriptor, and never replaces it.
        Ok((Self(unsafe { AsyncFd::register(near) }?), far))
    }

    pub async fn send<T: Serialize>(
        &self,
        message: &T,
        files: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        self.0.async_io(Interest::WRITABLE, |channel| channel.send(message, files)).await
    }

    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
        self.0.async_io(Interest::READABLE, Channel::receive).await
    }

    /// Tells the other end that nothing more will come.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(self.0.get_ref(), rustix::net::Shutdown::Write);
    }
}
