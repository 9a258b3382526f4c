//! Folders as tar streams.

use std::fs::{self, DirEntry, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use tar::{Archive, Builder, Entry, Header};
use warmfork_protocol::MAX_PIECE_BYTES;

use super::tasks::draft_of;

const LEAVES: &str = "it would leave the folder";

/// A folder's mode may forbid writing, and writing changes its time, so both are set last.
struct Folder {
    path: PathBuf,
    mode: u32,
    modified: SystemTime,
}

pub fn unpack(root: &Path, input: impl Read) -> Result<()> {
    fs::create_dir_all(root)?;
    let root = fs::canonicalize(root)?;
    let mut archive = Archive::new(BufReader::with_capacity(MAX_PIECE_BYTES, input));
    archive.set_preserve_permissions(true);
    let mut folders = Vec::new();
    let unpacked = archive.entries()?.try_for_each(|entry| {
        let mut entry = entry.context("it is not a whole, uncompressed tar archive")?;
        let name = entry.path()?.into_owned();
        let folder = unpack_entry(&mut entry, &name, &root);
        folders.extend(folder.with_context(|| format!("the entry {name:?}"))?);
        anyhow::Ok(())
    });
    let finished = folders.iter().rev().try_for_each(Folder::finish);
    unpacked.and(finished)?;
    // The reader stops at the first of the two empty blocks, or where an archive was cut.
    let after = io::copy(&mut archive.into_inner(), &mut io::sink())?;
    ensure!(after > 0, "the archive ends early");
    Ok(())
}

/// Devices and FIFOs are left out.
fn unpack_entry(entry: &mut Entry<impl Read>, name: &Path, root: &Path) -> Result<Option<Folder>> {
    let (target, kind) = (make_parents(root, name)?, entry.header().entry_type());
    // The oldest format marks a folder only by its name.
    if kind.is_dir() || kind.is_file() && entry.path_bytes().ends_with(b"/") {
        let (mode, seconds) = (entry.header().mode()?, entry.header().mtime()?);
        let modified = UNIX_EPOCH.checked_add(Duration::from_secs(seconds));
        let modified = modified.context("its time is out of range")?;
        let path = make_folder(root, &target)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(mode | 0o700))?;
        return Ok(Some(Folder { path, mode, modified }));
    }
    ensure!(target != root, "it has no name");
    if kind.is_file() || kind.is_contiguous() || kind.is_gnu_sparse() {
        let draft = draft_of(&target);
        let written = entry.unpack(&draft).and_then(|_| fs::rename(&draft, &target));
        written.inspect_err(|_| drop(fs::remove_file(&draft)))?;
    } else if kind.is_symlink() || kind.is_hard_link() {
        entry.unpack_in(root)?;
    }
    Ok(None)
}

/// Gives where `name` lies below `root`.
fn make_parents(root: &Path, name: &Path) -> Result<PathBuf> {
    ensure!(name.components().all(|part| part != Component::ParentDir), LEAVES);
    let mut parts = name.components().filter(|part| matches!(part, Component::Normal(_)));
    parts.try_fold(root.to_owned(), |parent, part| Ok(make_folder(root, &parent)?.join(part)))
}

/// Gives its path with no link in it.
fn make_folder(root: &Path, path: &Path) -> Result<PathBuf> {
    // Another archive may make it at any moment.
    fs::create_dir(path).or_else(|error| if path.is_dir() { Ok(()) } else { Err(error) })?;
    let path = fs::canonicalize(path)?;
    ensure!(path.starts_with(root), LEAVES);
    Ok(path)
}

impl Folder {
    fn finish(&self) -> Result<()> {
        let folder = File::open(&self.path)?;
        folder.set_modified(self.modified)?;
        Ok(folder.set_permissions(fs::Permissions::from_mode(self.mode))?)
    }
}

pub fn pack(folder: &Path, socket: &UnixStream) -> Result<()> {
    // Once the stream has begun, a failure can only break it, and its cause is lost.
    visit(folder, |entry, _| match entry.file_type()?.is_file() {
        true => Ok(rustix::fs::access(entry.path(), rustix::fs::Access::READ_OK)?),
        false => Ok(()),
    })?;
    // Never dropped, which would end the archive as if it were whole.
    let builder = Builder::new(BufWriter::with_capacity(MAX_PIECE_BYTES, socket));
    let mut builder = std::mem::ManuallyDrop::new(builder);
    visit(folder, |entry, name| append(&mut builder, &entry.path(), name))?;
    builder.finish()?;
    Ok(builder.get_mut().flush()?)
}

/// Gives `work` each entry below `folder` and its name there, a folder before what it holds.
fn visit(folder: &Path, mut work: impl FnMut(&DirEntry, &Path) -> io::Result<()>) -> Result<()> {
    let mut pending = vec![(PathBuf::new(), fs::read_dir(folder)?)];
    while let Some((parent, entries)) = pending.last_mut() {
        let Some(entry) = entries.next().transpose()? else {
            pending.pop();
            continue;
        };
        let name = parent.join(entry.file_name());
        let inner = work(&entry, &name).and_then(|()| {
            entry.file_type()?.is_dir().then(|| fs::read_dir(entry.path())).transpose()
        });
        if let Some(inner) = inner.with_context(|| format!("the entry {name:?}"))? {
            pending.push((name, inner));
        }
    }
    Ok(())
}

/// Sockets, devices and FIFOs are left out.
fn append(builder: &mut Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    let (metadata, mut header) = (fs::symlink_metadata(path)?, Header::new_gnu());
    header.set_metadata(&metadata);
    header.set_mode(metadata.permissions().mode() & 0o7777);
    if metadata.is_symlink() {
        builder.append_link(&mut header, name, fs::read_link(path)?)?;
    } else if metadata.is_dir() {
        builder.append_data(&mut header, name, io::empty())?;
    } else if metadata.is_file() {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        // A log may grow meanwhile, and the header has its size already.
        let mut content = file.take(metadata.len());
        builder.append_data(&mut header, name, &mut content)?;
        if content.limit() > 0 {
            return Err(io::Error::other("it shrank while it was read"));
        }
    }
    Ok(())
}
