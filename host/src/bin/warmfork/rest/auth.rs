//! The bearer token.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::failure::Failure;
use crate::text;

const MIN_TOKEN_BYTES: usize = 16;
const PLACEHOLDERS: [&str; 2] = ["REPLACE_ME", "CHANGE_ME"];

/// Kept as a hash, so that comparing it does not even tell its length.
pub struct Token([u8; 32]);

impl Token {
    pub fn read(path: &Path) -> Result<Self> {
        let text = text::read_file(path, "the token file")?;
        let (token, path) = (text.trim(), path.display());
        let fix = format!("make one with `openssl rand -hex 32 > {path}`");
        ensure!(
            token.len() >= MIN_TOKEN_BYTES,
            "the token in {path} has under {MIN_TOKEN_BYTES} bytes: {fix}"
        );
        ensure!(
            !PLACEHOLDERS.iter().any(|word| token.starts_with(word)),
            "the token in {path} is a placeholder: {fix}"
        );
        ensure!(
            !token.contains(char::is_control),
            "{path} must hold one token, on one line: {fix}"
        );
        Ok(Self(Sha256::digest(token).into()))
    }
}

pub async fn check(
    State(token): State<Arc<Option<Token>>>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let is_open = matches!(request.uri().path(), "/healthz" | "/healthz/");
    if let Some(Token(expected)) = token.as_ref().as_ref().filter(|_| !is_open) {
        let refusal = |text| Failure::new(StatusCode::UNAUTHORIZED, "unauthorized", text);
        let header = request.headers().get(AUTHORIZATION);
        let given = header
            .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "))
            .map(<[u8]>::trim_ascii);
        let given = given
            .filter(|given| !given.is_empty())
            .ok_or_else(|| refusal("missing bearer token"))?;
        if !bool::from(Sha256::digest(given).ct_eq(expected)) {
            return Err(refusal("invalid bearer token"));
        }
    }
    Ok(next.run(request).await)
}
