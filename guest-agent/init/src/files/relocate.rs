//! A move that `rename` cannot make: to another filesystem, or of a folder of an overlay's image.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, mknodat, utimensat};

use super::tasks::{draft_of, remove_tree};

/// The source goes only once its whole copy has the new name.
pub fn by_copy(from: &Path, to: &Path) -> Result<()> {
    let draft = draft_of(to);
    if fs::symlink_metadata(from)?.is_dir() {
        let folder = fs::canonicalize(draft.with_file_name("."))?;
        ensure!(!folder.starts_with(fs::canonicalize(from)?), "it would be inside itself");
    }
    let copied = copy(from, &draft).and_then(|()| Ok(fs::rename(&draft, to)?));
    copied.inspect_err(|_| drop(remove_tree(&draft)))?;
    remove_tree(from).context("it was copied, but could not then be removed")
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    let named = || format!("the entry {from:?}");
    let metadata = fs::symlink_metadata(from).with_context(named)?;
    make_like(from, &metadata, to).with_context(named)?;
    if metadata.is_dir() {
        for entry in fs::read_dir(from).with_context(named)? {
            let name = entry.with_context(named)?.file_name();
            copy(&from.join(&name), &to.join(&name))?;
        }
    }
    keep_attributes(&metadata, to).with_context(named)
}

fn make_like(from: &Path, metadata: &Metadata, to: &Path) -> io::Result<()> {
    match FileType::from_raw_mode(metadata.mode()) {
        FileType::Directory => fs::create_dir(to),
        FileType::Symlink => symlink(fs::read_link(from)?, to),
        FileType::RegularFile => fs::copy(from, to).map(drop),
        special => Ok(mknodat(CWD, to, special, Mode::RUSR, metadata.rdev())?),
    }
}

fn keep_attributes(metadata: &Metadata, to: &Path) -> io::Result<()> {
    // Only root can give it to its owner.
    let _ = lchown(to, Some(metadata.uid()), Some(metadata.gid()));
    if !metadata.is_symlink() {
        fs::set_permissions(to, metadata.permissions())?;
    }
    let time = Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(utimensat(CWD, to, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
