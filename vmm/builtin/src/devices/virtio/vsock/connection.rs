//! One vsock connection, joined to a stream socket on the host.
//!
//! ```text
//! Unannounced ── request ──> Requested ── response ──> Open ── guest's reset ──> Draining
//! ```
//!
//! From any phase it may go to `Broken`, of which the guest must be told, or to `Closed`.
//!
//! Each side sends only what the other has said it can hold. So bytes for the guest wait in the
//! socket, and bytes from the guest wait in a backlog that never exceeds [`BUFFER_BYTES`].

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};

use super::packet::{Header, NEITHER, NO_RECEIVE, NO_SEND, op};
use crate::devices::virtio::queue::Buffers;

pub const BUFFER_BYTES: u32 = 256 * 1024;
/// Freed room is reported unasked once it is this much. Every other packet reports it anyway.
const CREDIT_STEP: u32 = BUFFER_BYTES / 8;
const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);
const READ_EVENTS: EventFlags = EventFlags::IN.union(EventFlags::ET);

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Phase {
    #[default]
    Unannounced,
    Requested,
    Open,
    Draining,
    Broken,
    Closed,
}

pub struct Connection {
    stream: OwnedFd,
    host_port: u32,
    pub guest_port: u32,
    pub phase: Phase,
    credit: Credit,
    backlog: VecDeque<u8>,
    /// Set by an event, and cleared when a read would block.
    may_read: bool,
    awaits_room: bool,
    /// Shutdown flags: the guest's, the stream's, and those of the stream's that the guest knows.
    guest_ended: u32,
    host_ended: u32,
    host_ended_told: u32,
}

/// Wrapping byte counts.
#[derive(Default)]
struct Credit {
    guest_buffer: u32,
    guest_forwarded: u32,
    sent_to_guest: u32,
    forwarded: u32,
    forwarded_told: u32,
    is_requested: bool,
}

impl Credit {
    fn room_in_guest(&self) -> usize {
        let in_flight = self.sent_to_guest.wrapping_sub(self.guest_forwarded);
        self.guest_buffer.saturating_sub(in_flight) as usize
    }

    fn is_due(&self) -> bool {
        self.is_requested || self.forwarded.wrapping_sub(self.forwarded_told) >= CREDIT_STEP
    }
}

impl Connection {
    /// Has `poller` report on the stream, edge-triggered, with `host_port` as the token.
    pub fn new(
        stream: OwnedFd,
        host_port: u32,
        guest_port: u32,
        poller: &OwnedFd,
    ) -> Result<Self, Errno> {
        epoll::add(poller, &stream, EventData::new_u64(host_port.into()), READ_EVENTS)?;
        Ok(Self {
            stream,
            host_port,
            guest_port,
            phase: Phase::default(),
            credit: Credit::default(),
            backlog: VecDeque::new(),
            may_read: false,
            awaits_room: false,
            guest_ended: 0,
            host_ended: 0,
            host_ended_told: 0,
        })
    }

    pub fn note_events(&mut self, events: EventFlags) {
        let hung_up = events.intersects(EventFlags::HUP | EventFlags::ERR);
        self.may_read |= hung_up || events.contains(EventFlags::IN);
        match self.phase {
            Phase::Unannounced if hung_up => self.phase = Phase::Closed,
            Phase::Requested if hung_up => self.phase = Phase::Broken,
            _ if hung_up => self.host_ended |= NO_RECEIVE,
            _ => {}
        }
    }

    /// Brings about another event: the stream has room now, or will have.
    pub fn call_again(&mut self, poller: &OwnedFd) {
        self.awaits_room = true;
        self.watch(poller);
    }

    /// Asks for the events that matter now, which also repeats any that still hold.
    fn watch(&mut self, poller: &OwnedFd) {
        let events = if self.awaits_room { READ_EVENTS | EventFlags::OUT } else { READ_EVENTS };
        let token = EventData::new_u64(self.host_port.into());
        if epoll::modify(poller, &self.stream, token, events).is_err() {
            self.phase = Phase::Broken;
        }
    }

