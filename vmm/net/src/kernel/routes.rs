//! What the host's own routing says.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::{fs, io};

use super::netlink::Netlink;
use crate::SUBNET;

/// The second lists the servers behind systemd-resolved's stub.
const RESOLVER_FILES: [&str; 2] = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];

/// Fails unless `address` is another machine's. It is asked for each connection, since the host's
/// addresses come and go.
pub(crate) fn ensure_remote(address: Ipv4Addr) -> io::Result<()> {
    match Netlink::open()?.route_to(address)?.is_unicast {
        true => Ok(()),
        false => Err(io::Error::other("the address is the host's own")),
    }
}

pub(crate) fn overlaps() -> Vec<String> {
    let mut found = BTreeSet::new();
    let routes = Netlink::open().map_err(io::Error::from).and_then(|netlink| netlink.routes());
    for route in routes.iter().flatten().filter(|route| route.is_unicast) {
        if SUBNET.contains(&route.destination.addr()) {
            found.insert(format!("the route to {}", route.destination));
        }
        if let Some(gateway) = route.gateway.filter(|gateway| SUBNET.contains(gateway)) {
            found.insert(format!("the gateway {gateway}"));
        }
    }
    for file in RESOLVER_FILES {
        for line in fs::read_to_string(file).unwrap_or_default().lines() {
            if let ["nameserver", server, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
                && server.parse().is_ok_and(|server: Ipv4Addr| SUBNET.contains(&server))
            {
                found.insert(format!("the resolver {server} in {file}"));
            }
        }
    }
    found.into_iter().collect()
}
