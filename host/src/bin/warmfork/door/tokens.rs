//! Who a request is from, by its bearer token.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::watch;
use warmfork::Quota;

use super::access_file;
use super::reload::Watched;
use crate::rest::failure::{Failure, Reply};
use crate::rest::roles::{Caller, Role};
use crate::text;

pub(super) const MIN_TOKEN_BYTES: usize = 16;
const PLACEHOLDERS: [&str; 2] = ["REPLACE_ME", "CHANGE_ME"];
const TENANT_HEADER: &str = "Warmfork-Tenant";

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

#[derive(Default)]
pub struct Access {
    /// No file of tokens was named, so anyone who can connect is an admin.
    pub is_open: bool,
    pub(super) tokens: Vec<(Token, Caller)>,
    pub(super) tenants: BTreeMap<String, Quota>,
}

impl AccessFiles {
    /// What they grant, now and whenever they change.
    pub fn follow(self) -> Result<watch::Receiver<Access>> {
        let watched = Watched::new(self.token.iter().chain(&self.named_tokens).cloned().collect());
        let (sender, access) = watch::channel(self.read()?);
        let reload = move || self.read().map(|new| drop(sender.send_replace(new)));
        watched.on_change("the tokens", reload);
        Ok(access)
    }

    fn read(&self) -> Result<Access> {
        let named = self.named_tokens.as_deref().map(access_file::read).transpose()?;
        let mut access =
            named.unwrap_or(Access { is_open: self.token.is_none(), ..Access::default() });
        if let Some(path) = &self.token {
            access.add(Token::read(path)?, Caller::admin(Some("token-file")))?;
        }
        Ok(access)
    }
}

impl Access {
    pub(super) fn add(&mut self, token: Token, caller: Caller) -> Result<()> {
        let name = |caller: &Caller| caller.token_name.clone().unwrap_or_default();
        let twin = self.tokens.iter().find(|(other, _)| *other == token).map(|it| name(&it.1));
        ensure!(
            twin.is_none(),
            "{} has the same token as {}",
            name(&caller),
            twin.unwrap_or_default()
        );
        self.tokens.push((token, caller));
        Ok(())
    }

    pub(super) fn caller(&self, headers: &HeaderMap) -> Reply<Caller> {
        let mut caller = if self.is_open { Caller::admin(None) } else { self.bearer(headers)? };
        let asked = headers.get(TENANT_HEADER).map(|it| String::from_utf8_lossy(it.as_bytes()));
        if let Some(asked) = asked.filter(|asked| caller.tenant.as_deref() != Some(asked)) {
            caller.check(Role::Admin, "acting for another tenant")?;
            caller.tenant = Some(format!("{asked:.80}"));
        }
        Ok(caller)
    }

    fn bearer(&self, headers: &HeaderMap) -> Reply<Caller> {
        let refusal = |text| Failure::new(StatusCode::UNAUTHORIZED, "unauthorized", text);
        let given =
            headers.get(AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
        let given = given.map(<[u8]>::trim_ascii).filter(|given| !given.is_empty());
        let digest = Sha256::digest(given.ok_or_else(|| refusal("missing bearer token"))?);
        let found = self.tokens.iter().find(|(token, _)| digest.ct_eq(&token.0).into());
        found.map(|(_, caller)| caller.clone()).ok_or_else(|| refusal("invalid bearer token"))
    }
}
