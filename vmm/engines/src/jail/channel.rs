//! A control channel on the async runtime.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Mutex;
use warmfork_control::Channel;

use crate::error::{During, Error};

#[derive(Debug)]
pub struct AsyncChannel(AsyncFd<Channel>);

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

/// Our end of a channel whose other end answers each message, in order.
#[derive(Debug)]
pub struct Caller {
    channel: AsyncChannel,
    /// More than one after a caller gave up waiting.
    unanswered: Mutex<usize>,
}

impl Caller {
    pub fn new(channel: AsyncChannel) -> Self {
        Self { channel, unanswered: Mutex::new(0) }
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        action: &'static str,
        message: &(impl Serialize + Sync),
        files: &[BorrowedFd<'_>],
    ) -> Result<(T, Vec<OwnedFd>), Error> {
        let mut unanswered = self.unanswered.lock().await;
        self.channel.send(message, files).await.during(action)?;
        *unanswered += 1;
        loop {
            let received = self.channel.receive::<Result<T, String>>().await.during(action)?;
            let (answer, files) = received.ok_or(io::ErrorKind::UnexpectedEof).during(action)?;
            *unanswered -= 1;
            if *unanswered == 0 {
                return Ok((answer.map_err(|reason| Error::Refused { action, reason })?, files));
            }
        }
    }
}

impl AsFd for AsyncChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
