//! Every error is `{"error": text, "code": stable_name}`, those of the framework included.

use axum::Json;
use axum::body::{BodyDataStream, Bytes};
use axum::extract::Request;
use axum::extract::rejection::{JsonRejection, PathRejection, QueryRejection};
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{AppendHeaders, IntoResponse, Response};
use futures_util::StreamExt;
use warmfork::ErrorCode;

use super::wire::ErrorBody;

pub struct Failure(pub StatusCode, pub Box<ErrorBody>);

/// For the routes that take variables or pages.
pub const LARGE_BODY_BYTES: usize = 20 << 20;
const RETRY_SECONDS: &str = "2";
const OVER_LARGE: &str = "the body is over 20 MiB";

pub type Reply<T> = Result<T, Failure>;
/// Extractors whose refusals a handler passes on with `?`.
pub type Body<T> = Result<Json<T>, JsonRejection>;
pub type Name = Result<axum::extract::Path<String>, PathRejection>;
pub type Who = axum::Extension<super::roles::Caller>;
pub type Query<T> = Result<axum::extract::Query<T>, QueryRejection>;

impl Failure {
    pub fn new(status: StatusCode, code: &str, text: impl Into<String>) -> Self {
        Self(status, ErrorBody::new(code, text).into())
    }

    pub fn invalid(text: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, ErrorCode::InvalidArgument.as_str(), text)
    }

    pub fn cut_short(error: axum::Error) -> Self {
        Self::invalid(format!("the body was cut short: {error}"))
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self(status, self.1)
    }

    /// Logs it, if it is our fault.
    pub fn into_body(self) -> ErrorBody {
        if self.0.is_server_error() && self.1.code != ErrorCode::SandboxDiskFull.as_str() {
            tracing::error!("{}", self.1.error);
        }
        *self.1
    }
}

pub fn too_large(text: &str) -> Failure {
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", text)
}

pub async fn whole_body(request: Request) -> Reply<(Parts, Bytes)> {
    let (head, body) = request.into_parts();
    let bytes = axum::body::to_bytes(body, LARGE_BODY_BYTES).await;
    Ok((head, bytes.map_err(|_| too_large(OVER_LARGE))?))
}

/// Refuses a body with an integer that would reach the code as a float.
pub async fn keep_integers_exact(request: Request, next: Next) -> Reply<Response> {
    let (head, bytes) = whole_body(request).await?;
    if warmfork_snippet::has_wide_integer(&bytes) {
        return Err(Failure::invalid("an integer is over the limit of 64 bits: send it as text"));
    }
    Ok(next.run(Request::from_parts(head, bytes.into())).await)
}

/// The body of a route whose limit is [`LARGE_BODY_BYTES`].
pub fn large<T>(body: Body<T>) -> Reply<Json<T>> {
    body.map_err(|rejection| match rejection.status() {
        StatusCode::PAYLOAD_TOO_LARGE => too_large(OVER_LARGE),
        _ if rejection.body_text().contains("recursion limit") => {
            Failure::invalid("the body is nested too deeply: values are limited to a depth of 16")
        }
        _ => rejection.into(),
    })
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let retry =
            (self.0 == StatusCode::TOO_MANY_REQUESTS).then_some((RETRY_AFTER, RETRY_SECONDS));
        let scheme = (self.0 == StatusCode::UNAUTHORIZED).then_some((WWW_AUTHENTICATE, "Bearer"));
        (self.0, AppendHeaders(retry.or(scheme)), Json(self.into_body())).into_response()
    }
}

impl From<warmfork::Error> for Failure {
    fn from(error: warmfork::Error) -> Self {
        let status = match error.code() {
            ErrorCode::InvalidArgument => StatusCode::BAD_REQUEST,
            ErrorCode::SnapshotNotFound
            | ErrorCode::SandboxNotFound
            | ErrorCode::KvNotFound
            | ErrorCode::FileNotFound
            | ErrorCode::ProcessNotFound
            | ErrorCode::PortNotFound
            | ErrorCode::PoolNotFound
            | ErrorCode::VolumeNotFound
            | ErrorCode::WorkspaceNotFound => StatusCode::NOT_FOUND,
            ErrorCode::SnapshotExists
            | ErrorCode::SnapshotDamaged
            | ErrorCode::SnapshotIncompatible
            | ErrorCode::SandboxStopped
            | ErrorCode::SnapshotWriting
            | ErrorCode::SnapshotHasDependents
            | ErrorCode::SandboxPaused
            | ErrorCode::CallInterrupted
            | ErrorCode::WorkspaceExists
            | ErrorCode::WorkspaceBusy
            | ErrorCode::VolumeExists
            | ErrorCode::VolumeInUse
            | ErrorCode::FileError
            | ErrorCode::InputClosed
            | ErrorCode::PortInUse
            | ErrorCode::SecretsInSandbox
            | ErrorCode::RenewalFailed => StatusCode::CONFLICT,
            ErrorCode::SnapshotNotApproved
            | ErrorCode::PermissionDenied
            | ErrorCode::QuotaExceeded => StatusCode::FORBIDDEN,
            ErrorCode::StorageFull | ErrorCode::SandboxDiskFull => StatusCode::INSUFFICIENT_STORAGE,
            ErrorCode::BuildFailed | ErrorCode::NotStarted => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorCode::TooManyCalls | ErrorCode::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            ErrorCode::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorCode::GuestUnresponsive => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, ErrorBody::from(&error).into())
    }
}

impl From<JsonRejection> for Failure {
    fn from(rejection: JsonRejection) -> Self {
        let (status, text) = (rejection.status(), without_value(&rejection.body_text()));
        match status {
            StatusCode::UNPROCESSABLE_ENTITY => Self::new(status, "invalid_field", text),
            StatusCode::UNSUPPORTED_MEDIA_TYPE => Self::new(status, "unsupported_media_type", text),
            StatusCode::PAYLOAD_TOO_LARGE => too_large("the body is over 2 MiB"),
            _ => Self::new(status, "invalid_json", text),
        }
    }
}

/// serde quotes a value of the wrong type, and that may be a secret.
fn without_value(message: &str) -> String {
    let cut = || {
        let start = message.find("invalid type: ")?;
        let (found, expected) = message[start..].rsplit_once(", expected ")?;
        let (kind, _) = found.split_once(['"', '`'])?;
        Some(format!("{}{}, expected {expected}", &message[..start], kind.trim_end()))
    };
    cut().unwrap_or_else(|| message.into())
}

impl From<PathRejection> for Failure {
    fn from(rejection: PathRejection) -> Self {
        Self::invalid(rejection.body_text())
    }
}

impl From<QueryRejection> for Failure {
    fn from(rejection: QueryRejection) -> Self {
        Self::invalid(rejection.body_text())
    }
}

pub async fn no_such_route(uri: Uri) -> Failure {
    Failure::new(
        StatusCode::NOT_FOUND,
        "route_not_found",
        format!("no route {}; see /openapi.json", uri.path()),
    )
}

pub async fn wrong_method(method: Method, uri: Uri) -> Failure {
    Failure::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        format!("{} does not take {method}", uri.path()),
    )
}

/// Reads a refused body to its end. Most clients read no reply until they have sent all, and would
/// see only a reset.
pub async fn discard(mut body: BodyDataStream) {
    while body.next().await.is_some_and(|piece| piece.is_ok()) {}
}
