//! A sandbox's change of worker: after a loss, or to drain one.
//!
//! The new worker stores it as paused, and only then takes its record, in one transaction. So of
//! any that race one wins, and a crash leaves it whole on the worker that the record names.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use axum::http::Method;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use warmfork_etcd::{Entry, Revision};

use super::checkpoints::resume_when_possible;
use super::sandboxes::Record;
use super::{Member, members, unavailable};
use crate::network::KeptCredential;
use crate::sandbox::{Luggage, checkpoint_tag};
use crate::{Error, ErrorCode, EventKind, Sandbox, SandboxState, WorkspaceStatus, joined, spawn};

const MOVES_AT_ONCE: usize = 4;
/// It may have to download the whole of a large guest.
const ARRIVAL_TIME: Duration = Duration::from_secs(3600);
const UPLOAD_TIME: Duration = Duration::from_secs(600);

/// What a worker is asked to take over.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    id: String,
    from: String,
    /// Of its record, which must not have changed.
    revision: Revision,
    /// Whether that worker's lease has ended, and it is not the one that asks.
    is_loss: bool,
    resumes: bool,
    luggage: Luggage,
    credentials: Vec<KeptCredential>,
}

#[derive(Default)]
pub struct Drained {
    pub moved: Vec<String>,
    /// Each with the reason.
    pub left: Vec<(String, String)>,
    pub uploads: usize,
}

impl Member {
    /// Waits while a sandbox is arriving here, or leaving.
    pub async fn await_move(&self, id: &str) {
        if self.publisher.moves.is_taken(id) {
            drop(self.publisher.moves.take(id).await);
        }
    }

    /// Has some worker restore it. Returns false if it has no checkpoint that any could run.
    pub(super) async fn restore(&self, id: &str, entry: &Entry<Record>) -> Result<bool, Error> {
        let Some(luggage) = entry.value.luggage.clone() else { return Ok(false) };
        let (from, revision) = (entry.value.worker.clone(), entry.revision);
        let handover = Handover {
            id: id.into(),
            from,
            revision,
            is_loss: true,
            resumes: !entry.value.is_paused(),
            luggage,
            credentials: Vec::new(),
        };
        match self.hand_over(handover).await {
            Err(error) if is_for_good(&error) => {
                tracing::warn!("sandbox {id} cannot be restored: {error}");
                Ok(false)
            }
            other => other.map(|()| true),
        }
    }

    async fn hand_over(&self, handover: Handover) -> Result<(), Error> {
        let (tag, avoided) = (checkpoint_tag(&handover.id), [handover.from.clone()]);
        self.tags.check_can_be_fetched(&tag).await?;
        let plan =
            self.plan(&tag, (1, None), (1, &avoided)).await?.expect("a checkpoint is shared");
        let Some(chosen) = plan.shares.iter().find(|share| share.verdict.children > 0) else {
            return Err(plan.hopeless(&tag).unwrap_or_else(|| plan.overloaded(1)));
        };
        if chosen.worker.name == self.fleet().name() {
            return self.take_over(handover).await;
        }
        let body = serde_json::to_vec(&handover).expect("it is plain data").into();
        let route = (Method::POST, "/peer/take-over");
        let answer = self.scope().call(&chosen.worker, route, body, (ARRIVAL_TIME, 1 << 20)).await;
        match &*answer.map_err(unavailable)? {
            b"" => Ok(()),
            reason => Err(Error::new(ErrorCode::SnapshotDamaged, String::from_utf8_lossy(reason))),
        }
    }

    /// For another worker: nothing, or why no worker could take it.
    pub async fn answer_handover(&self, handover: Handover) -> Result<String, Error> {
        match self.take_over(handover).await {
            Err(error) if is_for_good(&error) => Ok(error.to_string()),
            other => other.map(|()| String::new()),
        }
    }

