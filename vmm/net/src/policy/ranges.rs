//! Which addresses a rule can open at all.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

const NEVER: [Ipv4Net; 6] = [
    range([0, 0, 0, 0], 8),
    range([127, 0, 0, 0], 8),
    range([169, 254, 0, 0], 16),
    // Azure's platform services, which other clouds keep at a link-local address.
    range([168, 63, 129, 16], 32),
    // Multicast, the reserved block and broadcast.
    range([224, 0, 0, 0], 3),
    crate::SUBNET,
];

const PRIVATE: [Ipv4Net; 6] = [
    range([10, 0, 0, 0], 8),
    range([100, 64, 0, 0], 10),
    range([172, 16, 0, 0], 12),
    range([192, 0, 0, 0], 24),
    range([192, 168, 0, 0], 16),
    range([198, 18, 0, 0], 15),
];

const fn range([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

pub(crate) fn is_never_reachable(address: Ipv4Addr) -> bool {
    NEVER.iter().any(|range| range.contains(&address))
}

/// Whether all of `block` lies in one private range.
pub(super) fn is_private(block: impl Into<Ipv4Net>) -> bool {
    let block = block.into();
    PRIVATE.iter().any(|range| range.contains(&block))
}
