//! A sandbox's network, and its way out under a [`Policy`].
//!
//! ```text
//! guest's eth0 ══ frames ══▶ dispatch ──TCP──▶ tap, in a namespace ──▶ listener ─┐
//!                               │              with no other link                ▼
//!                               └── UDP, DNS ────────────────────────▶ a socket of the host's
//! ```
//!
//! No packet is routed or forwarded. Each connection ends in the sandbox's namespace, and this
//! process dials it again. So the host's routes, firewall and sysctls are left alone, and its
//! forwarding rules and MTU do not matter.

mod authority;
mod dns;
mod error;
mod frames;
mod gateway;
mod kernel;
mod network;
mod policy;
mod pool;
mod tcp;
mod udp;

use std::net::Ipv4Addr;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use authority::Authority;
pub use dns::Answers;
pub use error::{Error, Result};
pub use frames::MAX_FRAME;
pub use kernel::{unpublish, unpublish_abandoned};
pub use network::Network;
pub use policy::{Credential, Policy, Rule};
pub use pool::Networks;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use {dns::fuzzing::check_query, frames::fuzzing::check_frames};

/// Every guest's address, in a /24.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 42, 0, 2);
/// Every guest's gateway and name server.
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 42, 0, 1);
/// The hardware address of every guest's `eth0`.
pub const GUEST_MAC: [u8; 6] = [0x02, 0x57, 0x46, 0, 0, 2];
/// The same everywhere, as a branch's guest has it cached.
const GATEWAY_MAC: [u8; 6] = [0x02, 0x57, 0x46, 0, 0, 1];
const SUBNET: ipnet::Ipv4Net = ipnet::Ipv4Net::new_assert(Ipv4Addr::new(10, 42, 0, 0), 24);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
