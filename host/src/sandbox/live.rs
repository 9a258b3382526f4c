//! One guest of a sandbox. A rollback or a resume gives the sandbox another.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use warmfork_snapshots::{Base, Layered, Naming, Snapshot};
use warmfork_vmm::jail::{Cause, JailSpec};
use warmfork_vmm::{Memory, Need, Restore};

use super::{Heritage, Sandbox};
use crate::admission::Place;
use crate::controller::Core;
use crate::fleet::Early;
use crate::guest::{CallError, Enclosure, Guest, Identity, Waking};
use crate::microvm::Capture;
use crate::snapshots::HIDDEN;
use crate::{BranchMode, Engine, Error, ErrorCode, Rung, Snapshots, lock};

/// For a page server that may have to wait for the object store.
const ENDLESS: Duration = Duration::from_secs(365 * 86_400);

pub(crate) struct Live {
    pub guest: Guest,
    pub place: Place,
    /// `None` without a VM.
    pub engine: Option<Engine>,
    /// What its next capture is laid over. Holding it keeps its files.
    pub base: Mutex<Arc<Snapshot>>,
    /// Why we ended it, if the sandbox goes on.
    pub(super) interruption: OnceLock<&'static str>,
    /// The snapshot that it was restored from.
    snapshot_id: String,
    lacks_working_set: AtomicBool,
    /// If it started before its download ended.
    pub(super) early: Option<Arc<Early>>,
    _memory: Option<Arc<Memory>>,
}

impl Core {
    /// Restores a VM, and returns once its guest has answered. A failure leaves nothing.
    pub async fn start_vm(
        &self,
        snapshot: &Arc<Snapshot>,
        jail_name: String,
        identity: &Identity,
        waking: Waking,
    ) -> Result<Live, Error> {
        let host = self.microvm()?;
        let ((engine, monitor), contents) = (host.engine_for(snapshot).await?, &snapshot.contents);
        let early = self.snapshots.shared.as_ref().and_then(|shared| shared.early_of(snapshot));
        let stack_of = |layered: &Layered| {
            let stack =
                early.as_ref().map_or_else(|| Ok(layered.stack()), |it| it.stack_of(layered));
            stack.map_err(|error| Error::new(ErrorCode::Internal, error.to_string()))
        };
        let (memory, patience): (Arc<Memory>, _) = match stack_of(&contents.memory)? {
            stack if stack.is_supplied() => (Memory::new(stack, None).into(), ENDLESS),
            _ => (self.snapshots.memory_of(snapshot, engine), self.config.limit(5)),
        };
        let restore = Restore {
            state: contents.state.file().clone(),
            memory: memory.clone(),
            disk: stack_of(&contents.disk)?,
            working_set: contents.working_set.as_ref().map(|pages| pages.file().clone()),
            patience,
            habits: None,
            need: Need::Now,
        };
        let failure = |code, reason: String| match waking {
            Waking::Renewed => Error::new(code, format!("cannot fork {}: {reason}", snapshot.tag)),
            Waking::Unchanged => {
                Error::new(code, format!("cannot resume {}: {reason}", identity.id))
            }
        };
        let jail = JailSpec { name: jail_name, memory_limit_bytes: identity.memory_limit_bytes };
        let restored = async {
            if memory.is_paged() || snapshot.tag.starts_with(HIDDEN) {
                return monitor.prepare(jail, restore).await?.start().await;
            }
            self.snapshots.standbys.restore(&monitor, snapshot, jail, restore).await
        };
        let started = Instant::now();
        let vm = tokio::time::timeout(self.config.limit(30), restored)
            .await
            .map_err(|_| failure(ErrorCode::Internal, "the monitor did not start in time".into()))?
            .map_err(Error::of_vmm)
            .map_err(|error| failure(error.code(), error.to_string()))?;
        let running_after = started.elapsed();
        let restored_after = vm.restored_at().map_or(running_after, |at| at - started);
        crate::step("create.restored");
        let mut guest = Guest::greet(Enclosure::Vm(vm.into()), identity, waking, &self.config)
            .await
            .map_err(|error| {
                let code = match &error {
                    CallError::Stopped(stop)
                        if matches!(stop.cause, Cause::Lost(_) | Cause::Killed) =>
                    {
                        ErrorCode::SandboxLost
                    }
                    CallError::Silent(_) => ErrorCode::GuestUnresponsive,
                    CallError::Host(error) => error.code(),
                    CallError::Stopped(_) | CallError::Failed(_) => ErrorCode::RenewalFailed,
                };
                failure(code, format!("renewing the child failed: {error}"))
            })?;
        if let Some(early) = &early {
            guest.stalls = early.stalls.clone();
        }
        let (id, renewed_after) = (&identity.id, started.elapsed());
        let stopwatch = self.timings.fork(Rung::MicroVm, started);
        stopwatch.record("restore", restored_after);
        stopwatch.record("resume", running_after - restored_after);
        stopwatch.record("renew", renewed_after - running_after);
        tracing::debug!("{id}: restored after {restored_after:?}, renewed after {renewed_after:?}");
        let is_compressed = guest.is_paged() && !contents.memory.map.is_plain();
        Ok(Live {
            lacks_working_set: (is_compressed && contents.working_set.is_none()).into(),
            early,
            _memory: Some(memory),
            ..Live::new(guest, Some(engine), snapshot)
        })
    }
}

impl Live {
    pub fn new(guest: Guest, engine: Option<Engine>, snapshot: &Arc<Snapshot>) -> Self {
        Self {
            guest,
            place: Place::default(),
            engine,
            base: snapshot.clone().into(),
            interruption: OnceLock::new(),
            snapshot_id: snapshot.summary.id.clone(),
            lacks_working_set: false.into(),
            early: None,
            _memory: None,
        }
    }

    pub(super) fn capture(&self, naming: Naming, sandbox: &Sandbox, mode: BranchMode) -> Capture {
        let (base, heritage) = (lock(&self.base).clone(), sandbox.heritage());
        Capture {
            naming,
            machine: base.summary.machine.clone(),
            base: Base::Snapshot(base),
            source: Some((sandbox.clone(), mode)),
            is_measured: mode != BranchMode::Full,
            note: None,
            heritage: (heritage != Heritage::default()).then(|| serde_json::json!(heritage)),
            stages: Vec::new(),
            is_last: false,
            early: self.early.clone(),
        }
    }

    /// After its first call: what it has touched so far is what later children fetch first.
    pub(super) fn record_working_set(self: &Arc<Self>, snapshots: &Snapshots) {
        if !self.lacks_working_set.swap(false, Ordering::Relaxed) {
            return;
        }
        let (live, snapshots) = (self.clone(), snapshots.clone());
        crate::spawn(async move {
            let (Some(pages), id) = (live.guest.touched_pages().await, live.snapshot_id.clone())
            else {
                return;
            };
            drop(live);
            if let Err(error) =
                snapshots.with_store(move |store| store.set_working_set(&id, &pages)).await
            {
                tracing::warn!("a working set was not recorded: {error}");
            }
        });
    }
}
