//! The process that carries one device's requests to the host, across any number of snapshots.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use warmfork_protocol::{BlockRequest, MAX_TRANSFER_BYTES, Tally};

use super::nbd;
use crate::host::accept_from_host;

const PR_SET_IO_FLUSHER: libc::c_int = 57;

struct Pump<'a> {
    kernel: UnixStream,
    listener: &'a OwnedFd,
    tally: Tally,
    /// With its handle. Any bytes that it writes are in `data`.
    unanswered: Option<(BlockRequest, [u8; 8])>,
    data: Vec<u8>,
}

/// Why a connection has ended.
enum End {
    Host,
    Kernel(io::Error),
}

pub fn run(
    device: File,
    kernel: UnixStream,
    listener: &OwnedFd,
    token: u64,
) -> io::Result<Infallible> {
    let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
    // SAFETY: this only sets a flag, without which it could wait for memory that only it can free.
    unsafe { libc::prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0) };
    std::thread::Builder::new().stack_size(64 << 10).spawn(move || nbd::run(&device))?;
    let (tally, data) = (Tally { token, ..Tally::default() }, vec![1; MAX_TRANSFER_BYTES as usize]);
    let mut pump = Pump { kernel, listener, tally, unanswered: None, data };
    loop {
        let _ = poll(&mut [PollFd::new(listener, PollFlags::IN)], None);
        if let Some(Err(End::Kernel(error))) = accept_from_host(listener).map(|it| pump.serve(&it))
        {
            return Err(error);
        }
    }
}

impl Pump<'_> {
    fn serve(&mut self, host: &OwnedFd) -> Result<Infallible, End> {
        self.receive(host, &mut [0])?;
        self.send(host, &self.tally.encode())?;
        loop {
            let (request, handle) = match self.unanswered {
                Some(unanswered) => unanswered,
                None => {
                    self.wait(self.kernel.as_fd(), PollFlags::IN)?;
                    self.take_request().map_err(End::Kernel)?
                }
            };
            self.send(host, &request.encode())?;
            if request.kind == BlockRequest::WRITE {
                self.send(host, &self.data[..request.length as usize])?;
            }
            let mut errno = [0; 4];
            self.receive(host, &mut errno)?;
            let errno = u32::from_le_bytes(errno);
            let has_data = request.kind == BlockRequest::READ && errno == 0;
            let mut data = std::mem::take(&mut self.data);
            let read = &mut data[..if has_data { request.length as usize } else { 0 }];
            let answered = self.receive(host, read).and_then(|()| {
                nbd::reply(&mut self.kernel, handle, errno, read).map_err(End::Kernel)
            });
            self.data = data;
            answered?;
            (self.unanswered, self.tally.answered) = (None, self.tally.sent);
        }
    }

    fn take_request(&mut self) -> io::Result<(BlockRequest, [u8; 8])> {
        let (request, handle) = nbd::receive(&mut self.kernel)?;
        if request.kind != BlockRequest::TRIM && request.length > MAX_TRANSFER_BYTES {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        if request.kind == BlockRequest::WRITE {
            self.kernel.read_exact(&mut self.data[..request.length as usize])?;
        }
        self.tally.sent +=
            u64::from([BlockRequest::WRITE, BlockRequest::TRIM].contains(&request.kind));
        Ok(*self.unanswered.insert((BlockRequest { changes: self.tally.sent, ..request }, handle)))
    }

    fn send(&self, host: &OwnedFd, mut bytes: &[u8]) -> Result<(), End> {
        while !bytes.is_empty() {
            match rustix::io::write(host, bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(Errno::AGAIN) => self.wait(host.as_fd(), PollFlags::OUT)?,
                Err(_) => return Err(End::Host),
            }
        }
        Ok(())
    }

    fn receive(&self, host: &OwnedFd, mut room: &mut [u8]) -> Result<(), End> {
        while !room.is_empty() {
            match rustix::io::read(host, &mut *room) {
                Ok(count @ 1..) => room = &mut room[count..],
                Err(Errno::AGAIN) => self.wait(host.as_fd(), PollFlags::IN)?,
                Ok(0) | Err(_) => return Err(End::Host),
            }
        }
        Ok(())
    }

    /// A new connection ends the old one.
    fn wait(&self, descriptor: BorrowedFd<'_>, flags: PollFlags) -> Result<(), End> {
        let mut polled =
            [PollFd::new(self.listener, PollFlags::IN), PollFd::new(&descriptor, flags)];
        while poll(&mut polled, None).is_err() {}
        if polled[0].revents().is_empty() { Ok(()) } else { Err(End::Host) }
    }
}
