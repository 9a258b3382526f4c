//! virtio-vsock passes each stream's bytes on in order, to that stream alone, within its credit.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use serde::{Deserialize, Serialize};
use warmfork_builtin::fuzzing::{ByteValued, Driver, Vsock, packet};

use self::packet::{GUEST_CID, HEADER_BYTES, HOST_CID, Header, STREAM, op};
use super::{Mischief, recover};
use crate::script;

const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;
const EVENTS: usize = 2;
const GUEST_PORT: u32 = 52;
const FIRST_HOST_PORT: u32 = 1 << 30;
const MAX_STREAMS: usize = 4;
/// A little over what the device holds for one connection.
const MAX_PAYLOAD_BYTES: usize = 300 << 10;

#[derive(Serialize, Deserialize)]
enum Step {
    /// The host begins a connection.
    Dial,
    /// The guest gives the device a buffer, with this much room for a payload.
    Buffer(u16),
    Packet(Packet),
    /// Any bytes, as a packet.
    Raw(Vec<u8>),
    HostWrites {
        stream: u8,
        bytes: u16,
    },
    HostReads {
        stream: u8,
    },
    HostEnds {
        stream: u8,
        is_both_ways: bool,
    },
    /// As after a snapshot.
    ResetTransport,
    EventBuffer,
    Mischief(Mischief),
}

#[derive(Default, Serialize, Deserialize)]
struct Packet {
    stream: u8,
    op: u8,
    flags: u8,
    buffer_bytes: u32,
    forwarded: u32,
    payload_bytes: u32,
    /// What the header says, if not the truth.
    length: Option<u32>,
}

/// The host's end of a connection, and what should pass through it.
struct Stream {
    socket: UnixStream,
    /// What each side has sent, and how much of it the other has got.
    from_host: (Vec<u8>, usize),
    from_guest: (Vec<u8>, usize),
    /// The guest's last packet, for its credit.
    last: Header,
}

struct World {
    driver: Driver<Vsock>,
    poller: Arc<OwnedFd>,
    /// In the order of their host ports.
    streams: Vec<Stream>,
    is_modelled: bool,
    /// Tells each payload from the others.
    steps: u8,
}

pub fn check(input: &[u8]) -> bool {
    let poller = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
    let device = || Vsock::new(Default::default(), poller.clone());
    let (driver, streams) = (Driver::new(device()), Vec::new());
    let mut world = World { driver, poller: poller.clone(), streams, is_modelled: true, steps: 0 };
    for step in script::steps(input) {
        if !matches!(step, Step::Dial) || world.streams.len() < MAX_STREAMS {
            world.take(step);
        }
    }
    (0..world.streams.len())
        .for_each(|stream| world.take(Step::HostReads { stream: stream as u8 }));
    let is_any_served = world.streams.iter().any(Stream::has_carried_both_ways);

    recover(&mut world.driver, device());
    world.is_modelled = true;
    greeting(world.streams.len() as u8).into_iter().for_each(|step| world.take(step));
    assert!(world.streams.last().unwrap().has_carried_both_ways(), "a reset did not mend it");
    is_any_served
}

impl World {
    fn take(&mut self, step: Step) {
        self.steps += 1;
        match step {
            Step::Dial => self.dial(),
            Step::Buffer(room) => {
                self.driver.offer(TO_GUEST, &[], &[HEADER_BYTES + usize::from(room)])
            }
            Step::Packet(packet) => self.send(&packet.encode(self.steps)),
            Step::Raw(bytes) => self.send(&bytes),
            Step::HostWrites { stream, bytes } => {
                if let Some(stream) = self.streams.get_mut(usize::from(stream)) {
                    let bytes = pattern(self.steps, bytes.into());
                    let count = stream.socket.write(&bytes).unwrap_or(0);
                    stream.from_host.0.extend(&bytes[..count]);
                }
            }
            Step::HostReads { stream } => {
                if let Some(stream) = self.streams.get_mut(usize::from(stream)) {
                    let mut bytes = Vec::new();
                    let _ = stream.socket.read_to_end(&mut bytes);
                    if self.is_modelled {
                        arrive(&mut stream.from_guest, &bytes);
                    }
                }
            }
            Step::HostEnds { stream, is_both_ways } => {
                if let Some(stream) = self.streams.get(usize::from(stream)) {
                    let how = if is_both_ways { Shutdown::Both } else { Shutdown::Write };
                    stream.socket.shutdown(how).unwrap();
                }
            }
            Step::ResetTransport => self.driver.transport.drive(Vsock::reset_transport),
            Step::EventBuffer => self.driver.offer(EVENTS, &[], &[4]),
            Step::Mischief(mischief) => {
                self.is_modelled = false;
                mischief.commit(&mut self.driver);
            }
        }
        self.serve_events();
        while self.is_modelled
            && let Some(bytes) = self.driver.collect(TO_GUEST, true)
        {
            self.receive(&bytes);
        }
    }

    fn dial(&mut self) {
        let (socket, far) = UnixStream::pair().unwrap();
        socket.set_nonblocking(true).unwrap();
        self.driver.transport.device.connect(far.into(), GUEST_PORT).unwrap();
        let (from_host, from_guest) = ((Vec::new(), 0), (b"OK\n".into(), 0));
        self.streams.push(Stream { socket, from_host, from_guest, last: Header::default() });
    }

