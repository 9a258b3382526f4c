//! What workers ask each other. No caller reaches these.

use std::sync::Arc;

use axum::extract::Path;
use axum::routing::{get, post};
use axum::{Json, Router};
use warmfork::fleet::{Handover, Status, Wanted};
use warmfork_scheduler::Offer;

use crate::rest::failure::Reply;
use crate::rest::{Daemon, Shared};

pub(in crate::rest) fn all() -> Router<Arc<Daemon>> {
    Router::new()
        .route("/peer/offer", post(offer))
        .route("/peer/status", post(status))
        .route("/peer/promise", post(promise))
        .route("/peer/take-over", post(take_over))
        .route("/peer/held", post(held))
        .route("/peer/files/{name}/{bytes}/{object}", get(object))
        .route("/peer/blocks/{name}", get(block))
        .route("/peer/sync/{sandbox}", post(sync_volumes))
}

async fn offer(daemon: Shared, Json(wanted): Json<Wanted>) -> Reply<Json<Offer>> {
    Ok(Json(daemon.member()?.offer(&wanted).await))
}

async fn status(daemon: Shared) -> Reply<Json<Status>> {
    Ok(Json(daemon.member()?.status().await))
}

async fn promise(daemon: Shared) -> Reply<Json<bool>> {
    Ok(Json(daemon.member()?.fleet().promise()))
}

async fn take_over(daemon: Shared, Json(handover): Json<Handover>) -> Reply<String> {
    Ok(daemon.member()?.answer_handover(handover).await?)
}

async fn held(daemon: Shared, Json(names): Json<Vec<String>>) -> Reply<Json<Vec<String>>> {
    Ok(Json(daemon.member()?.held(names).await))
}

async fn object(
    daemon: Shared,
    Path((name, bytes, object)): Path<(String, u64, String)>,
) -> Reply<Vec<u8>> {
    Ok(daemon.member()?.object(name, bytes, &object).await?)
}

async fn block(daemon: Shared, Path(name): Path<String>) -> Reply<Vec<u8>> {
    Ok(daemon.member()?.cached_block(&name).await?)
}

async fn sync_volumes(daemon: Shared, Path(sandbox): Path<String>) -> Reply<()> {
    Ok(daemon.member()?.sync_volumes(&sandbox).await?)
}
