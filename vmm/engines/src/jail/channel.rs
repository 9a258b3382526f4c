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
        Ok((Self::new(near)?, far))
    }

    pub fn new(channel: Channel) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&channel, true)?;
        // SAFETY: a `Channel` owns its descriptor, and never replaces it.
        Ok(Self(unsafe { AsyncFd::register(channel) }?))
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

    /// For where nothing can be awaited. It fails if the channel is full.
    pub fn send_now<T: Serialize>(&self, message: &T, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.0.get_ref().send(message, files)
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

    /// Skips the answers that an earlier controller left unread.
    pub(crate) async fn catch_up<T: Serialize + Sync>(
        &self,
        mark: fn(String) -> T,
    ) -> Result<(), Error> {
        let action = "catching up with a process";
        // Nor is it the mark of a controller that ended while it did this.
        let text = format!("{:?}", rustix::time::clock_gettime(rustix::time::ClockId::Boottime));
        self.channel.send(&mark(text.clone()), &[]).await.during(action)?;
        loop {
            let received = self.channel.receive::<Result<(), String>>().await.during(action)?;
            let (answer, _) = received.ok_or(io::ErrorKind::UnexpectedEof).during(action)?;
            if answer.is_err_and(|reason| reason == text) {
                return Ok(());
            }
        }
    }
}

impl AsFd for Caller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl AsFd for AsyncChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
