//! A folder that a jailed Firecracker can write to.
//!
//! A monitor that was taken over could plant links there, so none is ever followed.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, FileTypeExt, PermissionsExt};
use std::path::PathBuf;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, mknodat, openat, unlinkat};
use tokio::net::{UnixListener, UnixStream};
use warmfork_layers::{BLOCK_BYTES, Runs, sparse};

/// The folder itself keeps everyone but the jail's uid and ours out.
const SHARED_WITH_JAIL: u32 = 0o666;

pub(super) struct Folder {
    directory: File,
    /// Ours to remove, until a launcher has it.
    owned_path: Option<PathBuf>,
}

impl Folder {
    pub fn create(path: PathBuf) -> io::Result<Self> {
        DirBuilder::new().mode(0o700).create(&path)?;
        let directory = File::open(&path).inspect_err(|_| drop(fs::remove_dir(&path)))?;
        Ok(Self { directory, owned_path: Some(path) })
    }

    /// One that is not ours to remove.
    pub fn borrow(directory: File) -> Self {
        Self { directory, owned_path: None }
    }

    pub fn leave_to_launcher(&mut self) {
        self.owned_path = None;
    }

    pub fn create_file(&self, name: &str) -> io::Result<File> {
        let file = self.open(name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
        file.set_permissions(Permissions::from_mode(SHARED_WITH_JAIL))?;
        Ok(file)
    }

    /// Makes a named pipe, and returns its reading and writing ends.
    pub fn make_pipe(&self, name: &str) -> io::Result<(OwnedFd, OwnedFd)> {
        mknodat(&self.directory, name, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
        let reader = self.open(name, OFlags::RDONLY)?;
        reader.set_permissions(Permissions::from_mode(SHARED_WITH_JAIL))?;
        Ok((reader.into(), self.open(name, OFlags::WRONLY)?.into()))
    }

    /// Opens a file that the monitor wrote.
    pub fn read_file(&self, name: &str) -> io::Result<File> {
        let file = self.open(name, OFlags::RDONLY)?;
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    pub fn remove_file(&self, name: &str) -> io::Result<()> {
        Ok(unlinkat(&self.directory, name, AtFlags::empty())?)
    }

    /// Whether the holes of a file here tell exactly which of its pages were written.
    pub fn keeps_exact_holes(&self) -> bool {
        let probe = || {
            let file = self.open(".", OFlags::RDWR | OFlags::TMPFILE)?;
            file.set_len(4 << 20)?;
            file.write_all_at(&[0; BLOCK_BYTES as usize], BLOCK_BYTES)?;
            file.sync_all().and_then(|()| sparse::extents(&file))
        };
        probe().is_ok_and(|extents| extents == Runs::of_blocks([1]))
    }

    /// Call this before the jail is launched.
    pub fn listen(&self, name: &str) -> io::Result<UnixListener> {
        let path = format!("/proc/self/fd/{}/{name}", self.directory.as_raw_fd());
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(path, Permissions::from_mode(SHARED_WITH_JAIL)).map(|()| listener)
    }

    pub async fn connect(&self, name: &str) -> io::Result<UnixStream> {
        let socket = self.open(name, OFlags::PATH)?;
        if !socket.metadata()?.file_type().is_socket() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        // This path is also short enough for a socket address, however long the folder's is.
        UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
    }

    fn open(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(openat(&self.directory, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }
}

impl AsFd for Folder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = self.owned_path.as_ref().map(fs::remove_dir_all);
    }
}
