//! The routes that make sandboxes, describe them and delete them.

use std::collections::HashMap;
use std::time::Duration;

use axum::http::{StatusCode, Uri};
use axum::{Extension, Json};
use warmfork::{Controller, Fork};

use super::failure::{Body, Name, Reply};
use super::fleet::Placed;
use super::idempotency::Receipt;
use super::labels::Selection;
use super::wire::{ByLabel, CreateSandboxes, ErrorBody, Pong, Sandbox, Usage};
use super::{Daemon, Shared};

impl Daemon {
    pub(super) fn describe(&self, sandbox: &warmfork::Sandbox) -> Sandbox {
        let listen = self.forkd_agents.as_ref().map(|listeners| listeners.address_of(sandbox));
        let warn = |error: &anyhow::Error| tracing::warn!("no agent listener: {error}");
        let address = listen.and_then(|listened| listened.inspect_err(warn).ok());
        Sandbox::new(sandbox.info(), address.map(|address| address.to_string()))
    }
}

/// The ids of its sandboxes, by their receipts.
pub fn receipts(controller: &Controller) -> HashMap<String, Vec<String>> {
    let mut all: HashMap<_, Vec<_>> = HashMap::new();
    for info in controller.sandboxes().iter().map(warmfork::Sandbox::info) {
        if let Some(receipt) = info.receipt {
            all.entry(receipt).or_default().push(info.id);
        }
    }
    all
}

/// Every sandbox that has these labels, by id.
#[utoipa::path(get, path = "/v1/sandboxes", operation_id = "list_sandboxes", params(ByLabel),
    responses((status = 200, body = Vec<Sandbox>), (status = "default", body = ErrorBody)))]
pub async fn list(daemon: Shared, uri: Uri) -> Reply<Json<Vec<Sandbox>>> {
    let (selection, sandboxes) = (Selection::of(&uri)?, daemon.controller.sandboxes());
    let described = sandboxes.iter().map(|sandbox| daemon.describe(sandbox));
    Ok(Json(described.filter(|sandbox| selection.matches(&sandbox.labels)).collect()))
}

/// Forks all the sandboxes or none, and returns once each has answered.
#[utoipa::path(post, path = "/v1/sandboxes", operation_id = "create_sandboxes", request_body = CreateSandboxes,
    responses((status = 201, body = Vec<Sandbox>), (status = "default", body = ErrorBody)))]
pub async fn create(
    daemon: Shared,
    receipt: Option<Extension<Receipt>>,
    placed: Option<Extension<Placed>>,
    request: Body<CreateSandboxes>,
) -> Reply<(StatusCode, Json<Vec<Sandbox>>)> {
    let (mut fork, receipt): (Fork, _) = (request?.0.try_into()?, receipt.map(|it| it.0.id));
    // Of a share, the worker that placed it has found what was made before.
    let earlier = receipt.iter().filter(|_| placed.is_none());
    let made = earlier.filter_map(|receipt| daemon.made_before.get(receipt)).flatten();
    if placed.is_some() {
        fork = fork.queue_time(Duration::ZERO);
    }
    let mut sandboxes: Vec<_> = made.filter_map(|id| daemon.controller.sandbox(id).ok()).collect();
    if sandboxes.is_empty() {
        sandboxes = daemon.controller.fork(receipt.into_iter().fold(fork, Fork::receipt)).await?;
        // The request's id on this line leads to its token, in the audit log.
        let ids: Vec<_> = sandboxes.iter().map(warmfork::Sandbox::id).collect();
        tracing::info!("created {}", ids.join(" "));
    }
    Ok((StatusCode::CREATED, Json(sandboxes.iter().map(|it| daemon.describe(it)).collect())))
}

/// One sandbox.
#[utoipa::path(get, path = "/v1/sandboxes/{id}", operation_id = "get_sandbox", params(("id" = String, Path)),
    responses((status = 200, body = Sandbox), (status = "default", body = ErrorBody)))]
pub async fn get(daemon: Shared, id: Name) -> Reply<Json<Sandbox>> {
    Ok(Json(daemon.describe(&daemon.controller.sandbox(&id?)?)))
}

/// Kills a sandbox, and returns when nothing of it is left.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", operation_id = "delete_sandbox", params(("id" = String, Path)),
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn delete(daemon: Shared, id: Name) -> Reply<StatusCode> {
    daemon.controller.sandbox(&id?)?.delete().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Asks the guest agent whether it is there. Any body is ignored.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/ping", params(("id" = String, Path)),
    responses((status = 200, body = Pong), (status = "default", body = ErrorBody)))]
pub async fn ping(daemon: Shared, id: Name) -> Reply<Json<Pong>> {
    Ok(Json(daemon.controller.sandbox(&id?)?.ping().await?.into()))
}

/// What a running sandbox takes of the host.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/usage", params(("id" = String, Path)),
    responses((status = 200, body = Usage), (status = "default", body = ErrorBody)))]
pub async fn usage(daemon: Shared, id: Name) -> Reply<Json<Usage>> {
    Ok(Json(daemon.controller.sandbox(&id?)?.usage().await?.into()))
}
