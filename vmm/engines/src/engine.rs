//! The contract that both engines keep.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use warmfork_control::launcher::MAX_STATE_BYTES;
use warmfork_layers::{Runs, Stack, sparse};

use crate::jail::{Jail, JailSpec};
use crate::{Error, Habits, KeptVm, Memory, Pager, Parcel, Throttle};

/// A way to run microVMs. Each VM is one jailed process, which ends when its [`Vm`] is dropped.
/// A call that fails has left no process, file or cgroup. Callers bound the time of every call.
#[async_trait]
pub trait Engine: Send + Sync {
    /// The version that a capture of this engine's is tied to.
    fn version(&self) -> String;

    /// Why this engine cannot restore a capture of `version`, if it cannot.
    fn check_version(&self, version: &str) -> Result<(), String>;

    /// Starts a guest, and returns as soon as it runs.
    async fn boot(&self, jail: JailSpec, boot: Boot) -> Result<Box<dyn Vm>, Error>;

    /// Begins to restore a captured guest. Plain memory is mapped privately, so clean pages are
    /// shared, and its disk is a new overlay. Neither costs more for a larger guest.
    async fn prepare(&self, jail: JailSpec, restore: Restore) -> Result<Box<dyn Prepared>, Error>;
}

/// A jailed monitor whose guest has run no instruction, and whose clocks stand still.
#[async_trait]
pub trait Prepared: Send {
    fn jail(&mut self) -> &mut Jail;

    async fn start(self: Box<Self>) -> Result<Box<dyn Vm>, Error>;
}

/// A capture is [`Vm::precopy`], [`Vm::save`], [`Vm::export`] and [`Vm::commit`], in that order.
/// It holds what has changed since the last that was committed, so one may be given up after any
/// step. The guest runs on, whatever fails. Captures of one VM must not overlap, and each step must
/// be awaited to its end.
#[async_trait]
pub trait Vm: Send + Sync {
    fn jail(&self) -> &Jail;

    /// What supplies its pages, if they are not mapped.
    fn pager(&self) -> Option<&Pager>;

    /// Call this after its renewal, and after each call. An engine may then learn which pages its
    /// siblings will touch, or give some of its own back.
    async fn note_progress(&self) {}

    /// When it was restored, if its start then took a step of its own.
    fn restored_at(&self) -> Option<std::time::Instant> {
        None
    }

    /// Describes it for an [`crate::Adoption`]. While `files` are held anywhere, it outlives this
    /// process. Describe it again between [`Self::precopy`] and [`Self::save`], and store that
    /// capture as its base before [`Self::commit`].
    fn keep(&self, files: &mut Parcel) -> io::Result<KeptVm>;

    /// Opens a stream to a vsock port on which the guest listens.
    async fn connect(&self, port: u32) -> Result<UnixStream, Error>;

    /// Succeeds if the monitor answers, whatever state its guest is in. Not during a capture.
    async fn check_monitor(&self) -> Result<(), Error>;

    /// Replaces all its limits. No capture holds them, so a VM that is restored has none.
    /// After an error some may be in force and others not. [`Error::Unavailable`] says that this
    /// host cannot limit the CPU, and then nothing has changed.
    async fn throttle(&self, throttle: Throttle) -> Result<(), Error>;

    /// Copies what can be copied while the guest runs, and says what that was. `None` from an
    /// engine that can copy nothing then.
    async fn precopy(&self, targets: &Targets) -> Result<Option<Runs>, Error>;

    /// Keeps memory, disk and devices from one instant, and says how long the guest stood still.
    /// Every stream from [`Self::connect`] is dead afterwards, though it may not be closed.
    async fn save(&self) -> Result<Duration, Error>;

    /// Writes the rest of that instant.
    async fn export(&self, targets: &Targets) -> Result<Changed, Error>;

    /// Lets go of what was kept. `disk` is what the disk held at that instant.
    async fn commit(&self, disk: Stack) -> Result<(), Error>;
}

#[derive(Debug)]
pub struct Boot {
    /// An ELF kernel.
    pub kernel: PathBuf,
    pub initramfs: Vec<u8>,
    pub kernel_args: String,
    pub vcpus: u8,
    pub memory_mib: u32,
    /// All that the guest may see of the CPU, if that is less than the host has.
    pub cpu_features: Option<Vec<u32>>,
    pub disk: Stack,
}

#[derive(Clone)]
pub struct Restore {
    pub state: Arc<File>,
    pub memory: Arc<Memory>,
    pub disk: Stack,
    /// The encoded [`Runs`] of memory to supply first, where it is not mapped.
    pub working_set: Option<Arc<File>>,
    /// How long a server of its pages may take to answer.
    pub patience: Duration,
    pub habits: Option<Arc<Habits>>,
    pub need: Need,
}

/// When a restored guest is wanted.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Need {
    /// A request waits for it.
    Now,
    /// By the next request.
    Next,
    /// After that one.
    Later,
}

/// The files that a capture is written to, which no monitor ever holds. The state's is empty, and
/// the others are holes as long as the memory and the disk.
#[derive(Debug, Clone)]
pub struct Targets {
    pub state: Arc<File>,
    pub memory: Arc<File>,
    pub disk: Arc<File>,
}

impl Targets {
    pub(crate) fn copy_state(&self, saved: &File) -> io::Result<()> {
        self.state.write_all_at(&sparse::read_whole(saved, MAX_STATE_BYTES)?, 0)
    }
}

/// What was written to [`Targets`], each byte at its own offset.
#[derive(Debug)]
pub struct Changed {
    pub memory: Runs,
    pub disk: Runs,
}

/// Runs file work off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Reads the line with which either monitor says that the guest accepted a stream.
pub(crate) async fn await_acceptance(mut stream: UnixStream) -> io::Result<UnixStream> {
    // The agent speaks only after the host, so nothing follows the line.
    let (mut line, mut length) = ([0; 32], 0);
    while !line[..length].ends_with(b"\n") {
        match stream.read(&mut line[length..]).await? {
            0 => return Err(io::ErrorKind::ConnectionRefused.into()),
            count => length += count,
        }
    }
    if line.starts_with(b"OK") { Ok(stream) } else { Err(io::ErrorKind::InvalidData.into()) }
}
