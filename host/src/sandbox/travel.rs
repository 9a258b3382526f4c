//! A microVM's way to another worker of a fleet: its state as a checkpoint, and the rest as luggage.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use warmfork_snapshots::{Dependents, Naming, Origin, Snapshot};

use super::transitions::PausedNote;
use super::{Heritage, Phase, Sandbox, Terms};
use crate::controller::Core;
use crate::microvm::Capture;
use crate::network::KeptCredential;
use crate::{BranchMode, Error, ErrorCode, Rung, joined, lock, spawn};

pub(crate) const CHECKPOINT_PREFIX: &str = "checkpoint-";

/// That a sandbox went back to its checkpoint, because its worker was lost.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Restoration {
    /// The worker that was lost.
    pub lost_worker: String,
    /// When the checkpoint was taken. All that the sandbox did later is undone.
    pub checkpoint_at: SystemTime,
    /// How often this has happened to it.
    pub count: u64,
}

/// What a sandbox has on the host, which may have changed since its checkpoint.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Luggage {
    terms: Terms,
    ports: Vec<u16>,
}

pub(crate) fn checkpoint_tag(id: &str) -> String {
    format!("{CHECKPOINT_PREFIX}{id}")
}

impl Sandbox {
    pub(crate) fn checkpoint_period(&self) -> Option<Duration> {
        lock(&self.0.state).terms.checkpoint_period
    }

    /// Fails while another worker may have restored it. It then has no callers and no network.
    pub(super) fn check_may_act(&self) -> Result<(), Error> {
        let member = self.checkpoint_period().and_then(|_| self.0.core.upgrade()?.member());
        member.map_or(Ok(()), |member| member.check_is_sole_owner())
    }

    /// While another worker is being offered it, nothing gives it a new guest here.
    pub(crate) fn set_leaving(&self, is_leaving: bool) {
        self.0.is_leaving.store(is_leaving, Ordering::Relaxed);
    }

    /// A paused sandbox cannot have changed while this stays the same.
    pub(crate) fn last_used(&self) -> Duration {
        lock(&self.0.state).last_used
    }

    pub(crate) fn luggage(&self) -> Luggage {
        let ports = lock(&self.0.ports).keys().copied().collect();
        let mut terms = lock(&self.0.state).terms.clone();
        // They change all the time, and a checkpoint has those that its guest knows.
        terms.heritage.answers.take();
        Luggage { terms, ports }
    }

    /// They go only from one worker straight to another.
    pub(crate) fn credentials(&self) -> Vec<KeptCredential> {
        lock(&self.0.state).uplink.credentials.iter().cloned().map(Into::into).collect()
    }

    /// Fails unless its state may go to the object store.
    pub(crate) fn check_may_travel(&self) -> Result<(), Error> {
        self.check_microvm("a checkpoint")?;
        let message =
            || format!("sandbox {} has secrets, which a checkpoint would store", self.id());
        match lock(&self.0.state).terms.heritage.has_secrets {
            true => Err(Error::new(ErrorCode::SecretsInSandbox, message())),
            false => Ok(()),
        }
    }

    /// Stores it as it is now, running or paused, in place of its last checkpoint.
    pub(crate) async fn checkpoint(&self) -> Result<(), Error> {
        let (sandbox, core) = (self.clone(), self.core()?);
        joined(spawn(async move {
            let (_turn, tag) = (sandbox.0.turn.lock().await, checkpoint_tag(sandbox.id()));
            sandbox.check_may_travel().and(core.check_disk())?;
            core.snapshots.check_quota().await?;
            let replaces = match core.snapshots.to_replace(&tag).await {
                Err(error) if error.code() == ErrorCode::SnapshotNotFound => None,
                other => other?,
            };
            let (identity, history) =
                (sandbox.0.identity.clone(), lock(&sandbox.0.state).history.clone());
            let naming = Naming { tag, replaces, parents: history.ancestry(), ..Naming::default() };
            if sandbox.is_paused() {
                let paused = core.snapshots.load_hidden(sandbox.paused_tag()).await?;
                return copy(&core, naming, paused.summary.origin.clone(), paused).await;
            }
            let (live, note) =
                (sandbox.live()?, serde_json::json!(PausedNote { identity, history }));
            let capture =
                Capture { note: Some(note), ..live.capture(naming, &sandbox, BranchMode::Diff) };
            let captured = live.guest.capture(&core.snapshots, capture, |_| {}).await;
            let snapshot = Arc::new(captured.map_err(|error| sandbox.explain(&live, error))?);
            let _old_base = std::mem::replace(&mut *lock(&live.base), snapshot.clone());
            sandbox.record().await;
            live.guest.commit(&snapshot).await;
            Ok(())
        }))
        .await
    }

    /// Stores the sandbox `id` here as paused, from its checkpoint. It is not registered yet.
    pub(crate) async fn unpack(
        core: &Arc<Core>,
        id: &str,
        (Luggage { mut terms, ports }, credentials): (Luggage, Vec<KeptCredential>),
        lost_worker: Option<String>,
    ) -> Result<Self, Error> {
        let checkpoint = core.snapshots.load(&checkpoint_tag(id)).await?;
        let origin = checkpoint.summary.origin.clone();
        let note =
            origin.note.clone().and_then(|note| serde_json::from_value::<PausedNote>(note).ok());
        let note = note.filter(|note| note.identity.id == id).ok_or_else(|| {
            Error::new(
                ErrorCode::SnapshotNotFound,
                format!("{} is not a checkpoint", checkpoint.tag),
            )
        })?;
        if let Some(lost_worker) = lost_worker {
            let checkpoint_at = UNIX_EPOCH + Duration::from_secs(origin.created_at_unix);
            terms.restoration = Some(Restoration {
                lost_worker,
                checkpoint_at,
                count: 1 + terms.restoration.map_or(0, |earlier| earlier.count),
            });
        }
        terms.heritage.answers = Heritage::of(&checkpoint)?.answers;
        let kind = (Rung::MicroVm, checkpoint.summary.machine.engine.parse().ok());
        let charge = core.account.charge_existing(0);
        let sandbox =
            Self::assemble(core, note.identity, kind, Phase::Paused, note.history, charge);
        {
            let state = &mut lock(&sandbox.0.state);
            state.terms = terms;
            state.uplink.credentials = credentials.into_iter().map(Into::into).collect();
        }
        sandbox.store_terms(core).await?;
        copy(core, Naming::durable(sandbox.paused_tag()), origin, checkpoint).await?;
        for error in ports.into_iter().filter_map(|port| sandbox.listen_for(port, None).err()) {
            tracing::warn!("a port of sandbox {id} is closed: {error}");
        }
        Ok(sandbox)
    }

    /// Undoes [`Self::unpack`].
    pub(crate) async fn throw_away(&self, core: &Core) {
        self.discard().await;
        self.forget_terms(core).await;
        let _ = core.snapshots.remove(self.paused_tag(), Dependents::Unlink).await;
    }
}

async fn copy(core: &Core, naming: Naming, origin: Origin, of: Arc<Snapshot>) -> Result<(), Error> {
    let described = (origin, of.summary.machine.clone());
    core.snapshots
        .with_store(move |store| store.derive(&naming, &of, described, None).map(drop))
        .await
}
