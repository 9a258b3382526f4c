//! The routes of volumes.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;

use crate::rest::Shared;
use crate::rest::failure::{Body, Failure, Name, Reply};
use crate::rest::wire::{CreateVolume, ErrorBody, ForkVolume, Volume, VolumeMode};

/// Every volume, by name.
#[utoipa::path(get, path = "/v1/volumes", operation_id = "list_volumes",
    responses((status = 200, body = Vec<Volume>), (status = "default", body = ErrorBody)))]
pub async fn list(daemon: Shared) -> Reply<Json<Vec<Volume>>> {
    Ok(Json(daemon.member()?.volumes().await?.into_iter().map(Into::into).collect()))
}

/// Makes an empty volume, in a fleet.
#[utoipa::path(post, path = "/v1/volumes", operation_id = "create_volume", request_body = CreateVolume,
    responses((status = 201, body = Volume), (status = "default", body = ErrorBody)))]
pub async fn create(
    daemon: Shared,
    request: Body<CreateVolume>,
) -> Reply<(StatusCode, Json<Volume>)> {
    let Json(CreateVolume { name, size_mib, mode, max_loss_secs }) = request?;
    let max_loss = match (mode.unwrap_or(VolumeMode::Sync), max_loss_secs) {
        (VolumeMode::Async, seconds) => Some(Duration::from_secs(seconds.unwrap_or(5))),
        (VolumeMode::Sync, None) => None,
        (VolumeMode::Sync, Some(_)) => {
            return Err(Failure::invalid("max_loss_secs needs the mode `async`"));
        }
    };
    let volume =
        daemon.member()?.create_volume(&name, size_mib.unwrap_or(10_240), max_loss).await?;
    Ok((StatusCode::CREATED, Json(volume.into())))
}

/// One volume.
#[utoipa::path(get, path = "/v1/volumes/{name}", operation_id = "get_volume", params(("name" = String, Path)),
    responses((status = 200, body = Volume), (status = "default", body = ErrorBody)))]
pub async fn get(daemon: Shared, name: Name) -> Reply<Json<Volume>> {
    Ok(Json(daemon.member()?.volume(&name?).await?.into()))
}

/// Makes another with all that it holds now, even while it is in use. Nothing is copied.
#[utoipa::path(post, path = "/v1/volumes/{name}/fork", operation_id = "fork_volume", params(("name" = String, Path)),
    request_body = ForkVolume, responses((status = 201, body = Volume), (status = "default", body = ErrorBody)))]
pub async fn fork(
    daemon: Shared,
    from: Name,
    request: Body<ForkVolume>,
) -> Reply<(StatusCode, Json<Volume>)> {
    let volume = daemon.member()?.fork_volume(&from?, &request?.name).await?;
    Ok((StatusCode::CREATED, Json(volume.into())))
}

/// Deletes one that no sandbox has. Its forks stay whole.
#[utoipa::path(delete, path = "/v1/volumes/{name}", operation_id = "delete_volume", params(("name" = String, Path)),
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn delete(daemon: Shared, name: Name) -> Reply<StatusCode> {
    daemon.member()?.delete_volume(&name?).await?;
    Ok(StatusCode::NO_CONTENT)
}
