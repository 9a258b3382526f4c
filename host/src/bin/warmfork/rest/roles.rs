//! What each role may do.

use axum::extract::{MatchedPath, Request};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use serde::Deserialize;
use warmfork::{Controller, SnapshotInfo};

use super::failure::{Failure, Reply};

/// Each may do all that those before it may.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Run,
    Build,
    Admin,
}

impl std::fmt::Display for Role {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// An extension of every request.
#[derive(Clone)]
pub struct Caller {
    pub token_name: Option<String>,
    pub role: Role,
    pub tenant: Option<String>,
}

/// An extension of an admin's request for metrics: every tenant's controller.
#[derive(Clone)]
pub struct Overseen(pub Vec<Controller>);

impl Caller {
    pub fn admin(token_name: Option<&str>) -> Self {
        Self { token_name: token_name.map(Into::into), role: Role::Admin, tenant: None }
    }

    pub fn check(&self, needed: Role, what: &str) -> Reply<()> {
        if self.role >= needed {
            return Ok(());
        }
        let text = format!("{what} needs the role {needed}, and this token has {}", self.role);
        Err(Failure::new(StatusCode::FORBIDDEN, "permission_denied", text))
    }

    pub fn check_may_name_paths(&self) -> Reply<()> {
        self.check(Role::Admin, "naming a path on the server")
    }

    /// Whoever may branch may prune branches, but not what was built for them.
    pub fn check_may_change(&self, snapshot: &SnapshotInfo) -> Reply<()> {
        let needed = if snapshot.mode.is_some() { Role::Run } else { Role::Build };
        self.check(needed, &format!("changing {}, which is not a branch,", snapshot.tag))
    }

    pub async fn check_may_change_tag(&self, controller: &Controller, tag: &str) -> Reply<()> {
        if self.role >= Role::Build {
            return Ok(());
        }
        let found = match controller.snapshots().detail(tag).await {
            Ok(detail) => Some(detail.info),
            // One that is damaged is only listed.
            Err(_) => controller.snapshots().list().await?.into_iter().find(|it| it.tag == tag),
        };
        found.map_or(Ok(()), |snapshot| self.check_may_change(&snapshot))
    }
}

fn needed_for(method: &Method, route: &str) -> Role {
    match route {
        "/v1/pools/{tag}" | "/v1/workers" | "/v1/workers/{name}/drain" => Role::Admin,
        "/v1/snapshots" if method == Method::POST => Role::Build,
        "/v1/snapshots/{tag}/compact" | "/graph/sandbox" => Role::Build,
        _ if route.starts_with("/v1/builds") => Role::Build,
        _ => Role::Run,
    }
}

pub async fn check(request: Request, next: Next) -> Reply<Response> {
    let route = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    if let Some(route) = route.filter(|route| *route != "/healthz") {
        let nobody =
            || Failure::new(StatusCode::UNAUTHORIZED, "unauthorized", "no caller is known");
        let (caller, method) = (request.extensions().get::<Caller>(), request.method());
        caller
            .ok_or_else(nobody)?
            .check(needed_for(method, route), &format!("{method} {route}"))?;
    }
    Ok(next.run(request).await)
}
