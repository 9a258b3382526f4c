//! What a user can set.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::Error;
use crate::reference::{DOCKER_HUB, canonical_registry, is_host_and_port};

/// The default takes nothing from the environment: no credentials, no mirrors and no proxy.
#[derive(Clone)]
pub struct Settings {
    /// The folder of Docker's `config.json`.
    pub docker_config: Option<PathBuf>,
    /// Where credential helpers are looked for, in place of `PATH`.
    pub helper_path: Option<OsString>,
    pub mirrors: Vec<Mirror>,
    /// Hosts, or hosts with a port, that may speak plain HTTP or show any certificate.
    pub insecure_registries: Vec<String>,
    pub proxy: Option<ureq::Proxy>,
    /// How many tries in a row may fail without moving a transfer forward.
    pub attempts: u32,
    /// The wait before the second try. Each later wait is twice as long.
    pub first_backoff: Duration,
    /// How long a connection may be silent.
    pub stall: Duration,
}

/// A server that is asked for a registry's content before the registry is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mirror {
    pub(crate) registry: String,
    pub(crate) scheme: &'static str,
    pub(crate) host: String,
    /// The path that `/v2` follows.
    pub(crate) prefix: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            docker_config: None,
            helper_path: None,
            mirrors: Vec::new(),
            insecure_registries: Vec::new(),
            proxy: None,
            attempts: 5,
            first_backoff: Duration::from_millis(250),
            stall: Duration::from_secs(60),
        }
    }
}

impl Settings {
    pub fn from_env() -> Result<Self, Error> {
        let list = |name| -> Vec<String> {
            let value = env::var(name).unwrap_or_default();
            value.split(',').map(str::trim).filter(|it| !it.is_empty()).map(Into::into).collect()
        };
        let mirrors = list("WARMFORK_REGISTRY_MIRRORS");
        Ok(Self {
            docker_config: env::var_os("DOCKER_CONFIG")
                .filter(|dir| !dir.is_empty())
                .map(PathBuf::from)
                .or_else(|| Some(env::home_dir()?.join(".docker"))),
            mirrors: mirrors.iter().map(|mirror| mirror.parse()).collect::<Result<_, _>>()?,
            insecure_registries: list("WARMFORK_INSECURE_REGISTRIES"),
            proxy: ureq::Proxy::try_from_env(),
            ..Self::default()
        })
    }
}

impl FromStr for Mirror {
    type Err = Error;

    /// `URL`, for Docker Hub, or `REGISTRY=URL`.
    fn from_str(text: &str) -> Result<Self, Error> {
        let (registry, url) = text.split_once('=').unwrap_or((DOCKER_HUB, text));
        let (scheme, rest) = url.split_once("://").unwrap_or(("https", url));
        let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let scheme = ["https", "http"].into_iter().find(|known| *known == scheme);
        match scheme.filter(|_| is_host_and_port(registry) && is_host_and_port(host)) {
            Some(scheme) => Ok(Self {
                registry: canonical_registry(registry),
                scheme,
                host: host.to_ascii_lowercase(),
                prefix: path.trim_end_matches('/').trim_end_matches("/v2").into(),
            }),
            None => Err(Error::BadSetting(format!(
                "WARMFORK_REGISTRY_MIRRORS holds {:?}: write https://HOST for Docker Hub, or \
                 REGISTRY=https://HOST, and keep passwords in Docker's config.json",
                text.rsplit('@').next().unwrap_or(text)
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_is_docker_hubs_unless_it_names_a_registry() {
        let read = |text: &str| {
            let Mirror { registry, scheme, host, prefix } = text.parse()?;
            Ok::<_, Error>(format!("{registry} {scheme} {host} {prefix}"))
        };
        assert_eq!(read("https://m.test/").unwrap(), "docker.io https m.test ");
        assert_eq!(read("ghcr.io=http://m.test:81/gh/v2/").unwrap(), "ghcr.io http m.test:81 /gh");
        for wrong in ["ftp://m.test", "ghcr.io=", "https://me:hunter2@m.test"] {
            assert!(!read(wrong).unwrap_err().to_string().contains("hunter2"));
        }
    }
}
