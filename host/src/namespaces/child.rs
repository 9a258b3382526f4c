//! One sandbox's namespaces, which last as long as its agent.

use std::collections::hash_map::{Entry, HashMap};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use warmfork_vmm::jail::{AsyncChannel, Cause, Stop};
use warmfork_vmm::{Parcel, Place};

use super::parent::{KeptParent, Parent};
use crate::controller::Core;
use crate::{Rung, lock};

pub(crate) struct Child {
    pidfd: AsyncFd<OwnedFd>,
    /// Takes each connection to its agent, which ends when nobody holds this.
    door: AsyncChannel,
    cause: OnceLock<Cause>,
    parent: Arc<Parent>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct KeptChild {
    pidfd: Place,
    door: Place,
    parent: KeptParent,
}

impl KeptChild {
    /// `parents` are those adopted so far, by pid.
    pub fn adopt(
        self,
        core: &Core,
        rung: Rung,
        files: &Parcel,
        parents: &Mutex<HashMap<u32, Arc<Parent>>>,
    ) -> io::Result<Child> {
        let parent = match lock(parents).entry(self.parent.pid) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => {
                place.insert(core.adopt_parent(self.parent, rung, files)?).clone()
            }
        };
        Child::new(parent, files.copy(self.pidfd)?, AsyncChannel::new(files.copy(self.door)?)?)
    }
}

impl Child {
    pub(super) fn new(parent: Arc<Parent>, pidfd: OwnedFd, door: AsyncChannel) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` owns its descriptor, and never replaces it.
        let pidfd = unsafe { AsyncFd::register(pidfd) }?;
        Ok(Self { pidfd, door, cause: OnceLock::new(), parent })
    }

    pub fn keep(&self, files: &mut Parcel) -> io::Result<KeptChild> {
        let (pidfd, door) = (files.add(&self.pidfd)?, files.add(&self.door)?);
        Ok(KeptChild { pidfd, door, parent: self.parent.keep(files)? })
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

    pub async fn connect(&self) -> io::Result<UnixStream> {
        let (near, far) = std::os::unix::net::UnixStream::pair()?;
        near.set_nonblocking(true).and_then(|()| far.set_nonblocking(true))?;
        self.door.send(&0u8, &[far.as_fd()]).await?;
        UnixStream::from_std(near)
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
        self.cause.get_or_init(lost).clone().into()
    }
}

/// Whether `descriptor` has these events now, or has been hung up.
pub(super) fn is_signalled(descriptor: BorrowedFd<'_>, events: PollFlags) -> bool {
    poll(&mut [PollFd::new(&descriptor, events)], Some(&Timespec::default())) == Ok(1)
}
