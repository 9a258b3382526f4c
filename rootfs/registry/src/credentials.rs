//! Finds a registry's credentials where Docker keeps them.

use std::collections::BTreeMap;
use std::fs;
use std::io::{ErrorKind, Write};
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use serde::Deserialize;

use crate::reference::{DOCKER_HUB, canonical_registry};
use crate::{Error, Settings};

/// The name under which `docker login` stores Docker Hub's credentials.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Clone)]
#[cfg_attr(test, derive(Debug, PartialEq))]
pub(crate) enum Credentials {
    None,
    /// The value of a `Basic` header.
    Password(String),
    /// Exchanged for access tokens, by OAuth 2.
    IdentityToken(String),
    /// Sent to the registry as it is.
    RegistryToken(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DockerConfig {
    auths: Option<BTreeMap<String, Login>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Login {
    auth: Option<String>,
    #[serde(alias = "Username")]
    username: Option<String>,
    #[serde(alias = "Secret")]
    password: Option<String>,
    identitytoken: Option<String>,
    registrytoken: Option<String>,
}

pub(crate) fn find(settings: &Settings, registry: &str) -> Result<Credentials, Error> {
    let Some(path) = settings.docker_config.as_ref().map(|dir| dir.join("config.json")) else {
        return Ok(Credentials::None);
    };
    let bad = |why: String| {
        Error::BadSetting(format!(
            "cannot use {}: {why}. Repair it, or point DOCKER_CONFIG at another folder",
            path.display()
        ))
    };
    let text = match fs::read_to_string(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => String::new(),
        other => other.map_err(|cause| bad(cause.to_string()))?,
    };
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Ok(Credentials::None);
    }
    // serde's own message may quote a secret.
    let config: DockerConfig = serde_json::from_str(text)
        .map_err(|cause| bad(format!("it has a mistake on line {}", cause.line())))?;

    let helper = entry_for(config.cred_helpers, registry).or(config.creds_store);
    let helped = match helper.filter(|helper| !helper.is_empty()) {
        Some(helper) => ask_helper(settings, &helper, registry).map_err(bad)?,
        None => None,
    };
    match helped.or_else(|| entry_for(config.auths, registry)) {
        Some(login) => login
            .credentials()
            .ok_or_else(|| bad(format!("the `auth` of {registry} is not USER:PASSWORD in base64"))),
        None => Ok(Credentials::None),
    }
}

fn entry_for<T>(entries: Option<BTreeMap<String, T>>, registry: &str) -> Option<T> {
    let mut entries = entries?;
    entries.remove(key_for(registry)).or_else(|| {
        entries.into_iter().find(|(key, _)| canonical_registry(key) == registry).map(|(_, it)| it)
    })
}

fn key_for(registry: &str) -> &str {
    if registry == DOCKER_HUB { DOCKER_HUB_KEY } else { registry }
}

impl Login {
    fn credentials(self) -> Option<Credentials> {
        let given = |field: Option<String>| field.filter(|value| !value.is_empty());
        if let Some(token) = given(self.registrytoken) {
            return Some(Credentials::RegistryToken(token));
        }
        if let Some(token) = given(self.identitytoken) {
            return Some(Credentials::IdentityToken(token));
        }
        let pair = match (given(self.auth), given(self.username), self.password) {
            (Some(auth), ..) => {
                BASE64_STANDARD_NO_PAD.decode(auth.trim().trim_end_matches('=')).ok()?
            }
            (_, Some(user), Some(token)) if user == "<token>" => {
                return Some(Credentials::IdentityToken(token));
            }
            (_, Some(user), Some(password)) => format!("{user}:{password}").into_bytes(),
            _ => return Some(Credentials::None),
        };
        let header = format!("Basic {}", BASE64_STANDARD.encode(&pair));
        pair.contains(&b':').then_some(Credentials::Password(header))
    }
}

fn ask_helper(settings: &Settings, helper: &str, registry: &str) -> Result<Option<Login>, String> {
    let program = format!("docker-credential-{helper}");
    if helper.contains('/') {
        return Err(format!("{helper:?} is not the name of a credential helper"));
    }
    let mut child = Command::new(&program)
        .arg("get")
        .envs(settings.helper_path.iter().map(|path| ("PATH", path)))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .map_err(|cause| format!("its helper {program} does not start: {cause}"))?;
    if let Some(mut input) = child.stdin.take() {
        // A helper may answer without reading.
        let _ = input.write_all(key_for(registry).as_bytes());
    }
    let output = child.wait_with_output().map_err(|cause| format!("{program}: {cause}"))?;
    if output.status.success() {
        let login = serde_json::from_slice(&output.stdout);
        login.map(Some).map_err(|_| format!("its helper {program} did not answer in JSON"))
    } else if String::from_utf8_lossy(&output.stdout).contains("credentials not found") {
        Ok(None)
    } else {
        Err(format!(
            "its helper failed ({}); `echo {} | {program} get` shows why",
            output.status,
            key_for(registry)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_in(config: &str, registry: &str) -> Result<Credentials, Error> {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("config.json"), config).unwrap();
        find(&Settings { docker_config: Some(dir.path().into()), ..Settings::default() }, registry)
    }

    #[test]
    fn docker_hubs_legacy_key_is_found_in_a_file_saved_on_windows() {
        let config =
            "\u{feff}{\r\n\"auths\": {\"https://index.docker.io/v1/\": {\"auth\": \"YTpi\"}}}\r\n";
        let password = Credentials::Password("Basic YTpi".into());
        assert_eq!(find_in(config, "docker.io").unwrap(), password);
        assert_eq!(find_in(config, "ghcr.io").unwrap(), Credentials::None);
    }

    #[test]
    fn a_broken_file_is_reported_without_its_content() {
        for config in
            [r#"{"auths": {"a.io": "hunter2"}}"#, r#"{"auths": {"a.io": {"auth": "hunter2"}}}"#]
        {
            let message = find_in(config, "a.io").unwrap_err().to_string();
            assert!(message.contains("config.json") && !message.contains("hunter2"), "{message}");
        }
    }
}
