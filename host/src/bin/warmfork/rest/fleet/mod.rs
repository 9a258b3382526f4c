//! In a fleet, taking each request to the worker that can answer it.
//!
//! ```text
//! route ──▶ idempotency ──▶ fields ──▶ place ──▶ handler
//!   └─▶ the owner, or every worker       └─▶ the workers that the scheduler chose
//! ```

mod creates;
mod gathering;
mod owners;
pub mod peer_routes;
mod relay;
pub mod volumes;
pub mod workers;
mod workspaces;

use axum::extract::{MatchedPath, Request};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use warmfork::fleet::Member;

pub use self::creates::{Placed, place};
pub use self::relay::{Answer, ROLE_HEADER, TOKEN_NAME_HEADER};
use super::failure::{Failure, Reply, no_such_route};
use super::{Daemon, Shared};

pub const WORKER_HEADER: &str = "Warmfork-Worker";

/// An extension of a request that came from another worker.
#[derive(Clone, Copy)]
pub struct FromPeer;

/// An extension of a request that this worker answers by itself.
#[derive(Clone, Copy)]
struct Here;

impl Daemon {
    fn member(&self) -> Reply<&Member> {
        self.member.as_ref().ok_or_else(|| {
            let text = "this daemon is in no fleet: see `warmfork serve --cluster`";
            Failure::new(StatusCode::NOT_FOUND, "no_fleet", text)
        })
    }

    /// Ends an id that only this worker knows, so that any other can tell where to ask.
    pub(super) fn id_suffix(&self) -> String {
        self.member.as_ref().map(|it| format!(".{}", it.fleet().name())).unwrap_or_default()
    }
}

pub async fn route(daemon: Shared, mut request: Request, next: Next) -> Reply<Response> {
    let is_from_peer = request.extensions().get::<FromPeer>().is_some();
    if request.uri().path().starts_with("/peer/") && !is_from_peer {
        return Err(no_such_route(request.uri().clone()).await);
    }
    let route = request.extensions().get::<MatchedPath>().cloned();
    let (Some(member), Some(route)) =
        (&daemon.member, route.filter(|it| it.as_str() != "/healthz"))
    else {
        return Ok(next.run(request).await);
    };
    let (route, name) =
        (route.as_str(), request.uri().path().split('/').nth(3).unwrap_or("").to_owned());
    let named = request
        .headers()
        .get(WORKER_HEADER)
        .map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned());
    let named = route.starts_with("/v1/workers/").then(|| name.clone()).or(named);
    let has_suffix = route == "/v1/calls/{id}" || route.starts_with("/v1/builds/{id}");
    let by_suffix =
        name.split_once('.').filter(|_| has_suffix).map(|(_, worker)| worker.to_owned());
    let worker = named.clone().or(by_suffix);
    if is_from_peer || worker.as_deref() == Some(member.fleet().name()) {
        request.extensions_mut().insert(Here);
    } else if let Some(name) = worker {
        match member.fleet().worker(&name).await? {
            Some(worker) => return Ok(relay::forward(member, &worker, request).await?),
            None if named.is_some() => return Err(no_such_worker(&name)),
            // The route says that it knows no such id.
            None => {}
        }
    }
    if route.starts_with("/v1/sandboxes/{id}") {
        return owners::route(&daemon, member, &name, request, next).await;
    }
    if route.starts_with("/v1/workspaces/")
        || route == "/v1/workspaces" && request.method() == Method::POST
    {
        return workspaces::route(&daemon, member, &name, request, next).await;
    }
    match (request.method().clone(), route) {
        (_, "/v1/sandboxes") if is_here(&request) => {
            Ok(owners::run_here(member, "", request, next).await)
        }
        _ if is_here(&request) => Ok(next.run(request).await),
        (Method::GET, "/v1/sandboxes") => gathering::list_sandboxes(member, request, next).await,
        (Method::DELETE, "/v1/sandboxes") => {
            gathering::delete_sandboxes(member, request, next).await
        }
        (Method::GET, "/v1/builds") => {
            gathering::list(member, "created_at_unix", request, next).await
        }
        (Method::GET, "/v1/workspaces") => gathering::list(member, "name", request, next).await,
        _ => Ok(next.run(request).await),
    }
}

fn is_here(request: &Request) -> bool {
    request.extensions().get::<Here>().is_some()
}

fn no_such_worker(name: &str) -> Failure {
    let text = format!("worker {:?} not found: see `warmfork nodes`", format!("{name:.80}"));
    Failure::new(StatusCode::NOT_FOUND, "worker_not_found", text)
}
