//! virtio-vsock, for stream connections that the host begins.
//!
//! Whichever thread learns of a change, a vCPU's by a notification or the main one by an event on
//! a stream, then moves all the bytes that can move. Neither ever has to wake the other.

mod connection;
pub mod packet;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use vm_memory::ByteValued;

use super::Device;
use super::queue::{Buffers, QUEUE_SIZE, Queue};
use connection::{Connection, Phase};
use packet::{GUEST_CID, HEADER_BYTES, HOST_CID, Header, STREAM, op};

const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;
const EVENTS: usize = 2;

const MAX_CONNECTIONS: usize = 1024;
/// A guest that provokes more resets than this without reading any loses the rest.
const MAX_RESETS: usize = 2 * MAX_CONNECTIONS;
/// The size of the buffers that Linux offers.
const MAX_PAYLOAD_BYTES: usize = 4096;
const HOST_PORTS: std::ops::Range<u32> = 1 << 30..1 << 31;
const TRANSPORT_RESET_EVENT: [u8; 4] = [0; 4];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    /// Saved, so that a new connection is never taken for one from before the save.
    ports_used: u32,
    /// Until the guest has handled a transport reset, it would reset new connections as well.
    awaits_reset_handling: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("the guest already has {MAX_CONNECTIONS} connections")]
    TooMany,
    #[error("the stream cannot be polled: {0}")]
    Unpollable(Errno),
}

pub struct Vsock {
    state: State,
    poller: Arc<OwnedFd>,
    /// By host port.
    connections: BTreeMap<u32, Box<Connection>>,
    /// Owed to the guest, for connections that we do not have.
    resets: VecDeque<Header>,
}

impl Vsock {
    /// The owner of `poller`, an epoll instance, passes its events to [`Self::note_events`].
    pub fn new(state: State, poller: Arc<OwnedFd>) -> Self {
        Self { state, poller, connections: BTreeMap::new(), resets: VecDeque::new() }
    }

    pub fn state(&self) -> State {
        self.state.clone()
    }

    /// The guest hears of it at the next [`Self::serve_streams`] at which it can.
    pub fn connect(&mut self, stream: OwnedFd, guest_port: u32) -> Result<(), ConnectError> {
        if self.connections.len() >= MAX_CONNECTIONS {
            return Err(ConnectError::TooMany);
        }
        let host_port = loop {
            let port = HOST_PORTS.start + self.state.ports_used % HOST_PORTS.len() as u32;
            self.state.ports_used = self.state.ports_used.wrapping_add(1);
            if !self.connections.contains_key(&port) {
                break port;
            }
        };
        let connection = Connection::new(stream, host_port, guest_port, &self.poller)
            .map_err(ConnectError::Unpollable)?;
        self.connections.insert(host_port, Box::new(connection));
        Ok(())
    }

    /// Touches no guest memory, so it may be called during a pause.
    pub fn note_events(&mut self, host_port: u32, events: EventFlags) {
        if let Some(connection) = self.connections.get_mut(&host_port) {
            connection.note_events(events);
            self.remove_ended();
        }
    }

    pub fn serve_streams(&mut self, queues: &mut [Queue]) {
        self.connections.values_mut().for_each(|connection| connection.flush(&self.poller));
        self.remove_ended();
        if !self.state.awaits_reset_handling {
            self.send_to_guest(&mut queues[TO_GUEST]);
            self.remove_ended();
        }
    }

    /// Ends every connection that the guest knows of, on both sides.
    pub fn reset_transport(&mut self, queues: &mut [Queue]) {
        self.forget_announced();
        if self.state.awaits_reset_handling {
            return;
        }
        // The driver's next notification on this queue shows that it has handled the event. Taking
        // every buffer is what asks for that notification.
        let events = &mut queues[EVENTS];
        let mut buffers = events.take_all().into_iter();
        let Some(mut event) = buffers.next() else { return };
        buffers.for_each(|spare| events.put_back(spare));
        event.writable.write(&TRANSPORT_RESET_EVENT);
        events.finish(event);
        self.state.awaits_reset_handling = true;
    }

