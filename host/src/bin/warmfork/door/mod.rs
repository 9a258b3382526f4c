//! The front door: what a request passes before any route sees it.
//!
//! ```text
//! request id, audit ──▶ Host, Origin ──▶ token ──▶ pace ──▶ its tenant's routes
//! ```

mod access_file;
mod audit;
mod crowding;
pub mod listener;
mod origin;
mod pace;
mod peers;
mod reload;
pub mod tenants;
pub mod tls;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

pub use audit::AuditLog;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{HeaderName, WWW_AUTHENTICATE};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
pub use origin::Hosts;
pub use tokens::{Access, AccessFiles};
use tokio::sync::watch;
use tracing::Instrument;
use warmfork::fleet::Fleet;

use self::audit::Entry;
use crate::rest::failure::Reply;
use crate::rest::fleet::FromPeer;
use crate::rest::page;

const ASK_FOR_PASSWORD: [(HeaderName, &str); 1] = [(
    WWW_AUTHENTICATE,
    r#"Basic realm="warmfork: any name, and a token as the password", charset="UTF-8""#,
)];

pub struct Door {
    pub hosts: Hosts,
    pub callers: Callers,
    pub audit: Option<Arc<AuditLog>>,
    /// How long a client may keep us waiting.
    pub patience: Duration,
}

/// Who is let in.
pub enum Callers {
    Tokens(watch::Receiver<Access>),
    Peers(Fleet),
    /// What stands behind it checks their tokens.
    Anyone,
}

struct Opened {
    door: Door,
    is_closing: watch::Receiver<bool>,
}

impl Door {
    fn before(self, routes: Router, is_closing: watch::Receiver<bool>) -> Router {
        routes.layer(from_fn_with_state(Arc::new(Opened { door: self, is_closing }), pass))
    }
}

async fn pass(State(opened): State<Arc<Opened>>, mut request: Request, next: Next) -> Response {
    let mut entry = Entry::of(opened.door.audit.clone(), &mut request);
    let span = tracing::error_span!("request", id = %entry.request_id());
    let reply = async { opened.admit(request, next, &mut entry).await.into_response() };
    let response = reply.instrument(span).await;
    entry.close(response)
}

impl Opened {
    async fn admit(&self, mut request: Request, next: Next, entry: &mut Entry) -> Reply<Response> {
        self.door.hosts.check(request.headers(), request.uri().path() == "/ui")?;
        entry.caller = match &self.door.callers {
            _ if matches!(request.uri().path(), "/healthz" | "/healthz/") => None,
            Callers::Anyone => None,
            Callers::Tokens(access) if page::ROUTES.contains(&request.uri().path()) => {
                match access.borrow().viewer(request.headers()) {
                    Ok(viewer) => Some(viewer),
                    Err(refusal) => return Ok((ASK_FOR_PASSWORD, refusal).into_response()),
                }
            }
            Callers::Tokens(access) => Some(access.borrow().caller(request.headers())?),
            Callers::Peers(fleet) => {
                request.extensions_mut().insert(FromPeer);
                Some(peers::caller(fleet, request.headers())?)
            }
        };
        if let Some(caller) = &entry.caller {
            request.extensions_mut().insert(caller.clone());
        }
        let follows = pace::follows(&request);
        let response = pace::keep_up(request, next, self.door.patience).await?;
        Ok(if follows { pace::until(self.is_closing.clone(), response) } else { response })
    }
}
