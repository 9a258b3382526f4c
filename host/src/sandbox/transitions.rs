//! Rolling a sandbox back, pausing it and resuming it, all under one id.
//!
//! Each makes the new state before it ends the old, so a failure changes nothing. A paused sandbox
//! is a hidden snapshot with a note, which any later controller takes up.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use warmfork_snapshots::{Dependents, Naming, Snapshot, Summary};

use super::{Heritage, History, Live, Phase, Sandbox, State};
use crate::controller::Core;
use crate::guest::{Identity, Waking};
use crate::microvm::Capture;
use crate::tenants::Taken;
use crate::{BranchMode, Engine, Error, ErrorCode, EventKind, Rung, joined, lock, spawn, step};

const PAUSED_PREFIX: &str = ".paused-";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct PausedNote {
    pub identity: Identity,
    pub history: History,
}

impl Sandbox {
    /// Gives it the memory, disk and processes of the snapshot `tag`, renewed as by a fork. Calls
    /// in flight end with [`ErrorCode::CallInterrupted`]. It also revives one that is paused,
    /// stopped or lost.
    pub async fn rollback(&self, tag: &str) -> Result<(), Error> {
        self.check_microvm("a rollback")?;
        let tag = tag.to_owned();
        self.transition(async move |sandbox, core| {
            let snapshot = core.snapshots.load(&tag).await?;
            core.approvals.check(&tag, &snapshot.summary)?;
            let found = Heritage::of(&snapshot)?;
            {
                let own = &mut lock(&sandbox.0.state).terms.heritage;
                own.has_secrets |= found.has_secrets;
                // The guest has a device, which must lead somewhere, if only to a refusal.
                own.egress = own.egress.take().or(found.egress.map(|_| Default::default()));
            }
            if let Ok(live) = sandbox.live() {
                sandbox.write_back_if_possible(&live).await;
            }
            sandbox.replace_vm(&core, &snapshot, Waking::Renewed).await
        })
        .await
    }

    /// Stores it durably and ends its VM, which frees its memory. It outlives its controller.
    /// Calls in flight end with [`ErrorCode::CallInterrupted`], and their code goes on at the resume.
    pub async fn pause(&self) -> Result<(), Error> {
        self.check_microvm("a pause")?;
        self.transition(async |sandbox, core| sandbox.pause_now(&core).await).await
    }

    /// Within a transition.
    pub(super) async fn pause_now(&self, core: &Core) -> Result<(), Error> {
        if self.is_paused() {
            return Ok(());
        }
        let (identity, history) = (self.0.identity.clone(), lock(&self.0.state).history.clone());
        let note = serde_json::json!(PausedNote { identity, history });
        let captured = async {
            self.store_terms(core).await?;
            self.capture_last(core, Naming::durable(self.paused_tag()), BranchMode::Diff, note)
                .await
        };
        let paused = match captured.await {
            Ok((live, _)) => {
                let was_deleted = self.enter(Phase::Paused).is_none();
                self.record().await;
                step("pause.recorded");
                live.interrupt("paused").await;
                if !was_deleted {
                    core.journal.note(EventKind::SandboxPaused, self.id());
                    if self.may_commit() {
                        // If this fails it goes on in the background.
                        let _ = self.flush_volumes().await;
                    }
                    return self.count_as(|_| 0).map(drop);
                }
                core.snapshots.remove(self.paused_tag(), Dependents::Unlink).await?;
                Err(Error::sandbox_not_found(self.id()))
            }
            Err(error) => Err(error),
        };
        self.forget_terms(core).await;
        paused
    }

    /// Lets a paused sandbox go on where it was. Only its clock is set.
    pub async fn resume(&self) -> Result<(), Error> {
        self.check_microvm("a resume")?;
        self.transition(async |sandbox, core| {
            if !matches!(lock(&sandbox.0.state).phase, Phase::Paused) {
                return sandbox.live().map(drop);
            }
            let loaded = core.snapshots.load_hidden(sandbox.paused_tag()).await;
            let snapshot = loaded.map_err(|error| sandbox.unless_taken(&core, error))?;
            sandbox.replace_vm(&core, &snapshot, Waking::Unchanged).await
        })
        .await
    }

