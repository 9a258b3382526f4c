//! One API over the fleets of several regions. It holds no token, and nothing that it cannot learn again.

mod creates;
mod region;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures_util::future::join_all;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls_platform_verifier::BuilderVerifierExt;
use serde_json::{Value, json};

pub use self::region::Region;
use crate::door::tls::provider;
use crate::rest::failure::{Failure, Reply, whole_body};
use crate::rest::fleet::Answer;

const REGION_HEADER: &str = "Warmfork-Region";
const IDLE_TIME: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: usize = 500_000;

pub struct Front {
    regions: Vec<Region>,
    /// Whether other machines can call it.
    is_public: bool,
    http: Client<HttpsConnector<HttpConnector>, Body>,
    patience: Duration,
    /// The region of each sandbox, and of each idempotency key.
    remembered: Mutex<HashMap<String, usize>>,
}

impl Front {
    pub fn new(regions: Vec<Region>, is_public: bool, patience: Duration) -> Result<Self> {
        let secure = || {
            let versions = rustls::ClientConfig::builder_with_provider(provider()?)
                .with_safe_default_protocol_versions()?;
            anyhow::Ok(versions.with_platform_verifier()?.with_no_client_auth())
        };
        let tls = regions.iter().any(Region::is_secure).then(secure).transpose()?;
        let mut client = Client::builder(TokioExecutor::new());
        let client = client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIME);
        let http = client.build(warmfork_etcd::connector(tls, None, patience));
        Ok(Self { regions, is_public, http, patience, remembered: Mutex::default() })
    }

    /// One that is away now is checked when it is first used.
    pub async fn check_regions(&self) -> Result<()> {
        for region in &self.regions {
            ensure!(self.is_safe(region).await.unwrap_or(true), region.too_open());
        }
        Ok(())
    }

    pub fn routes(self) -> Router {
        let health = get(async || Json(json!({"ok": true})));
        Router::new().route("/healthz", health).fallback(route).with_state(Arc::new(self))
    }

    /// The region that the caller names.
    fn stated<'a>(&self, head: &'a Parts) -> Reply<Option<&'a HeaderValue>> {
        match head.headers.get(REGION_HEADER) {
            Some(name) if self.regions.iter().all(|region| region.name != name) => {
                let known: Vec<_> = self.regions.iter().map(|region| &region.name).collect();
                Err(Failure::invalid(format!("{REGION_HEADER} must be one of {known:?}")))
            }
            stated => Ok(stated),
        }
    }

    fn remember(&self, name: &str, index: usize) {
        let mut remembered = crate::lock(&self.remembered);
        if remembered.len() >= MAX_REMEMBERED {
            remembered.clear();
        }
        remembered.insert(name.into(), index);
    }

    fn recall(&self, name: &str) -> Option<usize> {
        crate::lock(&self.remembered).get(name).copied()
    }

    async fn about_sandbox(&self, id: &str, head: &Parts, body: Body) -> Reply<Response> {
        let index = match self.recall(id) {
            Some(index) => index,
            None => {
                let path = format!("/v1/sandboxes/{id}");
                let ask = |region| self.ask(region, head, (Method::GET, &path), String::new());
                let mut answers = join_all(self.regions.iter().map(ask)).await;
                match answers
                    .iter()
                    .position(|it| it.as_ref().is_ok_and(|it| it.status.is_success()))
                {
                    Some(index) => index,
                    // It is not found only if every region says so.
                    None => {
                        answers.sort_by_key(|it| {
                            it.as_ref().is_ok_and(|it| it.status == StatusCode::NOT_FOUND)
                        });
                        return answers.swap_remove(0).map(IntoResponse::into_response);
                    }
                }
            }
        };
        self.remember(id, index);
        let sent = self.send(&self.regions[index], head, body).await;
        if sent.is_err() {
            // Its region may have another address.
            crate::lock(&self.remembered).remove(id);
        }
        sent
    }

    /// A list of sandboxes, or their deletion by label. Every region must answer at some address.
    async fn in_all(&self, head: &Parts) -> Reply<Response> {
        let send = async |region| {
            Answer::of(self.send(region, head, Body::empty()).await.into_response()).await
        };
        let mut answers = BTreeMap::new();
        for region in &self.regions {
            if answers.get(&region.name).is_none_or(|it: &Answer| it.status.is_server_error()) {
                answers.insert(&region.name, send(region).await);
            }
        }
        let mut all = Vec::new();
        for answer in answers.into_values() {
            match answer.json() {
                _ if !answer.status.is_success() => return Ok(answer.into_response()),
                Value::Array(listed) => all.extend(listed),
                deletion => {
                    all.extend(deletion["deleted"].as_array().into_iter().flatten().cloned())
                }
            }
        }
        Ok(Json(if head.method == Method::GET { json!(all) } else { json!({"deleted": all}) })
            .into_response())
    }

    /// The stated region first, and then each other while they know nothing of what it names.
    async fn in_turn(&self, head: &Parts, bytes: Bytes) -> Reply<Response> {
        let (stated, mut regions) = (self.stated(head)?, Vec::from_iter(&self.regions));
        regions.sort_by_key(|region| Some(&region.name) != stated);
        let mut first = None;
        for region in regions {
            match self.send(region, head, bytes.clone().into()).await {
                Ok(response) if response.status() == StatusCode::NOT_FOUND => {
                    first.get_or_insert(Ok(response));
                }
                // What changes something may have been done.
                Err(silence) if head.method == Method::GET => first = Some(Err(silence)),
                answered => return answered,
            }
        }
        first.expect("there is a region")
    }
}

async fn route(State(front): State<Arc<Front>>, request: Request) -> Reply<Response> {
    if let Some(rest) = request.uri().path().strip_prefix("/v1/sandboxes/") {
        let id = rest.split('/').next().unwrap_or_default().to_owned();
        let (head, body) = request.into_parts();
        return front.about_sandbox(&id, &head, body).await;
    }
    let (mut head, bytes) = whole_body(request).await?;
    head.headers.remove(axum::http::header::CONTENT_LENGTH);
    match (&head.method, head.uri.path()) {
        (&Method::POST, "/v1/sandboxes") => front.create(&head, bytes).await,
        (&Method::GET | &Method::DELETE, "/v1/sandboxes") => front.in_all(&head).await,
        _ => front.in_turn(&head, bytes).await,
    }
}
