//! The routes that make sandboxes, run code in them and delete them.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use warmfork::{Eval, Exec, Fork};

use super::Shared;
use super::failure::{Body, Name, Reply};
use super::wire::{
    CreateSandboxes, ErrorBody, EvalReply, EvalRequest, ExecReply, ExecRequest, Pong, Sandbox,
};

/// Every sandbox, by id.
#[utoipa::path(get, path = "/v1/sandboxes", operation_id = "list_sandboxes",
    responses((status = 200, body = Vec<Sandbox>), (status = "default", body = ErrorBody)))]
pub async fn list(daemon: Shared) -> Json<Vec<Sandbox>> {
    Json(daemon.controller.sandboxes().iter().map(Into::into).collect())
}

/// Forks all the sandboxes or none, and returns once each has answered.
#[utoipa::path(post, path = "/v1/sandboxes", operation_id = "create_sandboxes", request_body = CreateSandboxes,
    responses((status = 201, body = Vec<Sandbox>), (status = "default", body = ErrorBody)))]
pub async fn create(
    daemon: Shared,
    request: Body<CreateSandboxes>,
) -> Reply<(StatusCode, Json<Vec<Sandbox>>)> {
    let Json(request) = request?;
    let fork = Fork::new(request.snapshot_tag).count(request.n).keep_seeds(request.keep_seeds);
    let fork = request.memory_limit_mib.into_iter().fold(fork, Fork::memory_limit_mib);
    let fork = request
        .min_isolation
        .map(|class| class.parse())
        .transpose()?
        .into_iter()
        .fold(fork, Fork::min_isolation);
    let fork =
        request.env.into_iter().flatten().fold(fork, |fork, (name, value)| fork.env(name, value));
    let sandboxes = daemon.controller.fork(fork).await?;
    Ok((StatusCode::CREATED, Json(sandboxes.iter().map(Into::into).collect())))
}

/// One sandbox.
#[utoipa::path(get, path = "/v1/sandboxes/{id}", operation_id = "get_sandbox", params(("id" = String, Path)),
    responses((status = 200, body = Sandbox), (status = "default", body = ErrorBody)))]
pub async fn get(daemon: Shared, id: Name) -> Reply<Json<Sandbox>> {
    Ok(Json((&daemon.controller.sandbox(&id?)?).into()))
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

/// Runs a command. The status is 200 whatever the command did.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", params(("id" = String, Path)), request_body = ExecRequest,
    responses((status = 200, body = ExecReply), (status = "default", body = ErrorBody)))]
pub async fn exec(daemon: Shared, id: Name, request: Body<ExecRequest>) -> Reply<Json<ExecReply>> {
    let Json(request) = request?;
    let exec = Exec::new(request.args)
        .limits(super::wire::limits(request.timeout_secs, request.max_output_bytes));
    let exec =
        request.env.into_iter().flatten().fold(exec, |exec, (name, value)| exec.env(name, value));
    Ok(Json(daemon.controller.sandbox(&id?)?.exec(exec).await?.into()))
}

/// Runs Python in the warm interpreter. The status is 200 whatever the code did.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/eval", params(("id" = String, Path)), request_body = EvalRequest,
    responses((status = 200, body = EvalReply), (status = "default", body = ErrorBody)))]
pub async fn eval(daemon: Shared, id: Name, request: Body<EvalRequest>) -> Reply<Response> {
    let (Json(request), (line, events)) = (request?, daemon.unanswered.open());
    let (sandbox, streams) = (daemon.controller.sandbox(&id?)?, request.named.has_any());
    let mut eval = Eval::cell(request.code)
        .limits(super::wire::limits(request.timeout_secs, request.max_output_bytes));
    if streams {
        eval = eval.callbacks(line.callbacks(request.named));
    }
    events.reply(streams, async move { Ok(EvalReply::from(sandbox.eval(eval).await?)) }).await
}
