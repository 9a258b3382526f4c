//! The routes of workspaces.

use axum::Json;
use axum::http::StatusCode;
use warmfork::{BranchMode, Fork, WorkspaceStatus};

use super::Shared;
use super::branches::in_slot;
use super::failure::{Body, Name, Reply};
use super::wire::{CreateWorkspace, ErrorBody, SuspendWorkspace, Workspace};

/// Every workspace, by name.
#[utoipa::path(get, path = "/v1/workspaces", operation_id = "list_workspaces",
    responses((status = 200, body = Vec<Workspace>), (status = "default", body = ErrorBody)))]
pub async fn list(daemon: Shared) -> Reply<Json<Vec<Workspace>>> {
    Ok(Json(daemon.controller.workspaces().await?.into_iter().map(Into::into).collect()))
}

/// Forks one sandbox, and names it.
#[utoipa::path(post, path = "/v1/workspaces", operation_id = "create_workspace", request_body = CreateWorkspace,
    responses((status = 201, body = Workspace), (status = "default", body = ErrorBody)))]
pub async fn create(
    daemon: Shared,
    request: Body<CreateWorkspace>,
) -> Reply<(StatusCode, Json<Workspace>)> {
    let Json(CreateWorkspace { name, snapshot_tag, memory_limit_mib, per_child_netns }) = request?;
    let fork = memory_limit_mib
        .into_iter()
        .fold(Fork::new(snapshot_tag).name_namespace(per_child_netns), Fork::memory_limit_mib);
    Ok((StatusCode::CREATED, Json(daemon.controller.create_workspace(&name, fork).await?.into())))
}

/// One workspace.
#[utoipa::path(get, path = "/v1/workspaces/{name}", operation_id = "get_workspace", params(("name" = String, Path)),
    responses((status = 200, body = Workspace), (status = "default", body = ErrorBody)))]
pub async fn get(daemon: Shared, name: Name) -> Reply<Json<Workspace>> {
    Ok(Json(daemon.controller.workspace(&name?).await?.into()))
}

/// Stores its sandbox as its state tag, and deletes the sandbox.
#[utoipa::path(post, path = "/v1/workspaces/{name}/suspend", operation_id = "suspend_workspace",
    params(("name" = String, Path)), request_body = SuspendWorkspace,
    responses((status = 200, body = Workspace), (status = "default", body = ErrorBody)))]
pub async fn suspend(
    daemon: Shared,
    name: Name,
    request: Body<SuspendWorkspace>,
) -> Reply<Json<Workspace>> {
    let (name, controller) = (name?.0, daemon.controller.clone());
    let mode = if request?.diff { BranchMode::Diff } else { BranchMode::Full };
    // A caller's mistake is told before the daemon's load is.
    let found = controller.workspace(&name).await?;
    let is_running = matches!(found.status, WorkspaceStatus::Running(_)) && !found.is_busy;
    let suspended = async move { controller.suspend_workspace(&name, mode).await };
    let workspace = if is_running {
        in_slot(daemon.branch_slot()?, suspended).await?
    } else {
        suspended.await?
    };
    Ok(Json(workspace.into()))
}

/// Forks a new sandbox from its state tag, or else from its source. Any body is ignored.
#[utoipa::path(post, path = "/v1/workspaces/{name}/resume", operation_id = "resume_workspace",
    params(("name" = String, Path)), responses((status = 200, body = Workspace), (status = "default", body = ErrorBody)))]
pub async fn resume(daemon: Shared, name: Name) -> Reply<Json<Workspace>> {
    Ok(Json(daemon.controller.resume_workspace(&name?).await?.into()))
}

/// Deletes it, with its sandbox and its state tag.
#[utoipa::path(delete, path = "/v1/workspaces/{name}", operation_id = "delete_workspace",
    params(("name" = String, Path)), responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn delete(daemon: Shared, name: Name) -> Reply<StatusCode> {
    daemon.controller.delete_workspace(&name?).await?;
    Ok(StatusCode::NO_CONTENT)
}
