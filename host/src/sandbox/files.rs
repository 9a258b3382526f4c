//! A sandbox's files.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::FileType;
use rustix::io::Errno;
use tokio::net::UnixStream;
use warmfork_protocol::{Bypass, FileTask, MAX_LISTED, MAX_PIECE_BYTES, PipeOrder};

use super::Sandbox;
use super::pipe::{self, Broken, Reader, Writer};
use crate::launch::check_text;
use crate::{Error, ErrorCode};

const PIECES_IN_FLIGHT: usize = 3;
/// Of the guest's patience: removing a large tree tells nothing until it is done.
const PATIENCES_PER_PIECE: u32 = 120;
const MAX_LISTING_BYTES: usize = 64 << 20;
const PERMISSION_BITS: u32 = 0o7777;

/// A sandbox's files, as one of its users sees them. A relative path starts in the snapshot's
/// working directory. Writes and moves make missing parents.
#[derive(Debug, Clone)]
pub struct Files {
    sandbox: Sandbox,
    user: Option<String>,
}

/// One entry of a sandbox's filesystem.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    /// The last part of its path. Bytes that are not UTF-8 become U+FFFD.
    pub name: String,
    /// What it is.
    pub kind: FileKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was last written, or 1970 if that was earlier.
    pub modified: SystemTime,
    /// Where it leads, if it is a link.
    pub target: Option<String>,
}

/// The kinds of [`FileInfo`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// A device, a socket or a FIFO.
    Other,
}

crate::config::named!(
    FileKind,
    "a kind of file",
    File = "file",
    Folder = "folder",
    Link = "link",
    Other = "other"
);

/// Bytes on their way into a sandbox. A file that is dropped unfinished is never seen there.
pub struct Upload {
    reader: Reader,
    writer: Writer,
    piece: Vec<u8>,
}

/// Bytes on their way out of a sandbox.
pub struct Download {
    reader: Reader,
    first: Option<Vec<u8>>,
    mode: Option<u32>,
}

impl Sandbox {
    /// Its files, as the snapshot's user.
    ///
    /// ```no_run
    /// # async fn example(sandbox: warmfork::Sandbox) -> Result<(), warmfork::Error> {
    /// let mut upload = sandbox.files().upload("/tmp/note", None).await?;
    /// upload.write(b"hello").await?;
    /// upload.finish().await?;
    /// let mut download = sandbox.files().download("/tmp/note").await?;
    /// while let Some(piece) = download.read().await? {
    ///     println!("{} bytes", piece.len());
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn files(&self) -> Files {
        Files { sandbox: self.clone(), user: None }
    }
}

impl Files {
    /// As another user: a name or a number, and perhaps `:` and a group's.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Begins to write a file. With no `mode` it keeps the old file's, or else gets 644.
    pub async fn upload(&self, path: &str, mode: Option<u32>) -> Result<Upload, Error> {
        let task = FileTask::Upload { path: checked(path)?, mode: checked_mode(mode)? };
        self.open(task).await.map(Upload::new)
    }

    /// Begins to unpack a tar archive into a folder.
    pub async fn upload_archive(&self, path: &str) -> Result<Upload, Error> {
        self.open(FileTask::Unpack { path: checked(path)? }).await.map(Upload::new)
    }

    /// Begins to read a file.
    pub async fn download(&self, path: &str) -> Result<Download, Error> {
        let mut download = self.begin(FileTask::Download { path: checked(path)? }).await?;
        // A piece may end anywhere, even inside the mode.
        let mut first = Vec::new();
        while first.len() < size_of::<u32>() {
            first.extend(download.read().await?.ok_or_else(garbled)?);
        }
        let (mode, rest) = first.split_first_chunk().ok_or_else(garbled)?;
        let mode = Some(u32::from_le_bytes(*mode) & PERMISSION_BITS);
        Ok(Download { mode, first: (!rest.is_empty()).then(|| rest.into()), ..download })
    }

