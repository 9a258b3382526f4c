//! A build's changes to files: those that the host sends, and those that it asks for.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use anyhow::{Context, Result, bail};
use warmfork_protocol::{Change, Edit, Walk, next_batch};

use crate::user::User;

/// Each sandbox writes its own.
const NOT_KEPT: [&[u8]; 4] = [b"etc/hostname", b"etc/hosts", b"etc/machine-id", b"etc/resolv.conf"];

/// What a sandbox without a VM has written over its image.
pub struct Written {
    walk: Walk,
    _upper: File,
}

impl Written {
    pub fn open(upper: &str) -> io::Result<Self> {
        let upper = File::open(upper)?;
        let walk = Walk::overlay(format!("/proc/self/fd/{}", upper.as_raw_fd()).into());
        Ok(Self { walk, _upper: upper })
    }

    pub fn next_edits(&mut self) -> Result<Vec<Edit>> {
        // SAFETY: `kill` takes no pointers. As PID 1, this reaches all the sandbox's other processes.
        unsafe { libc::kill(-1, libc::SIGKILL) };
        let is_kept = |edit: &io::Result<Edit>| {
            !edit.as_ref().is_ok_and(|edit| NOT_KEPT.contains(&&edit.path[..]))
        };
        next_batch(&mut self.walk.by_ref().filter(is_kept)).context("reading the changed files")
    }
}

pub fn apply(edits: &[Edit], owner: Option<&User>) -> Result<()> {
    edits.iter().try_for_each(|Edit { path, change }| {
        let path = Path::new(OsStr::from_bytes(path));
        apply_one(path, change, owner).with_context(|| format!("cannot write {}", path.display()))
    })
}

fn apply_one(path: &Path, change: &Change, owner: Option<&User>) -> Result<()> {
    let is_new = match change {
        Change::Folder { .. } if path.is_dir() => return Ok(()),
        Change::File { offset, .. } => *offset == 0,
        _ => true,
    };
    if is_new {
        if path.is_dir() && !path.is_symlink() {
            bail!("it is a folder; end `to` with / to copy into it");
        }
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let _ = fs::remove_file(path);
    }
    let mode = match change {
        Change::Folder { mode, .. } => fs::create_dir(path).map(|()| Some(mode))?,
        Change::File { mode, offset, bytes, .. } => {
            let file = File::options().write(true).create_new(is_new).open(path)?;
            file.write_all_at(bytes, *offset).map(|()| Some(mode))?
        }
        Change::Link { target } => symlink(OsStr::from_bytes(target), path).map(|()| None)?,
        Change::HardLink { target } => return Ok(fs::hard_link(OsStr::from_bytes(target), path)?),
        Change::Remove => return Ok(()),
    };
    // First, as it clears the setuid bit.
    owner.map_or(Ok(()), |user| lchown(path, Some(user.uid), Some(user.gid)))?;
    Ok(mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(*mode)))?)
}
