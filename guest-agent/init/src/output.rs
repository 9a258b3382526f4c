//! Reading a process's output, and passing it to the host within a call's limit.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use warmfork_protocol::{Ending, Finished, MAX_CHUNK_BYTES, Reply, Stream};

use crate::host::{Caller, Host};

/// The reading ends of a process's standard output and error, until each reaches its end.
pub struct OutputPipes(Vec<(Stream, OwnedFd)>);

impl OutputPipes {
    /// The pipes, and their writing ends.
    pub fn new() -> io::Result<(Self, [OwnedFd; 2])> {
        let (stdout, stdout_writer) = pipe_with(PipeFlags::CLOEXEC)?;
        let (stderr, stderr_writer) = pipe_with(PipeFlags::CLOEXEC)?;
        fcntl_setfl(&stdout, OFlags::NONBLOCK)?;
        fcntl_setfl(&stderr, OFlags::NONBLOCK)?;
        let readers = vec![(Stream::Stdout, stdout), (Stream::Stderr, stderr)];
        Ok((Self(readers), [stdout_writer, stderr_writer]))
    }

    /// A terminal's master, which does not block.
    pub fn of_terminal(master: OwnedFd) -> Self {
        Self(vec![(Stream::Stdout, master)])
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(|(_, pipe)| pipe.as_fd())
    }

    pub fn is_open(&self) -> bool {
        !self.0.is_empty()
    }

    /// Reads what the pipes hold now, and no more: a writer may never stop.
    pub fn drain(&mut self, mut sink: impl FnMut(Stream, &[u8])) {
        self.0.retain(|(stream, pipe)| {
            let waiting = rustix::io::ioctl_fionread(pipe).unwrap_or(0) as usize;
            let mut bytes = Vec::with_capacity(waiting.max(1));
            match rustix::io::read(pipe, spare_capacity(&mut bytes)) {
                Ok(0) => false,
                Ok(_) => {
                    sink(*stream, &bytes);
                    true
                }
                Err(error) => error == Errno::AGAIN,
            }
        });
    }
}

/// One call's output.
pub struct Capture {
    pub caller: Caller,
    pub is_value_json: bool,
    room: [usize; 4],
    truncated: Vec<Stream>,
}

impl Capture {
    pub fn new(caller: Caller, limit: u32) -> Self {
        Self { caller, is_value_json: false, room: [limit as usize; 4], truncated: Vec::new() }
    }

    pub fn forward(&mut self, host: &mut Host, stream: Stream, bytes: &[u8]) {
        let room = &mut self.room[stream as usize];
        let kept = &bytes[..bytes.len().min(*room)];
        *room -= kept.len();
        if kept.len() < bytes.len() && !self.truncated.contains(&stream) {
            self.truncated.push(stream);
        }
        for chunk in kept.chunks(MAX_CHUNK_BYTES) {
            host.reply(self.caller, Reply::Output(stream, chunk.to_vec()));
        }
    }

    pub fn finish(self, host: &mut Host, ending: Ending, cpu_time: Duration, restarted: bool) {
        let finished = Finished {
            ending,
            cpu_time,
            truncated: self.truncated,
            interpreter_restarted: restarted,
            is_value_json: self.is_value_json,
        };
        host.reply(self.caller, Reply::Finished(finished));
    }
}
