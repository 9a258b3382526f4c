//! The routes of the KV store: pages, their snapshots, and branches of those.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::extract::rejection::{BytesRejection, PathRejection};
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;
use warmfork::{ErrorCode, KvForkStats, KvStats};

use super::Shared;
use super::failure::{Body, Failure, Name, Reply, too_large};
use super::wire::ErrorBody;

type Id = Result<Path<u64>, PathRejection>;
type IdAndKey = Result<Path<(u64, String)>, PathRejection>;
type Page = Result<Bytes, BytesRejection>;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    keys: Vec<String>,
}

/// Stores up to 16 MiB under a key. The status is 201 if that is new, and else 200.
#[utoipa::path(put, path = "/kv/{key}", operation_id = "kv_put", params(("key" = String, Path)),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200), (status = 201), (status = "default", body = ErrorBody)))]
pub async fn put(daemon: Shared, key: Name, page: Page) -> Reply<StatusCode> {
    Ok(written(daemon.controller.kv().put(&key?, &read(page)?)?))
}

/// A page's bytes. `HEAD` works too.
#[utoipa::path(get, path = "/kv/{key}", operation_id = "kv_get", params(("key" = String, Path)),
    responses((status = 200, content_type = "application/octet-stream"), (status = "default", body = ErrorBody)))]
pub async fn get(daemon: Shared, key: Name) -> Reply<Response> {
    found(daemon.controller.kv().get(&key?))
}

/// For the keys that are also names of routes.
pub async fn put_by_route(daemon: Shared, uri: Uri, page: Page) -> Reply<StatusCode> {
    put(daemon, Ok(Path(uri.path().replacen("/kv/", "", 1))), page).await
}

pub async fn get_by_route(daemon: Shared, uri: Uri) -> Reply<Response> {
    get(daemon, Ok(Path(uri.path().replacen("/kv/", "", 1)))).await
}

/// Whether a key has a page.
#[utoipa::path(get, path = "/kv/{key}/exists", operation_id = "kv_exists", params(("key" = String, Path)),
    responses((status = 200, description = "`hash`, the key, and `exists`"), (status = "default", body = ErrorBody)))]
pub async fn exists(daemon: Shared, key: Name) -> Reply<Json<Value>> {
    let key = key?.0;
    Ok(Json(json!({"exists": daemon.controller.kv().contains(&key), "hash": key})))
}

/// Pins the pages of these keys as they are. Unknown keys are skipped.
#[utoipa::path(post, path = "/kv/snapshot", operation_id = "kv_snapshot", request_body = Keys,
    responses((status = 200, description = "`snapshot`, an id, and `pages`, a count"), (status = "default", body = ErrorBody)))]
pub async fn snapshot(daemon: Shared, request: Body<Keys>) -> Reply<Json<Value>> {
    let (snapshot, pages) =
        daemon.controller.kv().snapshot(&super::failure::large(request)?.keys)?;
    Ok(Json(json!({"snapshot": snapshot, "pages": pages})))
}

/// Makes a branch of a snapshot, and copies nothing. Any body is ignored.
#[utoipa::path(post, path = "/kv/snapshot/{id}/fork", operation_id = "kv_fork", params(("id" = u64, Path)),
    responses((status = 200, description = "`branch`, an id"), (status = "default", body = ErrorBody)))]
pub async fn fork(daemon: Shared, id: Id) -> Reply<Json<Value>> {
    Ok(Json(json!({"branch": daemon.controller.kv().fork(id?.0)?})))
}

/// Releases a snapshot. The status is 409 while it has branches.
#[utoipa::path(delete, path = "/kv/snapshot/{id}", operation_id = "kv_release_snapshot", params(("id" = u64, Path)),
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn release_snapshot(daemon: Shared, id: Id) -> Reply<StatusCode> {
    daemon.controller.kv().release_snapshot(id?.0)?;
    Ok(StatusCode::NO_CONTENT)
}

/// What a branch wrote under a key, or else what its snapshot has there.
#[utoipa::path(get, path = "/kv/branch/{id}/{key}", operation_id = "kv_branch_get", params(("id" = u64, Path), ("key" = String, Path)),
    responses((status = 200, content_type = "application/octet-stream"), (status = "default", body = ErrorBody)))]
pub async fn branch_get(daemon: Shared, path: IdAndKey) -> Reply<Response> {
    let Path((branch, key)) = path?;
    found(daemon.controller.kv().branch_get(branch, &key)?)
}

/// Writes to a branch's overlay, and to nothing else.
#[utoipa::path(put, path = "/kv/branch/{id}/{key}", operation_id = "kv_branch_put", params(("id" = u64, Path), ("key" = String, Path)),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200), (status = 201), (status = "default", body = ErrorBody)))]
pub async fn branch_put(daemon: Shared, path: IdAndKey, page: Page) -> Reply<StatusCode> {
    let Path((branch, key)) = path?;
    Ok(written(daemon.controller.kv().branch_put(branch, &key, &read(page)?)?))
}

/// Releases a branch, with its overlay.
#[utoipa::path(delete, path = "/kv/branch/{id}", operation_id = "kv_release_branch", params(("id" = u64, Path)),
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn release_branch(daemon: Shared, id: Id) -> Reply<StatusCode> {
    daemon.controller.kv().release_branch(id?.0)?;
    Ok(StatusCode::NO_CONTENT)
}

/// What the pages take, and how much of that is saved by holding equal ones once.
#[utoipa::path(get, path = "/kv/stats", operation_id = "kv_stats", responses((status = 200, description = "Counts")))]
pub async fn stats(daemon: Shared) -> Json<KvStats> {
    Json(daemon.controller.kv().stats())
}

/// What snapshots share, and what branches have written.
#[utoipa::path(get, path = "/kv/fork/stats", operation_id = "kv_fork_stats", responses((status = 200, description = "Counts")))]
pub async fn fork_stats(daemon: Shared) -> Json<KvForkStats> {
    Json(daemon.controller.kv().fork_stats(None))
}

fn read(page: Page) -> Reply<Bytes> {
    page.map_err(|rejection| match rejection.status() {
        StatusCode::PAYLOAD_TOO_LARGE => too_large("a page is at most 16 MiB"),
        _ => Failure::invalid(rejection.body_text()),
    })
}

fn written(is_new: bool) -> StatusCode {
    if is_new { StatusCode::CREATED } else { StatusCode::OK }
}

fn found(page: Option<Arc<[u8]>>) -> Reply<Response> {
    let page = page.ok_or(warmfork::Error::new(ErrorCode::KvNotFound, "no page has that key"))?;
    let headers = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Bytes::from_owner(page)).into_response())
}
