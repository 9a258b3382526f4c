//! The guest's frames.
//!
//! One listener takes all of a sandbox's TCP, with no netfilter and no table. On its way into the
//! tap, a segment's real destination becomes its source, and the real port moves into a local
//! address. On the way back the same is undone:
//!
//! ```text
//! the guest sees     10.42.0.2:40000    → 203.0.113.7:443
//! the kernel sees    203.0.113.7:40000  → 240.1.1.187:53        (443 is 1 × 256 + 187)
//! ```
//!
//! Every frame for the tap is built anew, so the host's kernel never parses the guest's own
//! offload, Ethernet or IP headers.

mod build;
mod dispatch;
mod fragments;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod packet;
mod pump;

use std::net::{Ipv4Addr, SocketAddrV4};

pub(crate) use build::{datagram, port_unreachable};
use ipnet::Ipv4Net;
pub(crate) use pump::{Link, pump};

use crate::GATEWAY_ADDRESS;

/// The most bytes that may follow a length on a guest's stream.
pub const MAX_FRAME: usize = 65_600;
/// That of DNS, which the same listener serves at the gateway's address.
pub(crate) const LISTENER_PORT: u16 = 53;
pub(crate) const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY_ADDRESS, LISTENER_PORT);
/// Reserved, so no real destination is among them.
pub(crate) const STAND_INS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(240, 0, 0, 1), 8);

/// A connection as the guest sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ends {
    pub guest_port: u16,
    pub remote: SocketAddrV4,
}

impl Ends {
    /// From the addresses of the kernel's socket.
    pub fn of_socket(local: SocketAddrV4, peer: SocketAddrV4) -> Self {
        let remote = match local.ip().octets() {
            [240, 1, high, low] => SocketAddrV4::new(*peer.ip(), u16::from_be_bytes([high, low])),
            _ => local,
        };
        Self { guest_port: peer.port(), remote }
    }

    fn guest(self) -> SocketAddrV4 {
        SocketAddrV4::new(crate::GUEST_ADDRESS, self.guest_port)
    }

    /// The source and destination that the kernel is shown.
    fn for_kernel(self) -> (SocketAddrV4, SocketAddrV4) {
        if *self.remote.ip() == GATEWAY_ADDRESS {
            return (self.guest(), self.remote);
        }
        let [high, low] = self.remote.port().to_be_bytes();
        let stand_in = SocketAddrV4::new(Ipv4Addr::new(240, 1, high, low), LISTENER_PORT);
        (SocketAddrV4::new(*self.remote.ip(), self.guest_port), stand_in)
    }
}
