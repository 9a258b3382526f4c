//! The routes about the daemon itself.

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde_json::{Value, json};
use utoipa::OpenApi;
use warmfork::SandboxState;

use super::failure::Reply;
use super::roles::Overseen;
use super::{
    Shared, branches, builds, calls, code, events, files, fleet, idempotency, kv, labels, network,
    operator, pools, processes, sandboxes, snapshots, snippets, workspaces,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(OpenApi)]
#[openapi(paths(
    health,
    version,
    metrics,
    snapshots::list,
    snapshots::create,
    snapshots::info,
    snapshots::delete,
    snapshots::compact,
    snapshots::sync,
    builds::start,
    builds::list,
    builds::get,
    builds::cancel,
    builds::log,
    sandboxes::list,
    sandboxes::create,
    sandboxes::get,
    sandboxes::delete,
    sandboxes::ping,
    sandboxes::usage,
    events::read,
    labels::update_sandbox,
    labels::update_snapshot,
    labels::delete_sandboxes,
    labels::delete_snapshots,
    code::exec,
    code::eval,
    code::cell,
    code::interrupt,
    files::write,
    files::read,
    files::remove,
    files::stat,
    files::list,
    files::rename,
    files::make_folder,
    files::write_archive,
    files::read_archive,
    processes::start,
    processes::list,
    processes::get,
    processes::delete,
    processes::output,
    processes::stdin,
    processes::signal,
    processes::resize,
    network::set,
    network::expose,
    network::unexpose,
    pools::list,
    pools::set,
    pools::delete,
    branches::branch,
    branches::rollback,
    branches::pause,
    branches::resume,
    workspaces::list,
    workspaces::create,
    workspaces::get,
    workspaces::suspend,
    workspaces::resume,
    workspaces::delete,
    snippets::run,
    snippets::fan_out,
    calls::answer,
    operator::operate,
    fleet::workers::list,
    fleet::workers::drain,
    fleet::workers::undrain,
    fleet::workers::explain,
    fleet::volumes::list,
    fleet::volumes::create,
    fleet::volumes::get,
    fleet::volumes::fork,
    fleet::volumes::delete,
    kv::put,
    kv::get,
    kv::exists,
    kv::snapshot,
    kv::fork,
    kv::release_snapshot,
    kv::branch_get,
    kv::branch_put,
    kv::release_branch,
    kv::stats,
    kv::fork_stats,
))]
struct Description;

pub fn description() -> Value {
    let mut description = Description::openapi();
    description.info.license = None;
    let mut description = json!(description);
    let key = json!({
        "name": idempotency::HEADER,
        "in": "header",
        "description": "A repeat of this request with the same key gets the first reply.",
        "schema": {"type": "string", "minLength": 1, "maxLength": 255},
    });
    for route in idempotency::CREATING_ROUTES {
        let parameters = &mut description["paths"][route]["post"]["parameters"];
        *parameters = parameters.as_array().into_iter().flatten().chain([&key]).cloned().collect();
    }
    description
}

pub async fn openapi() -> Json<&'static Value> {
    Json(&super::fields::DESCRIPTION)
}

/// Answers without a token.
#[utoipa::path(get, path = "/healthz", responses((status = 200, description = "`{\"ok\": true}`")))]
pub async fn health() -> Json<Value> {
    Json(json!({"ok": true}))
}

/// The daemon's version, and the API's.
#[utoipa::path(get, path = "/version", responses((status = 200, description = "`version` and `api`")))]
pub async fn version() -> Json<Value> {
    Json(json!({"version": VERSION, "api": "v1"}))
}

/// For Prometheus: forkd's gauges, the phases of forks and branches, and each sandbox's usage.
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String)))]
pub async fn metrics(
    daemon: Shared,
    overseen: Option<Extension<Overseen>>,
) -> Reply<impl IntoResponse> {
    let sandboxes = daemon.controller.sandboxes();
    let running = sandboxes.iter().filter(|sandbox| sandbox.info().state == SandboxState::Running);
    let branching = daemon.branch_cap - daemon.branch_slots.available_permits();
    let build = format!("{{version=\"{VERSION}\"}}");
    let gauges = [
        ("snapshots_total", "", "Snapshots stored", daemon.controller.snapshots().count().await?),
        ("sandboxes_active", "", "Sandboxes running", running.count()),
        ("branches_in_flight", "", "Branches under way", branching),
        ("branch_concurrency_cap", "", "The most branches at a time", daemon.branch_cap),
        ("build_info", &build, "The daemon's version", 1),
    ];
    let lines = gauges.map(|(name, labels, help, value)| {
        format!(
            "# HELP forkd_{name} {help}.\n# TYPE forkd_{name} gauge\nforkd_{name}{labels} {value}\n"
        )
    });
    let controllers = overseen.map_or_else(|| vec![daemon.controller.clone()], |all| all.0.0);
    let text = lines.concat() + &warmfork::metrics(&controllers).await?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4")], text))
}
