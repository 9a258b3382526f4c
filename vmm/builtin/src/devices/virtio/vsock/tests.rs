use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use rustix::event::{Timespec, epoll};

use super::super::test_driver::Driver;
use super::connection::BUFFER_BYTES;
use super::packet::{NEITHER, NO_SEND};
use super::*;

const PORT: u32 = 52;

struct Guest {
    driver: Driver<Vsock>,
    /// The header of what it sends next.
    header: Header,
}

impl Guest {
    fn new() -> Self {
        let poller = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
        let mut driver = Driver::new(Vsock::new(State::default(), poller));
        for _ in 0..8 {
            driver.offer(TO_GUEST, &[], &[HEADER_BYTES + 4096]);
            driver.offer(EVENTS, &[], &[4]);
        }
        let header = Header {
            source_cid: GUEST_CID,
            destination_cid: HOST_CID,
            source_port: PORT,
            socket_type: STREAM,
            buffer_bytes: 1 << 20,
            ..Header::default()
        };
        Self { driver, header }
    }

    fn dial(&mut self) -> UnixStream {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        self.driver.transport.device.connect(far.into(), PORT).unwrap();
        self.driver.transport.drive(Vsock::serve_streams);
        near
    }

    fn answer(&mut self, answer: u16) {
        let (request, _) = self.receive().unwrap();
        assert_eq!((request.op, request.destination_port), (op::REQUEST, PORT));
        self.header.destination_port = request.source_port;
        self.send(answer, &[]);
    }

    fn connected() -> (Self, UnixStream) {
        let mut guest = Self::new();
        let mut stream = guest.dial();
        guest.answer(op::RESPONSE);
        assert_eq!(available(&mut stream), (b"OK\n".into(), false));
        (guest, stream)
    }

    fn send(&mut self, op: u16, payload: &[u8]) {
        let header = Header { op, length: payload.len() as u32, ..self.header };
        self.driver.offer(FROM_GUEST, &[header.as_slice(), payload], &[]);
    }

    /// Does the main thread's part: only events make it serve the streams.
    fn poll(&mut self) {
        let mut events = Vec::with_capacity(8);
        let (poller, now) = (&self.driver.transport.device.poller, Timespec::default());
        epoll::wait(poller, rustix::buffer::spare_capacity(&mut events), Some(&now)).unwrap();
        for epoll::Event { flags, data, .. } in events {
            self.driver.transport.device.note_events(data.u64() as u32, flags);
            self.driver.transport.drive(Vsock::serve_streams);
        }
    }

    fn receive(&mut self) -> Option<(Header, Vec<u8>)> {
        self.poll();
        let mut bytes = self.driver.collect(TO_GUEST, true)?;
        self.driver.offer(TO_GUEST, &[], &[HEADER_BYTES, 4096]);
        let payload = bytes.split_off(HEADER_BYTES);
        Some((*Header::from_slice(&bytes).unwrap(), payload))
    }

    fn packets(&mut self) -> Vec<(Header, Vec<u8>)> {
        std::iter::from_fn(|| self.receive()).collect()
    }

    fn ops(&mut self) -> Vec<(u16, u32)> {
        self.packets().iter().map(|(header, _)| (header.op, header.flags)).collect()
    }

    fn data(&mut self) -> Vec<u8> {
        self.packets().into_iter().flat_map(|(_, payload)| payload).collect()
    }
}

/// What can be read now, and whether the end follows it.
fn available(stream: &mut UnixStream) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    let result = stream.read_to_end(&mut bytes);
    (bytes, !result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock))
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

#[test]
fn a_refused_connection_is_closed_without_a_word() {
    let mut guest = Guest::new();
    let mut stream = guest.dial();
    guest.answer(op::RESET);
    assert_eq!(available(&mut stream), (Vec::new(), true));
    assert_eq!(guest.ops(), []);
}

#[test]
fn the_guest_cannot_connect_and_its_attempts_are_not_hoarded() {
    let mut guest = Guest::new();
    (0..2 * MAX_RESETS).for_each(|_| guest.send(op::REQUEST, &[]));
    assert_eq!(guest.ops(), [(op::RESET, 0); MAX_RESETS + 8]);
}

#[test]
fn the_host_sends_no_more_than_the_guest_has_room_for() {
    let (mut guest, mut stream) = Guest::connected();
    guest.header.buffer_bytes = 50_000;
    guest.send(op::CREDIT_UPDATE, &[]);
    let data = pattern(90_000);
    stream.write_all(&data).unwrap();
    assert_eq!(guest.data(), data[..50_000]);

    guest.header.forwarded = 1 << 31;
    guest.send(op::CREDIT_UPDATE, &[]);
    assert_eq!(guest.data(), []);
    guest.header.forwarded = 50_000;
    guest.send(op::CREDIT_UPDATE, &[]);
    assert_eq!(guest.data(), data[50_000..]);
}

