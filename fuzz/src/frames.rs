//! Ethernet frames and DNS queries from a guest. The checks are in `warmfork-net`, beside its
//! private parsers.

use serde::{Deserialize, Serialize};
use warmfork_net::{GATEWAY_ADDRESS, GUEST_ADDRESS, GUEST_MAC, check_frames, check_query};

use crate::{Target, script};

pub const TARGET: Target = Target { name: "frames", seeds, check, max_heap_bytes: 1 << 20 };

/// A `virtio_net_hdr` and two hardware addresses.
const BEFORE_KIND: [u8; 22] = [0; 22];
const MORE_FRAGMENTS: u16 = 0x2000;
const TCP: u8 = 6;
const UDP: u8 = 17;

#[derive(Serialize, Deserialize)]
enum Step {
    Frame(Vec<u8>),
    /// IPv4 of the right length, whose payload is `start` and then `padding` zeros.
    Packet {
        protocol: u8,
        fragment: u16,
        start: Vec<u8>,
        padding: u16,
    },
    Query(Vec<u8>),
}

fn check(input: &[u8]) -> bool {
    let mut is_any_read = false;
    let frames = script::steps(input).filter_map(|step| match step {
        Step::Frame(bytes) => Some(bytes),
        Step::Packet { protocol, fragment, mut start, padding } => {
            start.resize(start.len() + usize::from(padding), 0);
            Some(packet(protocol, fragment, &start))
        }
        Step::Query(message) => {
            is_any_read |= check_query(&message);
            None
        }
    });
    check_frames(frames) | is_any_read
}

fn packet(protocol: u8, fragment: u16, payload: &[u8]) -> Vec<u8> {
    let words = [0x0800, 0x4500, (20 + payload.len()) as u16, 1, fragment, protocol.into(), 0];
    let addresses = [GUEST_ADDRESS.octets(), [203, 0, 113, 7]];
    let header = words.map(u16::to_be_bytes);
    [&BEFORE_KIND, header.as_flattened(), addresses.as_flattened(), payload].concat()
}

fn seeds() -> Vec<Vec<u8>> {
    let (guest, gateway) = (GUEST_ADDRESS.octets(), GATEWAY_ADDRESS.octets());
    let kind = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
    let arp = [&BEFORE_KIND[..], &kind, &GUEST_MAC, &guest, &[0; 6], &gateway].concat();
    let segment = b"\x9c\x40\x01\xbb\0\0\0\x01\0\0\0\x02\x50\x10\xff\xff\0\0\0\0data";
    let piece = |fragment, padding| Step::Packet {
        protocol: UDP,
        fragment,
        start: vec![0x9c, 0x40, 0, 53],
        padding,
    };
    let query = |name: &[u8]| {
        Step::Query([b"id\x01\0\0\x01\0\0\0\0\0\0", name, b"\x04test\0\0\x01\0\x01"].concat())
    };
    vec![
        script::encode(&[Step::Frame(arp)]),
        script::encode(&[Step::Frame(packet(TCP, 0, segment))]),
        script::encode(&[piece(0, 8), piece(MORE_FRAGMENTS, 59_996), piece(7500, 5511)]),
        script::encode(&[query(b"\x03www")]),
        script::encode(&[query(&[&[61][..], &[b'a'; 61]].concat().repeat(4))]),
    ]
}
