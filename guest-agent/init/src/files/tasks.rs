//! What each file task does, in its own process.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use warmfork_protocol::{FileInfo, FileTask, MAX_LISTED, MAX_PIECE_BYTES};

use super::{archive, relocate};

/// As in the kernel.
const MAX_LINKS: usize = 40;

pub fn carry_out(task: &FileTask, input: impl Read, socket: &UnixStream) -> Result<()> {
    let (verb, path, done) = match task {
        FileTask::Upload { path, mode } => {
            ("write", path, upload(path.as_ref(), *mode, input, socket))
        }
        FileTask::Download { path } => ("read", path, download(path.as_ref(), socket)),
        FileTask::Stat { path } => ("find", path, describe(path.as_ref(), socket)),
        FileTask::List { path } => ("list", path, list(path.as_ref(), socket)),
        FileTask::MakeFolder { path, mode } => {
            ("make", path, make_folder(path.as_ref(), *mode, socket))
        }
        FileTask::Move { from, to } => ("move", from, rename(from.as_ref(), to.as_ref(), socket)),
        FileTask::Remove { path, is_recursive } => {
            ("remove", path, remove(path.as_ref(), *is_recursive))
        }
        FileTask::Unpack { path } => {
            let unpacked = archive::unpack(path.as_ref(), input);
            ("unpack into", path, unpacked.and_then(|()| describe(path.as_ref(), socket)))
        }
        FileTask::Archive { path } => ("archive", path, archive::pack(path.as_ref(), socket)),
    };
    done.with_context(|| format!("cannot {verb} {:?}", format!("{path:.300}")))
}

fn upload(path: &Path, mode: Option<u32>, input: impl Read, socket: &UnixStream) -> Result<()> {
    if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(io::Error::from(Errno::ISDIR).into());
    }
    let target = through_links(path)?;
    let old = fs::metadata(&target).ok();
    if let Some(old) = &old {
        ensure!(old.is_file(), "it is not a regular file");
        rustix::fs::access(&target, rustix::fs::Access::WRITE_OK).map_err(io::Error::from)?;
    }
    target.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = draft_of(&target);
    let _ = fs::remove_file(&draft);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let fill = || -> Result<()> {
        io::copy(&mut BufReader::with_capacity(MAX_PIECE_BYTES, Plain(input)), &mut file)?;
        ensure!(!is_abandoned(socket), "the upload was given up");
        // Only root can give it back to its owner.
        let _ = old.as_ref().map(|old| fchown(&file, Some(old.uid()), Some(old.gid())));
        let mode = mode.or(old.as_ref().map(Metadata::mode)).unwrap_or(0o644);
        file.set_permissions(Permissions::from_mode(mode))?;
        match fs::rename(&draft, &target) {
            // It is mounted there, as `/etc/hosts` is.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                Ok(fs::copy(&draft, &target).and_then(|_| fs::remove_file(&draft))?)
            }
            renamed => Ok(renamed?),
        }
    };
    fill().inspect_err(|_| drop(fs::remove_file(&draft)))?;
    describe(path, socket)
}

/// Where a program would write, even if nothing is there yet.
fn through_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(Errno::LOOP.into())
}

/// Where a file is written until it is whole.
pub fn draft_of(target: &Path) -> PathBuf {
    target.with_file_name(format!(".warmfork-upload-{}", std::process::id()))
}

/// Keeps `io::copy` to whole reads: its splices move a page at a time from a socket.
struct Plain<T>(T);

impl<T: Read> Read for Plain<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

/// The agent shuts one direction when a stream is whole, and both when it is not.
fn is_abandoned(socket: &UnixStream) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::empty())], Some(&Timespec::default())) != Ok(0)
}

fn download(path: &Path, mut socket: &UnixStream) -> Result<()> {
    // Opening a FIFO would wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        return Err(io::Error::from(Errno::ISDIR).into());
    }
    ensure!(metadata.is_file(), "it is not a regular file");
    socket.write_all(&metadata.mode().to_le_bytes())?;
    io::copy(&mut BufReader::with_capacity(MAX_PIECE_BYTES, Plain(file)), &mut socket)?;
    Ok(())
}

fn describe(path: &Path, mut output: impl Write) -> Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    let target = metadata.is_symlink().then(|| fs::read_link(path)).transpose()?;
    let info = FileInfo {
        name: path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into(),
        mode: metadata.mode(),
        size: metadata.len(),
        uid: metadata.uid(),
        gid: metadata.gid(),
        modified_unix: metadata.mtime(),
        target: target.map(|target| target.to_string_lossy().into()),
    };
    Ok(output.write_all(&postcard::to_stdvec(&info)?)?)
}

fn list(path: &Path, socket: &UnixStream) -> Result<()> {
    let mut output = BufWriter::new(socket);
    for (count, entry) in fs::read_dir(path)?.enumerate() {
        ensure!(count < MAX_LISTED, "it has over {MAX_LISTED} entries");
        let path = entry?.path();
        // One that has gone since is left out.
        describe(&path, &mut output).or_else(|error| match fs::symlink_metadata(&path) {
            Err(gone) if gone.kind() == io::ErrorKind::NotFound => Ok(()),
            _ => Err(error),
        })?;
    }
    Ok(output.flush()?)
}

fn make_folder(path: &Path, mode: Option<u32>, socket: &UnixStream) -> Result<()> {
    fs::create_dir_all(path)?;
    mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))?;
    describe(path, socket)
}

fn rename(from: &Path, to: &Path, socket: &UnixStream) -> Result<()> {
    fs::symlink_metadata(from)?;
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            // With a last `/`, a link would be followed.
            let [from, to] = [from, to].map(|path| path.components().as_path());
            let are_named = from.file_name().and(to.file_name()).is_some();
            ensure!(are_named, "a path is the root, or ends in `.` or `..`");
            relocate::by_copy(from, to)?;
        }
        renamed => renamed?,
    }
    describe(to, socket)
}

fn remove(path: &Path, is_recursive: bool) -> Result<()> {
    // With a last `/`, a link would be followed.
    let path = path.components().as_path();
    let is_folder = fs::symlink_metadata(path)?.is_dir();
    ensure!(!is_folder || fs::canonicalize(path)? != Path::new("/"), "it is the root");
    ensure!(path.file_name().is_some(), "it ends in `.` or `..`");
    Ok(if is_folder && !is_recursive { fs::remove_dir(path) } else { remove_tree(path) }?)
}

pub fn remove_tree(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path)?.is_dir() {
        true => fs::remove_dir_all(path),
        false => fs::remove_file(path),
    }
}
