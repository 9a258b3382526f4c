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
mod live;
mod transitions;

use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use branch::{Branch, BranchMode, PendingBranch};
use serde::{Deserialize, Serialize};
use tokio::sync::{RwLock, Semaphore};
use warmfork_protocol::{Request, Setting};
use warmfork_snapshots::{Dependents, Snapshot};
use warmfork_vmm::jail::Cause;

pub(crate) use self::live::Live;
use crate::callback::Bridge;
use crate::controller::Core;
use crate::execution::Listener;
use crate::guest::{CallError, Identity};
use crate::{
    Engine, Error, ErrorCode, Eval, Exec, Execution, Language, Limits, Rung, joined, lock,
};

const MAX_CALLS_IN_FLIGHT: usize = 256;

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
    calls: Semaphore,
}

#[derive(Clone)]
struct State {
    phase: Phase,
    engine: Option<Engine>,
    history: History,
    /// When it was made, or last finished a call.
    last_used: Duration,
}

#[derive(Clone)]
enum Phase {
    /// It has a VM, which may have stopped.
    Live(Arc<Live>),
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
}

impl History {
    fn ancestry(&self) -> Vec<String> {
        self.branches.iter().chain([&self.snapshot_id]).cloned().collect()
    }
}

/// What is known of a sandbox without asking it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Also its hostname, and `$WARMFORK_SANDBOX_ID` in it.
    pub id: String,
    /// What its `/etc/machine-id` holds.
    pub machine_id: String,
    /// The snapshot that it was forked from, or last rolled back to.
    pub snapshot_tag: String,
    /// The rung that runs it.
    pub rung: &'static str,
    /// The monitor under it, if it is a microVM.
    pub engine: Option<Engine>,
    /// The monitor's process, or else the agent's, unless it is paused.
    pub pid: Option<u32>,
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
    /// It is stored, and has no VM until it is resumed.
    Paused,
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
    /// What its evals are written in.
    pub language: Language,
    /// The rung that answered.
    pub rung: &'static str,
}

impl Sandbox {
    pub(crate) fn new(core: &Arc<Core>, identity: Identity, live: Live, from: &Snapshot) -> Self {
        let history = History {
            created_at_unix: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            snapshot_tag: from.tag.clone(),
            snapshot_id: from.summary.id.clone(),
            branches: Vec::new(),
            branch_count: 0,
        };
        let engine = live.engine;
        Self::assemble(core, identity, Phase::Live(live.into()), engine, history)
    }

    fn assemble(
        core: &Arc<Core>,
        identity: Identity,
        phase: Phase,
        engine: Option<Engine>,
        history: History,
    ) -> Self {
        let rung = if let Phase::Live(live) = &phase {
            live.guest.enclosure.rung()
        } else {
            Rung::MicroVm
        };
        Self(Arc::new(Child {
            core: Arc::downgrade(core),
            identity,
            rung,
            limit_is_enforced: rung != Rung::MicroVm
                || core.microvm().is_ok_and(|host| host.jailer.confinement().cgroup.is_none()),
            state: Mutex::new(State { phase, engine, history, last_used: core.config.clock.now() }),
            turn: Default::default(),
            gate: RwLock::default(),
            calls: Semaphore::new(MAX_CALLS_IN_FLIGHT),
        }))
    }

    /// Its id.
    pub fn id(&self) -> &str {
        &self.0.identity.id
    }

    /// Describes it.
    pub fn info(&self) -> SandboxInfo {
        let (identity, state) = (&self.0.identity, lock(&self.0.state));
        let enclosure =
            if let Phase::Live(live) = &state.phase { Some(&live.guest.enclosure) } else { None };
        let memory_limit_mib = identity.memory_limit_bytes.map(|bytes| bytes >> 20);
        let unenforced = memory_limit_mib.is_some() && !self.0.limit_is_enforced;
        SandboxInfo {
            id: identity.id.clone(),
            machine_id: identity.machine_id.clone(),
            snapshot_tag: state.history.snapshot_tag.clone(),
            rung: self.0.rung.as_str(),
            engine: state.engine,
            pid: enclosure.and_then(|enclosure| enclosure.pid()),
            created_at: UNIX_EPOCH + Duration::from_secs(state.history.created_at_unix),
            memory_limit_mib,
            branch_count: state.history.branch_count,
            state: match (&state.phase, enclosure.and_then(|enclosure| enclosure.stop())) {
                (Phase::Paused, _) => SandboxState::Paused,
                (Phase::Deleted, _) => SandboxState::Stopped("it was deleted".into()),
                (_, None) => SandboxState::Running,
                (_, Some(stop)) if matches!(stop.cause, Cause::Lost(_)) => {
                    SandboxState::Lost(stop.to_string())
                }
                (_, Some(stop)) => SandboxState::Stopped(stop.to_string()),
            },
            warning: unenforced.then(|| {
                "the memory limit holds only inside the guest: see `warmfork doctor`".into()
            }),
        }
    }