    /// Begins to read what a folder holds, as a tar archive. It is the guest's, and so untrusted.
    pub async fn download_archive(&self, path: &str) -> Result<Download, Error> {
        self.begin(FileTask::Archive { path: checked(path)? }).await
    }

    /// Describes an entry, without following it if it is a link.
    pub async fn stat(&self, path: &str) -> Result<FileInfo, Error> {
        one(self.run(FileTask::Stat { path: checked(path)? }).await?)
    }

    /// A folder's entries, by name. It may have up to 100,000.
    pub async fn list(&self, path: &str) -> Result<Vec<FileInfo>, Error> {
        let mut entries = self.run(FileTask::List { path: checked(path)? }).await?;
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(entries)
    }

    /// Makes a folder, unless it is there.
    pub async fn make_folder(&self, path: &str, mode: Option<u32>) -> Result<FileInfo, Error> {
        let task = FileTask::MakeFolder { path: checked(path)?, mode: checked_mode(mode)? };
        one(self.run(task).await?)
    }

    /// Moves an entry within its filesystem, over any file at `to`.
    pub async fn rename(&self, from: &str, to: &str) -> Result<FileInfo, Error> {
        one(self.run(FileTask::Move { from: checked(from)?, to: checked(to)? }).await?)
    }

    /// Removes a file, a link or an empty folder.
    pub async fn remove(&self, path: &str) -> Result<(), Error> {
        self.run(FileTask::Remove { path: checked(path)?, is_recursive: false }).await.map(drop)
    }

    /// Removes an entry, with all that it holds.
    pub async fn remove_all(&self, path: &str) -> Result<(), Error> {
        self.run(FileTask::Remove { path: checked(path)?, is_recursive: true }).await.map(drop)
    }

    async fn open(&self, task: FileTask) -> Result<(Reader, Writer), Error> {
        self.user.iter().try_for_each(|user| check_text("the user", user))?;
        let visit = self.sandbox.call().await?;
        let pace = (PIECES_IN_FLIGHT, Some(visit.live.guest.patience * PATIENCES_PER_PIECE));
        let has_input = matches!(task, FileTask::Upload { .. } | FileTask::Unpack { .. });
        let shares_kernel = visit.live.guest.enclosure.vm().is_none();
        // If there are no descriptors to spare, the link will do.
        let bypass = (has_input && shares_kernel).then(open_bypass).flatten();
        let user = self.user.clone();
        let order = match &bypass {
            Some((far, _)) => PipeOrder::OpenBypassed { task, user, bypass: far.id },
            None => PipeOrder::OpenFiles { task, user },
        };
        pipe::open(visit, order, bypass, pace).await.map_err(explain)
    }

    /// Waits for the first piece, so that a file that cannot be read fails here.
    async fn begin(&self, task: FileTask) -> Result<Download, Error> {
        let mut reader = self.open(task).await?.0;
        Ok(Download { first: reader.read().await.map_err(explain)?, reader, mode: None })
    }

    async fn run(&self, task: FileTask) -> Result<Vec<FileInfo>, Error> {
        read_entries(&mut self.open(task).await?.0).await
    }
}

impl Upload {
    fn new((reader, writer): (Reader, Writer)) -> Self {
        Self { reader, writer, piece: Vec::new() }
    }

    /// Waits while the sandbox is behind.
    pub async fn write(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        if let Some(written) = self.writer.write_bypassed(bytes).await {
            return self.check(written).await;
        }
        while !bytes.is_empty() {
            let room = MAX_PIECE_BYTES - self.piece.len();
            self.piece
                .extend_from_slice(bytes.split_off(..bytes.len().min(room)).unwrap_or_default());
            if self.piece.len() == MAX_PIECE_BYTES {
                let piece = std::mem::replace(&mut self.piece, Vec::with_capacity(MAX_PIECE_BYTES));
                let written = self.writer.write(piece).await;
                self.check(written).await?;
            }
        }
        Ok(())
    }

