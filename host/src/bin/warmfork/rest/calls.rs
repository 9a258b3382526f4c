//! Callbacks of remote callers. Each call is a line in the reply to the request that named the
//! callback, and is answered by a request of the caller's. The daemon never dials out.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use warmfork::{Call, CallbackError, Callbacks};

use super::Shared;
use super::failure::{Body, Failure, Name, Reply, large};
use super::wire::{Answer, CallEvent, ErrorBody, NamedCallbacks};

/// With the way to its caller, which closes at once if that hangs up.
type Waiter = (oneshot::Sender<Result<Value, CallbackError>>, mpsc::Sender<CallEvent>);

/// The calls that await their answers, by ids that nobody can guess.
#[derive(Clone, Default)]
pub struct Unanswered(Arc<Mutex<HashMap<String, Waiter>>>);

/// One request's way to its caller.
#[derive(Clone)]
pub struct Line {
    unanswered: Unanswered,
    events: mpsc::Sender<CallEvent>,
}

/// What that request's reply is made from.
pub struct Events(mpsc::Receiver<CallEvent>);

/// Forgets a call that is given up.
struct Asked(Unanswered, String);

impl Unanswered {
    pub fn open(&self) -> (Line, Events) {
        let (events, received) = mpsc::channel(1);
        (Line { unanswered: self.clone(), events }, Events(received))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Waiter>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Line {
    pub fn callbacks(&self, named: NamedCallbacks) -> Callbacks {
        let relay = || {
            let line = self.clone();
            move |call| line.clone().ask(call)
        };
        let callbacks = named
            .callbacks
            .into_iter()
            .fold(Callbacks::default(), |all, name| all.with(name, relay()));
        named.sync_callbacks.into_iter().fold(callbacks, |all, name| all.with_sync(name, relay()))
    }

    pub async fn ask(self, Call { name, args, kwargs, .. }: Call) -> Result<Value, CallbackError> {
        let (disconnected, mut random) = (|| CallbackError::new("Disconnected"), [0; 16]);
        getrandom(&mut random, GetRandomFlags::empty()).map_err(|_| disconnected())?;
        let (id, (waiter, answer)) = (hex::encode(random), oneshot::channel());
        self.unanswered.lock().insert(id.clone(), (waiter, self.events.clone()));
        let _asked = Asked(self.unanswered.clone(), id.clone());
        self.events.send(CallEvent { id, name, args, kwargs }).await.map_err(|_| disconnected())?;
        answer.await.map_err(|_| disconnected())?
    }
}

impl Drop for Asked {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

impl Events {
    /// The result of `work` as JSON, or if `streams`, as the last line after those of its calls. An
    /// error before any call has its own status. If the caller leaves, the work is dropped.
    pub async fn reply<T: Serialize + Send>(
        self,
        streams: bool,
        work: impl Future<Output = Reply<T>> + Send + 'static,
    ) -> Reply<Response> {
        if !streams {
            return Ok(Json(work.await?).into_response());
        }
        let next = async |state: Option<(Self, std::pin::Pin<Box<_>>)>| {
            let (mut events, mut work) = state?;
            Some(tokio::select! {
                biased;
                Some(call) = events.0.recv() => (Ok(line("call", &call)), Some((events, work))),
                ended = &mut work => (Result::map(ended, |result| line("result", &result)), None),
            })
        };
        let mut lines = Box::pin(stream::unfold(Some((self, Box::pin(work))), next));
        let first = lines.next().await.transpose()?;
        let rest = lines.map(|made| {
            made.unwrap_or_else(|failure: Failure| line("error", &failure.into_body()))
        });
        let body =
            axum::body::Body::from_stream(stream::iter(first).chain(rest).map(Ok::<_, Infallible>));
        Ok(([(CONTENT_TYPE, "application/x-ndjson"), (CACHE_CONTROL, "no-store")], body)
            .into_response())
    }
}

fn line(event: &str, fields: &impl Serialize) -> String {
    let mut object = json!(fields);
    object["event"] = event.into();
    format!("{object}\n")
}

/// Answers a call of a callback, once.
#[utoipa::path(post, path = "/v1/calls/{id}", params(("id" = String, Path)), request_body = Answer,
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn answer(daemon: Shared, id: Name, answer: Body<Answer>) -> Reply<StatusCode> {
    let (id, Json(Answer { result, error })) = (id?.0, large(answer)?);
    if error.is_some() && !result.is_null() {
        return Err(Failure::invalid("give `result` or `error`, not both"));
    }
    let asked = daemon.unanswered.lock().remove(&id).filter(|(_, caller)| !caller.is_closed());
    let (waiter, _) = asked.ok_or_else(|| {
        let text = "no such call awaits an answer: it has had one, or its time or its run is over";
        Failure::new(StatusCode::NOT_FOUND, "call_not_found", text)
    })?;
    let _ = waiter.send(error.map_or(Ok(result), |kind| Err(CallbackError::new(&kind))));
    Ok(StatusCode::NO_CONTENT)
}
