//! The routes about the fleet itself.

use axum::Json;
use axum::http::StatusCode;

use crate::rest::Shared;
use crate::rest::failure::{Body, Failure, Reply};
use crate::rest::wire::{AskPlacement, Drained, ErrorBody, Placement, Worker};

/// Every worker of the fleet, by name.
#[utoipa::path(get, path = "/v1/workers", operation_id = "list_workers",
    responses((status = 200, body = Vec<Worker>), (status = "default", body = ErrorBody)))]
pub async fn list(daemon: Shared) -> Reply<Json<Vec<Worker>>> {
    Ok(Json(daemon.member()?.statuses().await.into_iter().map(Into::into).collect()))
}

/// Gives a worker no more sandboxes, moves its microVMs to others, and waits for its uploads.
#[utoipa::path(post, path = "/v1/workers/{name}/drain", operation_id = "drain_worker", params(("name" = String, Path)),
    responses((status = 200, body = Drained), (status = "default", body = ErrorBody)))]
pub async fn drain(daemon: Shared) -> Reply<Json<Drained>> {
    Ok(Json(daemon.member()?.drain().await.into()))
}

/// Lets a drained worker take sandboxes again, as a restart does.
#[utoipa::path(delete, path = "/v1/workers/{name}/drain", operation_id = "undrain_worker", params(("name" = String, Path)),
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn undrain(daemon: Shared) -> Reply<StatusCode> {
    daemon.member()?.set_draining(false);
    Ok(StatusCode::NO_CONTENT)
}

/// Where a create would put its sandboxes now, and why. It makes none.
#[utoipa::path(post, path = "/v1/placements", operation_id = "explain_placement", request_body = AskPlacement,
    responses((status = 200, body = Placement), (status = "default", body = ErrorBody)))]
pub async fn explain(daemon: Shared, request: Body<AskPlacement>) -> Reply<Json<Placement>> {
    let Json(AskPlacement { snapshot_tag: tag, n, memory_limit_mib }) = request?;
    let n = Some(n.unwrap_or(1)).filter(|n| (1..=1000).contains(n));
    let n = n.ok_or_else(|| Failure::invalid("n must be from 1 to 1000"))?;
    let plan = daemon.member()?.plan(&tag, (n, memory_limit_mib), (1, &[])).await?;
    let is_own = || Failure::invalid(format!("each worker has its own {tag}, so it is not placed"));
    Ok(Json(plan.ok_or_else(is_own)?.into()))
}