    /// Describes the file, or the folder, once all of it is there.
    pub async fn finish(mut self) -> Result<FileInfo, Error> {
        let piece = std::mem::take(&mut self.piece);
        let written =
            async { self.writer.write(piece).await.and(self.writer.finish().await) }.await;
        self.check(written).await?;
        one(read_entries(&mut self.reader).await?)
    }

    /// A task that has failed takes no more, and tells why at its end.
    async fn check(&mut self, written: Result<(), Broken>) -> Result<(), Error> {
        if let Err(Broken::Refused(..)) = written {
            read_entries(&mut self.reader).await?;
        }
        written.map_err(explain)
    }
}

impl Download {
    /// The file's permission bits. An archive has none.
    pub fn mode(&self) -> Option<u32> {
        self.mode
    }

    /// The next piece, or `None` once it is whole.
    pub async fn read(&mut self) -> Result<Option<Vec<u8>>, Error> {
        match self.first.take() {
            None => self.reader.read().await.map_err(explain),
            first => Ok(first),
        }
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Upload")
    }
}

impl fmt::Debug for Download {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Download")
    }
}

fn open_bypass() -> Option<(Bypass, UnixStream)> {
    let (far, near) = Bypass::pair().ok()?;
    Some((far, UnixStream::from_std(near).ok()?))
}

async fn read_entries(reader: &mut Reader) -> Result<Vec<FileInfo>, Error> {
    let mut bytes = Vec::new();
    while let Some(piece) = reader.read().await.map_err(explain)? {
        bytes.extend(piece);
        if bytes.len() > MAX_LISTING_BYTES {
            return Err(Error::new(ErrorCode::FileError, "the listing is over 64 MiB"));
        }
    }
    let (mut entries, mut rest) = (Vec::new(), bytes.as_slice());
    while !rest.is_empty() && entries.len() < MAX_LISTED {
        let entry: warmfork_protocol::FileInfo;
        (entry, rest) = postcard::take_from_bytes(rest).map_err(|_| garbled())?;
        entries.push(FileInfo {
            name: entry.name,
            kind: match FileType::from_raw_mode(entry.mode) {
                FileType::RegularFile => FileKind::File,
                FileType::Directory => FileKind::Folder,
                FileType::Symlink => FileKind::Link,
                _ => FileKind::Other,
            },
            size: entry.size,
            mode: entry.mode & PERMISSION_BITS,
            uid: entry.uid,
            gid: entry.gid,
            modified: UNIX_EPOCH + Duration::from_secs(entry.modified_unix.max(0) as u64),
            target: entry.target,
        });
    }
    Ok(entries)
}

fn one(mut entries: Vec<FileInfo>) -> Result<FileInfo, Error> {
    entries.pop().ok_or_else(garbled)
}

fn garbled() -> Error {
    Error::new(ErrorCode::FileError, "the guest's answer about the file cannot be read")
}

fn checked(path: &str) -> Result<String, Error> {
    check_text("the path", path).map(|()| path.into())
}

fn checked_mode(mode: Option<u32>) -> Result<Option<u32>, Error> {
    match mode {
        Some(mode) if mode > PERMISSION_BITS => {
            Err(Error::invalid(format!("the mode must be 0 to {PERMISSION_BITS:o}, not {mode:o}")))
        }
        _ => Ok(mode),
    }
}

fn explain(broken: Broken) -> Error {
    let (errno, reason) = match broken {
        Broken::Refused(errno, reason) => (errno, reason),
        Broken::Sandbox(error) => return error,
    };
    let is = |kinds: &[Errno]| kinds.iter().any(|kind| kind.raw_os_error() == errno);
    let code = match () {
        () if is(&[Errno::NOENT]) => ErrorCode::FileNotFound,
        () if is(&[Errno::ACCESS, Errno::PERM, Errno::ROFS]) => ErrorCode::PermissionDenied,
        () if is(&[Errno::NOSPC, Errno::DQUOT, Errno::NOMEM]) => ErrorCode::SandboxDiskFull,
        () => ErrorCode::FileError,
    };
    Error::new(code, reason)
}
