//! The file of named tokens and tenants. No error of it quotes what could be a token.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use warmfork::Quota;

use super::tokens::{MIN_TOKEN_BYTES, Token};
use crate::rest::roles::{Caller, Role};
use crate::text;

#[derive(Default)]
pub(super) struct Named {
    pub tokens: Vec<(Token, Caller)>,
    pub tenants: BTreeMap<String, Quota>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    tokens: BTreeMap<String, Entry>,
    #[serde(default)]
    tenants: BTreeMap<String, Tenant>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    token: Option<String>,
    sha256: Option<String>,
    role: Role,
    tenant: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tenant {
    sandboxes: Option<u64>,
    memory_mib: Option<u64>,
    storage_mib: Option<u64>,
}

pub(super) fn read(path: &Path) -> Result<Named> {
    let text = text::read_file(path, "the access file")?;
    let named = parse(&text).with_context(|| path.display().to_string())?;
    if named.tokens.is_empty() {
        tracing::warn!("{} names no token, so it lets nobody in", path.display());
    }
    Ok(named)
}

fn parse(text: &str) -> Result<Named> {
    let File { tokens, tenants } = toml::from_str(text).map_err(|error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = before.filter(|byte| *byte == b'\n').count() + 1;
        anyhow!("line {line}: {}", without_values(error.message()))
    })?;
    let mut access = Named::default();
    for (name, Tenant { sandboxes, memory_mib, storage_mib }) in tenants {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        ensure!(
            (1..=64).contains(&name.len()) && name.bytes().all(is_allowed),
            "{name:?} is not a tenant's name: use 1 to 64 letters, digits, '_' or '-'"
        );
        let mut quota = Quota::default();
        (quota.sandboxes, quota.memory_mib, quota.storage_mib) =
            (sandboxes, memory_mib, storage_mib);
        access.tenants.insert(name, quota);
    }
    for (name, entry) in tokens {
        let token = entry.check(&access).with_context(|| format!("in [tokens.{name}]"))?;
        let twin = access.tokens.iter().find(|(other, _)| *other == token);
        if let Some(twin) = twin.and_then(|(_, caller)| caller.token_name.as_ref()) {
            bail!("{name} has the same token as {twin}");
        }
        let Entry { role, tenant, .. } = entry;
        access.tokens.push((token, Caller { token_name: Some(name), role, tenant }));
    }
    Ok(access)
}

impl Entry {
    fn check(&self, access: &Named) -> Result<Token> {
        if let Some(tenant) = &self.tenant {
            ensure!(self.role != Role::Admin, "an admin is over all tenants: leave `tenant` out");
            ensure!(access.tenants.contains_key(tenant), "its tenant has no [tenants.NAME] table");
        }
        match (&self.token, &self.sha256) {
            (Some(token), None) => Token::new(token).map_err(|fault| anyhow!("the token {fault}")),
            (None, Some(digest)) => {
                let bytes = hex::decode(digest.trim()).ok().and_then(|it| it.try_into().ok());
                bytes.map(Token).context("`sha256` must be 64 hexadecimal digits")
            }
            _ => bail!("give either `token` or `sha256`"),
        }
    }
}

/// Leaves out whatever is quoted and long enough to be a token.
fn without_values(message: &str) -> String {
    let expected = message.rfind(", expected ").map_or("", |start| &message[start..]);
    let found = &message[..message.len() - expected.len()];
    match found.split_once(['`', '"']) {
        Some((what, quoted)) if quoted.len() > MIN_TOKEN_BYTES => {
            format!("{}{expected}", what.trim_end())
        }
        _ => message.into(),
    }
}
