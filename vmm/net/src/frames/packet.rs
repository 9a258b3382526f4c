//! Reads frames. Checksums are not checked: nothing on the way here can damage a frame.

use std::net::{Ipv4Addr, SocketAddrV4};

pub(super) const VIRTIO_HEADER: usize = 10;
pub(super) const ETHERNET_HEADER: usize = 14;
pub(super) const IP_HEADER: usize = 20;
pub(super) const TCP_HEADER: usize = 20;
pub(super) const UDP_HEADER: usize = 8;

pub(super) const IPV4: [u8; 2] = [0x08, 0x00];
pub(super) const ARP: [u8; 2] = [0x08, 0x06];
pub(super) const ICMP: u8 = 1;
pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;
pub(super) const GSO_TCPV4: u8 = 1;

pub(super) const FIN: u8 = 0x01;
pub(super) const SYN: u8 = 0x02;
pub(super) const RST: u8 = 0x04;
pub(super) const ACK: u8 = 0x10;

pub(super) struct Packet<'a> {
    pub source: Ipv4Addr,
    pub destination: Ipv4Addr,
    pub protocol: u8,
    pub id: u16,
    pub offset: usize,
    pub has_more_fragments: bool,
    /// For a TCP segment that stands for several, the size of each; otherwise 0.
    pub segment_size: u16,
    pub payload: &'a [u8],
}

/// A frame's EtherType, and what follows it.
pub(super) fn content(frame: &[u8]) -> Option<([u8; 2], &[u8])> {
    let (kind, rest) = frame.get(VIRTIO_HEADER + ETHERNET_HEADER - 2..)?.split_first_chunk()?;
    Some((*kind, rest))
}

impl<'a> Packet<'a> {
    /// Nothing but IPv4 without options.
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let (IPV4, packet) = content(frame)? else { return None };
        let header: &[u8; IP_HEADER] = packet.first_chunk().filter(|header| header[0] == 0x45)?;
        let word = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        let address = |at| Ipv4Addr::from(u32::from(word(at)) << 16 | u32::from(word(at + 2)));
        Some(Self {
            source: address(12),
            destination: address(16),
            protocol: header[9],
            id: word(4),
            offset: usize::from(word(6) & 0x1fff) * 8,
            has_more_fragments: word(6) & 0x2000 != 0,
            segment_size: match frame[1] {
                GSO_TCPV4 => u16::from_le_bytes([frame[4], frame[5]]),
                _ => 0,
            },
            payload: packet.get(IP_HEADER..word(2).into())?,
        })
    }

    pub fn is_fragment(&self) -> bool {
        self.offset != 0 || self.has_more_fragments
    }

    /// The source and destination of TCP or UDP.
    pub fn sockets(&self) -> Option<(SocketAddrV4, SocketAddrV4)> {
        let &[a, b, c, d] = self.payload.first_chunk()?;
        let source = SocketAddrV4::new(self.source, u16::from_be_bytes([a, b]));
        Some((source, SocketAddrV4::new(self.destination, u16::from_be_bytes([c, d]))))
    }

    pub fn segment(&self) -> Option<Segment<'a>> {
        let header_length = usize::from(self.payload.get(12)? >> 4) * 4;
        let (header, data) = self.payload.split_at_checked(header_length)?;
        let is_whole = self.protocol == TCP && !self.is_fragment() && header_length >= TCP_HEADER;
        is_whole.then_some(Segment { header, data, size: self.segment_size })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Segment<'a> {
    /// At least [`TCP_HEADER`] bytes.
    pub header: &'a [u8],
    pub data: &'a [u8],
    pub size: u16,
}

impl Segment<'_> {
    pub fn has(&self, flags: u8) -> bool {
        self.header[13] & flags != 0
    }

    pub fn sequence(&self) -> u32 {
        self.number(4)
    }

    pub fn acknowledged(&self) -> u32 {
        self.number(8)
    }

    fn number(&self, at: usize) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|index| self.header[at + index]))
    }
}