    /// Stores it durably under `naming`, and deletes it.
    pub(crate) async fn end_as_snapshot(
        &self,
        mut naming: Naming,
        mode: BranchMode,
        note: serde_json::Value,
    ) -> Result<Snapshot, Error> {
        self.transition(async move |sandbox, core| {
            naming.parents = lock(&sandbox.0.state).history.ancestry();
            let (live, snapshot) = sandbox.capture_last(&core, naming, mode, note).await?;
            lock(&core.sandboxes).remove(sandbox.id());
            sandbox.enter(Phase::Deleted);
            let recorded = core.record(std::slice::from_ref(&sandbox)).await;
            live.interrupt("suspended").await;
            recorded.rostered().await;
            sandbox.release().await;
            core.journal.note(EventKind::SnapshotCreated, &snapshot.tag);
            core.journal.note(EventKind::SandboxDeleted, sandbox.id());
            Ok(snapshot)
        })
        .await
    }

    /// The paused sandboxes of a data folder.
    pub(crate) async fn find_paused(core: &Arc<Core>) -> Result<Vec<Self>, Error> {
        let found = core.snapshots.with_store(|store| {
            let with_summary = |tag: String| {
                Some((tag.strip_prefix(PAUSED_PREFIX)?.to_owned(), store.summary(&tag).ok()))
            };
            Ok(store.tags()?.into_iter().filter_map(with_summary).collect::<Vec<_>>())
        });
        // One whose manifest is unreadable is listed too: a resume says why, and it can be deleted.
        let revive = |(id, summary): (String, Option<Summary>)| {
            let engine = summary.as_ref().and_then(|summary| summary.machine.engine.parse().ok());
            let note =
                summary.and_then(|summary| serde_json::from_value(summary.origin.note?).ok());
            let PausedNote { identity, history } = note.unwrap_or_default();
            let engine = engine.or(Some(Engine::Builtin));
            let (identity, charge) = (Identity { id, ..identity }, core.account.charge_existing(0));
            Self::assemble(core, identity, (Rung::MicroVm, engine), Phase::Paused, history, charge)
        };
        let sandboxes: Vec<Self> = found.await?.into_iter().map(revive).collect();
        for sandbox in &sandboxes {
            sandbox.load_terms(core).await?;
        }
        Ok(sandboxes)
    }

    pub(super) fn paused_tag(&self) -> String {
        format!("{PAUSED_PREFIX}{}", self.id())
    }

    /// Runs `change` in its turn, in a task of its own, while new calls wait.
    pub(super) async fn transition<
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    >(
        &self,
        change: impl FnOnce(Self, Arc<Core>) -> F + Send + 'static,
    ) -> Result<T, Error> {
        let (sandbox, core) = (self.clone(), self.core()?);
        joined(spawn(async move {
            let _held = (sandbox.0.turn.lock().await, sandbox.0.gate.write().await);
            change(sandbox.clone(), core).await
        }))
        .await
    }

    /// Leaves the guest frozen, unless it fails.
    async fn capture_last(
        &self,
        core: &Core,
        naming: Naming,
        mode: BranchMode,
        note: serde_json::Value,
    ) -> Result<(Arc<Live>, Snapshot), Error> {
        let live = self.live()?;
        // One that must stand still cannot ask etcd.
        if self.check_may_act().is_ok() {
            core.snapshots.check_quota().await?;
        }
        self.write_back_if_possible(&live).await;
        let capture =
            Capture { note: Some(note), is_last: true, ..live.capture(naming, self, mode) };
        let captured = live.guest.capture(&core.snapshots, capture, |_| {}).await;
        let snapshot = captured.map_err(|error| self.explain(&live, error))?;
        Ok((live, snapshot))
    }

