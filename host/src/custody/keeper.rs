//! The controller's side of the keeper's process.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::unix::AsyncFd;
use warmfork_keeper::{Assembly, Batch, Greeting, VERSION, pieces};
use warmfork_vmm::jail::{AsyncChannel, raise_descriptor_limit, sealed_program};

use crate::controller::Core;

const PROGRAM: &[u8] = include_bytes!(env!("WARMFORK_KEEPER_PATH"));

pub(super) struct Keeper {
    pub pid: u32,
    channel: AsyncChannel,
    pidfd: AsyncFd<OwnedFd>,
    /// If we started it, and so must reap it.
    child: Option<Child>,
    patience: Duration,
}

impl Keeper {
    /// The data folder's keeper with all that it holds, or else a new one.
    pub async fn reach(core: &Core) -> io::Result<(Self, Batch)> {
        let (folder, patience) = (&super::folder(core), core.config.limit(30));
        let wait = core.config.keep_time.unwrap_or_default();
        raise_descriptor_limit();
        let directory = File::open(folder)?;
        // This path is short enough for a socket address, however long the folder's is.
        let path = format!("/proc/self/fd/{}/socket", directory.as_raw_fd());
        let address = SocketAddrUnix::new(&path)?;
        let reach = async {
            let found = async { Self::greet(connect(&address)?, None, wait, patience).await };
            match found.await {
                Err(error) if is_absence(&error) => {}
                found => return found,
            }
            let _ = fs::remove_file(&path);
            let listener = socket(SocketFlags::empty())?;
            net::bind(&listener, &address).and_then(|()| net::listen(&listener, 8))?;
            // First, so that a keeper always has a controller whose end it will see.
            let channel = connect(&address)?;
            let child = spawn(folder, listener)?;
            core.shelter.iter().try_for_each(|shelter| shelter.take_in(child.id()))?;
            Self::greet(channel, Some(child), wait, patience).await
        };
        tokio::time::timeout(patience, reach).await?
    }

    async fn greet(
        channel: AsyncChannel,
        child: Option<Child>,
        wait: Duration,
        patience: Duration,
    ) -> io::Result<(Self, Batch)> {
        let (Greeting { version, pid }, mut files) =
            channel.receive().await?.ok_or(ErrorKind::UnexpectedEof)?;
        if version != VERSION {
            return Err(io::Error::other(format!("it is of a later release, and has pid {pid}")));
        }
        let pidfd = files.pop().ok_or(ErrorKind::InvalidData)?;
        // SAFETY: an `OwnedFd` owns its descriptor, and never replaces it.
        let pidfd = unsafe { AsyncFd::register(pidfd) }?;
        let (mut assembly, mut held) = (Assembly::default(), Batch::new());
        while !assembly.add(channel.receive().await?.ok_or(ErrorKind::UnexpectedEof)?, &mut held) {}
        channel.send(&wait, &[]).await?;
        Ok((Self { pid, channel, pidfd, child, patience }, held))
    }

    /// It has the changes once they are in its socket, even if this process is then killed.
    pub async fn tell(&self, changes: &Batch, is_whole: bool) -> io::Result<()> {
        for (piece, files) in pieces(changes, is_whole) {
            tokio::time::timeout(self.patience, self.channel.send(&piece, &files)).await??;
        }
        Ok(())
    }

    pub async fn ended(&self) {
        let _ = self.pidfd.readable().await;
    }

    pub async fn end(mut self) {
        let _ = pidfd_send_signal(self.pidfd.get_ref(), Signal::KILL);
        self.ended().await;
        self.child.as_mut().map(Child::wait);
    }
}

/// It may also end just as it is reached.
fn is_absence(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, NotFound, UnexpectedEof};
    matches!(error.kind(), NotFound | ConnectionRefused | UnexpectedEof | BrokenPipe)
}

fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

fn connect(address: &SocketAddrUnix) -> io::Result<AsyncChannel> {
    let socket = socket(SocketFlags::NONBLOCK)?;
    net::connect(&socket, address)?;
    AsyncChannel::new(socket.into())
}

fn spawn(folder: &Path, listener: OwnedFd) -> io::Result<Child> {
    let program = sealed_program("warmfork-keeper", PROGRAM)?;
    Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
        .arg0("warmfork-keeper")
        .env_clear()
        .current_dir(folder)
        .stdin(listener)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
}
