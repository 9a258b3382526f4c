//! The end of what a jailed process has written to a pipe.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

const KEPT_BYTES: usize = 16 << 10;
const READ_BYTES: usize = 4 << 10;
/// A guest that floods its console is read at about this rate, and costs the controller no more.
const BYTES_PER_SECOND: usize = 256 << 10;

#[derive(Debug, Clone)]
pub(crate) struct Transcript(watch::Receiver<Vec<u8>>);

impl Transcript {
    pub fn contains(&self, text: &str) -> bool {
        contains(&self.0.borrow(), text)
    }

    pub fn last_lines(&self, count: usize) -> String {
        let text = String::from_utf8_lossy(&self.0.borrow()).into_owned();
        let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
        let kept = lines[lines.len().saturating_sub(count)..].join("\n");
        // It is shown on terminals, which a guest must not be able to drive.
        kept.replace(|character: char| character.is_control() && character != '\n', "")
    }

    /// Waits until one of `texts` has been written, which may be never.
    pub async fn wait_for(&self, texts: &[&str]) {
        let mut transcript = self.0.clone();
        let seen = |bytes: &Vec<u8>| texts.iter().any(|text| contains(bytes, text));
        if transcript.wait_for(seen).await.is_err() {
            std::future::pending().await
        }
    }
}

#[cfg(test)]
impl From<&str> for Transcript {
    fn from(text: &str) -> Self {
        Self(watch::channel(text.into()).1)
    }
}

#[derive(Debug)]
pub(super) struct Recorder {
    pipe: AsyncFd<OwnedFd>,
    kept: watch::Sender<Vec<u8>>,
}

impl Recorder {
    pub fn new(pipe: OwnedFd) -> io::Result<(Self, Transcript)> {
        rustix::io::ioctl_fionbio(&pipe, true)?;
        let (kept, transcript) = watch::channel(Vec::new());
        // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped.
        let pipe = unsafe { AsyncFd::register_with_interest(pipe, Interest::READABLE) }?;
        Ok((Self { pipe, kept }, Transcript(transcript)))
    }

    pub fn pipe(&self) -> &OwnedFd {
        self.pipe.get_ref()
    }

    /// Records until cancelled.
    pub async fn record(&self) -> std::convert::Infallible {
        let (mut second_ends, mut budget) = (Instant::now(), BYTES_PER_SECOND);
        while let Ok(count @ 1..) = self.pipe.async_io(Interest::READABLE, |_| self.read()).await {
            budget = budget.saturating_sub(count);
            if budget == 0 {
                sleep_until(second_ends).await;
                (second_ends, budget) = (Instant::now() + Duration::from_secs(1), BYTES_PER_SECOND);
            }
        }
        std::future::pending().await
    }

    /// Records what a process that has exited left in the pipe.
    pub fn finish(&self) {
        while let Ok(1..) = self.read() {}
    }

    fn read(&self) -> io::Result<usize> {
        let mut bytes = Vec::with_capacity(READ_BYTES);
        let count = rustix::io::read(self.pipe.get_ref(), spare_capacity(&mut bytes))?;
        self.kept.send_modify(|kept| {
            kept.extend(bytes);
            kept.drain(..kept.len().saturating_sub(KEPT_BYTES));
        });
        Ok(count)
    }
}

fn contains(bytes: &[u8], text: &str) -> bool {
    String::from_utf8_lossy(bytes).contains(text)
}
