//! A file or a folder, read as the edits that would make it.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use rustix::fs::OFlags;

use crate::{Change, EDIT_BATCH_BYTES, Edit};

/// Goes by name, a folder before what it holds. It follows no link but its root, and leaves out
/// devices, pipes and sockets.
pub struct Walk {
    /// Where each entry is, and where it goes. The last is next.
    waiting: Vec<(PathBuf, PathBuf)>,
    reading: Option<Reading>,
    is_at_root: bool,
    is_overlay: bool,
    /// By inode, the first name of each file that has several.
    linked: HashMap<(u64, u64), PathBuf>,
    is_skipped: Box<dyn Fn(&Path) -> bool + Send>,
}

struct Reading {
    file: File,
    metadata: Metadata,
    target: PathBuf,
    offset: u64,
}

impl Walk {
    /// Its files have no times, so that equal content gives equal edits.
    pub fn copy(
        source: PathBuf,
        target: PathBuf,
        is_skipped: impl Fn(&Path) -> bool + Send + 'static,
    ) -> Self {
        Self {
            waiting: vec![(source, target)],
            reading: None,
            is_at_root: true,
            is_overlay: false,
            linked: HashMap::new(),
            is_skipped: Box::new(is_skipped),
        }
    }

    /// The changes that an overlay's upper folder holds, with paths relative to its root.
    pub fn overlay(upper: PathBuf) -> Self {
        Self { is_overlay: true, ..Self::copy(upper, PathBuf::new(), |_| false) }
    }

    fn visit(&mut self, source: &Path, target: PathBuf) -> io::Result<Option<Edit>> {
        let metadata = match std::mem::take(&mut self.is_at_root) {
            true => fs::metadata(source)?,
            false => fs::symlink_metadata(source)?,
        };
        let change = if metadata.is_dir() {
            let names = fs::read_dir(source)?.map(|entry| Ok(entry?.file_name()));
            let mut names = names.collect::<io::Result<Vec<_>>>()?;
            names.retain(|name| !(self.is_skipped)(&source.join(name)));
            names.sort();
            self.waiting.extend(names.iter().rev().map(|it| (source.join(it), target.join(it))));
            let mut mark = [0];
            let is_emptied = self.is_overlay
                && rustix::fs::lgetxattr(source, "user.overlay.opaque", &mut mark) == Ok(1)
                && mark == *b"y";
            Change::Folder { mode: metadata.mode() & 0o7777, is_emptied }
        } else if metadata.is_symlink() {
            Change::Link { target: fs::read_link(source)?.into_os_string().into_vec() }
        } else if let Some(first) = self.linked.get(&(metadata.dev(), metadata.ino())) {
            Change::HardLink { target: first.clone().into_os_string().into_vec() }
        } else if metadata.is_file() {
            if metadata.nlink() > 1 {
                self.linked.insert((metadata.dev(), metadata.ino()), target.clone());
            }
            let never_blocks = OFlags::NONBLOCK.bits() as i32;
            let file = File::options().read(true).custom_flags(never_blocks).open(source)?;
            return self.read(Reading { file, metadata, target, offset: 0 }).map(Some);
        } else if self.is_overlay && metadata.file_type().is_char_device() {
            Change::Remove
        } else {
            return Ok(None);
        };
        Ok(Some(Edit { path: target.into_os_string().into_vec(), change }))
    }

    fn read(&mut self, mut reading: Reading) -> io::Result<Edit> {
        let (Reading { file, metadata, offset, .. }, mut bytes) = (&mut reading, Vec::new());
        let (end, is_unfinished) = loop {
            let end = *offset + file.take(EDIT_BATCH_BYTES as u64).read_to_end(&mut bytes)? as u64;
            let is_unfinished = !bytes.is_empty() && end < metadata.len();
            if *offset == 0 || !is_unfinished || bytes.iter().any(|byte| *byte != 0) {
                break (end, is_unfinished);
            }
            *offset = end;
            bytes.clear();
        };
        let modified = metadata.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        let change = Change::File {
            mode: metadata.mode() & 0o7777,
            modified: self.is_overlay.then_some(modified),
            offset: *offset,
            bytes,
        };
        let path = reading.target.clone().into_os_string().into_vec();
        self.reading = is_unfinished.then_some(Reading { offset: end, ..reading });
        Ok(Edit { path, change })
    }
}

impl Iterator for Walk {
    type Item = io::Result<Edit>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Some(reading) = self.reading.take() {
            return Some(self.read(reading));
        }
        loop {
            let (source, target) = self.waiting.pop()?;
            let named = |error: io::Error| {
                io::Error::new(error.kind(), format!("{}: {error}", source.display()))
            };
            if let Some(visited) = self.visit(&source, target).map_err(named).transpose() {
                return Some(visited);
            }
        }
    }
}
