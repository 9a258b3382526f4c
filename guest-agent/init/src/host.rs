//! The agent's end of the link to the host, over vsock or a Unix socket.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::{io, mem};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};
use warmfork_protocol::{
    Bypass, Call, CallId, Channel, Incoming, Link, MAX_CALL_BYTES, Reply, Request, Response,
    VSOCK_PORT,
};

const LARGE_READ_BYTES: usize = 256 << 10;
const ADDRESS_BYTES: libc::socklen_t = size_of::<libc::sockaddr_vm>() as _;

/// Who is waiting for a reply. A fork inherits running calls, but not their callers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Caller {
    session: Option<u64>,
    id: CallId,
}

impl Caller {
    /// For work whose reply is dropped.
    pub const NOBODY: Self = Self { session: None, id: 0 };
}

enum Listener {
    Vsock(OwnedFd),
    /// The host sends each connection through it.
    Channel(Channel),
}

pub struct Host {
    listener: Option<Listener>,
    connection: Option<OwnedFd>,
    link: Link<Response, Call>,
    buffer: Box<[u8]>,
    /// Those whose orders are yet to come.
    bypasses: Vec<Bypass>,
}

impl Host {
    pub fn listen() -> io::Result<Self> {
        listen_on_vsock(VSOCK_PORT).map(Listener::Vsock).map(Self::new)
    }

    pub fn behind(channel: Channel) -> Self {
        Self::new(Listener::Channel(channel))
    }

    fn new(listener: Listener) -> Self {
        let buffer = vec![0; 64 << 10].into_boxed_slice();
        let link = Link::new(MAX_CALL_BYTES);
        Self { listener: Some(listener), connection: None, link, buffer, bypasses: Vec::new() }
    }

    pub fn is_gone(&self) -> bool {
        self.listener.is_none() && self.connection.is_none()
    }

    pub fn listener(&self) -> Option<BorrowedFd<'_>> {
        self.listener.as_ref().map(|listener| match listener {
            Listener::Vsock(socket) => socket.as_fd(),
            Listener::Channel(channel) => channel.as_fd(),
        })
    }

    pub fn connection(&self) -> Option<BorrowedFd<'_>> {
        self.connection.as_ref().map(AsFd::as_fd)
    }

    pub fn has_output(&self) -> bool {
        !self.link.output().is_empty()
    }

    /// Takes a new connection from the host in place of the current one.
    pub fn accept(&mut self) {
        let connection = match &self.listener {
            Some(Listener::Vsock(socket)) => accept_from_host(socket),
            Some(Listener::Channel(channel)) => match channel.receive::<u8>() {
                Ok(Some((_, mut files))) => files.pop(),
                Ok(None) => self.listener.take().and(None),
                Err(_) => None,
            },
            None => None,
        };
        if connection.is_some() {
            self.disconnect();
            self.connection = connection;
        }
    }

    /// The calls that have arrived whole.
    pub fn receive(&mut self) -> Vec<(Caller, Request)> {
        let mut calls = Vec::new();
        let Some(connection) = &self.connection else { return calls };
        match Bypass::receive(connection, &mut self.buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok((0, _)) | Err(_) => self.disconnect(),
            Ok((length, bypass)) => {
                self.bypasses.extend(bypass);
                self.link.feed(&self.buffer[..length]);
                if length == self.buffer.len() && length < LARGE_READ_BYTES {
                    self.buffer = vec![0; LARGE_READ_BYTES].into_boxed_slice();
                }
            }
        }
        loop {
            match self.link.receive() {
                Ok(None) => return calls,
                Ok(Some(Incoming::Greeting { session })) => self.link.greet(session),
                Ok(Some(Incoming::Message(Call { id, request }))) => {
                    calls.push((Caller { session: self.link.session(), id }, request));
                }
                Err(error) => {
                    eprintln!("warmfork-agent: {error}");
                    self.disconnect();
                }
            }
        }
    }

    pub fn take_bypass(&mut self, id: u64) -> io::Result<UnixStream> {
        let found = self.bypasses.extract_if(.., |bypass| bypass.id == id).next();
        found.map(|bypass| bypass.socket).ok_or_else(|| Errno::MFILE.into())
    }

    pub fn session(&self) -> Option<u64> {
        self.link.session()
    }

    pub fn is_waiting(&self, caller: Caller) -> bool {
        caller.session == self.link.session()
    }

    pub fn reply(&mut self, caller: Caller, reply: Reply) {
        if self.is_waiting(caller) {
            self.link.send(&Response { id: caller.id, reply });
        }
    }

    pub fn flush(&mut self) {
        while let Some(connection) = self.connection.as_ref().filter(|_| self.has_output()) {
            match net::send(connection, self.link.output(), SendFlags::NOSIGNAL) {
                Ok(count) => self.link.mark_written(count),
                Err(Errno::AGAIN) => return,
                Err(_) => self.disconnect(),
            }
        }
    }

    fn disconnect(&mut self) {
        self.connection = None;
        self.link.disconnect();
    }
}

pub fn listen_on_vsock(port: u32) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let listener = net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, flags, None)?;
    let address = address(libc::VMADDR_CID_ANY, port);
    // SAFETY: the address is a whole `sockaddr_vm` that outlives the call.
    if unsafe { libc::bind(listener.as_raw_fd(), (&raw const address).cast(), ADDRESS_BYTES) } != 0
    {
        return Err(io::Error::last_os_error());
    }
    net::listen(&listener, 8)?;
    Ok(listener)
}

pub fn accept_from_host(listener: &OwnedFd) -> Option<OwnedFd> {
    let (mut peer, mut length) = (address(0, 0), ADDRESS_BYTES);
    let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: `peer` has room for `length` bytes.
    let accepted =
        unsafe { libc::accept4(listener.as_raw_fd(), (&raw mut peer).cast(), &mut length, flags) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    let connection = (accepted >= 0).then(|| unsafe { OwnedFd::from_raw_fd(accepted) });
    connection.filter(|_| peer.svm_cid == libc::VMADDR_CID_HOST)
}

/// The reply for what the kernel, or the state of things, would not have.
pub fn refusal(error: &io::Error) -> Reply {
    Reply::Refused(error.raw_os_error().unwrap_or(libc::EINVAL), error.to_string())
}

fn address(cid: u32, port: u32) -> libc::sockaddr_vm {
    // SAFETY: `sockaddr_vm` is plain data, whose reserved fields must be zero.
    let mut address: libc::sockaddr_vm = unsafe { mem::zeroed() };
    (address.svm_family, address.svm_cid, address.svm_port) = (libc::AF_VSOCK as _, cid, port);
    address
}
