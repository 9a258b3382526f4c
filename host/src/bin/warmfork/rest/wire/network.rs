use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What a sandbox may reach. The host's own addresses, link-local ones and other sandboxes never are.
#[derive(Deserialize, ToSchema)]
pub struct Network {
    /// Addresses, CIDR ranges, domains, `*.domain`, or `*` for the public internet; each may end in `:port`.
    #[serde(default)]
    allow: Vec<String>,
    /// At least 1,024.
    bytes_per_sec: Option<u64>,
    #[serde(default)]
    credentials: Vec<Credential>,
}

/// Headers that the host adds to HTTPS requests. They never enter the guest or a snapshot.
#[derive(Deserialize, ToSchema)]
struct Credential {
    /// It is thereby allowed.
    domain: String,
    headers: BTreeMap<String, String>,
    #[serde(default)]
    allow_plain_http: bool,
}

impl From<Network> for warmfork::Network {
    fn from(Network { allow, bytes_per_sec, credentials }: Network) -> Self {
        let credential = |Credential { domain, headers, allow_plain_http }| {
            let bare = warmfork::Credential::new(domain).allow_plain_http(allow_plain_http);
            headers.into_iter().fold(bare, |it, (name, value)| it.header(name, value))
        };
        let network = allow.into_iter().fold(Self::default(), Self::allow);
        let network = bytes_per_sec.into_iter().fold(network, Self::bytes_per_second);
        credentials.into_iter().map(credential).fold(network, Self::credential)
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NetworkInfo {
    allow: Vec<String>,
    bytes_per_sec: Option<u64>,
    credential_domains: Vec<String>,
}

impl From<warmfork::NetworkInfo> for NetworkInfo {
    fn from(info: warmfork::NetworkInfo) -> Self {
        let (allow, credential_domains) = (info.allow, info.credential_domains);
        Self { allow, bytes_per_sec: info.bytes_per_second, credential_domains }
    }
}

#[derive(Deserialize, ToSchema)]
pub struct ExposePort {
    /// On the sandbox's loopback.
    pub port: u16,
    /// The default is a free one.
    pub host_port: Option<u16>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Port {
    port: u16,
    /// `host:port` on the daemon's host.
    address: String,
}

impl From<(u16, SocketAddr)> for Port {
    fn from((port, address): (u16, SocketAddr)) -> Self {
        Self { port, address: address.to_string() }
    }
}
