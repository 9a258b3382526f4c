//! What a sandbox may reach.

mod bucket;
mod credential;
mod domain;
mod live;
mod ranges;
mod rule;

use std::net::{Ipv4Addr, SocketAddrV4};

pub use credential::Credential;
pub(crate) use domain::Domain;
pub(crate) use live::{Direction, LivePolicy};
pub(crate) use ranges::is_never_reachable;
pub use rule::Rule;

/// The default denies everything.
///
/// No rule opens loopback, link-local or multicast addresses, the guests' subnet, or the host's
/// own addresses. A private address needs a CIDR that lies in a private range, or an exact domain.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub allow: Vec<Rule>,
    pub credentials: Vec<Credential>,
    /// For all of the sandbox's connections together, in each direction. At 0 nothing passes.
    pub bytes_per_second: Option<u64>,
}

impl Policy {
    fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.allow.iter().chain(self.credentials.iter().map(|credential| &credential.rule))
    }

    fn any_rule(&self, to: SocketAddrV4, opens: impl Fn(&Rule) -> bool) -> bool {
        !is_never_reachable(*to.ip())
            && self.rules().any(|rule| rule.has_port(to.port()) && opens(rule))
    }

    pub(crate) fn allows_address(&self, to: SocketAddrV4) -> bool {
        self.any_rule(to, |rule| rule.covers(*to.ip()))
    }

    pub(crate) fn allows_as(&self, name: &Domain, to: SocketAddrV4) -> bool {
        self.any_rule(to, |rule| rule.covers_as(name, *to.ip()))
    }

    pub(crate) fn allows_lookup(&self, name: &Domain) -> bool {
        self.rules().any(|rule| rule.has_name(name))
    }

    /// Whether the guest may learn that `name` has `address`: only if it could go there.
    pub(crate) fn allows_answer(&self, name: &Domain, address: Ipv4Addr) -> bool {
        !is_never_reachable(address)
            && self.rules().any(|rule| rule.covers(address) || rule.covers_as(name, address))
    }

    pub(crate) fn credentials_for(
        &self,
        name: &Domain,
        port: u16,
        is_encrypted: bool,
    ) -> impl Iterator<Item = &Credential> {
        self.credentials.iter().filter(move |it| {
            it.rule.has_name(name)
                && it.rule.has_port(port)
                && (is_encrypted || it.allow_plain_http)
        })
    }
}
