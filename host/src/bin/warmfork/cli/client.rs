//! Talking to a daemon.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::{Method, Request};
use ureq::tls::{RootCerts, TlsConfig};

use crate::rest::wire::ErrorBody;

const DEFAULT_URL: &str = "http://127.0.0.1:8889";

#[derive(clap::Args)]
#[command(next_help_heading = "Options for reaching a daemon")]
pub struct Daemon {
    /// The daemon's address
    #[arg(long, alias = "daemon-url", env = "WARMFORK_URL")]
    url: Option<String>,
    /// Its bearer token
    #[arg(long, alias = "daemon-token", env = "WARMFORK_TOKEN", hide_env_values = true)]
    token: Option<String>,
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

    /// `query` holds none of a user's text.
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

    fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Result<T> {
        let base = self.url.as_deref().unwrap_or(DEFAULT_URL).trim().trim_end_matches('/');
        ensure!(
            base.starts_with("http://") || base.starts_with("https://"),
            "the daemon's address must start with http:// or https://, unlike {base:?}"
        );
        let mut request = Request::builder().method(method).uri(format!("{base}{path}"));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {}", token.trim()));
        }
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        let request = request.header("Content-Type", "application/json").body(body);
        let mut response = agent()
            .run(request.context("the daemon's address or the token is malformed")?)
            .with_context(|| {
                format!("cannot reach a daemon at {base} (`warmfork serve` starts one)")
            })?;
        let bytes = response.body_mut().with_config().read_to_vec()?;
        if !response.status().is_success() {
            return Err(match serde_json::from_slice::<ErrorBody>(&bytes) {
                Ok(body) => anyhow!(body.error),
                Err(_) => anyhow!("{base} answered {}", response.status()),
            });
        }
        let bytes = if bytes.is_empty() { b"null" } else { &bytes[..] };
        serde_json::from_slice(bytes)
            .with_context(|| format!("{base} does not answer like warmfork"))
    }
}

fn agent() -> ureq::Agent {
    ureq::Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        // A proxy would see the token, and has no way to a daemon on loopback.
        .proxy(None)
        .timeout_connect(Some(Duration::from_secs(10)))
        .user_agent(concat!("warmfork/", env!("CARGO_PKG_VERSION")))
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .build()
        .into()
}

fn escape(segment: &str) -> String {
    let escape_byte = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    segment.bytes().map(escape_byte).collect()
}
