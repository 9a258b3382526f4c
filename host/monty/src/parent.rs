//! The warm process that forks a child for each snippet.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::process;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, Shutdown,
    SocketFlags, SocketType, recvmsg, send, shutdown, socketpair,
};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Mutex;
use warmfork_monty_wire::{FRAME_HEADER_BYTES, Offer, decode};
use warmfork_snippet::{Ending, Failure, Ran, Snippet};

use crate::child::Child;
use crate::run::Run;
use crate::{broken, program};

const PATIENCE: Duration = Duration::from_secs(30);
const ENDED: &str = "the parent has ended";

/// Dropping it ends the process and its children.
pub struct Parent {
    pid: Pid,
    /// Reaped only on drop, so that `pid` cannot come to name another process.
    process: Option<process::Child>,
    control: AsyncFd<OwnedFd>,
    /// Lines up the runs that wait for a child, so that an offer wakes only one.
    queue: Mutex<()>,
}

impl Parent {
    /// `expires_at` is a `CLOCK_BOOTTIME` reading at which the parent kills itself and its
    /// children, with no help from the host.
    pub async fn start(expires_at: Duration) -> Result<Self, Failure> {
        let parent = tokio::task::spawn_blocking(move || Self::spawn(expires_at))
            .await
            .map_err(broken)?
            .map_err(|error| broken(format!("the parent cannot be started: {error}")))?;
        match parent.run(trial()).await {
            Ok(Ran { ending: Ending::Exited(0), .. }) => Ok(parent),
            Ok(Ran { ending, .. }) => Err(broken(format!("a trial run ended in {ending:?}"))),
            Err(Failure::Rejected(reason)) => Err(broken(format!("a trial run failed: {reason}"))),
            Err(failure) => Err(failure),
        }
    }

    fn spawn(expires_at: Duration) -> io::Result<Self> {
        let (near, far) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped.
        let control = unsafe { AsyncFd::register_with_interest(near, Interest::READABLE) }?;
        let process = program::spawn(far, expires_at)?;
        let pid = Pid::from_child(&process);
        Ok(Self { pid, process: Some(process), control, queue: Mutex::new(()) })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().unsigned_abs()
    }

    pub fn is_alive(&self) -> bool {
        let mut watched = [PollFd::new(&self.control, PollFlags::RDHUP)];
        // A child that has just been forked holds the socket open for a moment after its death.
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        poll(&mut watched, Some(&Timespec::default())).unwrap_or(0) == 0
            && !matches!(waitid(WaitId::Pid(self.pid), peek), Ok(Some(_)))
    }

    /// Ends it and its running children now; safe to repeat.
    pub fn close(&self) {
        let _ = shutdown(&self.control, Shutdown::Both);
        let _ = kill_process(self.pid, Signal::KILL);
    }

    /// Concurrent calls are the fan-out. Dropping the future kills the child.
    pub async fn run(&self, snippet: Snippet) -> Result<Ran, Failure> {
        let offer = tokio::time::timeout(PATIENCE, self.next_offer())
            .await
            .map_err(|_| broken("the parent offers no child"))?;
        // The job goes first, so that the next fork does not delay it. Nothing is awaited between
        // taking an offer and asking for another, so a cancelled run cannot lose one.
        let run = offer.and_then(|(child, socket)| Run::start(child, socket, snippet));
        let _ = send(&self.control, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        run?.finish(|| if self.is_alive() { Ok(()) } else { Err(broken(ENDED)) }).await
    }

    async fn next_offer(&self) -> Result<(Child, OwnedFd), Failure> {
        let _turn = self.queue.lock().await;
        let mut bytes = [0; 1024];
        let (length, files) = self
            .control
            .async_io(Interest::READABLE, |control| receive(control, &mut bytes))
            .await
            .map_err(|error| broken(format!("{ENDED}: {error}")))?;
        let body = bytes.get(FRAME_HEADER_BYTES..length).ok_or_else(|| broken(ENDED))?;
        let pid = decode::<Offer>(body).map_err(broken)?.map_err(broken)?;
        let [socket, pidfd, stdout] =
            files.try_into().map_err(|_| broken("the host is out of file descriptors"))?;
        Ok((Child::new(pid, pidfd, stdout), socket))
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        self.close();
        if let Some(mut process) = self.process.take() {
            let _ = std::thread::Builder::new().spawn(move || process.wait());
        }
    }
}

fn receive(control: &OwnedFd, bytes: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = recvmsg(control, &mut [IoSliceMut::new(bytes)], &mut ancillary, flags)?;
    let files = match ancillary.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => files.collect(),
        _ => Vec::new(),
    };
    Ok((received.bytes, files))
}

/// Shows that a child can be confined, and can still work.
fn trial() -> Snippet {
    Snippet {
        source: "print(6 * 7)".into(),
        wants_value: false,
        context: "{}".into(),
        timeout: PATIENCE,
        output_bytes: 64,
        memory_bytes: 64 << 20,
        bridge: Arc::new(|_| Box::pin(async { Vec::new() })),
    }
}
