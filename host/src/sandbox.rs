//! A running child of a snapshot.
//!
//! ```text
//! fork ──▶ running ──▶ stopped (by its own code) ──┐
//!             │   └──▶ lost (by us, or the host) ──┼──▶ deleted
//!             └────────────────────────────────────┘
//! ```
//!
//! The task that watches its jail makes the only change of state, when the VM's process ends.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::sync::Semaphore;
use warmfork_protocol::Request;
use warmfork_snapshots::{Captured, Origin};
use warmfork_vmm::Capture;
use warmfork_vmm::jail::Cause;

use crate::controller::Core;
use crate::execution::Listener;
use crate::microvm::{CallError, Guest, Identity, RUNG};
use crate::snapshots::Lease;
use crate::{Engine, Error, ErrorCode, Eval, Exec, Execution, Limits, SnapshotInfo, joined, lock};

const MAX_CALLS_IN_FLIGHT: usize = 256;

/// A handle to a sandbox, which lives until it is deleted. Calls may overlap.
#[derive(Clone)]
pub struct Sandbox(Arc<Child>);

struct Child {
    core: Weak<Core>,
    guest: Guest,
    identity: Identity,
    snapshot: Arc<Lease>,
    engine: Engine,
    created_at: SystemTime,
    limit_is_enforced: bool,
    branches: AtomicU64,
    calls: Semaphore,
}

/// What is known of a sandbox without asking it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Also its hostname, and `$WARMFORK_SANDBOX_ID` in it.
    pub id: String,
    /// What its `/etc/machine-id` holds.
    pub machine_id: String,
    /// The snapshot that it was forked from.
    pub snapshot_tag: String,
    /// The rung that runs it.
    pub rung: &'static str,
    /// The monitor under it.
    pub engine: Engine,
    /// The monitor's process.
    pub pid: u32,
    /// When it was forked.
    pub created_at: SystemTime,
    /// The limit that it was forked with.
    pub memory_limit_mib: Option<u64>,
    /// How many snapshots have been made of it.
    pub branch_count: u64,
    /// Whether it runs.
    pub state: SandboxState,
    /// Something that was asked for and holds only in part.
    pub warning: Option<String>,
}

/// Whether a sandbox runs, and if not, whose doing that was.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum SandboxState {
    /// It takes calls.
    Running,
    /// Its own code ended it, in this way.
    Stopped(String),
    /// It died for this reason, and not by its code's doing.
    Lost(String),
}

/// A guest's answer to a ping.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GuestStatus {
    /// `None` in an image without Python.
    pub python_version: Option<String>,
    /// `None` in an image without numpy.
    pub numpy_version: Option<String>,
    /// The rung that answered.
    pub rung: &'static str,
}

impl Sandbox {
    pub(crate) fn new(
        core: &Arc<Core>,
        guest: Guest,
        identity: Identity,
        snapshot: Arc<Lease>,
        engine: Engine,
    ) -> Self {
        Self(Arc::new(Child {
            core: Arc::downgrade(core),
            guest,
            identity,
            snapshot,
            engine,
            created_at: SystemTime::now(),
            limit_is_enforced: core
                .microvm()
                .is_ok_and(|host| host.jailer.confinement().cgroup.is_none()),
            branches: AtomicU64::new(0),
            calls: Semaphore::new(MAX_CALLS_IN_FLIGHT),
        }))
    }

    /// Its id.
    pub fn id(&self) -> &str {
        &self.0.identity.id
    }

    /// Describes it.
    pub fn info(&self) -> SandboxInfo {
        let Child { guest, identity, snapshot, .. } = &*self.0;
        let memory_limit_mib = identity.memory_limit_bytes.map(|bytes| bytes >> 20);
        let unenforced = memory_limit_mib.is_some() && !self.0.limit_is_enforced;
        SandboxInfo {
            id: identity.id.clone(),
            machine_id: identity.machine_id.clone(),
            snapshot_tag: snapshot.tag.clone(),
            rung: RUNG,
            engine: self.0.engine,
            pid: guest.jail().pid(),
            created_at: self.0.created_at,
            memory_limit_mib,
            branch_count: self.0.branches.load(Ordering::Relaxed),
            state: match guest.jail().stop() {
                None => SandboxState::Running,
                Some(stop) if matches!(stop.cause, Cause::Lost(_)) => {
                    SandboxState::Lost(stop.to_string())
                }
                Some(stop) => SandboxState::Stopped(stop.to_string()),
            },
            warning: unenforced.then(|| {
                "the memory limit holds only inside the guest: see `warmfork doctor`".into()
            }),
        }
    }

    /// Asks the guest agent whether it is there.
    pub async fn ping(&self) -> Result<GuestStatus, Error> {
        let guest = &self.0.guest;
        let status = guest
            .status(Request::Ping, guest.patience)
            .await
            .map_err(|error| self.explain(error))?;
        Ok(GuestStatus {
            python_version: status.python_version,
            numpy_version: status.numpy_version,
            rung: RUNG,
        })
    }

