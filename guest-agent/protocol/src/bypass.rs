//! A socket that carries one upload past the link and the agent, straight to its task.
//!
//! Only a guest on the host's own kernel can be handed one. Its descriptor rides on the link's
//! connection, no later than the order that names it.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::MAX_PIECE_BYTES;

const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// The guest's end.
#[derive(Debug)]
pub struct Bypass {
    /// Its inode, which both sides can see: one that is lost cannot be taken for the next.
    pub id: u64,
    pub socket: UnixStream,
}

impl Bypass {
    /// Also gives the host's end, which does not block and can be sent nothing.
    pub fn pair() -> io::Result<(Self, UnixStream)> {
        let (near, far) = UnixStream::pair()?;
        near.set_nonblocking(true)?;
        near.shutdown(Shutdown::Read)?;
        net::sockopt::set_socket_send_buffer_size(&near, MAX_PIECE_BYTES)?;
        Ok((Self::new(far.into())?, near))
    }

    fn new(socket: OwnedFd) -> io::Result<Self> {
        Ok(Self { id: rustix::fs::fstat(&socket)?.st_ino, socket: socket.into() })
    }

    /// Sends it with one byte of the link's.
    pub fn send(&self, connection: impl AsFd, byte: u8) -> io::Result<()> {
        let (mut space, files) = ([MaybeUninit::uninit(); ANCILLARY_BYTES], [self.socket.as_fd()]);
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(connection, &[IoSlice::new(&[byte])], &mut ancillary, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Reads the link's bytes. Linux ends a read with the byte that bears a descriptor.
    pub fn receive(connection: impl AsFd, buffer: &mut [u8]) -> io::Result<(usize, Option<Self>)> {
        let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(buffer)];
        let received = net::recvmsg(connection, parts, &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
        let socket = ancillary.drain().find_map(|part| match part {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Ok((received.bytes, socket.and_then(|socket| Self::new(socket).ok())))
    }
}
