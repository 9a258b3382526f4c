//! What must hold of any frames from a guest. Nothing is sent anywhere.

use super::fragments::Fragments;
use super::packet::{self, ARP, ICMP, Packet, Segment, UDP_HEADER};
use super::{Ends, build};
use crate::{GATEWAY_ADDRESS, GUEST_ADDRESS};

/// Whether any was understood. Panics if a frame that is built from one says something else.
pub fn check_frames(frames: impl Iterator<Item = Vec<u8>>) -> bool {
    let (mut fragments, mut is_any_read) = (Fragments::default(), false);
    for frame in frames {
        if let Some((ARP, request)) = packet::content(&frame)
            && let Some(reply) = build::arp_reply(request)
        {
            let (_, reply) = packet::content(&reply).unwrap();
            assert_eq!(reply[18..], request[8..18], "the reply is not to the sender");
            assert_ne!(reply[14..18], GUEST_ADDRESS.octets(), "the guest's address is claimed");
            is_any_read = true;
        }
        let Some(packet) = Packet::parse(&frame) else { continue };
        is_any_read = true;
        let refusal = build::prohibited(packet.destination, packet.protocol, packet.payload);
        let refusal = Packet::parse(&refusal).unwrap();
        assert_eq!((refusal.source, refusal.protocol), (GATEWAY_ADDRESS, ICMP));

        if let Some(segment) = packet.segment() {
            check_segment(ends(&packet).unwrap(), segment);
        } else if !packet.is_fragment() {
            check_datagram(&packet);
        } else if let Some(whole) = fragments.add(&packet) {
            assert_eq!(&whole[packet.offset..], packet.payload);
            check_datagram(&Packet { payload: &whole, ..packet });
        }
    }
    is_any_read
}

fn ends(packet: &Packet<'_>) -> Option<Ends> {
    packet.sockets().map(|(guest, remote)| Ends { guest_port: guest.port(), remote })
}

/// The policy judges the ends that the kernel's socket tells, so they must be the guest's own.
fn check_segment(ends: Ends, segment: Segment<'_>) {
    let (from, to) = ends.for_kernel();
    let frame = build::tcp(from, to, segment);
    let packet = Packet::parse(&frame).unwrap();
    let ((peer, local), rebuilt) = (packet.sockets().unwrap(), packet.segment().unwrap());
    assert_eq!(Ends::of_socket(local, peer), ends);
    assert_eq!((rebuilt.sequence(), rebuilt.data), (segment.sequence(), segment.data));
    assert_eq!(rebuilt.acknowledged(), segment.acknowledged());
    assert!(rebuilt.size == 0 || usize::from(rebuilt.size) < rebuilt.data.len());
}

fn check_datagram(packet: &Packet<'_>) {
    let Some((ends, data)) = ends(packet).zip(packet.payload.get(UDP_HEADER..)) else { return };
    let frame = build::datagram(ends, data);
    let echo = Packet::parse(&frame).unwrap();
    assert_eq!(echo.sockets(), Some((ends.remote, ends.guest())));
    assert_eq!(&echo.payload[UDP_HEADER..], data);
}
