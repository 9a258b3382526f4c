//! Who a request is from, by its bearer token.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::watch;
use warmfork::fleet::TENANT_HEADER;

use super::access_file::{self, Named};
use super::reload::Watched;
use crate::rest::failure::{Failure, Reply};
use crate::rest::roles::{Caller, Role};
use crate::text;

pub(super) const MIN_TOKEN_BYTES: usize = 16;
const PLACEHOLDERS: [&str; 2] = ["REPLACE_ME", "CHANGE_ME"];

/// Kept as a hash, so that comparing it does not even tell its length.
#[derive(PartialEq)]
pub(super) struct Token(pub [u8; 32]);

impl Token {
    /// Or what is wrong with it.
    pub fn new(text: &str) -> Result<Self, &'static str> {
        match text.trim() {
            token if token.len() < MIN_TOKEN_BYTES => Err("has under 16 bytes"),
            token if PLACEHOLDERS.iter().any(|it| token.starts_with(it)) => Err("is a placeholder"),
            token if token.contains(char::is_control) => Err("must be on one line"),
            token => Ok(Self(Sha256::digest(token).into())),
        }
    }

    fn read(path: &Path) -> Result<Self> {
        Self::new(&text::read_file(path, "the token file")?).map_err(|fault| {
            let path = path.display();
            anyhow!("the token in {path} {fault}: make one with `openssl rand -hex 32 > {path}`")
        })
    }
}

#[derive(Default)]
pub struct AccessFiles {
    pub token: Option<PathBuf>,
    pub named_tokens: Option<PathBuf>,
}

pub struct Access {
    /// No file of tokens was named, so anyone who can connect is an admin.
    pub is_open: bool,
    admins: Option<Token>,
    pub(super) named: Named,
}

impl AccessFiles {
    /// What they grant, now and whenever they change. A fault in one does not hold up the other.
    pub fn follow(self) -> Result<watch::Receiver<Access>> {
        let is_open = self.token.is_none() && self.named_tokens.is_none();
        let access = watch::Sender::new(Access { is_open, admins: None, named: Named::default() });
        if let Some(path) = self.token {
            let (watched, access) = (Watched::new(vec![path.clone()]), access.clone());
            let load = move || {
                Token::read(&path).map(|new| access.send_modify(|it| it.admins = Some(new)))
            };
            load()?;
            watched.on_change("the token", load);
        }
        if let Some(path) = self.named_tokens {
            let (watched, access) = (Watched::new(vec![path.clone()]), access.clone());
            let load =
                move || access_file::read(&path).map(|new| access.send_modify(|it| it.named = new));
            load()?;
            watched.on_change("the tokens", load);
        }
        Ok(access.subscribe())
    }
}

impl Access {
    pub(super) fn caller(&self, headers: &HeaderMap) -> Reply<Caller> {
        let mut caller = if self.is_open { Caller::admin(None) } else { self.bearer(headers)? };
        let asked = headers.get(TENANT_HEADER).map(|it| String::from_utf8_lossy(it.as_bytes()));
        if let Some(asked) = asked.filter(|asked| caller.tenant.as_deref() != Some(asked)) {
            caller.check(Role::Admin, "acting for another tenant")?;
            caller.tenant = Some(format!("{asked:.80}"));
        }
        Ok(caller)
    }

    /// For the page, whose token may be a password. A browser goes on to send that by itself, so no
    /// other route takes one.
    pub(super) fn viewer(&self, headers: &HeaderMap) -> Reply<Caller> {
        let as_bearer = || {
            let pair = headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Basic ")?;
            let pair = STANDARD.decode(pair).ok()?;
            let password = &pair[pair.iter().position(|byte| *byte == b':')? + 1..];
            HeaderValue::from_bytes(&[b"Bearer ", password].concat()).ok()
        };
        let mut headers = headers.clone();
        if let Some(bearer) = as_bearer() {
            headers.insert(AUTHORIZATION, bearer);
        }
        self.caller(&headers)
    }

    fn bearer(&self, headers: &HeaderMap) -> Reply<Caller> {
        let refusal = |text| Failure::new(StatusCode::UNAUTHORIZED, "unauthorized", text);
        let given = headers.get(AUTHORIZATION).and_then(|it| it.as_bytes().split_at_checked(7));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "));
        let given = given.map(|(_, token)| token.trim_ascii()).filter(|given| !given.is_empty());
        let digest = Sha256::digest(given.ok_or_else(|| refusal("missing bearer token"))?);
        let is_given = |token: &Token| bool::from(digest.ct_eq(&token.0));
        match self.named.tokens.iter().find(|(token, _)| is_given(token)) {
            Some((_, caller)) => Ok(caller.clone()),
            None if self.admins.as_ref().is_some_and(is_given) => {
                Ok(Caller::admin(Some("token-file")))
            }
            None => Err(refusal("invalid bearer token")),
        }
    }
}
