//! Exactly-once, ordered messages over connections that a snapshot may reset at any byte.
//!
//! Each side opens a connection with a greeting: `WFRK`, the version (u32) and the session (u64).
//! Frames follow: the payload's length (u32), its sequence number (u64), the last sequence number
//! received (u64), and a postcard payload. Integers are little-endian. A frame with no payload only
//! acknowledges. A frame is kept until it is acknowledged, and sent again on the next connection of
//! the same session. A fork starts a new session, so that a child never sees its source's traffic.

use std::collections::VecDeque;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::VERSION;

const MAGIC: &[u8; 4] = b"WFRK";
const GREETING_BYTES: usize = 16;
const HEADER_BYTES: usize = 20;
/// Acknowledgements ride on other frames until the peer holds this much for us.
const ACKNOWLEDGE_AFTER_BYTES: usize = 64 << 10;
/// An emptied buffer keeps no more than this.
const IDLE_CAPACITY: usize = 16 << 10;
/// Or this, after a large frame: more tend to follow, and each would fault its pages in anew.
const BUSY_CAPACITY: usize = 2 << 20;
const LARGE_FRAME_BYTES: usize = 64 << 10;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LinkError {
    #[error("the peer does not speak the agent protocol")]
    Magic,
    #[error("the peer speaks version {0} of the agent protocol, not {VERSION}")]
    Version(u32),
    #[error("a frame of {length} bytes is over the limit of {limit}")]
    TooLarge { length: usize, limit: usize },
    #[error("frame {found} arrived in place of frame {expected}")]
    Gap { expected: u64, found: u64 },
    #[error("a frame could not be decoded: {0}")]
    Malformed(postcard::Error),
}

#[derive(Debug, PartialEq)]
pub enum Incoming<T> {
    /// The peer opened a connection. The side that accepted it now calls [`Link::greet`].
    Greeting {
        session: u64,
    },
    Message(T),
}

/// One side's state. It does no I/O: the caller moves bytes in and out.
#[derive(Debug)]
pub struct Link<Out, In> {
    session: Option<u64>,
    incoming_limit: usize,
    last_sent: u64,
    last_received: u64,
    unacknowledged: VecDeque<(u64, Vec<u8>)>,
    unacknowledged_bytes: usize,
    bytes_to_acknowledge: usize,
    connection: Connection,
    messages: PhantomData<fn(Out) -> In>,
}

/// What is lost with a connection.
#[derive(Debug, Default)]
struct Connection {
    we_greeted: bool,
    peer_greeted: bool,
    input: Buffer,
    output: Buffer,
}

impl<Out: Serialize, In: DeserializeOwned> Link<Out, In> {
    /// A link that refuses payloads over `incoming_limit` bytes.
    pub fn new(incoming_limit: usize) -> Self {
        Self {
            session: None,
            incoming_limit,
            last_sent: 0,
            last_received: 0,
            unacknowledged: VecDeque::new(),
            unacknowledged_bytes: 0,
            bytes_to_acknowledge: 0,
            connection: Connection::default(),
            messages: PhantomData,
        }
    }

    pub fn session(&self) -> Option<u64> {
        self.session
    }

    /// Forgets the bytes of a connection that has ended.
    pub fn disconnect(&mut self) {
        self.connection = Connection::default();
    }

    /// Opens our side of a connection, and replays what the peer may have missed in `session`.
    pub fn greet(&mut self, session: u64) {
        if self.session.replace(session).is_some_and(|earlier| earlier != session) {
            (self.last_sent, self.last_received, self.unacknowledged_bytes) = (0, 0, 0);
            self.unacknowledged.clear();
        }
        self.connection.we_greeted = true;
        let output = &mut self.connection.output;
        output.push(&[MAGIC, &VERSION.to_le_bytes(), &session.to_le_bytes()]);
        for (sequence, payload) in &self.unacknowledged {
            push_frame(output, *sequence, self.last_received, payload);
        }
    }

    pub fn send(&mut self, message: &Out) {
        let payload = postcard::to_stdvec(message).expect("messages are plain data");
        self.last_sent += 1;
        if self.connection.we_greeted {
            push_frame(&mut self.connection.output, self.last_sent, self.last_received, &payload);
            self.bytes_to_acknowledge = 0;
        }
        self.unacknowledged_bytes += HEADER_BYTES + payload.len();
        self.unacknowledged.push_back((self.last_sent, payload));
    }

