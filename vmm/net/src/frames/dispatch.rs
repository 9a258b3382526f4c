//! Where each frame goes. One that fits nowhere is dropped.

use std::sync::Arc;

use super::fragments::Fragments;
use super::packet::{self, ACK, ARP, FIN, ICMP, Packet, RST, SYN, Segment, TCP, UDP, UDP_HEADER};
use super::{Ends, NAME_SERVER, build};
use crate::gateway::Gateway;
use crate::policy::is_never_reachable;
use crate::{GATEWAY_ADDRESS, GUEST_ADDRESS, dns, tcp, udp};

pub(super) fn from_guest(
    gateway: &Arc<Gateway>,
    fragments: &mut Fragments,
    frame: &[u8],
) -> Option<()> {
    if let (ARP, request) = packet::content(frame)? {
        gateway.reply(build::arp_reply(request)?);
        return Some(());
    }
    let packet = Packet::parse(frame).filter(|packet| packet.source == GUEST_ADDRESS)?;
    match packet.protocol {
        TCP => segment(gateway, ends(&packet)?, packet.segment()?),
        UDP if packet.is_fragment() => {
            datagram(gateway, &Packet { payload: &fragments.add(&packet)?, ..packet })?;
        }
        UDP => datagram(gateway, &packet)?,
        _ if packet.is_fragment() => {}
        _ if is_ping(&packet) && packet.destination == GATEWAY_ADDRESS => {
            gateway.tap.send(&build::ip(GUEST_ADDRESS, GATEWAY_ADDRESS, ICMP, &[packet.payload]));
        }
        protocol => gateway.reply(build::prohibited(packet.destination, protocol, packet.payload)),
    }
    Some(())
}

/// The frame that the guest gets for one from the tap.
pub(super) fn from_kernel(frame: &[u8]) -> Option<Vec<u8>> {
    let packet = Packet::parse(frame)?;
    if is_ping(&packet) && packet.destination == GUEST_ADDRESS && !packet.is_fragment() {
        return Some(build::ip(packet.source, GUEST_ADDRESS, ICMP, &[packet.payload]));
    }
    let (local, peer) = packet.sockets()?;
    let (ends, segment) = (Ends::of_socket(local, peer), packet.segment()?);
    (ends.for_kernel() == (peer, local)).then(|| build::tcp(ends.remote, ends.guest(), segment))
}

fn ends(packet: &Packet<'_>) -> Option<Ends> {
    packet.sockets().map(|(guest, remote)| Ends { guest_port: guest.port(), remote })
}

fn is_ping(packet: &Packet<'_>) -> bool {
    packet.protocol == ICMP && matches!(packet.payload, [0 | 8, ..])
}

fn segment(gateway: &Arc<Gateway>, ends: Ends, segment: Segment<'_>) {
    let (from, to) = ends.for_kernel();
    if segment.has(SYN) && !segment.has(ACK | RST) {
        // Data in a SYN is sent again after the handshake.
        let accept = build::tcp(from, to, Segment { data: &[], ..segment });
        let refuse = build::reset(ends, 0, segment.sequence().wrapping_add(1));
        tcp::open(gateway, ends, tcp::Handshake { accept, refuse });
    } else if *ends.remote.ip() == GATEWAY_ADDRESS || !is_never_reachable(*ends.remote.ip()) {
        // The kernel resets what it has no connection for. At the gateway's address it may have
        // one that was opened from a published namespace.
        gateway.tap.send(&build::tcp(from, to, segment));
    } else if !segment.has(RST) {
        let length = segment.data.len() as u32 + u32::from(segment.has(SYN | FIN));
        let end = segment.sequence().wrapping_add(length);
        gateway.reply(build::reset(ends, segment.acknowledged(), end));
    }
}

fn datagram(gateway: &Arc<Gateway>, packet: &Packet<'_>) -> Option<()> {
    let (ends, data) = (ends(packet)?, packet.payload.get(UDP_HEADER..)?);
    match ends.remote {
        NAME_SERVER => dns::serve_datagram(gateway, ends, data),
        _ => udp::send(gateway, ends, data),
    }
    Some(())
}