    /// It also succeeds if another worker was first.
    async fn take_over(&self, handover: Handover) -> Result<(), Error> {
        let member = self.clone();
        joined(spawn(async move {
            let Handover { id, from, revision, is_loss, resumes, luggage, credentials } = handover;
            let (core, _turn) = (member.core(), member.publisher.moves.take(&id).await);
            if member.controller.sandbox(&id).is_ok() {
                return Ok(());
            }
            let lost_worker = is_loss.then(|| from.clone());
            let sandbox = Sandbox::unpack(core, &id, (luggage, credentials), lost_worker).await?;
            let gone = is_loss.then(|| members::key_of(&from));
            if !member.take_record(&sandbox, revision, gone.as_deref()).await {
                sandbox.throw_away(core).await;
                return Ok(());
            }
            if is_loss {
                tracing::warn!("sandbox {id} of worker {from} is restored from its checkpoint");
                core.journal.note(EventKind::SandboxRestored, &id);
            }
            if resumes && let Err(error) = sandbox.resume().await {
                tracing::warn!("sandbox {id} has arrived, and is paused for now: {error}");
                tokio::spawn(resume_when_possible(sandbox, member.fleet().lease_time() / 5));
            }
            core.deadlines.notify_one();
            Ok(())
        }))
        .await
    }

    /// Whether it is given no new sandboxes. That lasts until its daemon ends.
    pub fn set_draining(&self, is_draining: bool) {
        self.fleet().0.is_draining.store(is_draining, Ordering::Relaxed);
    }

    /// Moves what it can of every tenant's to other workers, and waits for this one's uploads.
    pub async fn drain(&self) -> Drained {
        self.set_draining(true);
        let (members, mut drained) = (self.fleet().members(), Drained::default());
        let of_member = |member: &Member| {
            let (member, sandboxes) = (member.clone(), member.controller.sandboxes());
            sandboxes.into_iter().map(move |sandbox| member.clone().send_away(sandbox))
        };
        let moves: Vec<_> = members.iter().flat_map(of_member).collect();
        for (id, outcome) in stream::iter(moves).buffered(MOVES_AT_ONCE).collect::<Vec<_>>().await {
            match outcome {
                Ok(()) => drained.moved.push(id),
                Err(error) if error.code() == ErrorCode::SandboxNotFound => {}
                Err(error) => drained.left.push((id, error.to_string())),
            }
        }
        let (started, uploads) =
            (Instant::now(), || members.iter().map(|it| it.tags.uploads()).sum());
        while uploads() > 0 && started.elapsed() < UPLOAD_TIME {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Drained { uploads: uploads(), ..drained }
    }

    async fn send_away(self, sandbox: Sandbox) -> (String, Result<(), Error>) {
        let id = sandbox.id().to_owned();
        (id, joined(spawn(async move { self.try_sending(&sandbox).await })).await)
    }

    /// After a failure it goes on here.
    async fn try_sending(&self, sandbox: &Sandbox) -> Result<(), Error> {
        let id = sandbox.id();
        sandbox.check_microvm("moving a sandbox").and(sandbox.check_may_travel())?;
        let is_its = |status: &WorkspaceStatus| *status == WorkspaceStatus::Running(id.into());
        if let Some(workspace) =
            self.controller.workspaces().await?.iter().find(|it| is_its(&it.status))
        {
            return Err(Error::invalid(format!(
                "it is workspace {}, which stays on its worker",
                workspace.name
            )));
        }
        let _turn = self.publisher.moves.take(id).await;
        sandbox.set_leaving(true);
        let resumes = sandbox.info().state == SandboxState::Running;
        sandbox.pause().await.inspect_err(|_| sandbox.set_leaving(false))?;
        let send = async {
            sandbox.flush_volumes().await?;
            sandbox.checkpoint().await?;
            let (from, revision) = (self.fleet().name().into(), self.offer_record(sandbox).await?);
            let (luggage, credentials) = (sandbox.luggage(), sandbox.credentials());
            self.hand_over(Handover {
                id: id.into(),
                from,
                revision,
                is_loss: false,
                resumes,
                luggage,
                credentials,
            })
            .await
        };
        let sent = send.await;
        let has_left = self.withdraw_record(id).await;
        if sandbox.checkpoint_period().is_none() {
            let _ = self.controller.snapshots().delete_force(&checkpoint_tag(id)).await;
        }
        if has_left {
            return Ok(());
        }
        sandbox.set_leaving(false);
        if resumes {
            sandbox.resume().await?;
        }
        sent.and(Err(unavailable("no other worker took it")))
    }
}

fn is_for_good(error: &Error) -> bool {
    use ErrorCode::{SnapshotDamaged, SnapshotIncompatible, SnapshotNotFound};
    matches!(error.code(), SnapshotNotFound | SnapshotDamaged | SnapshotIncompatible)
}
