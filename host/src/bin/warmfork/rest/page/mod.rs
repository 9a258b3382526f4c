//! The page at `/ui`, and the state that it shows. Neither is part of the API.

use std::sync::LazyLock;

use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY};
use axum::response::{Html, IntoResponse};
use axum::{Extension, Json};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::{StreamExt, stream};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Shared;
use super::failure::Reply;
use super::roles::{Caller, Role};
use super::wire::{Pool, Sandbox, Snapshot, Usage, Worker};

pub const ROUTES: [&str; 2] = ["/ui", "/ui/state"];
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
/// Measuring one's memory walks its page tables.
const MOST_SANDBOXES: usize = 100;
const MOST_SNAPSHOTS: usize = 500;

static PAGE: LazyLock<String> = LazyLock::new(|| {
    include_str!("page.html").replace("/*style*/", STYLE).replace("/*script*/", SCRIPT)
});

/// Nothing runs or loads but what the page came with.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|text| STANDARD.encode(Sha256::digest(text)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
});

pub async fn page() -> impl IntoResponse {
    ([(CONTENT_SECURITY_POLICY, POLICY.as_str())], Html(PAGE.as_str()))
}

pub async fn state(daemon: Shared, caller: Extension<Caller>) -> Reply<impl IntoResponse> {
    let controller = &daemon.controller;
    let mut sandboxes = controller.sandboxes();
    sandboxes
        .sort_by_cached_key(|it| std::cmp::Reverse((it.info().created_at, it.id().to_owned())));
    let sandbox_count = sandboxes.len();
    let measure = async |sandbox: warmfork::Sandbox| {
        let usage = sandbox.usage().await.ok().map(Usage::from);
        json!({"info": Sandbox::new(sandbox.info(), None), "usage": usage})
    };
    let newest: Vec<_> = sandboxes.into_iter().take(MOST_SANDBOXES).map(measure).collect();
    let sandboxes: Vec<_> = stream::iter(newest).buffered(4).collect().await;
    // With etcd away, the rest is still worth showing.
    let listed = controller.snapshots().list().await;
    let warning = listed.as_ref().err().map(ToString::to_string);
    let mut snapshots = listed.unwrap_or_default();
    snapshots.sort_by_key(|snapshot| snapshot.created_at);
    let snapshot_count = snapshots.len();
    let newest = snapshots.into_iter().skip(snapshot_count.saturating_sub(MOST_SNAPSHOTS));
    let mut rungs = controller.ladder().await.rungs;
    if caller.role < Role::Build {
        rungs.values_mut().for_each(|rung| rung.reason = None);
    }
    let workers = match daemon.member.as_ref().filter(|_| caller.role == Role::Admin) {
        Some(member) => member.statuses().await.into_iter().map(Worker::from).collect(),
        None => Vec::new(),
    };
    let state = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "worker": daemon.member.as_ref().map(|member| member.fleet().name()),
        "tenant": caller.tenant,
        "warning": warning,
        "sandboxes": sandboxes,
        "sandbox_count": sandbox_count,
        "snapshots": newest.map(Snapshot::from).collect::<Vec<_>>(),
        "snapshot_count": snapshot_count,
        "timings": controller.timings(),
        "rungs": rungs,
        "pools": controller.pools().into_iter().map(Pool::from).collect::<Vec<_>>(),
        "workers": workers,
    });
    Ok(([(CACHE_CONTROL, "no-store")], Json(state)))
}
