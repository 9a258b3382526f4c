//! A running child of a snapshot.
//!
//! ```text
//!            ┌── resume ── paused ◀─┐ pause
//!            ▼                      │
//! fork ──▶ running ─────────────────┴─▶ stopped (by its own code), or lost (by us or the host)
//! ```
//!
//! A rollback leads from any of these to running, and a delete ends any. Branches, rollbacks,
//! pauses and resumes take turns. A delete waits for none of them to end the VM.

mod branch;
mod calls;
mod files;
mod info;
mod live;
mod outfit;
mod pipe;
mod ports;
mod processes;
mod record;
mod terms;
mod transitions;
mod travel;
mod usage;
mod volumes;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

pub use branch::{Branch, BranchMode, PendingBranch};
use serde::{Deserialize, Serialize};
use tokio::sync::{RwLock, Semaphore, watch};
use warmfork_snapshots::{Dependents, Snapshot};
use warmfork_vmm::jail::{Cause, Stop};

pub use self::files::{Download, FileInfo, FileKind, Files, Upload};
pub use self::info::{SandboxInfo, SandboxState};
pub(crate) use self::live::Live;
use self::outfit::Uplink;
pub(crate) use self::outfit::{can_name_namespace, sweep_namespace_names};
pub(crate) use self::ports::MAX_PORTS;
pub use self::processes::{Output, Process, ProcessInfo, Spawn};
pub(crate) use self::record::Record;
pub(crate) use self::terms::{Heritage, Terms};
pub use self::travel::Restoration;
pub(crate) use self::travel::{CHECKPOINT_PREFIX, Luggage, checkpoint_tag};
pub use self::usage::Usage;
pub use self::volumes::Mount;
use crate::controller::Core;
use crate::custody::Share;
use crate::fleet::Attachment;
use crate::fork::Newborn;
use crate::guest::{CallError, Identity};
use crate::tenants::Charge;
use crate::{Engine, Error, ErrorCode, EventKind, Language, Rung, joined, lock, spawn};

/// A handle to a sandbox, which lives until it is deleted. Calls may overlap.
#[derive(Clone)]
pub struct Sandbox(Arc<Child>);

struct Child {
    core: Weak<Core>,
    identity: Identity,
    rung: Rung,
    limit_is_enforced: bool,
    state: Mutex<State>,
    /// Held for a branch, and for a change of VM.
    turn: tokio::sync::Mutex<()>,
    /// Held alone for a change of VM, so that new calls wait for it.
    gate: RwLock<()>,
    calls: Arc<Semaphore>,
    connections: Arc<Semaphore>,
    /// Taken before `state`.
    ports: Mutex<BTreeMap<u16, ports::Exposure>>,
    /// By name, once a guest of this controller's has had them.
    volumes: Mutex<BTreeMap<String, Arc<Attachment>>>,
    is_deleted: watch::Sender<bool>,
    /// Its controller has shut down.
    is_abandoned: AtomicBool,
    is_leaving: AtomicBool,
    /// Given back at its deletion, however long its handles last.
    charge: Mutex<Option<Charge>>,
}

#[derive(Clone)]
struct State {
    phase: Phase,
    engine: Option<Engine>,
    history: History,
    /// When it was made, or last finished a call.
    last_used: Duration,
    /// The calls under way.
    visits: usize,
    terms: Terms,
    uplink: Uplink,
}

#[derive(Clone)]
enum Phase {
    /// It has a VM, which may have stopped.
    Live(Arc<Live>),
    /// Its guest stopped under an earlier controller, or before this one could adopt it.
    Ended(Stop),
    Paused,
    Deleted,
}

/// Where a sandbox came from. A pause stores it.
#[derive(Clone, Default, Serialize, Deserialize)]
struct History {
    created_at_unix: u64,
    /// The snapshot that it was forked from, or last rolled back to.
    snapshot_tag: String,
    snapshot_id: String,
    /// The ids of its latest branches since then, newest first.
    branches: Vec<String>,
    branch_count: u64,
    #[serde(default)]
    was_pooled: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    receipt: Option<String>,
}

impl History {
    fn ancestry(&self) -> Vec<String> {
        self.branches.iter().chain([&self.snapshot_id]).cloned().collect()
    }
}

/// A guest's answer to a ping.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GuestStatus {
    /// `None` in an image without Python.
    pub python_version: Option<String>,
    /// `None` in an image without numpy.
    pub numpy_version: Option<String>,
    /// What its evals are written in.
    pub language: Language,
    /// The rung that answered.
    pub rung: &'static str,
}

