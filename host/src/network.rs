//! What a sandbox may reach.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use warmfork_net::{Authority, Networks, Policy};

use crate::controller::Core;
use crate::error::check_range;
use crate::{Error, ErrorCode, blocking};

const MAX_RULES: usize = 1024;
const MAX_CREDENTIALS: usize = 64;
const MIN_BYTES_PER_SECOND: u64 = 1024;
const SPARE_NAMESPACES: usize = 4;

/// A sandbox's network. The default allows nothing. Whatever it allows, the host's own addresses,
/// link-local ones and other sandboxes are out of reach.
#[derive(Debug, Clone, Default)]
pub struct Network {
    pub(crate) egress: Egress,
    pub(crate) credentials: Vec<Credential>,
}

/// All of a [`Network`] that may be stored.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Egress {
    allow: Vec<String>,
    bytes_per_second: Option<u64>,
}

/// Headers that the host adds to a sandbox's HTTPS requests to one domain. They never enter the
/// guest or a snapshot.
#[derive(Clone)]
pub struct Credential {
    domain: String,
    headers: Vec<(String, String)>,
    allows_plain_http: bool,
}

/// A [`Credential`] as the keeper holds it. The public type cannot be written out by mistake.
#[derive(Serialize, Deserialize)]
pub(crate) struct KeptCredential(String, Vec<(String, String)>, bool);

impl From<Credential> for KeptCredential {
    fn from(Credential { domain, headers, allows_plain_http }: Credential) -> Self {
        Self(domain, headers, allows_plain_http)
    }
}

impl From<KeptCredential> for Credential {
    fn from(KeptCredential(domain, headers, allows_plain_http): KeptCredential) -> Self {
        Self { domain, headers, allows_plain_http }
    }
}

/// A [`Network`], without its secrets.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct NetworkInfo {
    /// Its rules.
    pub allow: Vec<String>,
    /// Its limit on bandwidth.
    pub bytes_per_second: Option<u64>,
    /// The domains that it has credentials for.
    pub credential_domains: Vec<String>,
}

impl Network {
    /// Allows an address, a CIDR range, a domain, `*.domain`, or `*` for the whole public internet.
    /// Each may end in `:port`.
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.egress.allow.push(rule.into());
        self
    }

    /// Limits its bandwidth, to 1,024 or more.
    pub fn bytes_per_second(mut self, limit: u64) -> Self {
        self.egress.bytes_per_second = Some(limit);
        self
    }

    /// Adds a credential, and so allows its domain.
    pub fn credential(mut self, credential: Credential) -> Self {
        self.credentials.push(credential);
        self
    }

    pub(crate) fn info(self) -> NetworkInfo {
        let Egress { allow, bytes_per_second } = self.egress;
        let credential_domains = self.credentials.into_iter().map(|it| it.domain).collect();
        NetworkInfo { allow, bytes_per_second, credential_domains }
    }

    pub(crate) fn policy(&self) -> Result<Policy, Error> {
        let Egress { allow, bytes_per_second } = &self.egress;
        check_range("the number of rules", allow.len(), 0..=MAX_RULES)?;
        check_range("the number of credentials", self.credentials.len(), 0..=MAX_CREDENTIALS)?;
        if let Some(limit) = *bytes_per_second {
            check_range("bytes_per_sec", limit, MIN_BYTES_PER_SECOND..=1 << 40)?;
        }
        let credentials = self.credentials.iter().map(|it| {
            warmfork_net::Credential::new(&it.domain, it.headers.clone(), it.allows_plain_http)
        });
        Ok(Policy {
            allow: allow
                .iter()
                .map(|rule| rule.parse().map_err(invalid))
                .collect::<Result<_, _>>()?,
            credentials: credentials.collect::<Result<_, _>>().map_err(invalid)?,
            bytes_per_second: *bytes_per_second,
        })
    }
}

impl Credential {
    /// For requests to this domain.
    pub fn new(domain: impl Into<String>) -> Self {
        Self { domain: domain.into(), headers: Vec::new(), allows_plain_http: false }
    }

    /// Adds a header, in place of any that the guest sent under that name.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Adds them to plain HTTP requests too, where anyone on the way can read them.
    pub fn allow_plain_http(self, allows_plain_http: bool) -> Self {
        Self { allows_plain_http, ..self }
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Credential").field(&self.domain).finish()
    }
}

/// A controller's networks, which cost nothing until the first is taken.
pub(crate) struct Host {
    networks: Networks,
    authority: OnceCell<Arc<Authority>>,
}

impl Default for Host {
    fn default() -> Self {
        Self { networks: Networks::new(SPARE_NAMESPACES), authority: OnceCell::new() }
    }
}

impl Core {
    pub async fn take_network(
        &self,
        network: &Network,
    ) -> Result<Arc<warmfork_net::Network>, Error> {
        let (policy, authority) = (network.policy()?, self.authority().await?);
        self.networks.networks.take(policy, authority).await.map(Arc::new).map_err(unavailable)
    }

    pub async fn authority(&self) -> Result<Arc<Authority>, Error> {
        let folder = self.config.data_dir.join("authority");
        let open = || blocking(move || Authority::open(&folder).map(Arc::new).map_err(unavailable));
        self.networks.authority.get_or_try_init(open).await.cloned()
    }
}

fn invalid(error: impl fmt::Display) -> Error {
    Error::invalid(error.to_string())
}

pub(crate) fn unavailable(error: impl fmt::Display) -> Error {
    Error::new(ErrorCode::Unavailable, format!("no network can be made: {error}"))
}
