//! How Firecracker hands over its userfaultfd: one message, with its memory's regions as JSON.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tokio::io::Interest;
use tokio::net::UnixListener;
use warmfork_control::servers::Region;

pub(super) async fn receive(listener: UnixListener) -> io::Result<(Vec<Region>, OwnedFd)> {
    let (stream, _) = listener.accept().await?;
    let read = || {
        let (mut bytes, mut space) =
            ([0; 4096], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let length = recvmsg(&stream, parts, &mut ancillary, RecvFlags::CMSG_CLOEXEC)?.bytes;
        let faults = ancillary.drain().find_map(|part| match part {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Ok((serde_json::from_slice(&bytes[..length])?, faults.ok_or(io::ErrorKind::InvalidData)?))
    };
    stream.async_io(Interest::READABLE, read).await
}
