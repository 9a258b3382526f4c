//! Folders as tar streams.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::{Archive, Builder, Header};
use warmfork_protocol::MAX_PIECE_BYTES;

pub fn unpack(folder: &Path, socket: &UnixStream) -> Result<()> {
    fs::create_dir_all(folder)?;
    let mut archive = Archive::new(BufReader::with_capacity(MAX_PIECE_BYTES, socket));
    archive.set_preserve_permissions(true);
    // A folder's mode may forbid writing, so it comes after all that is in it.
    let mut modes = Vec::new();
    for entry in archive.entries()? {
        let mut entry = entry.context("it is not a whole, uncompressed tar archive")?;
        let (name, is_folder) = (entry.path()?.into_owned(), entry.header().entry_type().is_dir());
        let target = folder.join(name.strip_prefix("/").unwrap_or(&name));
        if is_folder {
            modes.push((target.clone(), entry.header().mode()?));
        }
        match entry.unpack_in(folder) {
            Ok(true) if is_folder => open_to_owner(&target)?,
            Ok(true) => {}
            Ok(false) => bail!("the entry {name:?} would leave the folder"),
            Err(error) => {
                if fs::metadata(&target).is_ok_and(|file| file.len() < entry.size()) {
                    let _ = fs::remove_file(&target);
                }
                return Err(error).context(format!("the entry {name:?}"));
            }
        }
    }
    for (path, mode) in modes.into_iter().rev() {
        fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    }
    // The reader stops at the first of the two empty blocks, or where an archive was cut.
    let after = io::copy(&mut archive.into_inner(), &mut io::sink())?;
    ensure!(after > 0, "the archive ends early");
    Ok(())
}

fn open_to_owner(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, fs::Permissions::from_mode(0o700))
}

pub fn pack(folder: &Path, socket: &UnixStream) -> Result<()> {
    let mut pending = vec![(PathBuf::new(), fs::read_dir(folder)?)];
    // Never dropped, which would end the archive as if it were whole.
    let builder = Builder::new(BufWriter::with_capacity(MAX_PIECE_BYTES, socket));
    let mut builder = std::mem::ManuallyDrop::new(builder);
    while let Some((parent, entries)) = pending.last_mut() {
        let Some(entry) = entries.next().transpose()? else {
            pending.pop();
            continue;
        };
        let name = parent.join(entry.file_name());
        let appended = append(&mut builder, &entry.path(), &name);
        if let Some(inner) = appended.with_context(|| format!("the entry {name:?}"))? {
            pending.push((name, inner));
        }
    }
    builder.finish()?;
    Ok(builder.get_mut().flush()?)
}

/// Gives a folder's entries. Sockets, devices and FIFOs are left out.
fn append(
    builder: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
) -> io::Result<Option<fs::ReadDir>> {
    let (metadata, mut header) = (fs::symlink_metadata(path)?, Header::new_gnu());
    header.set_metadata(&metadata);
    header.set_mode(metadata.permissions().mode() & 0o7777);
    if metadata.is_symlink() {
        builder.append_link(&mut header, name, fs::read_link(path)?)?;
    } else if metadata.is_dir() {
        builder.append_data(&mut header, name, io::empty())?;
        return fs::read_dir(path).map(Some);
    } else if metadata.is_file() {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        // A log may grow meanwhile, and the header has its size already.
        let mut content = file.take(metadata.len());
        builder.append_data(&mut header, name, &mut content)?;
        if content.limit() > 0 {
            return Err(io::Error::other("it shrank while it was read"));
        }
    }
    Ok(None)
}
