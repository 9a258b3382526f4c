//! Writes frames.

use std::net::{Ipv4Addr, SocketAddrV4};

use super::Ends;
use super::packet::{
    ACK, ARP, ETHERNET_HEADER, GSO_TCPV4, ICMP, IP_HEADER, IPV4, RST, Segment, TCP, TCP_HEADER,
    UDP, UDP_HEADER, VIRTIO_HEADER,
};
use crate::{GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC};

const NEEDS_CHECKSUM: u8 = 1;
const TCP_CHECKSUM_AT: usize = 16;
/// Ethernet and IPv4, and the sizes of their addresses.
const ARP_KIND: [u8; 6] = [0, 1, 8, 0, 6, 4];
const PORT_UNREACHABLE: u8 = 3;
const PROHIBITED: u8 = 13;

fn start(is_for_guest: bool, kind: [u8; 2]) -> Vec<u8> {
    let (to, from) = if is_for_guest { (GUEST_MAC, GATEWAY_MAC) } else { (GATEWAY_MAC, GUEST_MAC) };
    [&[0; VIRTIO_HEADER][..], &to, &from, &kind].concat()
}

/// The ones' complement sum of the Internet checksum.
fn sum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]);
    bytes.chunks(2).map(word).fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

fn ip_header(from: Ipv4Addr, to: Ipv4Addr, protocol: u8, payload: usize) -> Vec<u8> {
    let [high, low] = ((IP_HEADER + payload) as u16).to_be_bytes();
    let fixed = [0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0];
    let mut header = [&fixed[..], &from.octets(), &to.octets()].concat();
    let checksum = !sum(&header);
    header[10..12].copy_from_slice(&checksum.to_be_bytes());
    header
}

/// A tap takes a packet of any size, so none is fragmented.
pub(super) fn ip(from: Ipv4Addr, to: Ipv4Addr, protocol: u8, parts: &[&[u8]]) -> Vec<u8> {
    let length = parts.iter().map(|part| part.len()).sum();
    let mut frame = start(to == GUEST_ADDRESS, IPV4);
    frame.reserve_exact(IP_HEADER + length);
    frame.extend(ip_header(from, to, protocol, length));
    parts.iter().for_each(|part| frame.extend_from_slice(part));
    frame
}

/// `segment` between other ends. Its checksum is left to offload, so the data is never summed.
pub(super) fn tcp(from: SocketAddrV4, to: SocketAddrV4, segment: Segment<'_>) -> Vec<u8> {
    let Segment { header, data, size } = segment;
    let [high, low] = ((header.len() + data.len()) as u16).to_be_bytes();
    let pseudo_header = [from.ip().octets(), to.ip().octets(), [0, TCP, high, low]];
    let parts = [
        &from.port().to_be_bytes()[..],
        &to.port().to_be_bytes(),
        &header[4..TCP_CHECKSUM_AT],
        &sum(pseudo_header.as_flattened()).to_be_bytes(),
        &header[TCP_CHECKSUM_AT + 2..],
        data,
    ];
    let mut frame = ip(*from.ip(), *to.ip(), TCP, &parts);
    let size = if data.len() > usize::from(size) { size } else { 0 };
    let tcp_at = (ETHERNET_HEADER + IP_HEADER) as u16;
    let fields = [tcp_at + header.len() as u16, size, tcp_at, TCP_CHECKSUM_AT as u16];
    frame[0] = NEEDS_CHECKSUM;
    frame[1] = if size == 0 { 0 } else { GSO_TCPV4 };
    frame[2..VIRTIO_HEADER].copy_from_slice(fields.map(u16::to_le_bytes).as_flattened());
    frame
}

pub(super) fn reset(ends: Ends, sequence: u32, acknowledged: u32) -> Vec<u8> {
    let mut header = [0; TCP_HEADER];
    header[4..8].copy_from_slice(&sequence.to_be_bytes());
    header[8..12].copy_from_slice(&acknowledged.to_be_bytes());
    (header[12], header[13]) = (5 << 4, RST | ACK);
    tcp(ends.remote, ends.guest(), Segment { header: &header, data: &[], size: 0 })
}

/// With no checksum, which IPv4 allows.
fn udp_header(from: u16, to: u16, data: usize) -> Vec<u8> {
    [from, to, (UDP_HEADER + data) as u16, 0].map(u16::to_be_bytes).concat()
}

pub(crate) fn datagram(ends: Ends, data: &[u8]) -> Vec<u8> {
    let header = udp_header(ends.remote.port(), ends.guest_port, data.len());
    ip(*ends.remote.ip(), GUEST_ADDRESS, UDP, &[&header, data])
}

/// Fails the guest's UDP socket with `ECONNREFUSED`.
pub(crate) fn port_unreachable(ends: Ends) -> Vec<u8> {
    let header = udp_header(ends.guest_port, ends.remote.port(), 0);
    unreachable(PORT_UNREACHABLE, *ends.remote.ip(), UDP, &header)
}

pub(super) fn prohibited(to: Ipv4Addr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    unreachable(PROHIBITED, to, protocol, payload)
}

fn unreachable(code: u8, to: Ipv4Addr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let quoted = ip_header(GUEST_ADDRESS, to, protocol, payload.len());
    let mut message =
        [&[3, code, 0, 0, 0, 0, 0, 0][..], &quoted, &payload[..payload.len().min(8)]].concat();
    let checksum = !sum(&message);
    message[2..4].copy_from_slice(&checksum.to_be_bytes());
    ip(GATEWAY_ADDRESS, GUEST_ADDRESS, ICMP, &[&message])
}

/// The gateway answers for the rest of the subnet too, so that a connection there is refused at
/// once and does not wait for ARP to give up.
pub(super) fn arp_reply(request: &[u8]) -> Option<Vec<u8>> {
    let request = request.strip_prefix(&ARP_KIND)?.strip_prefix(&[0, 1])?;
    let (sender, wanted) = (request.get(..10)?, request.get(16..20)?);
    let reply = [&start(true, ARP)[..], &ARP_KIND, &[0, 2], &GATEWAY_MAC, wanted, sender].concat();
    (wanted != GUEST_ADDRESS.octets()).then_some(reply)
}
