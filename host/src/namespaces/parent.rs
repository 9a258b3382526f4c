//! A warm parent's processes, and the orders that it takes.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe;
use tokio::sync::watch;
use warmfork_protocol::Status;
use warmfork_protocol::parent::{LAUNCH_ARGUMENT, Order, Setup};
use warmfork_vmm::jail::{AsyncChannel, Caller, Shelter, sealed_program};
use warmfork_vmm::{Parcel, Place};

use super::child::is_signalled;
use super::{Child, Tree};
use crate::guest::{AGENT, CallError, Enclosure, Guest, Identity, Waking};
use crate::launch::Launch;
use crate::{Config, Error, ErrorCode, Rung, blocking, lock};

const LOG_BYTES: usize = 2048;
/// How long a parent's last words may trail the broken channel that it leaves.
const EXIT_LAG: Duration = Duration::from_secs(1);

/// Dropping it ends it. Its children hold it.
pub(crate) struct Parent {
    pub rung: Rung,
    orders: Caller,
    /// A second handle to that channel, to see its end by.
    lifeline: OwnedFd,
    processes: Arc<Processes>,
    /// What each child starts before it is handed over.
    waking: Option<Launch>,
    /// What this is a layer of, and lives inside.
    base: Option<Arc<Parent>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct KeptParent {
    pub pid: u32,
    launcher: Place,
    orders: Place,
    log: Place,
    tree: Option<Place>,
}

/// A parent's and all its layers'.
struct Processes {
    pid: u32,
    launcher: OwnedFd,
    /// Until they have ended.
    remains: Weak<Remains>,
    log: Arc<Mutex<Vec<u8>>>,
    is_gone: watch::Receiver<bool>,
}

/// What is held until a parent's last process is gone.
struct Remains {
    log: pipe::Receiver,
    tree: Option<OwnedFd>,
}

impl Processes {
    /// `on_end` is called after the last of them, and may block.
    fn follow(
        pid: u32,
        launcher: OwnedFd,
        (log, tree): (OwnedFd, Option<OwnedFd>),
        on_end: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        let held = Arc::new(Remains { log: pipe::Receiver::from_owned_fd(log)?, tree });
        let (remains, log) = (Arc::downgrade(&held), Arc::<Mutex<Vec<u8>>>::default());
        let ((announce, is_gone), recorded) = (watch::channel(false), log.clone());
        tokio::spawn(async move {
            let mut bytes = [0; 512];
            while held.log.readable().await.is_ok() {
                let count = match held.log.try_read(&mut bytes) {
                    Ok(count @ 1..) => count,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                    _ => break,
                };
                let mut log = lock(&recorded);
                log.extend(&bytes[..count]);
                let excess = log.len().saturating_sub(LOG_BYTES);
                log.drain(..excess);
            }
            announce.send_replace(true);
            drop(held);
            blocking(on_end).await;
        });
        Ok(Self { pid, launcher, remains, log, is_gone })
    }
}

impl KeptParent {
    /// It is given no more orders. `label` is held until its last process is gone.
    pub fn adopt(
        self,
        rung: Rung,
        files: &Parcel,
        label: impl Send + 'static,
    ) -> io::Result<Arc<Parent>> {
        let remains = (files.copy(self.log)?, self.tree.map(|tree| files.copy(tree)).transpose()?);
        let processes =
            Processes::follow(self.pid, files.copy(self.launcher)?, remains, || drop(label))?;
        Parent::new(rung, AsyncChannel::new(files.copy(self.orders)?)?, processes.into(), None)
            .map(Arc::new)
    }
}

impl Parent {
    /// What `label` makes of its pid is held until its last process is gone, as is `tree`.
    pub(super) async fn launch<L: Send + 'static>(
        rung: Rung,
        (setup, tree): (&Setup, Option<Tree>),
        waking: Option<Launch>,
        shelter: Option<&Shelter>,
        label: impl FnOnce(u32) -> L,
    ) -> io::Result<Arc<Self>> {
        let (orders, far_end) = AsyncChannel::pair()?;
        let (log_reader, log_writer) = io::pipe()?;
        let program = sealed_program("warmfork-agent", AGENT)?;
        let mut launcher = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
            .arg0(format!("warmfork-{rung}"))
            .arg(LAUNCH_ARGUMENT)
            .env_clear()
            .stdin(far_end.as_fd().try_clone_to_owned()?)
            .stdout(log_writer.try_clone()?)
            .stderr(log_writer)
            .spawn()?;
        let (pid, pidfd) =
            (launcher.id(), pidfd_open(Pid::from_child(&launcher), PidfdFlags::empty()));
        let (label, remains) = (label(pid), (log_reader.into(), tree.map(|tree| tree.lock.into())));
        let processes =
            Processes::follow(pid, pidfd?, remains, move || drop((launcher.wait(), label)))?;
        shelter.iter().try_for_each(|shelter| shelter.take_in(pid))?;
        orders.send(setup, &[]).await?;
        Self::new(rung, orders, processes.into(), waking).map(Arc::new)
    }

