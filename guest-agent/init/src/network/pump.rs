//! The process that moves frames between the tap and the host.

use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, read, write};

use crate::host::accept_from_host;

const LENGTH_BYTES: usize = 4;
const MAX_FRAME_BYTES: usize = 65_600;
const BUFFER_BYTES: usize = 4 * (LENGTH_BYTES + MAX_FRAME_BYTES);

/// A snapshot resets its stream, and the host then opens another.
struct Connection {
    stream: OwnedFd,
    inbound: Buffer,
    outbound: Buffer,
}

struct Buffer {
    bytes: Vec<u8>,
    filled: usize,
}

pub fn run(tap: &OwnedFd, listener: &OwnedFd) -> ! {
    // Running out of memory must not take the network with it.
    let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
    let mut connection: Option<Connection> = None;
    loop {
        let mut polled = vec![PollFd::new(listener, PollFlags::IN)];
        if let Some(Connection { stream, outbound, .. }) = &connection {
            let writes = if outbound.filled > 0 { PollFlags::OUT } else { PollFlags::empty() };
            polled.push(PollFd::new(stream, PollFlags::IN | writes));
            polled.extend(outbound.has_room().then(|| PollFd::new(tap, PollFlags::IN)));
        }
        let _ = poll(&mut polled, None);
        let is_called = !polled[0].revents().is_empty();
        if let Some(stream) = is_called.then(|| accept_from_host(listener)).flatten() {
            connection =
                Some(Connection { stream, inbound: Buffer::new(), outbound: Buffer::new() });
        }
        connection.take_if(|connection| connection.exchange(tap).is_err());
    }
}

impl Connection {
    fn exchange(&mut self, tap: &OwnedFd) -> Result<(), Errno> {
        let Self { stream, inbound, outbound } = self;
        match read(&*stream, &mut inbound.bytes[inbound.filled..]) {
            Ok(0) => return Err(Errno::PIPE),
            Err(Errno::AGAIN) => {}
            count => inbound.filled += count?,
        }
        let mut rest = &inbound.bytes[..inbound.filled];
        while let Some((length, after)) = rest.split_first_chunk() {
            let length = u32::from_le_bytes(*length) as usize;
            let Some((frame, after)) = after.split_at_checked(length) else { break };
            // A frame that the kernel refuses is lost, as on any network.
            let _ = write(tap, frame);
            rest = after;
        }
        inbound.consume(inbound.filled - rest.len());

        while outbound.has_room() {
            let (header, room) = outbound.bytes[outbound.filled..].split_at_mut(LENGTH_BYTES);
            let Ok(length) = read(tap, &mut room[..MAX_FRAME_BYTES]) else { break };
            header.copy_from_slice(&(length as u32).to_le_bytes());
            outbound.filled += LENGTH_BYTES + length;
        }
        if outbound.filled > 0 {
            match write(&*stream, &outbound.bytes[..outbound.filled]) {
                Err(Errno::AGAIN) => {}
                count => outbound.consume(count?),
            }
        }
        Ok(())
    }
}

impl Buffer {
    fn new() -> Self {
        Self { bytes: vec![0; BUFFER_BYTES], filled: 0 }
    }

    fn has_room(&self) -> bool {
        self.filled + LENGTH_BYTES + MAX_FRAME_BYTES <= BUFFER_BYTES
    }

    fn consume(&mut self, count: usize) {
        self.bytes.copy_within(count..self.filled, 0);
        self.filled -= count;
    }
}
