//! One fleet behind the front.

use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::uri::{Authority, Scheme};
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::response::Response;
use warmfork_etcd::with_causes;

use super::{Front, REGION_HEADER};
use crate::rest::failure::{Failure, Reply};
use crate::rest::fleet::Answer;

/// The front has checked these for itself, or they are of one connection.
const NOT_PASSED_ON: [&str; 6] =
    ["host", "origin", "connection", "expect", "transfer-encoding", "sec-fetch-site"];

#[derive(Clone)]
pub struct Region {
    pub(super) name: HeaderValue,
    scheme: Scheme,
    authority: Authority,
    /// Whether it has been seen to refuse a caller with no token.
    wants_tokens: Arc<AtomicBool>,
}

impl FromStr for Region {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let (name, url) = text.split_once('=').filter(|(name, _)| !name.is_empty())?;
            let url = url.parse::<Uri>().ok().filter(|url| url.path() == "/")?.into_parts();
            let scheme = url.scheme.filter(|it| [Scheme::HTTP, Scheme::HTTPS].contains(it))?;
            Some(Self {
                name: name.parse().ok()?,
                scheme,
                authority: url.authority?,
                wants_tokens: Arc::default(),
            })
        };
        read().ok_or("write NAME=http://HOST:PORT, or https://")
    }
}

impl Region {
    pub(super) fn is_secure(&self) -> bool {
        self.scheme == Scheme::HTTPS
    }

    pub(super) fn too_open(&self) -> String {
        format!(
            "region {:?} asks for no token: give its workers one, or bind the front to loopback",
            self.name
        )
    }

    pub(super) fn unreachable(&self, cause: &str) -> Failure {
        let text = format!("region {:?} did not answer: {cause}", self.name);
        Failure::new(StatusCode::BAD_GATEWAY, "region_unreachable", text)
    }
}

impl Front {
    /// A daemon on loopback may let anyone in, and must not be opened to the world.
    pub(super) async fn is_safe(&self, region: &Region) -> Reply<bool> {
        if self.is_public && !region.wants_tokens.load(Ordering::Relaxed) {
            let anonymous = Request::get("/version").body(()).unwrap_or_default().into_parts().0;
            let asked = tokio::time::timeout(
                self.patience,
                self.exchange(region, &anonymous, Body::empty()),
            );
            let response =
                asked.await.unwrap_or_else(|_| Err(region.unreachable("nothing came in time")))?;
            if response.status().is_server_error() {
                return Err(region.unreachable(response.status().as_str()));
            }
            region
                .wants_tokens
                .store(response.status() == StatusCode::UNAUTHORIZED, Ordering::Relaxed);
        }
        Ok(!self.is_public || region.wants_tokens.load(Ordering::Relaxed))
    }

    /// With the caller's own token. Both bodies are streamed.
    pub(super) async fn send(&self, region: &Region, head: &Parts, body: Body) -> Reply<Response> {
        if !self.is_safe(region).await? {
            return Err(Failure::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "unavailable",
                region.too_open(),
            ));
        }
        self.exchange(region, head, body).await
    }

    async fn exchange(&self, region: &Region, head: &Parts, body: Body) -> Reply<Response> {
        let mut request = Request::new(body);
        let target = head.uri.path_and_query().map_or("/", |it| it.as_str());
        let uri = Uri::builder().scheme(region.scheme.clone()).authority(region.authority.clone());
        *request.uri_mut() =
            uri.path_and_query(target).build().map_err(|it| Failure::invalid(it.to_string()))?;
        (*request.method_mut(), *request.headers_mut()) =
            (head.method.clone(), head.headers.clone());
        NOT_PASSED_ON.iter().for_each(|name| drop(request.headers_mut().remove(*name)));
        let sent = self.http.request(request).await;
        let mut response =
            sent.map_err(|error| region.unreachable(&with_causes(&error)))?.map(Body::new);
        NOT_PASSED_ON.iter().for_each(|name| drop(response.headers_mut().remove(*name)));
        response.headers_mut().insert(REGION_HEADER, region.name.clone());
        Ok(response)
    }

    /// A quick question of the front's own, for the same caller.
    pub(super) async fn ask(
        &self,
        region: &Region,
        head: &Parts,
        (method, path): (Method, &str),
        body: String,
    ) -> Reply<Answer> {
        let mut head = head.clone();
        (head.method, head.uri) = (method, path.parse().unwrap_or_default());
        head.headers.remove(header::CONTENT_LENGTH);
        let ask = async { Ok(Answer::of(self.send(region, &head, body.into()).await?).await) };
        let answer = tokio::time::timeout(self.patience, ask).await;
        answer.unwrap_or_else(|_| {
            Err(region.unreachable(&format!("nothing came in {:?}", self.patience)))
        })
    }
}
