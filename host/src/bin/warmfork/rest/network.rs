//! The routes for a sandbox's network and its ports.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;

use super::Shared;
use super::failure::{Body, Name, Reply, Who};
use super::roles::Role;
use super::wire::{ErrorBody, ExposePort, Network, Port, Sandbox};

/// Replaces what a sandbox may reach, at once. One that had no network gets one.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/network", operation_id = "set_network", params(("id" = String, Path)), request_body = Network,
    responses((status = 200, body = Sandbox), (status = "default", body = ErrorBody)))]
pub async fn set(daemon: Shared, id: Name, request: Body<Network>) -> Reply<Json<Sandbox>> {
    let sandbox = daemon.controller.sandbox(&id?)?;
    sandbox.set_network(request?.0.into()).await?;
    Ok(Json(daemon.describe(&sandbox)))
}

/// Listens on the host, and carries each connection to a port on the sandbox's loopback.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/ports", params(("id" = String, Path)), request_body = ExposePort,
    responses((status = 201, body = Port), (status = "default", body = ErrorBody)))]
pub async fn expose(
    daemon: Shared,
    caller: Who,
    id: Name,
    request: Body<ExposePort>,
) -> Reply<(StatusCode, Json<Port>)> {
    let Json(ExposePort { port, host_port }) = request?;
    if host_port.is_some() {
        caller.check(Role::Admin, "choosing `host_port`")?;
    }
    let address = daemon.controller.sandbox(&id?)?.expose(port, host_port).await?;
    Ok((StatusCode::CREATED, Json((port, address).into())))
}

/// Stops listening for a port, and ends its connections.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/ports/{port}", params(("id" = String, Path), ("port" = u16, Path)),
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn unexpose(
    daemon: Shared,
    ids: Result<Path<(String, u16)>, PathRejection>,
) -> Reply<StatusCode> {
    let Path((id, port)) = ids?;
    daemon.controller.sandbox(&id)?.unexpose(port).await?;
    Ok(StatusCode::NO_CONTENT)
}
