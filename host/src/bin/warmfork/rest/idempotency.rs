//! `Idempotency-Key`: a create that is sent again gets its first reply.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::Bytes;
use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tokio::sync::watch;
use tracing::Instrument;
use warmfork::fleet::{self, Claim, Member};

use super::Shared;
use super::failure::{Failure, Reply, whole_body};

pub const CREATING_ROUTES: [&str; 10] = [
    "/v1/sandboxes",
    "/v1/sandboxes/{id}/branch",
    "/v1/sandboxes/{id}/ports",
    "/v1/sandboxes/{id}/processes",
    "/v1/snapshots",
    "/v1/snapshots/{tag}/compact",
    "/v1/builds",
    "/v1/workspaces",
    "/kv/snapshot",
    "/kv/snapshot/{id}/fork",
];
pub const HEADER: &str = "Idempotency-Key";
const REPLAYED: &str = "Idempotent-Replayed";
const MAX_KEY_BYTES: usize = 255;
const KEPT_FOR: Duration = Duration::from_secs(86_400);
const MAX_KEPT_BYTES: usize = 64 << 20;
/// What a key costs beside its reply's body.
const ENTRY_BYTES: usize = 1024;

type Stored = (StatusCode, HeaderMap, Bytes);

/// Given to the handler: it stands for the key and the request together.
#[derive(Clone)]
pub struct Receipt {
    pub id: String,
    /// In a fleet, whether a worker that never answered may have done some of the work.
    pub was_begun: bool,
}

#[derive(Default)]
pub struct Replies(Mutex<Ledger>);

#[derive(Default)]
struct Ledger {
    /// Each key's request, as a hash, and its reply once there is one.
    entries: HashMap<HeaderValue, (blake3::Hash, watch::Receiver<Option<Stored>>)>,
    /// The successes, oldest first, with their costs.
    kept: VecDeque<(HeaderValue, Instant, usize)>,
    kept_bytes: usize,
}

pub async fn replay(daemon: Shared, request: Request, next: Next) -> Reply<Response> {
    let route = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let creates = request.method() == Method::POST && CREATING_ROUTES.contains(&route);
    let Some(key) = request.headers().get(HEADER).filter(|_| creates) else {
        return Ok(next.run(request).await);
    };
    // What belongs to one worker is only ever asked of that one.
    let is_of_one_worker = route.starts_with("/v1/sandboxes/") || route.starts_with("/kv/");
    let (member, replies) =
        (daemon.member.clone().filter(|_| !is_of_one_worker), daemon.replies.clone());
    // A copy, since the original keeps its connection's whole buffer.
    let key = HeaderValue::from_bytes(key.as_bytes()).ok();
    let key = key.filter(|key| (1..=MAX_KEY_BYTES).contains(&key.len())).ok_or_else(|| {
        Failure::invalid(format!("an {HEADER} must have 1 to {MAX_KEY_BYTES} bytes"))
    })?;
    let (mut head, body) = whole_body(request).await?;
    let asked = fingerprint(head.uri.path(), &body);
    let (answer, unanswered) = watch::channel(None);
    let (earlier, mut reply) = replies.lock().enter(&key, asked, unanswered);
    if earlier != asked {
        return Err(conflict());
    }
    let is_first = reply.same_channel(&answer.subscribe());
    if is_first {
        let receipt = blake3::keyed_hash(asked.as_bytes(), key.as_bytes());
        let run = async move |was_begun| {
            head.extensions.insert(Receipt { id: format!("{:.32}", receipt.to_hex()), was_begun });
            store(next.run(Request::from_parts(head, body.into())).await).await
        };
        let hashes = [blake3::hash(key.as_bytes()), asked].map(|hash| hash.to_string());
        // Its own task, so that the work goes on if the client leaves.
        let work = async move {
            match member {
                Some(member) => once_in_the_fleet(&member, hashes, run).await,
                None => run(false).await,
            }
        };
        let work = tokio::spawn(work.in_current_span());
        tokio::spawn(async move {
            let stored = work.await.ok().flatten();
            replies.lock().settle(key, stored.as_ref());
            answer.send_replace(stored);
        });
    }
    let stored = reply.wait_for(Option::is_some).await.ok().and_then(|stored| stored.clone());
    let lost = || Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", "the reply was lost");
    let mut response = stored.ok_or_else(lost)?.into_response();
    if !is_first {
        response.headers_mut().insert(REPLAYED, HeaderValue::from_static("true"));
    }
    Ok(response)
}

async fn once_in_the_fleet<F: Future<Output = Option<Stored>>>(
    member: &Member,
    [key, asked]: [String; 2],
    run: impl FnOnce(bool) -> F,
) -> Option<Stored> {
    let response = match member.claim_key(&key, &asked).await {
        Ok(Claim::Ours { was_begun }) => {
            let stored = run(was_begun).await;
            let success = stored.as_ref().filter(|(status, ..)| status.is_success());
            let success = success.map(|(status, _, body)| fleet::Reply {
                status: status.as_u16(),
                body: serde_json::from_slice(body).unwrap_or_default(),
            });
            member.settle_key(&key, &asked, (success, was_begun)).await;
            return stored;
        }
        Ok(Claim::Answered(fleet::Reply { status, body })) => {
            (StatusCode::from_u16(status).ok()?, [(REPLAYED, "true")], Json(body)).into_response()
        }
        Ok(Claim::Conflict) => conflict().into_response(),
        Err(error) => Failure::from(error).into_response(),
    };
    store(response).await
}

async fn store(response: Response) -> Option<Stored> {
    let (head, body) = response.into_parts();
    Some((head.status, head.headers, axum::body::to_bytes(body, usize::MAX).await.ok()?))
}

fn conflict() -> Failure {
    let text = format!("this {HEADER} was used for another route or another body");
    Failure::new(StatusCode::CONFLICT, "idempotency_conflict", text)
}

/// The same for JSON that differs only in its spacing or the order of its fields.
fn fingerprint(path: &str, body: &[u8]) -> blake3::Hash {
    let json = serde_json::from_slice(body).map(|mut json: serde_json::Value| {
        json.sort_all_objects();
        json.to_string()
    });
    let body = json.as_ref().map_or(body, |json| json.as_bytes());
    blake3::Hasher::new().update(path.as_bytes()).update(b" ").update(body).finalize()
}

impl Replies {
    fn lock(&self) -> MutexGuard<'_, Ledger> {
        crate::lock(&self.0)
    }
}

impl Ledger {
    fn enter(
        &mut self,
        key: &HeaderValue,
        asked: blake3::Hash,
        reply: watch::Receiver<Option<Stored>>,
    ) -> (blake3::Hash, watch::Receiver<Option<Stored>>) {
        while let Some((old, _, cost)) = self.kept.pop_front_if(|(_, since, _)| {
            self.kept_bytes > MAX_KEPT_BYTES || since.elapsed() > KEPT_FOR
        }) {
            self.kept_bytes -= cost;
            self.entries.remove(&old);
        }
        self.entries.entry(key.clone()).or_insert((asked, reply)).clone()
    }

    fn settle(&mut self, key: HeaderValue, stored: Option<&Stored>) {
        match stored.filter(|(status, ..)| status.is_success()) {
            Some((.., body)) => {
                self.kept_bytes += ENTRY_BYTES + body.len();
                self.kept.push_back((key, Instant::now(), ENTRY_BYTES + body.len()));
            }
            None => drop(self.entries.remove(&key)),
        }
    }
}