impl Sandbox {
    pub(crate) fn new(
        core: &Arc<Core>,
        newborn: Newborn,
        from: &Snapshot,
        (terms, receipt): (Terms, Option<String>),
        charge: Charge,
    ) -> Self {
        let Newborn { identity, live, was_pooled } = newborn;
        let history = History {
            created_at_unix: crate::unix_now(),
            snapshot_tag: from.tag.clone(),
            snapshot_id: from.summary.id.clone(),
            branches: Vec::new(),
            branch_count: 0,
            was_pooled,
            receipt,
        };
        let kind = (live.guest.enclosure.rung(), live.engine);
        let sandbox = Self::assemble(core, identity, kind, Phase::Live(live), history, charge);
        lock(&sandbox.0.state).terms = terms;
        sandbox
    }

    fn assemble(
        core: &Arc<Core>,
        identity: Identity,
        (rung, engine): (Rung, Option<Engine>),
        phase: Phase,
        history: History,
        mut charge: Charge,
    ) -> Self {
        charge.descriptors.get_or_insert_with(|| Share::of_sandbox(rung));
        Self(Arc::new(Child {
            core: Arc::downgrade(core),
            identity,
            rung,
            limit_is_enforced: rung != Rung::MicroVm
                || core.microvm().is_ok_and(|host| host.jailer.confinement().cgroup.is_none()),
            state: Mutex::new(State {
                phase,
                engine,
                history,
                last_used: core.config.clock.now(),
                visits: 0,
                terms: Terms::default(),
                uplink: Uplink::default(),
            }),
            turn: Default::default(),
            gate: RwLock::default(),
            calls: Semaphore::new(calls::MAX_CALLS_IN_FLIGHT).into(),
            connections: Semaphore::new(ports::MAX_CONNECTIONS).into(),
            ports: Mutex::default(),
            volumes: Mutex::default(),
            is_deleted: watch::Sender::new(false),
            is_abandoned: false.into(),
            is_leaving: false.into(),
            charge: Some(charge).into(),
        }))
    }

    /// Its id.
    pub fn id(&self) -> &str {
        &self.0.identity.id
    }

    /// Kills it, in any state, and returns once it can no longer run. The kernel may take a moment
    /// more to free a microVM.
    pub async fn delete(&self) -> Result<(), Error> {
        let (sandbox, core) = (self.clone(), self.core()?);
        lock(&core.sandboxes)
            .remove(self.id())
            .ok_or_else(|| Error::sandbox_not_found(self.id()))?;
        joined(spawn(async move {
            let old = sandbox.end(sandbox.can_end_later()).await;
            let was_paused = matches!(old, Some(Phase::Paused));
            drop(old);
            core.journal.note(EventKind::SandboxDeleted, sandbox.id());
            // Whatever was under way fails, or undoes what it has made.
            let _turn = sandbox.0.turn.lock().await;
            if !was_paused {
                return Ok(());
            }
            sandbox.forget_terms(&core).await;
            match core.snapshots.remove(sandbox.paused_tag(), Dependents::Unlink).await {
                Err(error) if error.code() != ErrorCode::SnapshotNotFound => Err(error),
                _ => Ok(()),
            }
        }))
        .await
    }

    /// Waits until it has been deleted, by anyone.
    pub async fn deleted(&self) {
        let _ = self.0.is_deleted.subscribe().wait_for(|is_deleted| *is_deleted).await;
    }

    /// Fails unless it is a microVM, which alone has a state that can be stored.
    pub(crate) fn check_microvm(&self, what: &str) -> Result<(), Error> {
        let (id, rung) = (self.id(), self.0.rung);
        if rung == Rung::MicroVm {
            return Ok(());
        }
        let message = format!("{what} needs a microVM, and sandbox {id} is on the {rung} rung");
        Err(Error::needing(Rung::MicroVm.as_str(), message))
    }

    /// Kills its guest, if it has one. What is paused, or is about to be, stays so.
    /// For a microVM, it returns the wait for its jail's end.
    pub(crate) fn kill(&self) -> Option<impl Future<Output = Stop> + Send + use<>> {
        let state = &mut lock(&self.0.state);
        let mut stopped = None;
        if let Phase::Live(live) = &state.phase {
            live.guest.enclosure.kill();
            stopped = live.guest.enclosure.vm().map(|vm| vm.jail().stopped());
        }
        state.uplink = Uplink::default();
        self.0.is_abandoned.store(true, Ordering::Relaxed);
        stopped
    }

