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
mod reload;
pub mod tenants;
pub mod tls;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

pub use audit::AuditLog;
use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
pub use origin::Hosts;
pub use tokens::{Access, AccessFiles};
use tokio::sync::watch;
use tracing::Instrument;

use self::audit::Entry;
use crate::rest::failure::Reply;

pub struct Door {
    pub hosts: Hosts,
    pub access: watch::Receiver<Access>,
    pub audit: Arc<AuditLog>,
    /// How long a client may keep us waiting.
    pub patience: Duration,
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

async fn pass(State(opened): State<Arc<Opened>>, request: Request, next: Next) -> Response {
    let mut entry = Entry::of(&opened.door.audit, &request);
    let span = tracing::error_span!("request", id = %entry.request_id());
    let reply = async { opened.admit(request, next, &mut entry).await.into_response() };
    let response = reply.instrument(span).await;
    entry.close(response)
}

impl Opened {
    async fn admit(&self, mut request: Request, next: Next, entry: &mut Entry) -> Reply<Response> {
        self.door.hosts.check(request.headers())?;
        if !matches!(request.uri().path(), "/healthz" | "/healthz/") {
            let caller = self.door.access.borrow().caller(request.headers())?;
            entry.caller = Some(caller.clone());
            request.extensions_mut().insert(caller);
        }
        let follows = pace::follows(&request);
        let response = pace::keep_up(request, next, self.door.patience).await?;
        Ok(if follows { pace::until(self.is_closing.clone(), response) } else { response })
    }
}