    /// Runs a command until it exits. Jobs that it leaves in the background live on, but a timeout
    /// kills all that it started.
    pub async fn exec(&self, exec: Exec) -> Result<Execution, Error> {
        exec.check()?;
        self.run(exec.limits, exec.listener, |limits| Request::Exec { argv: exec.argv, limits })
            .await
    }

    /// Runs Python in the warm interpreter. A timeout interrupts the code and keeps its names.
    pub async fn eval(&self, eval: Eval) -> Result<Execution, Error> {
        eval.check()?;
        self.run(eval.limits, eval.listener, |limits| Request::Eval {
            program: eval.program,
            limits,
        })
        .await
    }

    /// Stores the sandbox's memory, disk and processes, from one instant, as the snapshot `tag`.
    /// The sandbox runs on, with its calls.
    pub async fn branch(&self, tag: &str) -> Result<SnapshotInfo, Error> {
        let core = self.core()?;
        core.snapshots.check_free(tag).await?;
        let (sandbox, tag) = (self.clone(), tag.to_owned());
        // A task of its own, so that a caller who leaves cannot leave the guest paused.
        joined(tokio::spawn(async move {
            let branched = sandbox.store_capture(&core, tag).await;
            if branched.is_err() {
                core.snapshots.collect().await;
            }
            branched
        }))
        .await
    }

    /// Kills it, and returns when nothing of it is left.
    pub async fn delete(&self) -> Result<(), Error> {
        lock(&self.core()?.sandboxes)
            .remove(self.id())
            .ok_or_else(|| Error::sandbox_not_found(self.id()))?;
        self.end().await;
        Ok(())
    }

    pub(crate) fn kill(&self) {
        self.0.guest.jail().kill();
    }

    pub(crate) async fn end(&self) {
        self.0.guest.end().await;
    }

    async fn run(
        &self,
        limits: Limits,
        listener: Option<Listener>,
        request: impl FnOnce(warmfork_protocol::Limits) -> Request,
    ) -> Result<Execution, Error> {
        let guest = &self.0.guest;
        let limits = limits.for_agent(guest.patience / 5)?;
        // An end that came earlier is no outcome of this call.
        if let Some(stop) = guest.jail().stop() {
            return Err(self.explain(CallError::Stopped(stop)));
        }
        let _slot = self.0.calls.try_acquire().map_err(|_| {
            let message =
                format!("sandbox {} already has {MAX_CALLS_IN_FLIGHT} calls in flight", self.id());
            Error::new(ErrorCode::TooManyCalls, message)
        })?;
        guest
            .run(request(limits), limits.timeout, listener)
            .await
            .map_err(|error| self.explain(error))
    }

    async fn store_capture(&self, core: &Core, tag: String) -> Result<SnapshotInfo, Error> {
        let Capture { state, memory, disk, paused_for } =
            self.0.guest.capture().await.map_err(|error| self.explain(error))?;
        let origin = Origin {
            created_at_unix: UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO).as_secs(),
            branched_from: Some(self.id().into()),
            pause_micros: Some(paused_for.as_micros() as u64),
        };
        let (machine, image) =
            (self.0.snapshot.manifest.machine.clone(), self.0.snapshot.image.clone());
        let captured = Captured { origin, machine, state, memory, image, disk };
        let snapshot =
            core.snapshots.with_store(move |store| store.publish(&tag, captured)).await?;
        self.0.branches.fetch_add(1, Ordering::Relaxed);
        Ok(core.snapshots.describe(&snapshot))
    }

    fn core(&self) -> Result<Arc<Core>, Error> {
        self.0.core.upgrade().ok_or_else(|| Error::sandbox_not_found(self.id()))
    }

    fn explain(&self, error: CallError) -> Error {
        let id = self.id();
        let (code, message) = match &error {
            CallError::Stopped(stop) => match stop.cause {
                Cause::Killed => (ErrorCode::SandboxNotFound, format!("sandbox {id} was deleted")),
                Cause::Lost(_) => {
                    (ErrorCode::SandboxLost, format!("sandbox {id} was lost: {stop}"))
                }
                Cause::GuestShutDown | Cause::GuestCrashed | Cause::OutOfMemory => {
                    (ErrorCode::SandboxStopped, format!("sandbox {id} has stopped: {stop}"))
                }
            },
            CallError::Silent(_) => {
                (ErrorCode::GuestUnresponsive, format!("sandbox {id}: {error}"))
            }
            CallError::Failed(_) => (ErrorCode::Internal, format!("sandbox {id}: {error}")),
        };
        Error::new(code, message)
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Sandbox").field(&self.id()).finish()
    }
}