    /// The part of the monitor's main thread.
    fn serve_events(&mut self) {
        let mut events = Vec::with_capacity(2 * MAX_STREAMS);
        let now = Some(&Timespec::default());
        rustix::io::retry_on_intr(|| epoll::wait(&*self.poller, spare_capacity(&mut events), now))
            .unwrap();
        for event in events {
            self.driver.transport.device.note_events(event.data.u64() as u32, event.flags);
        }
        self.driver.transport.drive(Vsock::serve_streams);
    }

    fn send(&mut self, bytes: &[u8]) {
        if let Some((header, payload)) = split(bytes)
            && (header.source_cid, header.destination_cid) == (GUEST_CID, HOST_CID)
            && (header.source_port, header.socket_type) == (GUEST_PORT, STREAM)
            && let Some(stream) = self.stream_at(header.destination_port)
        {
            stream.last = header;
            let data = payload.get(..header.length as usize).filter(|_| header.op == op::DATA);
            stream.from_guest.0.extend(data.unwrap_or_default());
        }
        self.driver.offer(FROM_GUEST, &[bytes], &[]);
    }

    fn receive(&mut self, bytes: &[u8]) {
        // A buffer with no room for a payload comes back empty.
        let Some((header, payload)) = split(bytes) else { return assert!(bytes.is_empty()) };
        assert_eq!((header.source_cid, header.destination_cid), (HOST_CID, GUEST_CID));
        assert_eq!(header.length as usize, payload.len());
        if !payload.is_empty() {
            assert_eq!((header.op, header.destination_port), (op::DATA, GUEST_PORT));
            let stream = self.stream_at(header.source_port).expect("data has a stream");
            arrive(&mut stream.from_host, payload);
            let in_flight = (stream.from_host.1 as u32).wrapping_sub(stream.last.forwarded);
            assert!(in_flight <= stream.last.buffer_bytes, "the guest's credit is overdrawn");
        }
    }

    fn stream_at(&mut self, host_port: u32) -> Option<&mut Stream> {
        self.streams.get_mut(host_port.checked_sub(FIRST_HOST_PORT)? as usize)
    }
}

impl Stream {
    fn has_carried_both_ways(&self) -> bool {
        self.from_host.1 > 0 && self.from_guest.1 > b"OK\n".len()
    }
}

impl Packet {
    fn encode(&self, mark: u8) -> Vec<u8> {
        let payload = pattern(mark, self.payload_bytes as usize % MAX_PAYLOAD_BYTES);
        let header = Header {
            source_cid: GUEST_CID,
            destination_cid: HOST_CID,
            source_port: GUEST_PORT,
            destination_port: FIRST_HOST_PORT + u32::from(self.stream),
            length: self.length.unwrap_or(payload.len() as u32),
            socket_type: STREAM,
            op: self.op.into(),
            flags: self.flags.into(),
            buffer_bytes: self.buffer_bytes,
            forwarded: self.forwarded,
        };
        [header.as_slice(), &payload].concat()
    }
}

fn split(packet: &[u8]) -> Option<(Header, &[u8])> {
    let (header, payload) = packet.split_at_checked(HEADER_BYTES)?;
    Some((*Header::from_slice(header)?, payload))
}

fn arrive((sent, arrived): &mut (Vec<u8>, usize), bytes: &[u8]) {
    assert!(sent[*arrived..].starts_with(bytes), "other bytes arrived than were sent");
    *arrived += bytes.len();
}

/// Its period is odd, so that a lost or repeated piece shows.
fn pattern(mark: u8, length: usize) -> Vec<u8> {
    let mut bytes = [mark, 0, 1, 2, 3, 4, 5].repeat(length.div_ceil(7));
    bytes.truncate(length);
    bytes
}

fn packet(stream: u8, op: u16, payload_bytes: u32) -> Packet {
    Packet { stream, op: op as u8, buffer_bytes: 5000, payload_bytes, ..Packet::default() }
}

/// Opens the next stream, and sends a little each way. Others may be waiting to be announced.
fn greeting(stream: u8) -> Vec<Step> {
    let mut steps = Vec::from_iter((0..2 * MAX_STREAMS).map(|_| Step::Buffer(4096)));
    steps.extend([
        Step::Dial,
        Step::Packet(packet(stream, op::RESPONSE, 0)),
        Step::Packet(packet(stream, op::DATA, 10)),
        Step::HostWrites { stream, bytes: 6000 },
        Step::HostReads { stream },
    ]);
    steps
}

pub fn seeds() -> Vec<Vec<u8>> {
    let flood = || Step::Packet(packet(0, op::DATA, 200 << 10));
    let endings = [
        vec![flood(), flood(), Step::Packet(Packet { flags: 3, ..packet(0, op::SHUTDOWN, 0) })],
        vec![
            Step::Raw(packet(0, op::CREDIT_REQUEST, 0).encode(0)),
            Step::HostEnds { stream: 0, is_both_ways: false },
            Step::Packet(packet(0, op::RESET, 0)),
        ],
        vec![Step::EventBuffer, Step::ResetTransport, Step::Dial, Step::EventBuffer],
        greeting(1),
        Mischief::samples(0).chain(Mischief::samples(1)).map(Step::Mischief).collect(),
    ];
    endings.map(|ending| [script::encode(&greeting(0)), script::encode(&ending)].concat()).into()
}
