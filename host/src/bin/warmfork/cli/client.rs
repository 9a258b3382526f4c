//! Talking to a daemon.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{AsSendBody, Body};

use super::advice::Refusal;
use super::unix_socket;
use crate::door::listener::socket_path;
use crate::rest::wire::ErrorBody;

const DEFAULT_URL: &str = "http://127.0.0.1:8889";

static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| settings().into());

#[derive(clap::Args)]
#[command(next_help_heading = "Options for reaching a daemon")]
pub struct Daemon {
    /// The daemon's address: an HTTP URL, or unix:PATH
    #[arg(long, alias = "daemon-url", env = "WARMFORK_URL")]
    url: Option<String>,
    /// Its bearer token
    #[arg(long, alias = "daemon-token", env = "WARMFORK_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The tenant to act for, as an admin
    #[arg(long, env = "WARMFORK_TENANT", value_name = "NAME")]
    tenant: Option<String>,
}

impl Daemon {
    pub fn is_named(&self) -> bool {
        self.url.is_some()
    }

    /// Calls `/v1/` and then `segments`, which stay text whatever they hold.
    pub fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        segments: &[&str],
        body: Option<Value>,
    ) -> Result<T> {
        self.call_with_query(method, segments, "", body)
    }

    /// Any of a user's text in `query` has been through [`escape`].
    pub fn call_with_query<T: DeserializeOwned>(
        &self,
        method: Method,
        segments: &[&str],
        query: &str,
        body: Option<Value>,
    ) -> Result<T> {
        let path: Vec<_> = segments.iter().map(|segment| escape(segment)).collect();
        self.send(method, &format!("/v1/{}{query}", path.join("/")), body)
    }

    /// For a route outside `/v1`.
    pub fn post(&self, route: &'static str, body: Value) -> Result<Value> {
        self.send(Method::POST, route, Some(body))
    }

    /// `target` is a path and a query, in which all of a user's text has been through [`escape`].
    pub fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        body: Option<Value>,
    ) -> Result<T> {
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        let request = Request::builder().method(method).uri(target);
        let request = request.header("Content-Type", "application/json").body(body)?;
        let bytes = self.succeed(request)?.body_mut().with_config().read_to_vec()?;
        let bytes = if bytes.is_empty() { b"null" } else { &bytes[..] };
        serde_json::from_slice(bytes)
            .with_context(|| format!("{} does not answer like warmfork", self.base()))
    }

    /// Like [`Self::send`], for bodies that are streamed.
    pub fn open(
        &self,
        method: Method,
        target: &str,
        body: impl AsSendBody,
    ) -> Result<Response<Body>> {
        self.succeed(Request::builder().method(method).uri(target).body(body)?)
    }

    /// The reply, whatever its status.
    pub fn exchange(&self, mut request: Request<impl AsSendBody>) -> Result<Response<Body>> {
        let (base, malformed) = (self.base(), "the daemon's address or the token is malformed");
        let (agent, site) = match socket_path(base) {
            Some(path) => (unix_socket::agent(settings(), path), "http://localhost"),
            None => (AGENT.clone(), base),
        };
        ensure!(
            site.starts_with("http://") || site.starts_with("https://"),
            "the daemon's address must start with http://, https:// or unix:, unlike {base:?}"
        );
        if let Some(tenant) = &self.tenant {
            let name = tenant.parse().context("the tenant's name is malformed")?;
            request.headers_mut().insert("Warmfork-Tenant", name);
        }
        *request.uri_mut() = format!("{site}{}", request.uri()).parse().context(malformed)?;
        if let Some(token) = &self.token {
            let bearer = format!("Bearer {}", token.trim()).parse().context(malformed)?;
            request.headers_mut().insert("Authorization", bearer);
        }
        agent.run(request).with_context(|| {
            format!("cannot reach a daemon at {base} (`warmfork serve` starts one)")
        })
    }

    pub fn succeed(&self, request: Request<impl AsSendBody>) -> Result<Response<Body>> {
        let mut response = self.exchange(request)?;
        if response.status().is_success() {
            return Ok(response);
        }
        let bytes = response.body_mut().with_config().read_to_vec()?;
        Err(match serde_json::from_slice::<ErrorBody>(&bytes) {
            Ok(body) => Refusal(body).into(),
            Err(_) => anyhow!("{} answered {}", self.base(), response.status()),
        })
    }

    fn base(&self) -> &str {
        self.url.as_deref().unwrap_or(DEFAULT_URL).trim().trim_end_matches('/')
    }
}

/// The query that selects by these labels.
pub fn by_labels(labels: &[String]) -> String {
    let parameters: Vec<_> =
        labels.iter().map(|label| format!("label={}", escape(label))).collect();
    format!("?{}", parameters.join("&"))
}

fn settings() -> ureq::config::Config {
    ureq::Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        // A proxy would see the token, and has no way to a daemon on loopback.
        .proxy(None)
        .timeout_connect(Some(Duration::from_secs(10)))
        .user_agent(concat!("warmfork/", env!("CARGO_PKG_VERSION")))
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .build()
}

pub fn escape(segment: &str) -> String {
    let escape_byte = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    segment.bytes().map(escape_byte).collect()
}
