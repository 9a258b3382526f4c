//! The routes for warm pools.

use axum::Json;
use axum::http::StatusCode;

use super::Shared;
use super::failure::{Body, Name, Reply};
use super::wire::{ErrorBody, Pool, SetPool};

/// Every pool, by tag.
#[utoipa::path(get, path = "/v1/pools", operation_id = "list_pools",
    responses((status = 200, body = Vec<Pool>), (status = "default", body = ErrorBody)))]
pub async fn list(daemon: Shared) -> Json<Vec<Pool>> {
    Json(daemon.controller.pools().into_iter().map(Into::into).collect())
}

/// Keeps sandboxes of a snapshot ready for creates to take. It fills in the background.
#[utoipa::path(put, path = "/v1/pools/{tag}", operation_id = "set_pool", params(("tag" = String, Path)), request_body = SetPool,
    responses((status = 200, body = Pool), (status = "default", body = ErrorBody)))]
pub async fn set(daemon: Shared, tag: Name, request: Body<SetPool>) -> Reply<Json<Pool>> {
    let Json(SetPool { min, max }) = request?;
    Ok(Json(daemon.controller.set_pool(&tag?, min, max.unwrap_or(min)).await?.into()))
}

/// Ends a pool, and the sandboxes that it still has.
#[utoipa::path(delete, path = "/v1/pools/{tag}", operation_id = "delete_pool", params(("tag" = String, Path)),
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn delete(daemon: Shared, tag: Name) -> Reply<StatusCode> {
    daemon.controller.delete_pool(&tag?).await?;
    Ok(StatusCode::NO_CONTENT)
}
