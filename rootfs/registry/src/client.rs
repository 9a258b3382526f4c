//! Connections, and which hosts may go without TLS or a proxy.

use std::sync::Arc;
use std::time::Duration;

use ureq::http::{Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::location::{host_of, is_loopback, without_port};
use crate::reference::canonical_registry;
use crate::{Error, Reference, Repository, Settings};

/// Cheap to clone. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    pub(crate) settings: Arc<Settings>,
    verifying: Agent,
    trusting: Agent,
    loopback: Agent,
}

impl Client {
    pub fn from_env() -> Result<Self, Error> {
        Settings::from_env().map(Self::new)
    }

    pub fn new(settings: Settings) -> Self {
        Self {
            verifying: agent(&settings, settings.proxy.clone(), true),
            trusting: agent(&settings, settings.proxy.clone(), false),
            loopback: agent(&settings, None, false),
            settings: Arc::new(settings),
        }
    }

    /// Sends nothing yet.
    pub fn repository(&self, reference: &Reference) -> Repository {
        Repository::new(self, reference)
    }

    /// Whether `host`, which may have a port, may speak plain HTTP or show any certificate.
    pub(crate) fn is_insecure(&self, host: &str) -> bool {
        let mut listed = self.settings.insecure_registries.iter().map(|it| canonical_registry(it));
        is_loopback(host) || listed.any(|listed| listed == host || listed == without_port(host))
    }

    pub(crate) fn run(&self, request: Request<&[u8]>) -> Result<Response<Body>, ureq::Error> {
        let agent = match host_of(request.uri()) {
            host if is_loopback(&host) => &self.loopback,
            host if self.is_insecure(&host) => &self.trusting,
            _ => &self.verifying,
        };
        if matches!(request.method().as_str(), "GET" | "HEAD") {
            agent.run(request.map(|_| ()))
        } else {
            agent.run(request)
        }
    }
}

#[expect(deprecated, reason = "the other provider is a C build of several minutes")]
fn agent(settings: &Settings, proxy: Option<ureq::Proxy>, verify: bool) -> Agent {
    let tls = TlsConfig::builder()
        .disable_verification(!verify)
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    let connecting = Some(settings.stall.min(Duration::from_secs(15)));
    Agent::config_builder()
        .tls_config(tls.build())
        .proxy(proxy)
        .user_agent(concat!("warmfork/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        // The endpoint follows redirects, since each hop has its own agent and credentials.
        .max_redirects(0)
        .max_idle_connections_per_host(8)
        .timeout_resolve(connecting)
        .timeout_connect(connecting)
        .timeout_per_read(Some(settings.stall))
        .timeout_per_write(Some(settings.stall))
        .build()
        .into()
}
