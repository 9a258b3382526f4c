//! Callbacks of remote callers. Each call is a line in the reply to the request that named the
//! callback, and is answered by a request of the caller's. The daemon never dials out.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc, oneshot};
use warmfork::{Call, CallbackError, Callbacks, Stream};

use super::failure::{Body, Failure, Name, Reply, large};
use super::wire::{Answer, CallEvent, ErrorBody, NamedCallbacks, OutputEvent};
use super::{Daemon, Shared};

/// With the way to its caller, which closes at once if that hangs up.
type Waiter = (oneshot::Sender<Result<Value, CallbackError>>, mpsc::Sender<CallEvent>);

/// The calls that await their answers, by ids that nobody can guess.
#[derive(Clone, Default)]
pub struct Unanswered(Arc<Mutex<HashMap<String, Waiter>>>);

/// One request's way to its caller.
#[derive(Clone)]
pub struct Line {
    id_suffix: String,
    unanswered: Unanswered,
    events: mpsc::Sender<CallEvent>,
    printed: Arc<Printed>,
}

/// What that request's reply is made from.
pub struct Events(mpsc::Receiver<CallEvent>, Arc<Printed>);

/// Output that the caller has yet to get. The call's own limit bounds it.
#[derive(Default)]
struct Printed {
    pieces: Mutex<Vec<(Stream, Vec<u8>)>>,
    has_more: Notify,
}

impl Printed {
    fn take_lines(&self) -> String {
        let pieces = std::mem::take(&mut *crate::lock(&self.pieces));
        let as_line =
            |(stream, bytes): (_, Vec<u8>)| line("output", &OutputEvent::new(stream, None, &bytes));
        pieces.into_iter().map(as_line).collect()
    }
}

/// Forgets a call that is given up.
struct Asked(Unanswered, String);

impl Daemon {
    pub(super) fn open_line(&self) -> (Line, Events) {
        let (events, received) = mpsc::channel(1);
        let printed = Arc::new(Printed::default());
        (
            Line {
                id_suffix: self.id_suffix(),
                unanswered: self.unanswered.clone(),
                events,
                printed: printed.clone(),
            },
            Events(received, printed),
        )
    }
}

impl Unanswered {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, Waiter>> {
        crate::lock(&self.0)
    }
}

impl Line {
    pub fn listener(&self) -> impl Fn(Stream, &[u8]) + Send + Sync + 'static {
        let printed = self.printed.clone();
        move |stream, bytes| {
            let mut pieces = crate::lock(&printed.pieces);
            match pieces.last_mut().filter(|(last, _)| *last == stream) {
                Some((_, earlier)) => earlier.extend(bytes),
                None => pieces.push((stream, bytes.into())),
            }
            printed.has_more.notify_one();
        }
    }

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
        let (disconnected, random) =
            (|| CallbackError::new("Disconnected"), warmfork::random_bytes::<16>());
        let (id, (waiter, answer)) = (hex::encode(random) + &self.id_suffix, oneshot::channel());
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
            let (made, goes_on): (Reply<String>, _) = tokio::select! {
                biased;
                () = events.1.has_more.notified() => (Ok(String::new()), true),
                Some(call) = events.0.recv() => (Ok(line("call", &call)), true),
                ended = &mut work => (Result::map(ended, |result| line("result", &result)), false),
            };
            let made = match (events.1.take_lines(), made) {
                (printed, made) if printed.is_empty() => made,
                (printed, made) => Ok(printed + &made.unwrap_or_else(error_line)),
            };
            Some((made, goes_on.then_some((events, work))))
        };
        let mut lines = Box::pin(stream::unfold(Some((self, Box::pin(work))), next));
        let first = lines.next().await.transpose()?;
        Ok(lines_reply(
            stream::iter(first).chain(lines.map(|made| made.unwrap_or_else(error_line))),
        ))
    }
}

pub fn lines_reply(lines: impl futures_util::Stream<Item = String> + Send + 'static) -> Response {
    let body = axum::body::Body::from_stream(lines.map(Ok::<_, Infallible>));
    ([(CONTENT_TYPE, "application/x-ndjson"), (CACHE_CONTROL, "no-store")], body).into_response()
}

pub fn error_line(failure: Failure) -> String {
    line("error", &failure.into_body())
}

pub fn line(event: &str, fields: &impl Serialize) -> String {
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
