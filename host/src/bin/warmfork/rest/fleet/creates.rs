//! A create, shared among the workers that the scheduler chooses. It makes all the sandboxes or none.

use std::time::Duration;

use axum::Json;
use axum::extract::{MatchedPath, Request};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use serde_json::Value;
use tokio::sync::oneshot;
use tracing::Instrument;
use warmfork::Controller;
use warmfork::fleet::{Member, Plan, Share, Worker};

use super::relay::{Answer, instead, on_behalf_of};
use super::{FromPeer, is_here};
use crate::rest::Shared;
use crate::rest::failure::{Failure, Reply, whole_body};
use crate::rest::idempotency::{self, Receipt};
use crate::rest::wire::{CreateSandboxes, Sandbox};
use crate::text;

/// On a share of a create. Its value is the create's receipt, if it has one.
const SHARE_HEADER: &str = "Warmfork-Share";
const FIRST_REST: Duration = Duration::from_millis(20);
const LONGEST_REST: Duration = Duration::from_millis(500);
const MAX_BREADTH: usize = 8;

/// An extension of a share. It does not wait for room, since another worker may have some.
#[derive(Clone, Copy)]
pub struct Placed;

struct Create {
    member: Member,
    controller: Controller,
    head: Parts,
    body: Value,
    asked: CreateSandboxes,
    next: Next,
    made: Vec<(Worker, Value)>,
}

pub async fn place(daemon: Shared, mut request: Request, next: Next) -> Reply<Response> {
    let is_create = request.method() == Method::POST
        && request
            .extensions()
            .get::<MatchedPath>()
            .is_some_and(|it| it.as_str() == "/v1/sandboxes");
    let Some(member) = daemon.member.clone().filter(|_| is_create) else {
        return Ok(next.run(request).await);
    };
    if is_here(&request) {
        let share = request.headers().get(SHARE_HEADER).and_then(|it| it.to_str().ok());
        let share = share.filter(|_| request.extensions().get::<FromPeer>().is_some());
        if let Some(receipt) = share.map(str::to_owned) {
            request.extensions_mut().insert(Placed);
            if !receipt.is_empty() {
                request.extensions_mut().insert(Receipt { id: receipt, was_begun: false });
            }
        }
        return Ok(next.run(request).await);
    }
    let (head, bytes) = whole_body(request).await?;
    let asked = serde_json::from_slice::<CreateSandboxes>(&bytes)
        .ok()
        .filter(|it| (1..=1000).contains(&it.n));
    let body = serde_json::from_slice::<Value>(&bytes).ok().filter(Value::is_object);
    let Some((asked, body)) = asked.zip(body) else {
        // The route says what is wrong with it.
        return Ok(next.run(Request::from_parts(head, bytes.into())).await);
    };
    let controller = daemon.controller.clone();
    let mut create = Create { member, controller, head, body, asked, next, made: Vec::new() };
    // Its own task, so that a caller who leaves leaves no sandbox behind.
    let ((caller, reply), (taken, is_taken)) = (oneshot::channel(), oneshot::channel());
    let work = async move {
        let response = create.carry_out(&caller).await;
        if !response.status().is_success() {
            create.undo().await;
        }
        if caller.send(response).is_err() || is_taken.await.is_err() {
            create.undo().await;
        }
    };
    tokio::spawn(work.in_current_span());
    let lost =
        |_| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", "the create was lost");
    let response = reply.await.map_err(lost)?;
    let _ = taken.send(());
    Ok(response)
}

impl Create {
    async fn carry_out(&mut self, caller: &oneshot::Sender<Response>) -> Response {
        if let Err(failure) = self.recover().await {
            return failure.into_response();
        }
        let (mut failed, mut last_failure) = (Vec::new(), None);
        let (mut breadth, mut rest, mut waited) = (1, FIRST_REST, Duration::ZERO);
        while self.made.len() < self.asked.n && !caller.is_closed() {
            let (tag, left) = (&self.asked.snapshot_tag, self.asked.n - self.made.len());
            let limit = self.asked.memory_limit_mib.into_iter().chain(self.asked.memory_mib).min();
            let plan = match self.member.plan(tag, (left, limit), (breadth, &failed)).await {
                Ok(Some(plan)) => plan,
                Ok(None) => return self.next.clone().run(self.own_request(left)).await,
                Err(error) => return Failure::from(error).into_response(),
            };
            if let Some(error) = plan.hopeless(tag) {
                return last_failure.unwrap_or_else(|| Failure::from(error).into_response());
            }
            // A part is not taken while the rest must wait, or two large creates could block each other.
            let shares =
                plan.shares.iter().filter(|it| it.verdict.children > 0 && plan.unplaced == 0);
            let shares: Vec<_> = shares.collect();
            let answers = join_all(shares.iter().map(|share| self.fork_on(share))).await;
            let mut refusal = None;
            for (share, answer) in shares.into_iter().zip(answers) {
                match answer {
                    Ok(answer) if answer.status.is_success() => {
                        self.keep(&plan, share, answer.items())
                    }
                    Ok(answer) if answer.is_error("overloaded") => {}
                    Ok(answer) if answer.status.is_client_error() => {
                        refusal = Some(answer.into_response())
                    }
                    other => {
                        failed.push(share.worker.name.clone());
                        last_failure = Some(other.into_response());
                    }
                }
            }
            if let Some(refusal) = refusal {
                return refusal;
            }
            if plan.unplaced > 0 && !plan.is_exhaustive && breadth < MAX_BREADTH {
                breadth *= 2;
            } else if self.made.len() + left == self.asked.n {
                if waited >= self.member.queue_time() {
                    return last_failure
                        .unwrap_or_else(|| Failure::from(plan.overloaded(left)).into_response());
                }
                tokio::time::sleep(rest).await;
                (waited, rest) = (waited + rest, LONGEST_REST.min(2 * rest));
            }
        }
        tracing::trace!(target: "step", step = "create.placed");
        let made: Vec<_> = self.made.iter().map(|(_, sandbox)| sandbox).collect();
        (StatusCode::CREATED, Json(made)).into_response()
    }

