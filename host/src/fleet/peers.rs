//! Calls to other workers.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use axum::http::{Method, Request, Response};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::ClientConfig;
use serde::Serialize;
use serde::de::DeserializeOwned;
use warmfork_etcd::{Lease, with_causes};

use super::{Fleet, Scope, Worker};
use crate::lock;

/// Every worker's certificate bears this name, so one can serve a whole fleet whatever its addresses.
pub const CERTIFICATE_NAME: &str = "warmfork-worker";
pub const TENANT_HEADER: &str = "Warmfork-Tenant";
/// Below the least time for which a worker keeps an idle connection.
const IDLE_TIME: Duration = Duration::from_secs(30);
const MAX_JSON_BYTES: usize = 1 << 20;

pub(super) struct Peers {
    http: Client<HttpsConnector<HttpConnector>, Body>,
    scheme: &'static str,
    /// The runs of workers that lately left a question unanswered.
    silent: Mutex<HashMap<Lease, Instant>>,
}

/// Why a worker gave no answer. It may have acted on the request.
#[derive(Debug, thiserror::Error)]
#[error("worker {name} did not answer: {cause}")]
pub struct Unanswered {
    name: String,
    cause: String,
}

impl Unanswered {
    pub fn new(worker: &Worker, cause: impl Into<String>) -> Self {
        Self { name: worker.name.clone(), cause: cause.into() }
    }
}

impl Peers {
    pub fn new(tls: Option<ClientConfig>, patience: Duration) -> Self {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let name = CERTIFICATE_NAME.try_into().expect("it is a DNS name");
        let connector = warmfork_etcd::connector(tls, Some(name), patience);
        let mut client = Client::builder(TokioExecutor::new());
        let http =
            client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIME).build(connector);
        Self { http, scheme, silent: Mutex::default() }
    }
}

impl Fleet {
    /// Sends the path and the body as they are. It gives up when that worker's lease ends.
    pub async fn send(
        &self,
        worker: &Worker,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Unanswered> {
        let failed = |cause: String| Unanswered::new(worker, cause);
        let target = request.uri().path_and_query().map_or("/", |it| it.as_str());
        let uri = format!("{}://{}{target}", self.0.peers.scheme, worker.address).parse();
        *request.uri_mut() = uri.map_err(|error| failed(with_causes(&error)))?;
        let bearer = format!("Bearer {}", self.secret()).parse();
        request
            .headers_mut()
            .insert(AUTHORIZATION, bearer.map_err(|error| failed(with_causes(&error)))?);
        request.headers_mut().remove(HOST);
        tokio::select! {
            reply = self.0.peers.http.request(request) => {
                reply.map(|it| it.map(Body::new)).map_err(|error| failed(with_causes(&error)))
            }
            () = self.departure(worker) => Err(failed("it has left the fleet".into())),
        }
    }

    /// One that does not answer would otherwise delay every create until its lease ends.
    pub(super) fn is_silent(&self, worker: &Worker) -> bool {
        let silent = &mut lock(&self.0.peers.silent);
        silent.retain(|_, since| since.elapsed() < self.lease_time() / 5);
        silent.contains_key(&worker.lease)
    }
}

impl Scope {
    /// A question that a worker answers from memory.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        worker: &Worker,
        path: &str,
        question: &impl Serialize,
    ) -> Result<T, Unanswered> {
        let question = serde_json::to_vec(question).expect("a question is plain data");
        let limits = (self.fleet.0.patience, MAX_JSON_BYTES);
        let (started, answer) = (
            Instant::now(),
            self.call(worker, (Method::POST, path), question.into(), limits).await,
        );
        if answer.is_err() && started.elapsed() > limits.0 / 5 {
            lock(&self.fleet.0.peers.silent).insert(worker.lease, Instant::now());
        }
        serde_json::from_slice(&answer?).map_err(|error| Unanswered::new(worker, error.to_string()))
    }

    pub async fn call(
        &self,
        worker: &Worker,
        (method, path): (Method, &str),
        body: Body,
        (time, max_bytes): (Duration, usize),
    ) -> Result<Bytes, Unanswered> {
        let failed = |cause: String| Unanswered::new(worker, cause);
        let request =
            Request::builder().method(method).uri(path).header(CONTENT_TYPE, "application/json");
        let request = self.tenant.iter().fold(request, |it, name| it.header(TENANT_HEADER, name));
        let request = request.body(body).map_err(|error| failed(error.to_string()))?;
        let exchange = async {
            let (head, body) = self.fleet.send(worker, request).await?.into_parts();
            let bytes = axum::body::to_bytes(body, max_bytes).await;
            match bytes.map_err(|error| failed(error.to_string()))? {
                bytes if head.status.is_success() => Ok(bytes),
                bytes => Err(failed(format!("{:.300}", String::from_utf8_lossy(&bytes)))),
            }
        };
        let answer = tokio::time::timeout(time, exchange).await;
        answer.unwrap_or_else(|_| Err(failed(format!("nothing came in {time:?}"))))
    }
}
