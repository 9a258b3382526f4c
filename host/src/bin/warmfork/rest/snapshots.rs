//! The routes that make, describe and delete snapshots.

use std::time::UNIX_EPOCH;

use axum::Json;
use axum::http::StatusCode;
use warmfork::{Build, ErrorCode};

use super::Shared;
use super::failure::{Body, Failure, Name, Query, Reply};
use super::wire::{
    BranchRequest, CreateSnapshot, DeleteSnapshot, ErrorBody, Snapshot, SnapshotDetail,
};

const MAX_BOOT_WAIT_SECS: u64 = 60;

/// Every snapshot, by tag.
#[utoipa::path(get, path = "/v1/snapshots", operation_id = "list_snapshots",
    responses((status = 200, body = Vec<Snapshot>), (status = "default", body = ErrorBody)))]
pub async fn list(daemon: Shared) -> Reply<Json<Vec<Snapshot>>> {
    Ok(Json(daemon.controller.snapshots().list().await?.into_iter().map(Into::into).collect()))
}

/// Boots a kernel and a root filesystem from paths on the server, and takes their snapshot.
#[utoipa::path(post, path = "/v1/snapshots", operation_id = "create_snapshot", request_body = CreateSnapshot,
    responses((status = 201, body = Snapshot), (status = "default", body = ErrorBody)))]
pub async fn create(
    daemon: Shared,
    request: Body<CreateSnapshot>,
) -> Reply<(StatusCode, Json<Snapshot>)> {
    let Json(request) = request?;
    if request.boot_wait_secs > MAX_BOOT_WAIT_SECS {
        return Err(Failure::invalid(format!(
            "boot_wait_secs must be at most {MAX_BOOT_WAIT_SECS}"
        )));
    }
    let mut build = Build::new(request.tag).kernel(request.kernel).rootfs(request.rootfs);
    build =
        request.engine.map(|name| name.parse()).transpose()?.into_iter().fold(build, Build::engine);
    build = request.memory_mib.into_iter().fold(build, Build::memory_mib);
    build = request.vcpus.into_iter().fold(build, Build::vcpus);
    build = request.preload.into_iter().fold(build, Build::preload);
    let built = daemon.controller.build(build).await.map_err(|error| match error.code() {
        // forkd answers 400 here, and 409 for a branch.
        ErrorCode::SnapshotExists => Failure::from(error).with_status(StatusCode::BAD_REQUEST),
        _ => error.into(),
    })?;
    let warning = request
        .tap
        .map(|_| "`tap` is not used: guests have no network, and need none to be reached".into());
    Ok((StatusCode::CREATED, Json(Snapshot { warning, ..built.into() })))
}

/// A snapshot's files, and what it needs of a host.
#[utoipa::path(get, path = "/v1/snapshots/{tag}/info", operation_id = "snapshot_info", params(("tag" = String, Path)),
    responses((status = 200, body = SnapshotDetail), (status = "default", body = ErrorBody)))]
pub async fn info(daemon: Shared, tag: Name) -> Reply<Json<SnapshotDetail>> {
    Ok(Json(daemon.controller.snapshots().detail(&tag?).await?.into()))
}

/// Deletes a tag. Its sandboxes and its branches are not harmed.
#[utoipa::path(delete, path = "/v1/snapshots/{tag}", operation_id = "delete_snapshot",
    params(("tag" = String, Path), DeleteSnapshot), responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn delete(
    daemon: Shared,
    tag: Name,
    options: Query<DeleteSnapshot>,
) -> Reply<StatusCode> {
    let options = options?;
    if options.cascade && options.force {
        return Err(Failure::invalid("give `cascade` or `force`, not both"));
    }
    daemon.controller.snapshots().delete(&tag?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Takes a full snapshot of a sandbox, which runs on.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/branch", params(("id" = String, Path)), request_body = BranchRequest,
    responses((status = 201, body = Snapshot), (status = "default", body = ErrorBody)))]
pub async fn branch(
    daemon: Shared,
    id: Name,
    request: Body<BranchRequest>,
) -> Reply<(StatusCode, Json<Snapshot>)> {
    let (id, Json(request)) = (id?.0, request?);
    let _slot = daemon.branch_slots.try_acquire().map_err(|_| {
        let text = format!("{} branches are under way; try again soon", daemon.branch_cap);
        Failure::new(StatusCode::SERVICE_UNAVAILABLE, "too_many_branches", text)
    })?;
    let tag = request.tag.unwrap_or_else(|| {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        format!("branch-{id}-{}-{:04x}", now.as_secs(), now.subsec_nanos() as u16)
    });
    let snapshot = daemon.controller.sandbox(&id)?.branch(&tag).await?;
    Ok((StatusCode::CREATED, Json(snapshot.into())))
}
