use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::Domain;
use super::ranges::is_private;
use crate::Error;

/// Something that a sandbox may reach: `203.0.113.0/24`, `203.0.113.7`, `example.com`,
/// `*.example.com` (at any depth, but not `example.com` itself) or `*`, the whole public internet.
/// Each may end in `:port`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    pub(super) target: Target,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Target {
    Public,
    Block(Ipv4Net),
    Exact(Domain),
    Under(Domain),
}

impl Rule {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err("give the host alone, not a URL".into());
        }
        if text.matches(':').count() > 1 {
            return Err("sandboxes have no IPv6".into());
        }
        let (host, port) = match text.split_once(':') {
            Some((host, port)) => {
                let port = port.parse().ok().filter(|&port| port != 0);
                (host, Some(port.ok_or("the port must be a number from 1 to 65535")?))
            }
            None => (text, None),
        };
        Ok(Self { target: Target::parse(host)?, port })
    }

    pub(super) fn has_port(&self, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
    }

    /// Whether it opens `address` by whatever name, or by none.
    pub(super) fn covers(&self, address: Ipv4Addr) -> bool {
        match self.target {
            Target::Public => !is_private(address),
            Target::Block(block) => {
                block.contains(&address) && is_private(block) == is_private(address)
            }
            Target::Exact(_) | Target::Under(_) => false,
        }
    }

    pub(super) fn has_name(&self, name: &Domain) -> bool {
        match &self.target {
            Target::Public => true,
            Target::Block(_) => false,
            Target::Exact(own) => own == name,
            Target::Under(parent) => name.is_under(parent),
        }
    }

    /// Whether it opens `address` as that of `name`. Anyone may own a name under a wildcard, and
    /// point it at a private address.
    pub(super) fn covers_as(&self, name: &Domain, address: Ipv4Addr) -> bool {
        self.has_name(name) && (matches!(self.target, Target::Exact(_)) || !is_private(address))
    }
}

impl Target {
    fn parse(host: &str) -> Result<Self, String> {
        if host == "*" {
            return Ok(Self::Public);
        }
        if let Ok(address) = host.parse::<Ipv4Addr>() {
            return Ok(Self::Block(address.into()));
        }
        if let Some((address, prefix)) = host.split_once('/') {
            let address = address.parse().map_err(|_| "only an IPv4 address can precede a /")?;
            let block = prefix.parse().ok().and_then(|prefix| Ipv4Net::new(address, prefix).ok());
            let block = block.ok_or("the prefix length must be a number from 0 to 32")?;
            if block != block.trunc() {
                return Err(format!("bits are set beyond the prefix; write {}", block.trunc()));
            }
            return Ok(Self::Block(block));
        }
        let parent = host.strip_prefix("*.");
        if parent.unwrap_or(host).contains('*') {
            return Err("a * stands alone or comes first, as in *.example.com".into());
        }
        Ok(match parent {
            Some(parent) => Self::Under(Domain::parse(parent)?),
            None => Self::Exact(Domain::parse(host)?),
        })
    }
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text).map_err(|reason| Error::invalid("network rule", text, reason))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.target {
            Target::Public => write!(formatter, "*"),
            Target::Block(block) if block.prefix_len() == 32 => block.addr().fmt(formatter),
            Target::Block(block) => block.fmt(formatter),
            Target::Exact(domain) => domain.fmt(formatter),
            Target::Under(parent) => write!(formatter, "*.{parent}"),
        }?;
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

impl TryFrom<String> for Rule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}
