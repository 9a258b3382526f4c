//! A guest that writes its own frames.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use warmfork_net::MAX_FRAME;

use crate::guest::{Guest, raw_link};
use crate::world::{A, allow, outside};

const GUEST: [u8; 4] = [10, 42, 0, 2];
const SERVER: [u8; 4] = [203, 0, 113, 10];
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const TCP_AT: usize = 44;

fn packet(from: [u8; 4], to: [u8; 4], protocol: u8, payload: &[u8]) -> Vec<u8> {
    let [high, low] = (20 + payload.len() as u16).to_be_bytes();
    let header = [8, 0, 0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0];
    [&[0; 22][..], &header, &from, &to, payload].concat()
}

fn segment(from: [u8; 4], own_port: u16, to: [u8; 4], port: u16, flags: u8) -> Vec<u8> {
    let rest = [0, 0, 0, 1, 0, 0, 0, 9, 0x50, flags, 0xff, 0xff, 0, 0, 0, 0];
    packet(from, to, 6, &[&own_port.to_be_bytes()[..], &port.to_be_bytes(), &rest].concat())
}

fn send(link: &mut UnixStream, frame: &[u8]) {
    link.write_all(&[&(frame.len() as u32).to_le_bytes(), frame].concat()).unwrap();
}

/// The guest's port and the flags of the next TCP segment.
fn receive(link: &mut UnixStream) -> (u16, u8) {
    link.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut length = [0; 4];
    link.read_exact(&mut length).unwrap();
    let mut frame = vec![0; u32::from_le_bytes(length) as usize];
    link.read_exact(&mut frame).unwrap();
    (u16::from_be_bytes([frame[TCP_AT + 2], frame[TCP_AT + 3]]), frame[TCP_AT + 13])
}

#[test]
fn addresses_that_no_kernel_would_send_to_are_refused() {
    outside(|world| {
        let mut host = Guest::on_host();
        host.expect("listen(7007); say(dial('127.0.0.1', 7007), 'here')", "here");
        let network = world.network(allow(&["*", "0.0.0.0/0", "127.0.0.0/8", "224.0.0.0/3"]));
        let mut link = raw_link(world, &network);
        for to in [[127, 0, 0, 1], [0; 4], [224, 0, 0, 1], [240, 1, 0, 7], [255; 4], GUEST] {
            for flags in [SYN, ACK] {
                send(&mut link, &segment(GUEST, 1000, to, 7007, flags));
                assert_eq!(receive(&mut link), (1000, RST | ACK), "{to:?}");
            }
        }
        // A forged source gets no answer, so the next is the true one's.
        send(&mut link, &segment([10, 42, 0, 3], 1001, [0; 4], 7, SYN));
        send(&mut link, &segment(GUEST, 1002, SERVER, 7, SYN));
        assert_eq!(receive(&mut link), (1002, SYN | ACK));
    });
}

#[test]
fn damaged_frames_harm_nothing() {
    outside(|world| {
        let network = world.network(allow(&[A, "a.test"]));
        let mut link = raw_link(world, &network);
        let query =
            b"\x04\0\0\x35\0\x20\0\0\0\x07\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01";
        let arp = [&[0; 22][..], &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1], &[1; 20]].concat();
        let samples = [
            segment(GUEST, 1000, SERVER, 7, SYN),
            segment(GUEST, 1000, SERVER, 7, ACK),
            packet(GUEST, [10, 42, 0, 1], 17, query),
            packet(GUEST, SERVER, 17, &[4, 0, 0, 7, 0, 9, 0, 0, 1]),
            packet(GUEST, [10, 42, 0, 1], 1, &[8, 0, 0xf7, 0xff, 0, 0, 0, 0]),
            arp,
        ];
        // Nothing is read meanwhile, as by a guest that has stopped listening.
        for sample in samples {
            for at in 0..sample.len() {
                send(&mut link, &sample[..at]);
                for byte in [0, 1, 0x20, 0x3f, 0x80, 0xf0, 0xff] {
                    send(&mut link, &[&sample[..at], &[byte], &sample[at + 1..]].concat());
                }
            }
        }
        send(&mut link, &packet(GUEST, SERVER, 17, &[7; 65_515]));
        send(&mut link, &[0xff; MAX_FRAME]);
        // A pump that had died would have failed a write by now.
        (0..20).for_each(|_| send(&mut link, &[0; MAX_FRAME]));

        link.write_all(&(MAX_FRAME as u32 + 1).to_le_bytes()).unwrap();
        link.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        link.read_to_end(&mut Vec::new()).unwrap();
        let (mut guest, mut cable) = Guest::with_agent(world);
        cable.plug_into(world, &network);
        guest.expect("ask('http://a.test')['address']", A);
    });
}
