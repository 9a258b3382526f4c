//! The routes that store a sandbox's state, or change it.

use axum::Json;
use axum::http::StatusCode;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinHandle;
use tracing::Instrument;
use warmfork::{BranchMode, ErrorCode, SnapshotInfo};

use super::failure::{Body, Failure, Name, Reply};
use super::wire::{BranchRequest, ErrorBody, RollbackRequest, Sandbox, Snapshot};
use super::{Daemon, Shared};

impl Daemon {
    /// Branches, pauses and suspensions share these.
    pub(super) fn branch_slot(&self) -> Reply<OwnedSemaphorePermit> {
        self.branch_slots.clone().try_acquire_owned().map_err(|_| {
            let text = format!("{} branches are under way; try again soon", self.branch_cap);
            Failure::new(StatusCode::SERVICE_UNAVAILABLE, "too_many_branches", text)
        })
    }
}

/// Runs `work` to its end even if the client leaves, so that the slot is held for as long.
pub(super) async fn in_slot<T: Send + 'static>(
    slot: OwnedSemaphorePermit,
    work: impl Future<Output = Result<T, warmfork::Error>> + Send + 'static,
) -> Reply<T> {
    outcome(tokio::spawn(async move { (work.await, slot).0 }.in_current_span())).await
}

async fn outcome<T>(task: JoinHandle<Result<T, warmfork::Error>>) -> Reply<T> {
    Ok(task
        .await
        .map_err(|panic| warmfork::Error::new(ErrorCode::Internal, panic.to_string()))??)
}

/// Takes a snapshot of a sandbox, which runs on. It waits for any earlier branch of that sandbox.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/branch", params(("id" = String, Path)), request_body = BranchRequest,
    responses((status = 201, body = Snapshot), (status = 202, body = Snapshot), (status = "default", body = ErrorBody)))]
pub async fn branch(
    daemon: Shared,
    id: Name,
    request: Body<BranchRequest>,
) -> Reply<(StatusCode, Json<Snapshot>)> {
    let (id, Json(request)) = (id?.0, request?);
    let tag_fault = match &request.tag {
        Some(tag) => daemon.controller.snapshots().check_free(tag).await.err(),
        None => None,
    };
    // The checks are in forkd's order.
    let refuse = |code| tag_fault.clone().filter(|fault| fault.code() == code).map_or(Ok(()), Err);
    refuse(ErrorCode::InvalidArgument)?;
    let slot = daemon.branch_slot()?;
    refuse(ErrorCode::SnapshotWriting)?;
    let branch = request.to_branch().map_err(Failure::invalid)?;
    tag_fault.map_or(Ok(()), Err)?;
    let sandbox = daemon.controller.sandbox(&id)?;

    let describe = |info: SnapshotInfo| {
        let took_diff = request.asks_for_live() && info.mode != Some(BranchMode::Live);
        let warning = "this engine cannot copy memory while its guest runs, so it took a diff";
        Json(Snapshot { warning: took_diff.then(|| warning.into()), ..info.into() })
    };
    if request.wait {
        let info = in_slot(slot, async move { sandbox.branch(branch).await }).await?;
        return Ok((StatusCode::CREATED, describe(info)));
    }
    let begun = tokio::spawn(async move {
        let pending = sandbox.begin_branch(branch).await?;
        let info = pending.info().clone();
        tokio::spawn(in_slot(slot, pending.finished()));
        Ok(info)
    });
    let info = outcome(begun).await?;
    Ok((StatusCode::ACCEPTED, describe(info)))
}

/// Gives a sandbox a snapshot's memory and disk, under the same id.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/rollback", params(("id" = String, Path)), request_body = RollbackRequest,
    responses((status = 200, body = Sandbox), (status = "default", body = ErrorBody)))]
pub async fn rollback(
    daemon: Shared,
    id: Name,
    request: Body<RollbackRequest>,
) -> Reply<Json<Sandbox>> {
    let (Json(request), sandbox) = (request?, daemon.controller.sandbox(&id?)?);
    sandbox.rollback(&request.tag).await?;
    Ok(Json(daemon.describe(&sandbox)))
}

/// Stores a sandbox durably, and frees its memory.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause", params(("id" = String, Path)),
    responses((status = 200, body = Sandbox), (status = "default", body = ErrorBody)))]
pub async fn pause(daemon: Shared, id: Name) -> Reply<Json<Sandbox>> {
    let sandbox = daemon.controller.sandbox(&id?)?;
    let paused = async move { sandbox.pause().await.map(|()| sandbox) };
    Ok(Json(daemon.describe(&in_slot(daemon.branch_slot()?, paused).await?)))
}

/// Lets a paused sandbox go on, under the same id.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resume", params(("id" = String, Path)),
    responses((status = 200, body = Sandbox), (status = "default", body = ErrorBody)))]
pub async fn resume(daemon: Shared, id: Name) -> Reply<Json<Sandbox>> {
    let sandbox = daemon.controller.sandbox(&id?)?;
    sandbox.resume().await?;
    Ok(Json(daemon.describe(&sandbox)))
}