    /// How much is held for a peer that has yet to read it, or to acknowledge it.
    pub fn backlog(&self) -> usize {
        self.unacknowledged_bytes.max(self.output().len())
    }

    /// The bytes waiting to be written to the connection.
    pub fn output(&self) -> &[u8] {
        self.connection.output.unread()
    }

    pub fn mark_written(&mut self, count: usize) {
        self.connection.output.consume(count);
    }

    /// Takes bytes read from the connection. Call [`Self::receive`] until it has no more.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.connection.input.push(&[bytes]);
    }

    pub fn receive(&mut self) -> Result<Option<Incoming<In>>, LinkError> {
        if !self.connection.peer_greeted {
            return self.receive_greeting();
        }
        while let Some(header) = self.connection.input.unread().get(..HEADER_BYTES) {
            let length = u32::from_le_bytes(field(header, 0)) as usize;
            let sequence = u64::from_le_bytes(field(header, 4));
            let acknowledged = u64::from_le_bytes(field(header, 12));
            if length > self.incoming_limit {
                return Err(LinkError::TooLarge { length, limit: self.incoming_limit });
            }
            let frame_bytes = HEADER_BYTES + length;
            let Some(payload) = self.connection.input.unread().get(HEADER_BYTES..frame_bytes)
            else {
                break;
            };
            while let Some((_, sent)) =
                self.unacknowledged.pop_front_if(|(held, _)| *held <= acknowledged)
            {
                self.unacknowledged_bytes -= HEADER_BYTES + sent.len();
            }

            let expected = self.last_received + 1;
            if sequence > expected {
                return Err(LinkError::Gap { expected, found: sequence });
            }
            let message = (sequence == expected).then(|| postcard::from_bytes(payload));
            self.connection.input.is_busy = length >= LARGE_FRAME_BYTES;
            self.connection.input.consume(frame_bytes);
            if let Some(message) = message {
                self.last_received = sequence;
                self.acknowledge(frame_bytes);
                return Ok(Some(Incoming::Message(message.map_err(LinkError::Malformed)?)));
            }
        }
        Ok(None)
    }

    fn receive_greeting(&mut self) -> Result<Option<Incoming<In>>, LinkError> {
        let Some(greeting) = self.connection.input.unread().get(..GREETING_BYTES) else {
            return Ok(None);
        };
        if &field(greeting, 0) != MAGIC {
            return Err(LinkError::Magic);
        }
        let version = u32::from_le_bytes(field(greeting, 4));
        if version != VERSION {
            return Err(LinkError::Version(version));
        }
        let session = u64::from_le_bytes(field(greeting, 8));
        self.connection.input.consume(GREETING_BYTES);
        self.connection.peer_greeted = true;
        Ok(Some(Incoming::Greeting { session }))
    }

    fn acknowledge(&mut self, frame_bytes: usize) {
        self.bytes_to_acknowledge += frame_bytes;
        // A peer that does not read must not make our output grow.
        if self.bytes_to_acknowledge >= ACKNOWLEDGE_AFTER_BYTES && self.output().is_empty() {
            push_frame(&mut self.connection.output, 0, self.last_received, &[]);
            self.bytes_to_acknowledge = 0;
        }
    }
}

fn push_frame(output: &mut Buffer, sequence: u64, acknowledged: u64, payload: &[u8]) {
    let length = (payload.len() as u32).to_le_bytes();
    output.is_busy = payload.len() >= LARGE_FRAME_BYTES;
    output.push(&[&length, &sequence.to_le_bytes(), &acknowledged.to_le_bytes(), payload]);
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}

/// A byte queue whose unread part is contiguous.
#[derive(Debug, Default)]
struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    is_busy: bool,
}

impl Buffer {
    fn unread(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    fn push(&mut self, parts: &[&[u8]]) {
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
    }

    fn consume(&mut self, count: usize) {
        self.start += count;
        if self.start >= self.bytes.len().div_ceil(2) {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        if self.bytes.is_empty() {
            self.bytes.shrink_to(if self.is_busy { BUSY_CAPACITY } else { IDLE_CAPACITY });
        }
    }
}

#[cfg(test)]
mod tests;