    fn forget_announced(&mut self) {
        self.connections.retain(|_, connection| connection.phase == Phase::Unannounced);
        self.resets.clear();
    }

    fn remove_ended(&mut self) {
        self.connections.retain(|&host_port, connection| {
            if connection.phase == Phase::Broken {
                let reset = Header::to_guest(op::RESET, host_port, connection.guest_port);
                owe(&mut self.resets, reset);
            }
            !matches!(connection.phase, Phase::Broken | Phase::Closed)
        });
    }

    fn receive_from_guest(&mut self, packet: &mut Buffers) {
        let mut header = Header::default();
        if packet.read(header.as_mut_slice()).is_none()
            || (header.source_cid, header.destination_cid) != (GUEST_CID, HOST_CID)
        {
            return;
        }
        let (host_port, guest_port) = (header.destination_port, header.source_port);
        match self.connections.get_mut(&host_port) {
            Some(known) if known.guest_port == guest_port && header.socket_type == STREAM => {
                known.receive(&header, packet);
            }
            _ if header.op == op::RESET => {}
            _ => {
                let reset = Header::to_guest(op::RESET, host_port, guest_port);
                owe(&mut self.resets, Header { socket_type: header.socket_type, ..reset });
            }
        }
    }

    /// Stops when the guest runs out of buffers, since it notifies us when it adds more.
    fn send_to_guest(&mut self, queue: &mut Queue) -> Option<()> {
        for _ in 0..self.resets.len() {
            fill_buffer(queue, |_| self.resets.pop_front())?;
        }
        // In turns, so that one busy stream does not hold up the rest.
        let mut budget = QUEUE_SIZE;
        loop {
            let mut ready =
                self.connections.values_mut().filter(|known| known.may_have_packet()).peekable();
            ready.peek()?;
            if budget == 0 {
                // A guest that refills the queue as we go must not keep this thread for ever.
                ready.for_each(|connection| connection.call_again(&self.poller));
                return None;
            }
            for connection in ready {
                fill_buffer(queue, |payload| connection.next_packet(payload))?;
                budget = budget.saturating_sub(1);
            }
        }
    }
}

fn owe(resets: &mut VecDeque<Header>, reset: Header) {
    if resets.len() < MAX_RESETS {
        resets.push_back(reset);
    }
}

/// Lets `produce` put a packet in the guest's next buffer, or returns `None` if there is none.
fn fill_buffer(queue: &mut Queue, produce: impl FnOnce(&mut [u8]) -> Option<Header>) -> Option<()> {
    let mut buffer = queue.take()?;
    let room = buffer.writable.remaining().saturating_sub(HEADER_BYTES).min(MAX_PAYLOAD_BYTES);
    let mut payload = [0; MAX_PAYLOAD_BYTES];
    if room == 0 {
        queue.finish(buffer);
    } else if let Some(header) = produce(&mut payload[..room]) {
        buffer.writable.write(header.as_slice());
        buffer.writable.write(&payload[..header.length as usize]);
        queue.finish(buffer);
    } else {
        queue.put_back(buffer);
    }
    Some(())
}

impl Device for Vsock {
    const ID: u32 = 19;
    const QUEUES: usize = 3;
    const FEATURES: u64 = 0;

    fn config(&self) -> Vec<u8> {
        GUEST_CID.to_le_bytes().into()
    }

    fn notify(&mut self, index: usize, queues: &mut [Queue]) {
        match index {
            FROM_GUEST => {
                for mut packet in queues[index].take_all() {
                    self.receive_from_guest(&mut packet.readable);
                    queues[index].finish(packet);
                }
            }
            EVENTS => self.state.awaits_reset_handling = false,
            _ => {}
        }
        self.serve_streams(queues);
    }

    fn reset(&mut self) {
        self.forget_announced();
        self.state.awaits_reset_handling = false;
    }
}

#[cfg(test)]
mod tests;
