//! The REST API: forkd's `/v1`, with further optional fields.

mod audit;
mod auth;
mod branches;
mod builds;
mod calls;
mod failure;
mod kv;
mod meta;
mod operator;
mod sandboxes;
mod snapshots;
mod snippets;
pub mod wire;
mod workspaces;

use std::sync::Arc;

pub use audit::AuditLog;
pub use auth::Token;
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{delete, get, post};
use tokio::sync::Semaphore;
use warmfork::Controller;

struct Daemon {
    controller: Controller,
    branch_slots: Arc<Semaphore>,
    branch_cap: usize,
    builds: builds::Builds,
    unanswered: calls::Unanswered,
    serves_old_agent_utilities: bool,
}

type Shared = axum::extract::State<Arc<Daemon>>;

pub fn router(
    controller: Controller,
    token: Option<Token>,
    audit: AuditLog,
    branch_cap: usize,
    serves_old_agent_utilities: bool,
) -> Router {
    let branch_cap = branch_cap.min(Semaphore::MAX_PERMITS);
    let (branch_slots, unanswered) = (Semaphore::new(branch_cap).into(), Default::default());
    let daemon = Daemon {
        controller,
        branch_slots,
        branch_cap,
        builds: Default::default(),
        unanswered,
        serves_old_agent_utilities,
    };
    Router::new()
        .route("/v1/run", post(snippets::run))
        .route("/v1/fan-out", post(snippets::fan_out))
        .route("/v1/calls/{id}", post(calls::answer))
        // Each of these two layers covers only the routes above it.
        .route_layer(from_fn(failure::keep_integers_exact))
        .route("/kv/{key}", get(kv::get).put(kv::put))
        .route("/kv/{key}/exists", get(kv::exists))
        .route("/kv/stats", get(kv::stats).put(kv::put_by_route))
        .route("/kv/fork/stats", get(kv::fork_stats))
        .route("/kv/snapshot", post(kv::snapshot).get(kv::get_by_route).put(kv::put_by_route))
        .route("/kv/snapshot/{id}", delete(kv::release_snapshot))
        .route("/kv/snapshot/{id}/fork", post(kv::fork))
        .route("/kv/branch/{id}", delete(kv::release_branch))
        .route("/kv/branch/{id}/{key}", get(kv::branch_get).put(kv::branch_put))
        .layer(DefaultBodyLimit::max(failure::LARGE_BODY_BYTES))
        .route("/graph/sandbox", post(operator::operate))
        .route("/healthz", get(meta::health))
        .route("/version", get(meta::version))
        .route("/metrics", get(meta::metrics))
        .route("/openapi.json", get(meta::openapi))
        .route("/v1/snapshots", get(snapshots::list).post(snapshots::create))
        .route("/v1/snapshots/{tag}", delete(snapshots::delete))
        .route("/v1/snapshots/{tag}/info", get(snapshots::info))
        .route("/v1/snapshots/{tag}/compact", post(snapshots::compact))
        .route("/v1/snapshots/{tag}/sync", post(snapshots::sync))
        .route("/v1/builds", get(builds::list).post(builds::start))
        .route("/v1/builds/{id}", get(builds::get).delete(builds::cancel))
        .route("/v1/builds/{id}/log", get(builds::log))
        .route("/v1/sandboxes", get(sandboxes::list).post(sandboxes::create))
        .route("/v1/sandboxes/{id}", get(sandboxes::get).delete(sandboxes::delete))
        .route("/v1/sandboxes/{id}/ping", post(sandboxes::ping))
        .route("/v1/sandboxes/{id}/exec", post(sandboxes::exec))
        .route("/v1/sandboxes/{id}/eval", post(sandboxes::eval))
        .route("/v1/sandboxes/{id}/branch", post(branches::branch))
        .route("/v1/sandboxes/{id}/rollback", post(branches::rollback))
        .route("/v1/sandboxes/{id}/pause", post(branches::pause))
        .route("/v1/sandboxes/{id}/resume", post(branches::resume))
        .route("/v1/workspaces", get(workspaces::list).post(workspaces::create))
        .route("/v1/workspaces/{name}", get(workspaces::get).delete(workspaces::delete))
        .route("/v1/workspaces/{name}/suspend", post(workspaces::suspend))
        .route("/v1/workspaces/{name}/resume", post(workspaces::resume))
        .fallback(failure::no_such_route)
        .method_not_allowed_fallback(failure::wrong_method)
        .layer(from_fn_with_state(Arc::new(token), auth::check))
        .layer(from_fn_with_state(Arc::new(audit), audit::record))
        .with_state(Arc::new(daemon))
}
