//! The policy's verdict on one connection, from its start to its end.

use std::net::SocketAddrV4;
use std::sync::{Arc, Mutex};

use super::sniff::Opening;
use crate::gateway::Gateway;
use crate::policy::Domain;
use crate::{Policy, lock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Handling {
    /// Bytes pass untouched.
    Relay,
    /// Each plain HTTP request is checked, and may get a credential.
    Proxy,
    /// The same, inside TLS that we end.
    Intercept,
}

pub(super) struct Flow {
    pub gateway: Arc<Gateway>,
    pub remote: SocketAddrV4,
    /// Those that DNS had answered with this address.
    names: Vec<Domain>,
    state: Mutex<(Opening, Handling)>,
}

impl Flow {
    pub fn admit(gateway: &Arc<Gateway>, remote: SocketAddrV4) -> Option<Arc<Self>> {
        let names = lock(&gateway.answers).names_of(*remote.ip());
        let state = Mutex::new((Opening::Other, Handling::Relay));
        let flow = Self { gateway: gateway.clone(), remote, names, state };
        flow.judge(&gateway.policy.get(), &Opening::Other).map(|_| flow.into())
    }

    /// Decides by the connection's first bytes.
    pub fn settle(&self, opening: Opening) -> Option<Handling> {
        let handling = self.judge(&self.gateway.policy.get(), &opening)?;
        *lock(&self.state) = (opening, handling);
        Some(handling)
    }

    /// Decides on a further request of a connection that is proxied.
    pub fn allows_request(&self, request: Opening) -> bool {
        let is_allowed = self.judge(&self.gateway.policy.get(), &request).is_some();
        if is_allowed {
            lock(&self.state).0 = request;
        }
        is_allowed
    }

    pub fn would_proxy_http(&self) -> bool {
        self.judge(&self.gateway.policy.get(), &Opening::Http(None)) == Some(Handling::Proxy)
    }

    /// Whether the server is `name`'s by DNS, and not just by the guest's word.
    pub fn leads_to(&self, name: &Domain) -> bool {
        self.names.contains(name)
    }

    /// Returns once the policy forbids the connection, or wants it handled in another way.
    pub async fn revoked(&self) {
        let allows = |policy: &Policy| {
            let (opening, handling) = &*lock(&self.state);
            match self.judge(policy, opening) {
                Some(Handling::Relay) => *handling != Handling::Intercept,
                verdict => verdict == Some(*handling),
            }
        };
        self.gateway.policy.revoked(allows).await;
    }

    fn judge(&self, policy: &Policy, opening: &Opening) -> Option<Handling> {
        let is_open = policy.allows_address(self.remote);
        let allows = |name| is_open || policy.allows_as(name, self.remote);
        let has_key = |name, is_encrypted| {
            policy.credentials_for(name, self.remote.port(), is_encrypted).next().is_some()
        };
        if !is_open && !self.names.iter().any(allows) {
            return None;
        }
        match opening {
            Opening::Tls(name) | Opening::Http(Some(name)) if !allows(name) => None,
            Opening::Tls(name) if self.leads_to(name) && has_key(name, true) => {
                Some(Handling::Intercept)
            }
            Opening::Http(_) if !is_open || self.names.iter().any(|name| has_key(name, false)) => {
                Some(Handling::Proxy)
            }
            Opening::Unreadable if !is_open => None,
            _ => Some(Handling::Relay),
        }
    }
}
