//! Requests about one sandbox, which go to the worker that has it.

use axum::Json;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use warmfork::fleet::{Far, Member, Whereabouts};
use warmfork::{Error, ErrorCode, SandboxState};

use super::gathering::holder_of;
use super::is_here;
use super::relay::{AGAIN_HEADER, Answer, forward};
use crate::rest::Daemon;
use crate::rest::failure::{Failure, Reply, discard};
use crate::rest::wire::Sandbox;

pub async fn route(
    daemon: &Daemon,
    member: &Member,
    id: &str,
    request: Request,
    next: Next,
) -> Reply<Response> {
    member.catch_up().await;
    member.await_move(id).await;
    if daemon.controller.sandbox(id).is_ok() {
        return Ok(run_here(member, id, request, next).await);
    }
    let (is_passed_on, (mut head, body)) = (is_here(&request), request.into_parts());
    // The worker that sent it here may not know that the sandbox has moved. It goes on once more.
    if is_passed_on && head.headers.insert(AGAIN_HEADER, HeaderValue::from_static("1")).is_some() {
        return Ok(next.run(Request::from_parts(head, body)).await);
    } else if is_passed_on {
        member.forget_owner(id);
    } else {
        head.headers.remove(AGAIN_HEADER);
    }
    let owner = match member.locate(id).await {
        Ok(Whereabouts::On(owner)) => owner,
        Ok(Whereabouts::Nowhere) => return Ok(next.run(Request::from_parts(head, body)).await),
        Ok(Whereabouts::Stranded(far)) => {
            discard(body.into_data_stream()).await;
            return answer_for(member, &head, far).await;
        }
        Err(error) if is_passed_on => return Err(error.into()),
        // Running sandboxes go on without etcd.
        Err(error) => {
            let owner = holder_of(member, &head, &format!("/v1/sandboxes/{id}")).await;
            owner.ok().flatten().inspect(|owner| member.note_owner(id, owner)).ok_or(error)?
        }
    };
    let failed = match forward(member, &owner, Request::from_parts(head.clone(), body)).await {
        Ok(response) if response.status() != StatusCode::NOT_FOUND => return Ok(response),
        Ok(response) => match Answer::of(response).await {
            answer if answer.is_error("sandbox_not_found") => answer.into_response(),
            answer => return Ok(answer.into_response()),
        },
        Err(silence) => {
            // Its lease tells whether it is gone, or only restarting.
            let verdict = member.fleet().departure(&owner);
            let _ = tokio::time::timeout(member.fleet().lease_time() * 3 / 2, verdict).await;
            Failure::from(silence).into_response()
        }
    };
    member.forget_owner(id);
    match member.locate(id).await {
        Ok(Whereabouts::Stranded(far)) => answer_for(member, &head, far).await,
        _ => Ok(failed),
    }
}

/// Before the reply, it tells etcd what the caller may next rely on at another worker.
pub async fn run_here(member: &Member, id: &str, request: Request, next: Next) -> Response {
    let (method, is_pause) = (request.method().clone(), request.uri().path().ends_with("/pause"));
    let is_in_luggage =
        request.uri().path().split('/').nth(4).is_some_and(|it| ["network", "ports"].contains(&it));
    let is_whole = request.uri().path().split('/').count() <= 4;
    let response = next.run(request).await;
    let frees_quota = is_whole && method == Method::DELETE && member.has_quota();
    if response.status().is_success()
        && (method == Method::PATCH || is_in_luggage || is_pause || frees_quota)
    {
        member.try_to_publish(id).await;
    }
    response
}

async fn answer_for(member: &Member, head: &Parts, Far { info, .. }: Far) -> Reply<Response> {
    let (id, is_whole) = (&info.id, head.uri.path().split('/').count() == 4);
    match (&head.method, &info.state) {
        (&Method::GET, _) if is_whole => Ok(Json(Sandbox::new(*info, None)).into_response()),
        (&Method::DELETE, _) if is_whole => {
            member.bury(id).await?;
            Ok(StatusCode::NO_CONTENT.into_response())
        }
        (_, SandboxState::Lost(reason)) => {
            Err(Error::new(ErrorCode::SandboxLost, format!("sandbox {id} was lost: {reason}"))
                .into())
        }
        _ => {
            let worker = info.worker.as_deref().unwrap_or_default();
            let text = format!("sandbox {id} is paused on worker {worker}, which is away");
            Err(Failure::new(StatusCode::BAD_GATEWAY, "worker_unreachable", text))
        }
    }
}
