//! What a sandbox was granted, and for how long. While it is paused, a record holds this.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use warmfork_protocol::{Reply, Request};
use warmfork_snapshots::Snapshot;

use super::{Mount, Phase, Restoration, Sandbox};
use crate::controller::Core;
use crate::labels::Marks;
use crate::network::Egress;
use crate::{Error, ErrorCode, Resources, Update, lock};

const RECORD_KIND: &str = "paused_terms";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Terms {
    pub marks: Marks,
    pub idle_pause: Option<Duration>,
    pub heritage: Heritage,
    /// Its network's namespace gets a name on the host.
    pub names_namespace: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint_period: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restoration: Option<Restoration>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Mount>,
}

/// What the children of its branches inherit. A manifest stores this.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Heritage {
    pub egress: Option<Egress>,
    /// What DNS has told the guest, which it may have cached.
    pub answers: serde_json::Value,
    pub resources: Resources,
    pub has_secrets: bool,
}

impl Heritage {
    pub fn of(snapshot: &Snapshot) -> Result<Self, Error> {
        let stored = snapshot.summary.origin.heritage.as_ref();
        stored.map(Self::deserialize).transpose().map(Option::unwrap_or_default).map_err(|error| {
            let message = format!("the snapshot's limits are of a later version: {error}");
            Error::new(ErrorCode::SnapshotIncompatible, message)
        })
    }
}

impl Sandbox {
    /// Changes its labels, its time to live, or when it pauses.
    pub async fn update(&self, update: Update) -> Result<(), Error> {
        update.check()?;
        if let Some(Some(_)) = update.idle_pause {
            self.check_microvm("pausing when idle")?;
        }
        let core = self.core()?;
        // At once, as a time to live may be about to end.
        self.apply(&update);
        let _no_transition = self.0.gate.read().await;
        self.apply(&update);
        core.deadlines.notify_one();
        self.record().await;
        if self.is_paused() { self.store_terms(&core).await } else { Ok(()) }
    }

    pub(crate) fn apply(&self, update: &Update) {
        self.note_use();
        let terms = &mut lock(&self.0.state).terms;
        terms.marks.apply(update);
        terms.idle_pause = update.idle_pause.unwrap_or(terms.idle_pause);
    }

    pub(super) async fn store_terms(&self, core: &Core) -> Result<(), Error> {
        let terms = Terms { heritage: self.heritage(), ..lock(&self.0.state).terms.clone() };
        core.snapshots
            .keep(RECORD_KIND, self.id(), Some(terms).filter(|it| *it != Terms::default()))
            .await
    }

    pub(super) async fn forget_terms(&self, core: &Core) {
        let _ = core.snapshots.keep(RECORD_KIND, self.id(), None::<Terms>).await;
    }

    /// Another controller of the data folder may have changed them.
    pub(super) async fn load_terms(&self, core: &Core) -> Result<(), Error> {
        let stored = core.snapshots.kept(RECORD_KIND, self.id()).await?;
        lock(&self.0.state).terms = stored.unwrap_or_default();
        Ok(())
    }

    pub(super) fn is_paused(&self) -> bool {
        matches!(lock(&self.0.state).phase, Phase::Paused)
    }

    /// How long until it expires or could be idle enough to pause.
    pub(crate) fn time_to_deadline(&self, now: Duration) -> Option<Duration> {
        let is_running = self.live().is_ok();
        let (idle_since, terms) = (self.idle_since().unwrap_or(now), &lock(&self.0.state).terms);
        let pause = terms.idle_pause.filter(|_| is_running);
        let pause = pause.map(|limit| (idle_since + limit).saturating_sub(now));
        pause.into_iter().chain(terms.marks.time_left()).min()
    }

    /// Deletes it or pauses it, if that is due.
    pub(crate) async fn meet_deadline(&self) -> Result<(), Error> {
        if self.is_paused() {
            let _no_transition = self.0.gate.read().await;
            if self.is_paused() {
                self.load_terms(&*self.core()?).await?;
            }
        }
        if lock(&self.0.state).terms.marks.has_expired() {
            tracing::info!("sandbox {} has reached its time to live", self.id());
            return self.delete().await;
        }
        let paused = self.transition(async |sandbox, core| {
            let is_due =
                || sandbox.time_to_deadline(core.config.clock.now()) == Some(Duration::ZERO);
            if !is_due() {
                return Ok(());
            }
            let live = sandbox.live()?;
            let asked = live.guest.ask(Request::ListProcesses, live.guest.patience).await;
            match asked.map_err(|error| sandbox.explain(&live, error))? {
                Reply::Processes(_, false) if is_due() => sandbox.pause_now(&core).await,
                _ => Ok(()),
            }
        });
        let paused = paused.await;
        // If it still runs, it is looked at again after as long.
        self.note_use();
        paused
    }
}
