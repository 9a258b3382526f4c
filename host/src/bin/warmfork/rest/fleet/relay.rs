//! A caller's request, passed on to another worker.

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use warmfork::fleet::{Member, TENANT_HEADER, Unanswered, Worker};

use crate::rest::failure::Failure;
use crate::rest::roles::Caller;

pub const ROLE_HEADER: &str = "Warmfork-Role";
pub const TOKEN_NAME_HEADER: &str = "Warmfork-Token-Name";
pub const AGAIN_HEADER: &str = "warmfork-again";
const PASSED_ON: [&str; 5] =
    ["content-type", "user-agent", "idempotency-key", "x-request-id", AGAIN_HEADER];
const OF_ONE_CONNECTION: [HeaderName; 2] = [header::CONNECTION, header::TRANSFER_ENCODING];
/// Far more than the list of a full worker.
const MAX_ANSWER_BYTES: usize = 256 << 20;

impl From<Unanswered> for Failure {
    fn from(silence: Unanswered) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "worker_unreachable", silence.to_string())
    }
}

/// Both bodies are streamed.
pub async fn forward(
    member: &Member,
    worker: &Worker,
    request: Request,
) -> Result<Response, Unanswered> {
    let (head, body) = request.into_parts();
    let mut request = on_behalf_of(&head, body);
    if let Some(length) = head.headers.get(header::CONTENT_LENGTH) {
        request.headers_mut().insert(header::CONTENT_LENGTH, length.clone());
    }
    let mut response = member.fleet().send(worker, request).await?;
    OF_ONE_CONNECTION.iter().for_each(|name| drop(response.headers_mut().remove(name)));
    Ok(response)
}

/// The same method and target, for the same caller.
pub fn on_behalf_of(head: &Parts, body: impl Into<Body>) -> Request {
    let mut request = Request::new(body.into());
    (*request.method_mut(), *request.uri_mut()) = (head.method.clone(), head.uri.clone());
    let headers = request.headers_mut();
    headers.extend(
        PASSED_ON
            .map(|name| Some((HeaderName::from_static(name), head.headers.get(name)?.clone())))
            .into_iter()
            .flatten(),
    );
    if let Some(Caller { token_name, role, tenant }) = head.extensions.get() {
        let role = Some(role.to_string());
        for (name, text) in
            [(ROLE_HEADER, &role), (TOKEN_NAME_HEADER, token_name), (TENANT_HEADER, tenant)]
        {
            if let Some(value) = text.as_ref().and_then(|text| text.parse().ok()) {
                headers.insert(name, value);
            }
        }
    }
    request
}

/// Another request with no body, for the same caller. `path` has nothing that needs escaping.
pub fn instead(head: &Parts, method: Method, path: &str) -> Request {
    let mut request = on_behalf_of(head, Body::empty());
    (*request.method_mut(), *request.uri_mut()) = (method, path.parse().unwrap_or_default());
    request
}

/// A reply that has been read whole.
pub struct Answer {
    pub status: StatusCode,
    headers: HeaderMap,
    bytes: Bytes,
}

impl Answer {
    pub async fn read(response: Response) -> Result<Self, axum::Error> {
        let (mut head, body) = response.into_parts();
        OF_ONE_CONNECTION.iter().for_each(|name| drop(head.headers.remove(name)));
        let bytes = axum::body::to_bytes(body, MAX_ANSWER_BYTES).await?;
        Ok(Self { status: head.status, headers: head.headers, bytes })
    }

    pub async fn from(
        member: &Member,
        worker: &Worker,
        request: Request,
    ) -> Result<Self, Unanswered> {
        let answer = Self::read(member.fleet().send(worker, request).await?).await;
        answer.map_err(|error| Unanswered::new(worker, error.to_string()))
    }

    /// One that breaks off counts as an internal error.
    pub async fn of(response: Response) -> Self {
        Self::read(response).await.unwrap_or_else(|_| Self {
            status: StatusCode::INTERNAL_SERVER_ERROR,
            headers: HeaderMap::new(),
            bytes: Bytes::new(),
        })
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.bytes).unwrap_or_default()
    }

    /// Its items, if it is a list.
    pub fn items(&self) -> Vec<Value> {
        serde_json::from_slice(&self.bytes).unwrap_or_default()
    }

    pub fn is_error(&self, code: &str) -> bool {
        !self.status.is_success() && self.json()["code"] == code
    }

    /// With its status and its warnings.
    pub fn with_body(mut self, body: &Value) -> Response {
        self.headers.remove(header::CONTENT_LENGTH);
        Self { bytes: body.to_string().into(), ..self }.into_response()
    }
}

impl IntoResponse for Answer {
    fn into_response(self) -> Response {
        let mut response = Response::new(self.bytes.into());
        (*response.status_mut(), *response.headers_mut()) = (self.status, self.headers);
        response
    }
}