    /// Takes up the sandboxes of an earlier try, whose worker was lost before it could answer.
    async fn recover(&mut self) -> Reply<()> {
        let Some(receipt) = self.head.extensions.get::<Receipt>().filter(|it| it.was_begun) else {
            return Ok(());
        };
        for (id, worker) in self.member.made_by(&receipt.id).await?.into_iter().take(self.asked.n) {
            let sandbox = match self.controller.sandbox(&id) {
                Ok(own) => serde_json::json!(Sandbox::new(own.info(), None)),
                Err(_) => {
                    let get = instead(&self.head, Method::GET, &format!("/v1/sandboxes/{id}"));
                    Answer::from(&self.member, &worker, get).await?.json()
                }
            };
            self.made.extend(sandbox["id"].is_string().then_some((worker, sandbox)));
        }
        Ok(())
    }

    async fn fork_on(&self, Share { worker, verdict, .. }: &Share) -> Reply<Answer> {
        if worker.name == self.member.fleet().name() {
            let mut request = self.own_request(verdict.children);
            request.extensions_mut().insert(Placed);
            return Ok(Answer::of(self.next.clone().run(request).await).await);
        }
        let mut request = on_behalf_of(&self.head, self.body_for(verdict.children));
        let receipt = self.head.extensions.get::<Receipt>().and_then(|it| it.id.parse().ok());
        request.headers_mut().remove(idempotency::HEADER);
        request
            .headers_mut()
            .insert(SHARE_HEADER, receipt.unwrap_or(header::HeaderValue::from_static("")));
        Ok(Answer::from(&self.member, worker, request).await?)
    }

    fn own_request(&self, count: usize) -> Request {
        let mut request = Request::from_parts(self.head.clone(), self.body_for(count).into());
        request.headers_mut().remove(header::CONTENT_LENGTH);
        request
    }

    fn body_for(&self, count: usize) -> String {
        let mut body = self.body.clone();
        body["n"] = count.into();
        body.to_string()
    }

    fn keep(&mut self, plan: &Plan, share: &Share, sandboxes: Vec<Value>) {
        let explanation = self.asked.explain.then(|| explain(plan, share));
        for mut sandbox in sandboxes {
            self.member.note_owner(sandbox["id"].as_str().unwrap_or_default(), &share.worker);
            if let Some(text) = &explanation {
                sandbox["placement"] = text.as_str().into();
            }
            self.made.push((share.worker.clone(), sandbox));
        }
    }

    async fn undo(&mut self) {
        let made = std::mem::take(&mut self.made);
        let delete = async |(worker, sandbox): &(Worker, Value)| {
            let id = sandbox["id"].as_str().unwrap_or_default();
            let deleted = match self.controller.sandbox(id) {
                Ok(own) => own.delete().await.map_err(|error| error.to_string()),
                Err(_) => {
                    let delete =
                        instead(&self.head, Method::DELETE, &format!("/v1/sandboxes/{id}"));
                    Answer::from(&self.member, worker, delete)
                        .await
                        .map(drop)
                        .map_err(|it| it.to_string())
                }
            };
            if let Err(error) = deleted {
                tracing::warn!("sandbox {id}, of a create that was undone, may be left: {error}");
            }
        };
        join_all(made.iter().map(delete)).await;
        let _ = self.member.publish_usage().await;
    }
}

fn explain(plan: &Plan, chosen: &Share) -> String {
    let describe =
        |Share { worker, offer, verdict, .. }: &Share| match (&offer.refusal, verdict.cost) {
            (Some(refusal), _) => format!("{}: {refusal}", worker.name),
            (None, None) => format!("{} had no room", worker.name),
            (None, Some(cost)) => format!(
                "{} cost {cost:.2} and took {}, lacking {} of {} at {:.0}% load",
                worker.name,
                verdict.children,
                text::bytes(offer.missing_bytes),
                text::bytes(plan.snapshot_bytes),
                100.0 * offer.load
            ),
        };
    let others = plan.shares.iter().filter(|share| share.worker != chosen.worker).take(2);
    [chosen].into_iter().chain(others).map(describe).collect::<Vec<_>>().join("; ")
}