    fn new(
        rung: Rung,
        orders: AsyncChannel,
        processes: Arc<Processes>,
        waking: Option<Launch>,
    ) -> io::Result<Self> {
        let lifeline = orders.as_fd().try_clone_to_owned()?;
        Ok(Self { rung, orders: Caller::new(orders), lifeline, processes, waking, base: None })
    }

    /// Not for a layer.
    pub(super) fn keep(&self, files: &mut Parcel) -> io::Result<KeptParent> {
        let remains = self.processes.remains.upgrade().ok_or(io::ErrorKind::NotFound)?;
        Ok(KeptParent {
            pid: self.processes.pid,
            launcher: files.add(&self.processes.launcher)?,
            orders: files.add(&self.lifeline)?,
            log: files.add(&remains.log)?,
            tree: remains.tree.as_ref().map(|tree| files.add(tree)).transpose()?,
        })
    }

    pub(super) async fn prepare(&self, order: Order, limit: Duration) -> Result<(), Error> {
        let warmed = self.order(&order, &[], limit).await;
        warmed.map(drop).map_err(|reason| Error::new(ErrorCode::BuildFailed, reason))
    }

    /// A copy that shares this one's memory and its end, with `preload` imported too.
    pub async fn layer(
        self: &Arc<Self>,
        preload: Vec<String>,
        config: &Config,
    ) -> Result<Arc<Self>, Error> {
        let (orders, far_end) = AsyncChannel::pair().map_err(|error| self.lost(error))?;
        self.order(&Order::Layer, &[far_end.as_fd()], config.limit(30))
            .await
            .map_err(|error| self.lost(error))?;
        drop(far_end);
        let layer = Self::new(self.rung, orders, self.processes.clone(), self.waking.clone());
        let mut layer = layer.map_err(|error| self.lost(error))?;
        layer.base = Some(self.clone());
        layer.prepare(Order::Warm { preload }, config.limit(300)).await.map(|()| layer.into())
    }

    pub async fn start_child(
        self: &Arc<Self>,
        identity: &Identity,
        memory_bytes: u64,
        config: &Config,
    ) -> Result<Guest, Error> {
        let (door, far_end) = AsyncChannel::pair().map_err(|error| self.lost(error))?;
        let forked =
            self.order(&Order::Fork { memory_bytes }, &[far_end.as_fd()], config.limit(30)).await;
        drop(far_end);
        let pidfd = forked.and_then(|mut files| files.pop().ok_or("no descriptor is free".into()));
        let child = Child::new(self.clone(), pidfd.map_err(|error| self.lost(error))?, door);
        let enclosure = Enclosure::Namespaces(child.map_err(|error| self.lost(error))?.into());
        let start = async {
            let guest = Guest::greet(enclosure, identity, Waking::Renewed, config).await?;
            if let Some(launch) = &self.waking {
                guest.wake(launch, config).await?;
            }
            Ok(guest)
        };
        start.await.map_err(|error| match error {
            CallError::Failed(reason) => {
                Error::new(ErrorCode::RenewalFailed, format!("renewing the child failed: {reason}"))
            }
            CallError::Stopped(stop) => self.lost(format!("{stop}: {}", self.log())),
            error => self.lost(error),
        })
    }

    pub fn is_alive(&self) -> bool {
        // The channel outlasts a killed launcher for a moment, and a layer's can end before it.
        !is_signalled(self.processes.launcher.as_fd(), PollFlags::IN)
            && !is_signalled(self.lifeline.as_fd(), PollFlags::empty())
    }

    /// Ends it and its children now. A layer's end only with their base, or when they let it go.
    pub fn kill(&self) {
        if self.base.is_none() {
            let _ = pidfd_send_signal(&self.processes.launcher, Signal::KILL);
        }
    }

    fn log(&self) -> String {
        let log =
            String::from_utf8_lossy(&lock(&self.processes.log)).replace("warmfork-agent: ", "");
        log.trim().into()
    }

    fn lost(&self, reason: impl std::fmt::Display) -> Error {
        Error::new(
            ErrorCode::SandboxLost,
            format!("the {} parent could not fork: {reason}", self.rung),
        )
    }

    async fn order(
        &self,
        order: &Order,
        files: &[BorrowedFd<'_>],
        limit: Duration,
    ) -> Result<Vec<OwnedFd>, String> {
        let call = self.orders.call::<Status>("speaking to the parent", order, files);
        match tokio::time::timeout(limit, call).await {
            Ok(Ok((_, files))) => Ok(files),
            Ok(Err(warmfork_vmm::Error::Refused { reason, .. })) => Err(reason),
            Ok(Err(error)) => {
                let mut is_gone = self.processes.is_gone.clone();
                let _ = tokio::time::timeout(EXIT_LAG, is_gone.wait_for(|is_gone| *is_gone)).await;
                Err(Some(self.log()).filter(|log| !log.is_empty()).unwrap_or(error.to_string()))
            }
            Err(_) => {
                // So that the pool lets it go.
                let _ = rustix::net::shutdown(&self.lifeline, rustix::net::Shutdown::Both);
                Err(format!("the parent did not answer in {} s", limit.as_secs()))
            }
        }
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        self.kill();
    }
}
