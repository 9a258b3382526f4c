//! The REST API: forkd's `/v1`, with further optional fields.

mod branches;
mod builds;
mod calls;
mod code;
mod events;
pub mod failure;
pub mod fields;
mod files;
pub mod fleet;
mod forkd_agent;
mod idempotency;
mod kv;
mod labels;
mod meta;
mod network;
mod operator;
pub mod page;
mod pools;
mod processes;
pub mod roles;
mod sandboxes;
mod snapshots;
mod snippets;
pub mod wire;
mod workspaces;

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{delete, get, post, put};
use tokio::sync::Semaphore;
use warmfork::Controller;
use warmfork::fleet::Member;

pub struct Daemon {
    controller: Controller,
    member: Option<Member>,
    replies: Arc<idempotency::Replies>,
    branch_slots: Arc<Semaphore>,
    branch_cap: usize,
    /// What earlier daemons made, for a create that is sent again.
    made_before: std::collections::HashMap<String, Vec<String>>,
    builds: builds::Builds,
    unanswered: calls::Unanswered,
    serves_old_agent_utilities: bool,
    forkd_agents: Option<forkd_agent::Listeners>,
}

type Shared = axum::extract::State<Arc<Daemon>>;

#[derive(Clone, Copy)]
pub struct Options {
    pub branch_cap: usize,
    pub serves_old_agent_utilities: bool,
    pub serves_forkd_agents: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { branch_cap: 4, serves_old_agent_utilities: false, serves_forkd_agents: false }
    }
}

/// Each request must have a [`roles::Caller`].
pub fn router(controller: Controller, options: Options) -> Router {
    // Now, and not in the first request.
    LazyLock::force(&fields::DESCRIPTION);
    let branch_cap = options.branch_cap.min(Semaphore::MAX_PERMITS);
    let daemon = Arc::new(Daemon {
        member: Member::of(&controller),
        replies: Arc::default(),
        made_before: sandboxes::receipts(&controller),
        controller,
        branch_slots: Semaphore::new(branch_cap).into(),
        branch_cap,
        builds: Default::default(),
        unanswered: Default::default(),
        serves_old_agent_utilities: options.serves_old_agent_utilities,
        forkd_agents: options.serves_forkd_agents.then(Default::default),
    });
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
        .route("/ui", get(page::page))
        .route("/ui/state", get(page::state))
        .route("/openapi.json", get(meta::openapi))
        .route(
            "/v1/snapshots",
            get(snapshots::list).post(snapshots::create).delete(labels::delete_snapshots),
        )
        .route("/v1/snapshots/{tag}", delete(snapshots::delete).patch(labels::update_snapshot))
        .route("/v1/snapshots/{tag}/info", get(snapshots::info))
        .route("/v1/snapshots/{tag}/compact", post(snapshots::compact))
        .route("/v1/snapshots/{tag}/sync", post(snapshots::sync))
        .route("/v1/builds", get(builds::list).post(builds::start))
        .route("/v1/builds/{id}", get(builds::get).delete(builds::cancel))
        .route("/v1/builds/{id}/log", get(builds::log))
        .route(
            "/v1/sandboxes",
            get(sandboxes::list).post(sandboxes::create).delete(labels::delete_sandboxes),
        )
        .route(
            "/v1/sandboxes/{id}",
            get(sandboxes::get).delete(sandboxes::delete).patch(labels::update_sandbox),
        )
        .route("/v1/sandboxes/{id}/ping", post(sandboxes::ping))
        .route("/v1/sandboxes/{id}/usage", get(sandboxes::usage))
        .route("/v1/events", get(events::read))
        .route("/v1/sandboxes/{id}/exec", post(code::exec))
        .route("/v1/sandboxes/{id}/eval", post(code::eval))
        .route("/v1/sandboxes/{id}/cells", post(code::cell))
        .route("/v1/sandboxes/{id}/interrupt", post(code::interrupt))
        .route("/v1/sandboxes/{id}/files", get(files::read).put(files::write).delete(files::remove))
        .route("/v1/sandboxes/{id}/files/stat", get(files::stat))
        .route("/v1/sandboxes/{id}/files/list", get(files::list))
        .route("/v1/sandboxes/{id}/files/move", post(files::rename))
        .route("/v1/sandboxes/{id}/files/mkdir", post(files::make_folder))
        .route(
            "/v1/sandboxes/{id}/files/archive",
            get(files::read_archive).put(files::write_archive),
        )
        .route("/v1/sandboxes/{id}/processes", get(processes::list).post(processes::start))
        .route(
            "/v1/sandboxes/{id}/processes/{process}",
            get(processes::get).delete(processes::delete),
        )
        .route("/v1/sandboxes/{id}/processes/{process}/output", get(processes::output))
        .route("/v1/sandboxes/{id}/processes/{process}/stdin", post(processes::stdin))
        .route("/v1/sandboxes/{id}/processes/{process}/signal", post(processes::signal))
        .route("/v1/sandboxes/{id}/processes/{process}/resize", post(processes::resize))
        .route("/v1/sandboxes/{id}/network", put(network::set))
        .route("/v1/sandboxes/{id}/ports", post(network::expose))
        .route("/v1/sandboxes/{id}/ports/{port}", delete(network::unexpose))
        .route("/v1/pools", get(pools::list))
        .route("/v1/pools/{tag}", put(pools::set).delete(pools::delete))
        .route("/v1/sandboxes/{id}/branch", post(branches::branch))
        .route("/v1/sandboxes/{id}/rollback", post(branches::rollback))
        .route("/v1/sandboxes/{id}/pause", post(branches::pause))
        .route("/v1/sandboxes/{id}/resume", post(branches::resume))
        .route("/v1/workspaces", get(workspaces::list).post(workspaces::create))
        .route("/v1/workspaces/{name}", get(workspaces::get).delete(workspaces::delete))
        .route("/v1/workspaces/{name}/suspend", post(workspaces::suspend))
        .route("/v1/workspaces/{name}/resume", post(workspaces::resume))
        .route("/v1/workers", get(fleet::workers::list))
        .route(
            "/v1/workers/{name}/drain",
            post(fleet::workers::drain).delete(fleet::workers::undrain),
        )
        .route("/v1/placements", post(fleet::workers::explain))
        .route("/v1/volumes", get(fleet::volumes::list).post(fleet::volumes::create))
        .route("/v1/volumes/{name}", get(fleet::volumes::get).delete(fleet::volumes::delete))
        .route("/v1/volumes/{name}/fork", post(fleet::volumes::fork))
        .merge(fleet::peer_routes::all())
        .fallback(failure::no_such_route)
        .method_not_allowed_fallback(failure::wrong_method)
        .layer(from_fn_with_state(daemon.clone(), fleet::place))
        .layer(from_fn(fields::check))
        .layer(from_fn_with_state(daemon.clone(), idempotency::replay))
        .layer(from_fn_with_state(daemon.clone(), fleet::route))
        .layer(from_fn(roles::check))
        .with_state(daemon)
}