    async fn replace_vm(
        &self,
        core: &Arc<Core>,
        snapshot: &Arc<Snapshot>,
        waking: Waking,
    ) -> Result<(), Error> {
        let bytes = self.0.identity.most_memory(snapshot);
        self.check_may_act()?;
        if self.0.is_leaving.load(Ordering::Relaxed) {
            let message = format!("sandbox {} is moving to another worker: try again", self.id());
            return Err(Error::new(ErrorCode::Unavailable, message));
        }
        let before = self.count_as(|before| before.max(bytes))?;
        let replace = async {
            if let Some(member) = core.member().filter(|_| bytes > before) {
                member.confirm(Taken { sandboxes: 0, bytes: bytes - before }).await?;
            }
            self.swap_vms(core, snapshot, waking).await
        };
        let replaced = replace.await;
        self.count_as(|_| if replaced.is_ok() { bytes } else { before })?;
        replaced
    }

    /// Changes its part of the quota of memory, and returns what that was.
    fn count_as(&self, bytes: impl FnOnce(u64) -> u64) -> Result<u64, Error> {
        let Some(charge) = &mut *lock(&self.0.charge) else { return Ok(0) };
        let before = charge.bytes();
        charge.resize(bytes(before)).map(|()| before)
    }

    async fn swap_vms(
        &self,
        core: &Core,
        snapshot: &Arc<Snapshot>,
        waking: Waking,
    ) -> Result<(), Error> {
        let (was_paused, bytes) = (self.is_paused(), self.0.identity.most_memory(snapshot));
        let tickets = match self.live() {
            Ok(_) => vec![core.admission.ticket(bytes)],
            Err(_) => core.admit(1, bytes).await?,
        };
        let starting = core.microvm()?.starts.acquire().await;
        // The old VM's jail still has its name.
        let live =
            Arc::new(core.start_vm(snapshot, core.new_id("sb"), &self.0.identity, waking).await?);
        drop(starting);
        tickets.into_iter().for_each(|ticket| ticket.give_to(&live));
        if let Err(error) = self.outfit(core, &live, waking).await {
            live.guest.end().await;
            if let Ok(old) = self.live() {
                let _ = self.mount_volumes(&old, Waking::Unchanged).await;
            }
            return Err(error);
        }
        let before = lock(&self.0.state).clone();
        if self.enter(Phase::Live(live.clone())).is_none() {
            live.guest.end().await;
            return Err(Error::sandbox_not_found(self.id()));
        }
        {
            let State { engine, history, .. } = &mut *lock(&self.0.state);
            *engine = live.engine;
            if waking == Waking::Renewed {
                (history.snapshot_tag, history.snapshot_id) =
                    (snapshot.tag.clone(), snapshot.summary.id.clone());
                history.branches.clear();
            }
        }
        // Before the old state goes, so that no kill finds it with neither.
        core.record(std::slice::from_ref(self)).await.rostered().await;
        step("replace.recorded");
        if let Phase::Live(old) = &before.phase {
            old.interrupt("rolled back").await;
        }
        // Of two controllers that both know it as paused, the one that removes this has it.
        if was_paused
            && let Err(error) = core.snapshots.remove(self.paused_tag(), Dependents::Unlink).await
        {
            self.enter(Phase::Paused);
            {
                let State { engine, history, .. } = &mut *lock(&self.0.state);
                (*engine, *history) = (before.engine, before.history);
            }
            self.record().await;
            live.guest.end().await;
            return Err(self.unless_taken(core, error));
        }
        if was_paused {
            self.forget_terms(core).await;
        }
        let kind = match waking {
            Waking::Renewed => EventKind::SandboxRolledBack,
            Waking::Unchanged => EventKind::SandboxResumed,
        };
        self.announce(core, kind);
        self.note_use();
        core.deadlines.notify_one();
        Ok(())
    }

    /// Forgets a paused sandbox that another controller has resumed or deleted.
    fn unless_taken(&self, core: &Core, error: Error) -> Error {
        if error.code() != ErrorCode::SnapshotNotFound {
            return error;
        }
        lock(&core.sandboxes).remove(self.id());
        Error::sandbox_not_found(self.id())
    }
}

impl Live {
    async fn interrupt(&self, how: &'static str) {
        let _ = self.interruption.set(how);
        self.guest.end().await;
    }
}
