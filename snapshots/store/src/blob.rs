//! One file of the store: written as a draft, then staged under a random name, then sealed under
//! the name of its content.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustix::fs::{Advice, fadvise};
use serde::{Deserialize, Serialize};
use warmfork_layers::{BLOCK_BYTES, Runs, sparse};

use crate::background::{Chore, Chores};
use crate::error::{Error, failed_to};

pub(crate) const STAGED_PREFIX: &str = "new-";
/// The kernel reads ahead no more than this for one piece of advice.
const READAHEAD_BYTES: u64 = 128 << 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct BlobRef {
    pub name: String,
    pub bytes: u64,
}

impl BlobRef {
    pub fn is_staged(&self) -> bool {
        self.name.starts_with(STAGED_PREFIX)
    }
}

pub(crate) fn is_blob_name(text: &str) -> bool {
    let digits = text.strip_prefix(STAGED_PREFIX).unwrap_or(text);
    digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// An immutable file, which stays in the store while this is held.
#[derive(Debug)]
pub struct Blob {
    pub(crate) reference: BlobRef,
    pub(crate) path: PathBuf,
    /// Read-only, and under a shared lock.
    pub(crate) file: Arc<File>,
    /// What a staged blob has become.
    pub(crate) sealed: Mutex<Option<Arc<Blob>>>,
    pub(crate) chores: Chores,
}

impl Blob {
    /// Its checksum, if [`Self::is_sealed`].
    pub fn name(&self) -> &str {
        &self.reference.name
    }

    /// A path that lasts only if [`Self::is_sealed`].
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self) -> &Arc<File> {
        &self.file
    }

    /// Whether it is named by its content.
    pub fn is_sealed(&self) -> bool {
        !self.reference.is_staged()
    }

    pub fn bytes(&self) -> u64 {
        self.reference.bytes
    }

    /// The space that it takes on disk.
    pub fn stored_bytes(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.blocks() * 512)
    }

    pub(crate) fn prefetch(&self) {
        for chunk in sparse::extents(&self.file).unwrap_or_default().chunks(READAHEAD_BYTES) {
            let length = (chunk.end - chunk.start).try_into().ok();
            let _ = fadvise(&self.file, chunk.start, length, Advice::WillNeed);
        }
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        // A monitor's copy of the descriptor would keep the lock, and it needs no name.
        let _ = self.file.unlock();
        self.chores.add(Chore::Released(self.reference.name.clone()));
    }
}

/// A file that is being written. Dropping it removes it.
#[derive(Debug)]
pub struct Draft {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    pub(crate) file: Arc<File>,
    pub(crate) is_kept: bool,
}

impl Draft {
    pub fn file(&self) -> &Arc<File> {
        &self.file
    }

    /// Runs `write`, and names this file if it fails.
    pub(crate) fn fill<T>(&self, write: impl FnOnce(&File) -> io::Result<T>) -> Result<T, Error> {
        write(&self.file).map_err(failed_to("write", &self.path))
    }

    pub(crate) fn holding(self, bytes: &[u8]) -> Result<Self, Error> {
        self.fill(|file| file.write_all_at(bytes, 0)).map(|()| self)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_kept {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// BLAKE3 of the length, of the blocks that are not zero, and of the hash of their offsets. Holes
/// are never read, and filling them in changes nothing. Also gives the zeros that are not holes.
pub(crate) fn digest(file: &File) -> io::Result<(String, Runs)> {
    let (mut data, mut offsets) = (blake3::Hasher::new(), blake3::Hasher::new());
    let zeros = sparse::for_each_run(file, |offset, run| {
        data.update(run);
        for block in (offset..offset + run.len() as u64).step_by(BLOCK_BYTES as usize) {
            offsets.update(&block.to_le_bytes());
        }
        Ok(())
    })?;
    let length = file.metadata()?.len().to_le_bytes();
    let parts = [&length[..], data.finalize().as_bytes(), offsets.finalize().as_bytes()].concat();
    Ok((blake3::hash(&parts).to_hex().to_string(), zeros))
}
