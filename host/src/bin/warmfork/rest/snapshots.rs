//! The routes that make, describe, compact and delete snapshots.

use axum::Json;
use axum::http::header::{CONTENT_TYPE, USER_AGENT, VARY};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use warmfork::{Build, Compact, ErrorCode};

use super::Shared;
use super::failure::{Body, Failure, Name, Query, Reply, Who};
use super::labels::Selection;
use super::wire::{
    ByLabel, CompactSnapshot, CreateSnapshot, DeleteSnapshot, ErrorBody, Snapshot, SnapshotDetail,
};

const MAX_BOOT_WAIT_SECS: u64 = 60;

/// Every snapshot by tag, and then those still being written. A client whose user agent starts with
/// `agent-utilities/` gets the array under `snapshots` in an object, as it needs.
#[utoipa::path(get, path = "/v1/snapshots", operation_id = "list_snapshots", params(ByLabel),
    responses((status = 200, body = Vec<Snapshot>), (status = "default", body = ErrorBody)))]
pub async fn list(daemon: Shared, uri: Uri, headers: HeaderMap) -> Reply<Response> {
    let (selection, all) = (Selection::of(&uri)?, daemon.controller.snapshots().list().await?);
    let chosen = all.into_iter().filter(|snapshot| selection.matches(&snapshot.labels));
    let listed: Vec<Snapshot> = chosen.map(Into::into).collect();
    let is_from = |client: &[u8]| {
        headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(client))
    };
    // forkd's own client uses urllib too, but sends no type without a body.
    let may_be_old = is_from(b"Python-urllib/") && headers.contains_key(CONTENT_TYPE);
    let wants_object =
        is_from(b"agent-utilities/") || daemon.serves_old_agent_utilities && may_be_old;
    let body = if wants_object { json!({"snapshots": listed}) } else { json!(listed) };
    Ok(([(VARY, "User-Agent")], Json(body)).into_response())
}

/// Warms Python in an image, and stores the snapshot.
#[utoipa::path(post, path = "/v1/snapshots", operation_id = "create_snapshot", request_body = CreateSnapshot,
    responses((status = 201, body = Snapshot), (status = "default", body = ErrorBody)))]
pub async fn create(
    daemon: Shared,
    caller: Who,
    request: Body<CreateSnapshot>,
) -> Reply<(StatusCode, Json<Snapshot>)> {
    let Json(request) = request?;
    if request.boot_wait_secs > MAX_BOOT_WAIT_SECS {
        return Err(Failure::invalid(format!(
            "boot_wait_secs must be at most {MAX_BOOT_WAIT_SECS}"
        )));
    }
    if request.image.is_some() && request.rootfs.is_some() {
        return Err(Failure::invalid("give `image` or `rootfs`, not both"));
    }
    let (tag, has_kernel) = (request.tag.clone(), request.kernel.is_some());
    let mut build = request.kernel.into_iter().fold(Build::new(request.tag), Build::kernel);
    build = request.rootfs.into_iter().fold(build, Build::rootfs);
    build = request.image.as_deref().into_iter().fold(build, Build::image);
    build = request.packages.into_iter().fold(build, Build::package);
    build = request.rung.map(|name| name.parse()).transpose()?.into_iter().fold(build, Build::rung);
    build =
        request.engine.map(|name| name.parse()).transpose()?.into_iter().fold(build, Build::engine);
    build = request.memory_mib.into_iter().fold(build, Build::memory_mib);
    build = request.vcpus.into_iter().fold(build, Build::vcpus);
    let baseline = request.cpu_baseline.map(|name| name.parse()).transpose()?;
    build = baseline.into_iter().fold(build, Build::cpu_baseline);
    build = request.preload.into_iter().fold(build, Build::preload);
    if build.names_paths() {
        caller.check_may_name_paths()?;
    }
    let built = async {
        daemon.controller.snapshots().check_free(&tag).await?;
        daemon.controller.build(build).await
    };
    let built = built.await.map_err(|error| match error.code() {
        // forkd answers 400 here, and 409 for a branch.
        ErrorCode::SnapshotExists | ErrorCode::SnapshotWriting => {
            Failure::from(error).with_status(StatusCode::BAD_REQUEST)
        }
        _ => error.into(),
    })?;
    let warnings = [
        (
            request.tap.is_some(),
            "`tap` is not used: guests need none to be reached, and a create can ask for a `network`",
        ),
        (
            has_kernel && built.engine.is_none(),
            "`kernel` is not used: this rung runs on the host's",
        ),
    ];
    let warnings: Vec<_> =
        warnings.iter().filter(|(applies, _)| *applies).map(|(_, text)| *text).collect();
    let warning = (!warnings.is_empty()).then(|| warnings.join("; "));
    Ok((StatusCode::CREATED, Json(Snapshot { warning, ..built.into() })))
}

/// A snapshot's chain, its files, and what it needs of a host.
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
    caller: Who,
    tag: Name,
    options: Query<DeleteSnapshot>,
) -> Reply<StatusCode> {
    let (options, tag, snapshots) = (options?, tag?, daemon.controller.snapshots());
    caller.check_may_change_tag(&daemon.controller, &tag).await?;
    match (options.cascade, options.force) {
        (true, true) => return Err(Failure::invalid("give `cascade` or `force`, not both")),
        (true, false) => drop(snapshots.delete_cascade(&tag).await?),
        (false, true) => snapshots.delete_force(&tag).await?,
        (false, false) => snapshots.delete(&tag).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Copies a snapshot, with all its layers in one. The copy has no parent.
#[utoipa::path(post, path = "/v1/snapshots/{tag}/compact", params(("tag" = String, Path)), request_body = CompactSnapshot,
    responses((status = 200, body = Snapshot), (status = "default", body = ErrorBody)))]
pub async fn compact(
    daemon: Shared,
    tag: Name,
    request: Body<CompactSnapshot>,
) -> Reply<Json<Snapshot>> {
    let (tag, Json(request)) = (tag?.0, request?);
    let compact = Compact::new(tag, request.to).compress(request.compress);
    Ok(Json(daemon.controller.snapshots().compact(compact).await?.into()))
}

/// Answers when the snapshot is written, and would survive a power loss.
#[utoipa::path(post, path = "/v1/snapshots/{tag}/sync", params(("tag" = String, Path)),
    responses((status = 200, body = Snapshot), (status = "default", body = ErrorBody)))]
pub async fn sync(daemon: Shared, tag: Name) -> Reply<Json<Snapshot>> {
    Ok(Json(daemon.controller.snapshots().wait_durable(&tag?).await?.into()))
}