#[test]
fn a_slow_host_gets_every_byte_even_after_the_guest_has_gone() {
    let (mut guest, mut stream) = Guest::connected();
    let data = pattern(4 << 20);
    let (mut sent, mut forwarded, mut arrived) = (0, 0, Vec::new());
    for piece in data.chunks(32 * 1024) {
        while sent + piece.len() - forwarded > BUFFER_BYTES as usize {
            match guest.receive() {
                Some((update, _)) => forwarded = update.forwarded as usize,
                None => {
                    let (bytes, _) = available(&mut stream);
                    assert!(!bytes.is_empty(), "stalled after {sent} bytes");
                    arrived.extend(bytes);
                }
            }
        }
        guest.send(op::DATA, piece);
        sent += piece.len();
    }
    guest.send(op::RESET, &[]);
    for _ in 0..100 {
        arrived.extend(available(&mut stream).0);
        guest.poll();
    }
    assert!(arrived == data && available(&mut stream).1);
}

#[test]
fn a_guest_that_ignores_its_credit_is_reset() {
    let (mut guest, _stream) = Guest::connected();
    (0..256).for_each(|_| guest.send(op::DATA, &[0; 64 * 1024]));
    assert!(guest.ops().contains(&(op::RESET, 0)));
    assert!(guest.driver.transport.device.connections.is_empty());
}

#[test]
fn a_length_beyond_the_packet_resets_the_connection() {
    for length in [100, u32::MAX] {
        let (mut guest, mut stream) = Guest::connected();
        let header = Header { op: op::DATA, length, ..guest.header };
        guest.driver.offer(FROM_GUEST, &[header.as_slice(), b"short"], &[]);
        assert_eq!(guest.ops(), [(op::RESET, 0)]);
        assert_eq!(available(&mut stream), (Vec::new(), true));
    }
}

#[test]
fn the_host_can_end_its_half_and_still_listen() {
    let (mut guest, mut stream) = Guest::connected();
    stream.write_all(b"question").unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(guest.ops(), [(op::DATA, 0), (op::SHUTDOWN, NO_SEND)]);
    guest.send(op::DATA, b"answer");
    guest.header.flags = NEITHER;
    guest.send(op::SHUTDOWN, &[]);
    assert_eq!(available(&mut stream), (b"answer".into(), true));
    assert_eq!(guest.ops(), [(op::RESET, 0)]);
}

#[test]
fn the_guest_can_end_its_half_and_still_listen() {
    let (mut guest, mut stream) = Guest::connected();
    guest.header.flags = NO_SEND;
    guest.send(op::SHUTDOWN, &[]);
    assert_eq!(available(&mut stream), (Vec::new(), true));
    stream.write_all(b"last words").unwrap();
    drop(stream);
    assert_eq!(guest.ops(), [(op::DATA, 0), (op::SHUTDOWN, NEITHER)]);
    assert!(guest.driver.transport.device.connections.is_empty());
}

#[test]
fn a_restored_guest_hears_nothing_until_it_has_handled_the_reset() {
    let (mut guest, mut old) = Guest::connected();
    // The second round has a part-used event queue, and each saves twice before the guest runs.
    for _ in 0..2 {
        let old_port = guest.header.destination_port;
        (0..2).for_each(|_| guest.driver.transport.drive(Vsock::reset_transport));
        assert!(available(&mut old).1);
        let saved = &guest.driver.transport.device;
        guest.driver.restore_with(Vsock::new(saved.state(), Arc::clone(&saved.poller)));

        old = guest.dial();
        assert_eq!(guest.ops(), []);
        assert_eq!(guest.driver.collect(EVENTS, true), Some(vec![0; 4]));
        assert_eq!(guest.driver.collect(EVENTS, true), None);
        guest.driver.offer(EVENTS, &[], &[4]);
        guest.answer(op::RESPONSE);
        assert_ne!({ guest.header.destination_port }, old_port);
    }
}

#[test]
fn noise_leaves_a_device_that_can_be_reset() {
    let (mut guest, mut stream) = Guest::connected();
    stream.write_all(&pattern(90_000)).unwrap();
    guest.poll();
    guest.driver.misbehave();
    guest.driver.transport.drive(Vsock::reset_transport);
    guest.driver.transport.write(super::super::mmio::register::STATUS, 0);
    assert!(available(&mut stream).1);
}