    pub fn receive(&mut self, header: &Header, payload: &mut Buffers) {
        self.credit.guest_buffer = header.buffer_bytes;
        self.credit.guest_forwarded = header.forwarded;
        match (self.phase, header.op) {
            (Phase::Draining | Phase::Broken | Phase::Closed, _) => {}
            (_, op::RESET) => self.phase = Phase::Draining,
            (Phase::Requested, op::RESPONSE) => {
                // Nothing has been sent yet, so there is room.
                let greeted = net::send(&self.stream, b"OK\n", SEND_FLAGS) == Ok(3);
                self.phase = if greeted { Phase::Open } else { Phase::Broken };
            }
            (Phase::Open, op::DATA) => {
                if self.accept_data(header.length as usize, payload).is_none() {
                    self.phase = Phase::Broken;
                }
            }
            (Phase::Open, op::SHUTDOWN) => {
                self.guest_ended |= header.flags & NEITHER;
                if self.guest_ended == NO_RECEIVE {
                    let _ = net::shutdown(&self.stream, Shutdown::Read);
                }
                self.pass_on_end();
            }
            (Phase::Open, op::CREDIT_UPDATE) => {}
            (Phase::Open, op::CREDIT_REQUEST) => self.credit.is_requested = true,
            _ => self.phase = Phase::Broken,
        }
    }

    fn accept_data(&mut self, length: usize, payload: &mut Buffers) -> Option<()> {
        if self.guest_ended & NO_SEND != 0 || self.backlog.len() + length > BUFFER_BYTES as usize {
            return None;
        }
        let mut bytes = vec![0; length];
        payload.read(&mut bytes)?;
        self.backlog.extend(&bytes);
        Some(())
    }

    /// Writes as much of the backlog as the stream takes.
    pub fn flush(&mut self, poller: &OwnedFd) {
        while !self.backlog.is_empty() {
            let done = match net::send(&self.stream, self.backlog.as_slices().0, SEND_FLAGS) {
                Ok(count) => count,
                Err(Errno::AGAIN) => break,
                Err(_) => {
                    self.host_ended |= NO_RECEIVE;
                    self.backlog.len()
                }
            };
            self.backlog.drain(..done);
            self.credit.forwarded = self.credit.forwarded.wrapping_add(done as u32);
            self.pass_on_end();
        }
        if self.backlog.is_empty() && self.phase == Phase::Draining {
            self.phase = Phase::Closed;
        } else if self.awaits_room == self.backlog.is_empty() {
            self.awaits_room = !self.awaits_room;
            self.watch(poller);
        }
    }

    /// The guest's end of sending reaches the stream only after all that it sent.
    fn pass_on_end(&mut self) {
        match self.guest_ended {
            _ if self.phase != Phase::Open || !self.backlog.is_empty() => {}
            // The guest has closed its socket, and waits for a reset to release it.
            NEITHER => self.phase = Phase::Broken,
            NO_SEND => _ = net::shutdown(&self.stream, Shutdown::Write),
            _ => {}
        }
    }

    /// Whether [`Self::next_packet`] is worth a buffer.
    pub fn may_have_packet(&self) -> bool {
        match self.phase {
            Phase::Unannounced => true,
            Phase::Open => {
                self.can_read() || self.host_ended != self.host_ended_told || self.credit.is_due()
            }
            _ => false,
        }
    }

    /// The next packet for the guest, with its payload put in `payload`, which is not empty.
    pub fn next_packet(&mut self, payload: &mut [u8]) -> Option<Header> {
        let mut header = Header::to_guest(op::CREDIT_UPDATE, self.host_port, self.guest_port);
        if self.phase == Phase::Unannounced {
            (self.phase, header.op) = (Phase::Requested, op::REQUEST);
        } else if let Some(length) = self.read_stream(payload) {
            (header.op, header.length) = (op::DATA, length);
        } else if self.host_ended != self.host_ended_told {
            (header.op, header.flags) = (op::SHUTDOWN, self.host_ended);
            self.host_ended_told = self.host_ended;
            if self.host_ended == NEITHER {
                self.phase = Phase::Closed;
            }
        } else if !self.credit.is_due() {
            return None;
        }
        (header.buffer_bytes, header.forwarded) = (BUFFER_BYTES, self.credit.forwarded);
        (self.credit.forwarded_told, self.credit.is_requested) = (self.credit.forwarded, false);
        Some(header)
    }

    fn can_read(&self) -> bool {
        let wanted = self.host_ended & NO_SEND == 0 && self.guest_ended & NO_RECEIVE == 0;
        wanted && self.may_read && self.credit.room_in_guest() > 0
    }

    fn read_stream(&mut self, payload: &mut [u8]) -> Option<u32> {
        if !self.can_read() {
            return None;
        }
        let most = payload.len().min(self.credit.room_in_guest());
        match net::recv(&self.stream, &mut payload[..most], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => self.may_read = false,
            Ok((0, _)) | Err(_) => self.host_ended |= NO_SEND,
            Ok((count, _)) => {
                self.credit.sent_to_guest = self.credit.sent_to_guest.wrapping_add(count as u32);
                return Some(count as u32);
            }
        }
        None
    }
}