    /// Asks the guest agent whether it is there.
    pub async fn ping(&self) -> Result<GuestStatus, Error> {
        let live = self.live_for_call().await?;
        let status = live.guest.status(Request::Ping, live.guest.patience).await;
        let status = status.map_err(|error| self.explain(&live, error))?;
        Ok(GuestStatus {
            python_version: status.python_version,
            numpy_version: status.numpy_version,
            language: if status.has_evaluator { Language::Node } else { Language::Python },
            rung: self.0.rung.as_str(),
        })
    }

    /// Runs a command until it exits. Jobs that it leaves in the background live on, but a timeout
    /// kills all that it started.
    pub async fn exec(&self, exec: Exec) -> Result<Execution, Error> {
        exec.check()?;
        self.run(exec.limits, exec.listener, None, |limits| Request::Exec {
            argv: exec.argv,
            limits,
            setting: Setting { env: exec.env, ..Setting::default() },
        })
        .await
    }

    /// Runs Python in the warm interpreter. A timeout interrupts the code and keeps its names.
    pub async fn eval(&self, mut eval: Eval) -> Result<Execution, Error> {
        eval.check()?;
        let core = eval.callbacks.as_ref().map(|_| self.core()).transpose()?;
        let bridge = eval
            .callbacks
            .zip(core)
            .map(|(callbacks, core)| Bridge::new(callbacks, core.config.callback_limit()));
        eval.program.context =
            bridge.as_ref().map(|bridge| bridge.context("{}")).unwrap_or_default();
        self.run(eval.limits, eval.listener, bridge, |limits| Request::Eval {
            program: eval.program,
            limits,
        })
        .await
    }

    /// Kills it, in any state, and returns when nothing of it is left.
    pub async fn delete(&self) -> Result<(), Error> {
        let (sandbox, core) = (self.clone(), self.core()?);
        lock(&core.sandboxes)
            .remove(self.id())
            .ok_or_else(|| Error::sandbox_not_found(self.id()))?;
        joined(tokio::spawn(async move {
            let was_paused = matches!(sandbox.end().await, Some(Phase::Paused));
            // Whatever was under way fails, or undoes what it has made.
            let _turn = sandbox.0.turn.lock().await;
            if !was_paused {
                return Ok(());
            }
            match core.snapshots.remove(sandbox.paused_tag(), Dependents::Unlink).await {
                Err(error) if error.code() != ErrorCode::SnapshotNotFound => Err(error),
                _ => Ok(()),
            }
        }))
        .await
    }

    /// Since when it has had no call. `None` while it has one.
    pub(crate) fn idle_since(&self) -> Option<Duration> {
        (self.0.calls.available_permits() == MAX_CALLS_IN_FLIGHT)
            .then(|| lock(&self.0.state).last_used)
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
    pub(crate) fn kill(&self) {
        if let Phase::Live(live) = &lock(&self.0.state).phase {
            live.guest.enclosure.kill();
        }
    }

    /// Ends one that was never registered.
    pub(crate) async fn discard(&self) {
        self.end().await;
    }

    async fn end(&self) -> Option<Phase> {
        let old = self.enter(Phase::Deleted);
        if let Some(Phase::Live(live)) = &old {
            live.guest.end().await;
        }
        old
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
            Phase::Paused => Err(Error::new(
                ErrorCode::SandboxPaused,
                format!("sandbox {id} is paused: resume it first"),
            )),
            Phase::Deleted => {
                Err(Error::new(ErrorCode::SandboxNotFound, format!("sandbox {id} was deleted")))
            }
        }
    }

    async fn live_for_call(&self) -> Result<Arc<Live>, Error> {
        let _open = self.0.gate.read().await;
        self.live()
    }

    async fn run(
        &self,
        limits: Limits,
        listener: Option<Listener>,
        bridge: Option<Arc<Bridge>>,
        request: impl FnOnce(warmfork_protocol::Limits) -> Request,
    ) -> Result<Execution, Error> {
        let live = self.live_for_call().await?;
        let limits = limits.for_agent(live.guest.patience / 5)?;
        let _slot = self.0.calls.try_acquire().map_err(|_| {
            let message =
                format!("sandbox {} already has {MAX_CALLS_IN_FLIGHT} calls in flight", self.id());
            Error::new(ErrorCode::TooManyCalls, message)
        })?;
        let execution = live.guest.run(request(limits), limits.timeout, listener, bridge).await;
        if let Some(core) = self.0.core.upgrade() {
            live.record_working_set(&core.snapshots);
            lock(&self.0.state).last_used = core.config.clock.now();
        }
        execution.map_err(|error| self.explain(&live, error))
    }

    fn core(&self) -> Result<Arc<Core>, Error> {
        self.0.core.upgrade().ok_or_else(|| Error::sandbox_not_found(self.id()))
    }

    fn explain(&self, live: &Live, error: CallError) -> Error {
        let id = self.id();
        let (code, message) = match &error {
            CallError::Stopped(stop) => match stop.cause {
                Cause::Killed => match live.interruption.get() {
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
