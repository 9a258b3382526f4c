//! Requests about one workspace, which go to the worker that has its name.

use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use warmfork::ErrorCode;
use warmfork::fleet::Member;

use super::is_here;
use super::relay::forward;
use crate::rest::Daemon;
use crate::rest::failure::{Failure, Reply, whole_body};

/// `name` is empty for a create, whose body has it.
pub async fn route(
    daemon: &Daemon,
    member: &Member,
    name: &str,
    request: Request,
    next: Next,
) -> Reply<Response> {
    let (stays, is_delete, is_create) =
        (is_here(&request), request.method() == Method::DELETE, name.is_empty());
    let (head, bytes) = whole_body(request).await?;
    let body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    let name = if is_create { body["name"].as_str().unwrap_or_default() } else { name };
    let request = Request::from_parts(head, bytes.into());
    let is_missing = async || {
        let own = daemon.controller.workspace(name).await;
        own.is_err_and(|error| error.code() == ErrorCode::WorkspaceNotFound)
    };
    let own_name = member.fleet().name();
    // One of this worker's own needs no etcd, and the route refuses a name that is too long.
    let asks = name.len() <= 64 && (is_create || !stays && is_missing().await);
    let keeper = if asks { member.keeper_of(name, is_create).await? } else { None };
    let Some(keeper) = keeper.filter(|keeper| keeper != own_name) else {
        let response = next.run(request).await;
        let is_over = is_delete || is_create && !response.status().is_success();
        if is_over && response.status() != StatusCode::CONFLICT && is_missing().await {
            // If this fails, the name stays with this worker, where it can be used again.
            let _ = member.free_workspace(name, own_name).await;
        }
        return Ok(response);
    };
    match member.fleet().worker(&keeper).await? {
        Some(_) if stays => {
            let text = format!("workspace {name} already exists, on worker {keeper}");
            Err(Failure::new(StatusCode::CONFLICT, ErrorCode::WorkspaceExists.as_str(), text))
        }
        Some(worker) => Ok(forward(member, &worker, request).await?),
        None if is_delete => {
            member.free_workspace(name, &keeper).await?;
            Ok(StatusCode::NO_CONTENT.into_response())
        }
        None => {
            let text = format!("workspace {name} is on worker {keeper}, which is away");
            Err(Failure::new(StatusCode::BAD_GATEWAY, "worker_unreachable", text))
        }
    }
}
