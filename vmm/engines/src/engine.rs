//! The contract that both engines keep.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use warmfork_disk::CowDisk;

use crate::error::{During, Error};
use crate::jail::{Jail, JailSpec};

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

    /// Resumes a captured guest. Its memory is a private mapping of the file, so clean pages are
    /// shared, and its disk is a new overlay. Neither costs more for a larger guest.
    async fn restore(&self, jail: JailSpec, restore: Restore) -> Result<Box<dyn Vm>, Error>;
}

#[async_trait]
pub trait Vm: Send + Sync {
    fn jail(&self) -> &Jail;

    /// Opens a stream to a vsock port on which the guest listens.
    async fn connect(&self, port: u32) -> Result<UnixStream, Error>;

    /// Succeeds if the monitor answers, whatever state its guest is in. Not during a capture.
    async fn check_monitor(&self) -> Result<(), Error>;

    /// Saves memory, disk and devices from one instant. The guest runs on, also after a failure.
    ///
    /// Every stream from [`Self::connect`] is dead afterwards, though it may not be closed.
    /// Captures of one VM must not overlap, and must be awaited to their end.
    async fn capture(&self) -> Result<Capture, Error>;
}

#[derive(Debug)]
pub struct Boot {
    /// An ELF kernel.
    pub kernel: PathBuf,
    pub initramfs: Vec<u8>,
    pub kernel_args: String,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk: Disk,
}

/// Files that a jail's uid must be allowed to read.
#[derive(Debug)]
pub struct Restore {
    pub state: PathBuf,
    pub memory: PathBuf,
    pub disk: Disk,
}

/// The read-only part of a guest's disk.
#[derive(Debug, Clone)]
pub struct Disk {
    pub image: PathBuf,
    /// Oldest first.
    pub layers: Vec<PathBuf>,
}

/// Unnamed files that the monitor may still be able to write: copy them before relying on them.
#[derive(Debug)]
pub struct Capture {
    pub state: File,
    pub memory: File,
    /// One layer with every block that differs from the image.
    pub disk: File,
    pub paused_for: Duration,
}

/// A running guest's disk: its overlay, its image and its layers, in that order.
#[derive(Debug)]
pub(crate) struct DiskFiles(pub Vec<File>);

impl DiskFiles {
    pub fn open(disk: &Disk, overlay: File) -> Result<Self, Error> {
        let sealed = [&disk.image].into_iter().chain(&disk.layers).map(File::open);
        let files = [Ok(overlay)].into_iter().chain(sealed).collect::<io::Result<_>>();
        files.map(Self).during("opening the disk")
    }

    /// Runs `work` on the disk, off the async threads. The guest must not be using it.
    pub async fn with_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(CowDisk) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let files = self.0.iter().map(File::try_clone).collect::<io::Result<Vec<_>>>()?;
        tokio::task::spawn_blocking(move || work(CowDisk::from_files(files)?)).await?
    }
}

/// Runs `save` between `pause` and `resume`, and resumes whether or not it fails.
pub(crate) async fn while_paused(
    pause: impl Future<Output = Result<(), Error>>,
    save: impl Future<Output = Result<[File; 3], Error>>,
    resume: impl Future<Output = Result<(), Error>>,
) -> Result<Capture, Error> {
    let started = Instant::now();
    pause.await?;
    let saved = save.await;
    resume.await?;
    let [state, memory, disk] = saved?;
    Ok(Capture { state, memory, disk, paused_for: started.elapsed() })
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
