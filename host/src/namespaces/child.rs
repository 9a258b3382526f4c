//! One sandbox's namespaces, which last as long as its agent.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use warmfork_vmm::jail::{Cause, Stop};

use super::Parent;
use crate::{Rung, lock};

pub(crate) struct Child {
    pidfd: AsyncFd<OwnedFd>,
    connection: Mutex<Option<UnixStream>>,
    cause: OnceLock<Cause>,
    parent: Arc<Parent>,
}

impl Child {
    pub(super) fn new(
        parent: Arc<Parent>,
        pidfd: OwnedFd,
        connection: std::os::unix::net::UnixStream,
    ) -> io::Result<Self> {
        connection.set_nonblocking(true)?;
        let connection = Mutex::new(Some(UnixStream::from_std(connection)?));
        // SAFETY: an `OwnedFd` owns its descriptor, and never replaces it.
        let pidfd = unsafe { AsyncFd::register(pidfd) }?;
        Ok(Self { pidfd, connection, cause: OnceLock::new(), parent })
    }

    pub fn rung(&self) -> Rung {
        self.parent.rung
    }

    pub fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    pub fn pid(&self) -> Option<u32> {
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.pidfd.as_raw_fd()));
        info.ok()?.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok())
    }

    /// There is only the one, as nothing here resets a connection.
    pub fn take_connection(&self) -> Option<UnixStream> {
        lock(&self.connection).take()
    }

    pub fn kill(&self, cause: Cause) {
        let _ = self.cause.set(cause);
        let _ = pidfd_send_signal(self.pidfd.get_ref(), Signal::KILL);
    }

    pub fn stop(&self) -> Option<Stop> {
        is_signalled(self.pidfd.as_fd(), PollFlags::IN).then(|| self.explain())
    }

    /// PID 1 is the last of a namespace to go.
    pub async fn stopped(&self) -> Stop {
        let _ = self.pidfd.readable().await;
        self.explain()
    }

    /// No signal from inside reaches the agent, so its end is never the code's doing.
    fn explain(&self) -> Stop {
        let lost = || {
            let what = if self.parent.is_alive() { "agent" } else { "parent" };
            Cause::Lost(format!("the sandbox's {what} has ended"))
        };
        let cause = self.cause.get_or_init(lost).clone();
        Stop { cause, console: String::new(), cpu_time: Duration::ZERO }
    }
}

/// Whether `descriptor` has these events now, or has been hung up.
pub(super) fn is_signalled(descriptor: BorrowedFd<'_>, events: PollFlags) -> bool {
    poll(&mut [PollFd::new(&descriptor, events)], Some(&Timespec::default())) == Ok(1)
}
