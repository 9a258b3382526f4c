//! A socket between the agent and the Python runner, and the messages on it.
//!
//! A message is its body's length (u32), a kind (u8) and a ticket (u64), then fields that each
//! start with their length (u32). Integers are little-endian. `runner.py` is the other end.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use warmfork_protocol::{MAX_CALLBACK_BYTES, Status};

const HEADER_BYTES: usize = 13;
/// User code shares the runner's process, so what arrives is bounded like any other input.
const MAX_BODY_BYTES: usize = MAX_CALLBACK_BYTES + 64;

/// To the runner. Fields: the modules to import.
pub const WARM: u8 = 1;
/// To the runner. Fields: source, file name, context, output limit, whether it is the last,
/// and for a rich cell the module that shows its plots.
pub const EVAL: u8 = 2;
/// To the runner. Fields: entropy, then the name and the value of each variable to set.
pub const RENEW: u8 = 3;
/// To the runner, on the side lane, with the ticket of the call to interrupt; and its echo.
pub const INTERRUPT: u8 = 4;
/// From the runner. Fields: stream number, bytes.
pub const OUTPUT: u8 = 5;
/// From the runner. Fields: the versions after `WARM`, an exit status after `EVAL`.
pub const DONE: u8 = 6;
/// From the runner. Fields: class, message, traceback, line.
pub const RAISED: u8 = 7;
/// From the runner, on the side lane. Fields: number (u64), request.
pub const CALLBACK: u8 = 8;
/// To the runner, on the side lane. Fields: number, reply; or none, if no answer will ever come.
pub const ANSWER: u8 = 9;
/// To the runner. Fields: the name and the value of each variable to set.
pub const SET_VARIABLES: u8 = 10;
/// To the runner. Field: its new working directory.
pub const ENTER: u8 = 11;

/// Why a lane is of no more use.
pub enum Broken {
    Closed,
    Garbled(String),
}

#[derive(Debug, PartialEq)]
pub struct Message {
    pub kind: u8,
    pub ticket: u64,
    fields: Vec<Vec<u8>>,
}

impl Message {
    pub fn bytes(&self, index: usize) -> &[u8] {
        self.fields.get(index).map_or(&[], Vec::as_slice)
    }

    pub fn text(&self, index: usize) -> String {
        String::from_utf8_lossy(self.bytes(index)).into_owned()
    }

    /// What a `DONE` says after `WARM`.
    pub fn status(&self) -> Status {
        let version = |index| Some(self.text(index)).filter(|text| !text.is_empty());
        Status { python_version: version(0), numpy_version: version(1), has_evaluator: false }
    }
}

pub struct Lane {
    socket: OwnedFd,
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Lane {
    /// A lane, and the runner's end of it.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (socket, far) =
            net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        Ok((Self { socket, input: Vec::new(), output: Vec::new() }, far))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub fn send(&mut self, kind: u8, ticket: u64, fields: &[impl AsRef<[u8]>]) {
        encode(&mut self.output, kind, ticket, fields);
        self.flush();
    }

    pub fn flush(&mut self) {
        if self.has_output() {
            match net::send(&self.socket, &self.output, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) => drop(self.output.drain(..count)),
                Err(Errno::AGAIN) => {}
                Err(_) => self.output.clear(),
            }
        }
    }

    /// The messages that have arrived whole.
    pub fn receive(&mut self) -> Result<Vec<Message>, Broken> {
        self.input.reserve(self.input.len().max(1024));
        match net::recv(&self.socket, spare_capacity(&mut self.input), RecvFlags::DONTWAIT) {
            Ok((1.., _)) | Err(Errno::AGAIN) => {}
            _ => return Err(Broken::Closed),
        }
        let (mut messages, mut rest) = (Vec::new(), self.input.as_slice());
        while let Some(message) = take_message(&mut rest).map_err(Broken::Garbled)? {
            messages.push(message);
        }
        let used = self.input.len() - rest.len();
        self.input.drain(..used);
        Ok(messages)
    }
}

pub fn encode(output: &mut Vec<u8>, kind: u8, ticket: u64, fields: &[impl AsRef<[u8]>]) {
    let length: usize = fields.iter().map(|field| 4 + field.as_ref().len()).sum();
    output.extend((length as u32).to_le_bytes());
    output.push(kind);
    output.extend(ticket.to_le_bytes());
    for field in fields.iter().map(AsRef::as_ref) {
        output.extend((field.len() as u32).to_le_bytes());
        output.extend(field);
    }
}

/// Takes the first message off `bytes`, if it is whole.
pub fn take_message(bytes: &mut &[u8]) -> Result<Option<Message>, String> {
    let Some((header, after)) = bytes.split_first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    let [a, b, c, d, kind, ticket @ ..] = *header;
    let length = u32::from_le_bytes([a, b, c, d]) as usize;
    if length > MAX_BODY_BYTES {
        return Err(format!("the interpreter sent a frame of {length} bytes; the limit is 1 MiB"));
    }
    let Some((body, after)) = after.split_at_checked(length) else { return Ok(None) };
    let fields = split_fields(body).ok_or("the interpreter sent a malformed frame")?;
    *bytes = after;
    Ok(Some(Message { kind, ticket: u64::from_le_bytes(ticket), fields }))
}

fn split_fields(mut body: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut fields = Vec::new();
    while !body.is_empty() {
        let (length, rest) = body.split_first_chunk()?;
        let (field, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        fields.push(field.to_vec());
        body = rest;
    }
    Some(fields)
}
