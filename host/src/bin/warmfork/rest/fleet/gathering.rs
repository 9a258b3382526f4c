//! Requests that every worker has a part in.

use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use serde_json::{Value, json};
use warmfork::fleet::{Member, Unanswered, Worker};

use super::owners::run_here;
use super::relay::{AGAIN_HEADER, Answer, instead, on_behalf_of};
use crate::rest::failure::{Failure, Reply};
use crate::rest::labels::Selection;
use crate::rest::wire::Sandbox;

/// Each other worker, with its reply.
async fn ask_all(
    member: &Member,
    request: impl Fn() -> Request,
) -> Vec<(Worker, Result<Answer, Unanswered>)> {
    let ask = |worker: Worker| {
        let request = request();
        async move {
            let answer = Answer::from(member, &worker, request).await;
            (worker, answer)
        }
    };
    join_all(member.fleet().others().into_iter().map(ask).collect::<Vec<_>>()).await
}

/// The worker at which a GET of `path` succeeds. It is an error if that may be one that is silent.
pub async fn holder_of(
    member: &Member,
    head: &Parts,
    path: &str,
) -> Result<Option<Worker>, Unanswered> {
    let mut found = Ok(None);
    let question = || {
        let mut question = instead(head, Method::GET, path);
        question.headers_mut().insert(AGAIN_HEADER, HeaderValue::from_static("1"));
        question
    };
    for (worker, answer) in ask_all(member, question).await {
        match answer {
            Ok(answer) if answer.status.is_success() => return Ok(Some(worker)),
            Ok(_) => {}
            Err(silence) => found = Err(silence),
        }
    }
    found
}

/// This worker's reply, and each other's that succeeded, with the names of all those.
async fn gather(
    member: &Member,
    head: &Parts,
    own: Response,
) -> Result<(Answer, Vec<Value>, Vec<String>), Response> {
    let own = Answer::of(own).await;
    if !own.status.is_success() {
        return Err(own.into_response());
    }
    let (mut bodies, mut answered) = (vec![own.json()], vec![member.fleet().name().to_owned()]);
    for (worker, answer) in ask_all(member, || on_behalf_of(head, "")).await {
        if let Some(answer) = answer.ok().filter(|it| it.status.is_success()) {
            bodies.push(answer.json());
            answered.push(worker.name);
        }
    }
    Ok((own, bodies, answered))
}

fn joined(lists: impl IntoIterator<Item = Value>) -> Vec<Value> {
    lists
        .into_iter()
        .flat_map(|list| if let Value::Array(items) = list { items } else { Vec::new() })
        .collect()
}

fn sorted(mut items: Vec<Value>, field: &str) -> Value {
    items
        .sort_by_cached_key(|item| (item[field].as_u64(), item[field].as_str().map(str::to_owned)));
    items.into()
}

fn head_of(request: Request) -> (Parts, Request) {
    let (head, body) = request.into_parts();
    (head.clone(), Request::from_parts(head, body))
}

/// It leaves out what a worker that does not answer has.
pub async fn list(member: &Member, order: &str, request: Request, next: Next) -> Reply<Response> {
    let (head, request) = head_of(request);
    Ok(match gather(member, &head, next.run(request).await).await {
        Ok((own, lists, _)) => own.with_body(&sorted(joined(lists), order)),
        Err(refusal) => refusal,
    })
}

pub async fn list_sandboxes(member: &Member, request: Request, next: Next) -> Reply<Response> {
    let (head, request) = head_of(request);
    let (own, lists, answered) = match gather(member, &head, next.run(request).await).await {
        Ok(gathered) => gathered,
        Err(refusal) => return Ok(refusal),
    };
    let selection = Selection::of(&head.uri)?;
    let unheard = match member.others(&answered, |labels| selection.matches(labels)).await {
        Err(_) if answered.len() == member.fleet().workers().len() => Vec::new(),
        unheard => unheard?,
    };
    let mut all = joined(lists);
    all.retain(|told| unheard.iter().all(|far| told["id"] != far.info.id));
    all.extend(unheard.into_iter().map(|far| json!(Sandbox::new(*far.info, None))));
    Ok(own.with_body(&sorted(all, "id")))
}

pub async fn delete_sandboxes(member: &Member, request: Request, next: Next) -> Reply<Response> {
    let (head, request) = head_of(request);
    let (own, bodies, answered) =
        match gather(member, &head, run_here(member, "", request, next).await).await {
            Ok(gathered) => gathered,
            Err(refusal) => return Ok(refusal),
        };
    let selection = Selection::of(&head.uri)?;
    let mut deleted = joined(bodies.into_iter().map(|mut body| body["deleted"].take()));
    let (stranded, unreached): (Vec<_>, Vec<_>) = member
        .others(&answered, |labels| selection.matches(labels))
        .await?
        .into_iter()
        .partition(|far| far.is_stranded);
    for far in stranded {
        member.bury(&far.info.id).await?;
        deleted.push(far.info.id.into());
    }
    match unreached.first().and_then(|far| far.info.worker.as_ref()) {
        None => Ok(own.with_body(&json!({"deleted": deleted}))),
        Some(worker) => {
            let (done, left) = (deleted.len(), unreached.len());
            let text =
                format!("{done} were deleted, and {left} were not: worker {worker} did not answer");
            Err(Failure::new(StatusCode::BAD_GATEWAY, "worker_unreachable", text))
        }
    }
}
