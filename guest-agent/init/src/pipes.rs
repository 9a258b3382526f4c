//! The agent's end of the host's pipes: each is a socket to a file task's process, or to a port.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitStatus;

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType};
use rustix::process::Pid;
use warmfork_protocol::{MAX_PIECE_BYTES, PipeId, PipeOrder, Reply, Setting};

use crate::environment::Environment;
use crate::feed::Feed;
use crate::files;
use crate::host::{Caller, Host, refusal};
use crate::process::Process;
use crate::workload::Workload;

#[derive(Default)]
pub struct Pipes {
    session: Option<u64>,
    open: HashMap<PipeId, Pipe>,
    /// They outlast their pipes, until they notice.
    workers: Vec<Process>,
}

struct Pipe {
    socket: OwnedFd,
    far_end: FarEnd,
    feed: Feed,
    reader: Option<Caller>,
    is_drained: bool,
}

enum FarEnd {
    Connecting(Caller, SocketAddr),
    Working(Pid),
    /// What a read gets once the socket is drained.
    Settled(Reply),
}

impl Pipes {
    /// A child's host knows nothing of the pipes of its source.
    pub fn follow_session(&mut self, host: &Host) {
        if std::mem::replace(&mut self.session, host.session()) != self.session {
            self.open.clear();
        }
    }

    pub fn obey(
        &mut self,
        caller: Caller,
        id: PipeId,
        order: PipeOrder,
        (environment, workload, host): (&Environment, &mut Workload, &mut Host),
    ) {
        let mut start = |task, user, bypass| {
            let surroundings = environment.surroundings(&Setting { user, ..Setting::default() })?;
            files::start(&task, bypass, &surroundings, workload)
        };
        let obeyed = match (order, self.open.get_mut(&id)) {
            (PipeOrder::OpenFiles { task, user }, _) => {
                start(task, user, None).map(|started| self.adopt(id, started))
            }
            (PipeOrder::OpenBypassed { task, user, bypass }, _) => host
                .take_bypass(bypass)
                .and_then(|bypass| start(task, user, Some(bypass)))
                .map(|started| self.adopt(id, started)),
            (PipeOrder::OpenPort(port), _) => {
                match Pipe::to(caller, (Ipv4Addr::LOCALHOST, port).into()) {
                    Ok(pipe) => return drop(self.open.insert(id, pipe)),
                    Err(error) => Err(error),
                }
            }
            (PipeOrder::Close, _) => {
                self.open.remove(&id);
                Ok(())
            }
            (_, None) => Err(Errno::PIPE.into()),
            (PipeOrder::Write(bytes), Some(pipe)) => return pipe.feed.push(caller, bytes),
            (PipeOrder::Read, Some(pipe)) => return pipe.reader = Some(caller),
            (PipeOrder::Finish, Some(pipe)) => {
                net::shutdown(&pipe.socket, Shutdown::Write).map_err(Into::into)
            }
        };
        host.reply(caller, obeyed.map_or_else(|error| refusal(&error), |()| Reply::Done));
    }

    fn adopt(&mut self, id: PipeId, (worker, socket): (Process, OwnedFd)) {
        self.open.insert(id, Pipe::new(socket, FarEnd::Working(worker.pid)));
        self.workers.push(worker);
    }

    pub fn descriptors(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.open.values().filter_map(|pipe| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, pipe.reader.is_some() && !pipe.is_drained);
            let is_connecting = matches!(pipe.far_end, FarEnd::Connecting(..));
            flags.set(PollFlags::OUT, is_connecting || !pipe.feed.is_empty());
            (!flags.is_empty()).then(|| (pipe.socket.as_fd(), flags))
        })
    }

    pub fn advance(&mut self, host: &mut Host) {
        self.open.retain(|_, pipe| pipe.advance(host));
    }

    pub fn reaped(&mut self, pid: Pid, status: ExitStatus, workload: &mut Workload) {
        let Some(index) = self.workers.iter().position(|worker| worker.pid == pid) else { return };
        let mut worker = self.workers.swap_remove(index);
        let is_its = |pipe: &&mut Pipe| matches!(pipe.far_end, FarEnd::Working(its) if its == pid);
        if let Some(pipe) = self.open.values_mut().find(is_its) {
            pipe.far_end = FarEnd::Settled(files::verdict(&mut worker, status));
        }
        workload.retire(worker.job);
    }
}

impl Pipe {
    fn new(socket: OwnedFd, far_end: FarEnd) -> Self {
        Self { socket, far_end, feed: Feed::default(), reader: None, is_drained: false }
    }

    fn to(caller: Caller, address: SocketAddr) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
        net::sockopt::set_tcp_nodelay(&socket, true)?;
        Ok(Self::new(socket, FarEnd::Connecting(caller, address)))
    }

    /// Returns whether it is still of use.
    fn advance(&mut self, host: &mut Host) -> bool {
        while let FarEnd::Connecting(caller, address) = self.far_end {
            match net::connect(&self.socket, &address) {
                Ok(()) | Err(Errno::ISCONN) => {
                    host.reply(caller, Reply::Done);
                    self.far_end = FarEnd::Settled(Reply::Bytes(Vec::new()));
                }
                Err(Errno::INPROGRESS | Errno::ALREADY) => return true,
                Err(error) => {
                    // A server that asked for `localhost` may have got only the other one.
                    let other = SocketAddr::new(IpAddr::V6(Ipv6Addr::LOCALHOST), address.port());
                    match Self::to(caller, other) {
                        Ok(pipe) if other != address => *self = pipe,
                        _ => {
                            host.reply(caller, refusal(&error.into()));
                            return false;
                        }
                    }
                }
            }
        }
        self.feed.advance(self.socket.as_fd(), host);
        if let Some(reader) = self.reader
            && let Some(reply) = self.read()
        {
            host.reply(reader, reply);
            self.reader = None;
        }
        true
    }

    fn read(&mut self) -> Option<Reply> {
        if !self.is_drained {
            let waiting = rustix::io::ioctl_fionread(&self.socket).unwrap_or(0) as usize;
            let mut bytes = Vec::with_capacity(waiting.clamp(1, MAX_PIECE_BYTES));
            match rustix::io::read(&self.socket, spare_capacity(&mut bytes)) {
                Ok(1..) => return Some(Reply::Bytes(bytes)),
                Err(Errno::AGAIN) => return None,
                Ok(0) | Err(_) => self.is_drained = true,
            }
        }
        if let FarEnd::Settled(reply) = &self.far_end { Some(reply.clone()) } else { None }
    }
}
