//! Frames to and from a child. It reads while it writes, since the child does one at a time.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use warmfork_monty_wire::FRAME_HEADER_BYTES;

pub struct Channel {
    socket: AsyncFd<OwnedFd>,
    max_frame_bytes: usize,
    incoming: Vec<u8>,
    outgoing: Outgoing,
}

#[derive(Default)]
struct Outgoing {
    frames: VecDeque<Vec<u8>>,
    sent_of_first: usize,
}

impl Channel {
    pub fn new(socket: OwnedFd, max_frame_bytes: usize) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped.
        let socket = unsafe { AsyncFd::register(socket) }?;
        Ok(Self { socket, max_frame_bytes, incoming: Vec::new(), outgoing: Outgoing::default() })
    }

    /// Sends what fits now. The rest goes during [`Self::receive`].
    pub fn send(&mut self, frame: Vec<u8>) {
        self.outgoing.frames.push_back(frame);
        let _ = self.outgoing.flush(self.socket.get_ref());
    }

    pub fn unsent_frames(&self) -> usize {
        self.outgoing.frames.len()
    }

    /// The next frame's body, or none if the child has gone. It is safe to cancel.
    pub async fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some(body) = self.take_frame()? {
                return Ok(Some(body));
            }
            let Self { socket, incoming, outgoing, .. } = self;
            incoming.reserve(4096);
            let is_behind = !outgoing.frames.is_empty();
            let read = |socket: &OwnedFd| {
                Ok(recv(socket, spare_capacity(incoming), RecvFlags::DONTWAIT)?.0)
            };
            tokio::select! {
                count = socket.async_io(Interest::READABLE, read) => match count {
                    Ok(0) => return Ok(None),
                    Err(error) if error.kind() == ErrorKind::ConnectionReset => return Ok(None),
                    other => other.map(drop)?,
                },
                _ = socket.async_io(Interest::WRITABLE, |to| outgoing.flush(to)), if is_behind => {}
            }
        }
    }

    fn take_frame(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some((header, rest)) = self.incoming.split_first_chunk() else { return Ok(None) };
        let (length, limit) = (u32::from_le_bytes(*header) as usize, self.max_frame_bytes);
        if length > limit {
            return Err(io::Error::other(format!("a child's frame is over {limit} bytes")));
        }
        let Some(body) = rest.get(..length).map(<[u8]>::to_vec) else { return Ok(None) };
        self.incoming.drain(..FRAME_HEADER_BYTES + length);
        Ok(Some(body))
    }
}

impl Outgoing {
    /// Fails only if it would block. What a dead child cannot take is dropped.
    fn flush(&mut self, socket: &OwnedFd) -> io::Result<()> {
        while let Some(frame) = self.frames.front() {
            let rest = &frame[self.sent_of_first..];
            match send(socket, rest, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Err(error @ rustix::io::Errno::AGAIN) => return Err(error.into()),
                Ok(count) if count < rest.len() => self.sent_of_first += count,
                _ => {
                    self.frames.pop_front();
                    self.sent_of_first = 0;
                }
            }
        }
        Ok(())
    }
}