    /// Ends one that was never registered.
    pub(crate) async fn discard(&self) {
        self.end(false).await;
    }

    /// A monitor that has been killed cannot enter its guest again. What is in flight to a volume
    /// must still land before that is released.
    fn can_end_later(&self) -> bool {
        self.0.rung == Rung::MicroVm && lock(&self.0.volumes).is_empty()
    }

    async fn end(&self, ends_later: bool) -> Option<Phase> {
        let old = self.enter(Phase::Deleted);
        let live = if let Some(Phase::Live(live)) = &old { Some(live) } else { None };
        if let Some(live) = live.filter(|live| live.guest.enclosure.stop().is_none()) {
            self.write_back_if_possible(live).await;
        }
        live.inspect(|live| live.guest.enclosure.kill());
        crate::step("delete.killed");
        if let Ok(core) = self.core() {
            core.record(std::slice::from_ref(self)).await.rostered().await;
        }
        crate::step("delete.recorded");
        if let Some(live) = live.cloned() {
            live.place.give_up();
            let teardown = async move { drop(live.guest.enclosure.stopped().await) };
            match self.core().ok().filter(|_| ends_later) {
                Some(core) => core.snapshots.finish_later(teardown).await,
                None => teardown.await,
            }
        }
        self.release().await;
        old
    }

    /// Lets go of all that it has on the host beside its guest.
    async fn release(&self) {
        lock(&self.0.state).uplink = Uplink::default();
        let ports = std::mem::take(&mut *lock(&self.0.ports));
        for exposure in ports.into_values() {
            exposure.close().await;
        }
        self.release_volumes().await;
        lock(&self.0.charge).take();
        self.0.is_deleted.send_replace(true);
    }

    /// Tells that it has a new guest, and in time of that guest's end.
    pub(crate) fn announce(&self, core: &Core, kind: EventKind) {
        core.journal.note(kind, self.id());
        let Phase::Live(live) = lock(&self.0.state).phase.clone() else { return };
        let (id, enclosure) = (self.id().to_owned(), live.guest.enclosure.clone());
        let (journal, sandbox) = (core.journal.clone(), Arc::downgrade(&self.0));
        tokio::spawn(async move {
            let stop = enclosure.stopped().await;
            let was_ours = stop.cause == Cause::Killed;
            journal.note_stop(&id, stop);
            if let Some(child) = sandbox.upgrade().filter(|_| !was_ours) {
                Self(child).record().await;
            }
        });
    }

    /// Returns the phase that it leaves, or `None` if it was deleted, which is for good.
    fn enter(&self, phase: Phase) -> Option<Phase> {
        let current = &mut lock(&self.0.state).phase;
        (!matches!(current, Phase::Deleted)).then(|| std::mem::replace(current, phase))
    }

    /// Its VM, if that runs. An end that came earlier is no outcome of a new call.
    fn live(&self) -> Result<Arc<Live>, Error> {
        let (id, phase) = (self.id(), lock(&self.0.state).phase.clone());
        match phase {
            Phase::Live(live) => match live.guest.enclosure.stop() {
                Some(stop) => Err(self.explain(&live, CallError::Stopped(stop))),
                None => Ok(live),
            },
            Phase::Ended(stop) => Err(self.explain_end(None, CallError::Stopped(stop))),
            Phase::Paused => Err(Error::new(
                ErrorCode::SandboxPaused,
                format!("sandbox {id} is paused: resume it first"),
            )),
            Phase::Deleted => {
                Err(Error::new(ErrorCode::SandboxNotFound, format!("sandbox {id} was deleted")))
            }
        }
    }

    fn core(&self) -> Result<Arc<Core>, Error> {
        self.0.core.upgrade().ok_or_else(|| Error::sandbox_not_found(self.id()))
    }

    fn explain(&self, live: &Live, error: CallError) -> Error {
        self.explain_end(live.interruption.get().copied(), error)
    }

    fn explain_end(&self, interruption: Option<&str>, error: CallError) -> Error {
        let id = self.id();
        let (code, message) = match &error {
            CallError::Stopped(stop) => match stop.cause {
                Cause::Killed => match interruption {
                    Some(how) => (
                        ErrorCode::CallInterrupted,
                        format!("sandbox {id} was {how} during the call"),
                    ),
                    None => (ErrorCode::SandboxNotFound, format!("sandbox {id} was deleted")),
                },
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
            CallError::Host(cause) if cause.code() == ErrorCode::Unavailable => {
                return cause.clone();
            }
            CallError::Host(cause) => (cause.code(), format!("cannot store sandbox {id}: {cause}")),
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
