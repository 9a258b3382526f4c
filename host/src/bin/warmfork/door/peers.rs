//! Whom another worker speaks for.

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;
use warmfork::fleet::{Fleet, TENANT_HEADER};

use crate::rest::failure::{Failure, Reply};
use crate::rest::fleet::{ROLE_HEADER, TOKEN_NAME_HEADER};
use crate::rest::roles::{Caller, Role};

pub fn caller(fleet: &Fleet, headers: &HeaderMap) -> Reply<Caller> {
    let text = |name: &str| {
        headers.get(name).map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned())
    };
    let given = text(AUTHORIZATION.as_str()).unwrap_or_default();
    if !bool::from(given.as_bytes().ct_eq(format!("Bearer {}", fleet.secret()).as_bytes())) {
        return Err(Failure::new(
            StatusCode::UNAUTHORIZED,
            "unauthorized",
            "this port is for workers",
        ));
    }
    let is_named = |role: &Role| text(ROLE_HEADER) == Some(role.to_string());
    let role = [Role::Admin, Role::Build].into_iter().find(is_named).unwrap_or(Role::Run);
    Ok(Caller { token_name: text(TOKEN_NAME_HEADER), role, tenant: text(TENANT_HEADER) })
}
