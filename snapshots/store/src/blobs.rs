//! Immutable files, named by their content.
//!
//! Whoever uses a blob holds a shared lock on it, and the collector removes only what it can lock
//! alone. A blob is hashed again only when its stamp, which any write changes, is not on record, so
//! checking one costs the same whatever its size.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, fadvise};
use warmfork_disk::{BLOCK_BYTES, sparse};

use crate::catalog::Catalog;
use crate::error::{Error, failed_to};
use crate::manifest::{BlobRef, is_digest};

const PARTIAL_PREFIX: &str = "partial-";
/// The kernel reads ahead no more than this for one piece of advice.
const READAHEAD_BYTES: u64 = 128 << 10;

/// A checked file in the store, which stays there while this is held.
#[derive(Debug)]
pub struct Blob {
    pub(crate) reference: BlobRef,
    path: PathBuf,
    file: File,
}

impl Blob {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The space that it takes on disk.
    pub fn stored_bytes(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.blocks() * 512)
    }

    /// Starts reading it into the page cache. KVM gives a guest a private copy of each page that it
    /// had to wait for.
    pub fn prefetch(&self) {
        for extent in sparse::extents(&self.file).unwrap_or_default() {
            for offset in extent.step_by(READAHEAD_BYTES as usize) {
                let _ =
                    fadvise(&self.file, offset, READAHEAD_BYTES.try_into().ok(), Advice::WillNeed);
            }
        }
    }
}

pub(crate) struct Blobs<'a> {
    pub directory: &'a Path,
    pub catalog: &'a Catalog,
}

impl Blobs<'_> {
    /// The blob, or what is wrong with it.
    pub fn open(&self, reference: &BlobRef) -> Result<Result<Blob, String>, Error> {
        let path = self.directory.join(&reference.digest);
        let fault = |what: &str| Ok(Err(format!("{} {what}", path.display())));
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return fault("is missing"),
            other => other.map_err(failed_to("open", &path))?,
        };
        let metadata = file.lock_shared().and_then(|()| file.metadata());
        let metadata = metadata.map_err(failed_to("lock", &path))?;
        if metadata.nlink() == 0 {
            return fault("is missing");
        }
        if metadata.len() != reference.bytes {
            return fault(&format!("has {} bytes, not {}", metadata.len(), reference.bytes));
        }
        let stamp = stamp(&metadata);
        let digest = match self.catalog.digest_at(&stamp)? {
            Some(digest) => digest,
            None => {
                let digest = digest(&file, |_, _| Ok(())).map_err(failed_to("read", &path))?;
                self.catalog.add_stamp(&stamp, &digest)?;
                digest
            }
        };
        if digest != reference.digest {
            return fault("does not match its checksum");
        }
        Ok(Ok(Blob { reference: reference.clone(), path, file }))
    }

    /// Copies a user's file in, unless it is unchanged since it was last copied.
    pub fn import(&self, path: &Path) -> Result<Blob, Error> {
        let source = File::open(path).map_err(failed_to("open", path))?;
        let metadata = source.metadata().map_err(failed_to("read", path))?;
        if let Some(digest) = self.catalog.digest_at(&stamp(&metadata))?
            && let Ok(blob) = self.open(&BlobRef { digest, bytes: metadata.len() })?
        {
            return Ok(blob);
        }
        let blob = self.add(&source)?;
        self.catalog.add_stamp(&stamp(&metadata), &blob.reference.digest)?;
        Ok(blob)
    }

    /// Copies `source` in, without its zeros.
    pub fn add(&self, source: &File) -> Result<Blob, Error> {
        let write = || {
            // The collector takes this alone, so it never sees a partial file that is not locked.
            let directory = File::open(self.directory)?;
            directory.lock_shared()?;
            let partial =
                tempfile::Builder::new().prefix(PARTIAL_PREFIX).tempfile_in(self.directory)?;
            let file = partial.as_file();
            file.lock_shared()?;
            directory.unlock()?;

            let bytes = source.metadata()?.len();
            file.set_len(bytes)?;
            let digest = digest(source, |offset, run| file.write_all_at(run, offset))?;
            // Jails read it under their own uids. The folder keeps everyone else out.
            file.set_permissions(Permissions::from_mode(0o444))?;
            file.sync_all()?;
            Ok((directory, partial, BlobRef { digest, bytes }))
        };
        let (directory, partial, reference) =
            write().map_err(failed_to("write to", self.directory))?;

        // Held alone, so that two writers of equal content end up with one file.
        directory.lock().map_err(failed_to("lock", self.directory))?;
        if let Ok(existing) = self.open(&reference)? {
            return Ok(existing);
        }
        let path = self.directory.join(&reference.digest);
        let persist = || {
            let file = partial.persist(&path)?;
            directory.sync_all()?;
            Ok((file.metadata()?, file))
        };
        let (metadata, file) = persist().map_err(failed_to("write", &path))?;
        self.catalog.add_stamp(&stamp(&metadata), &reference.digest)?;
        Ok(Blob { reference, path, file })
    }

    /// Removes each file that nobody holds and that `tagged` does not name.
    pub fn collect(
        &self,
        tagged: impl Fn() -> Result<HashSet<String>, Error>,
    ) -> Result<(), Error> {
        let list = || {
            let directory = File::open(self.directory)?;
            directory.lock()?;
            let names = fs::read_dir(self.directory)?.map(|entry| Ok(entry?.file_name()));
            Ok((names.collect::<io::Result<Vec<_>>>()?, directory))
        };
        let (names, _lock) = list().map_err(failed_to("list", self.directory))?;
        let kept = tagged()?;
        let unheld: Vec<_> = names
            .iter()
            .filter_map(|name| name.to_str())
            .filter(|name| {
                (is_digest(name) || name.starts_with(PARTIAL_PREFIX)) && !kept.contains(*name)
            })
            .filter_map(|name| Some((name, File::open(self.directory.join(name)).ok()?)))
            .filter(|(_, file)| file.try_lock().is_ok())
            .collect();
        // A holder may have tagged a file, and let go of it, since the first look.
        let kept = tagged()?;
        for (name, _) in unheld.iter().filter(|(name, _)| !kept.contains(*name)) {
            let path = self.directory.join(name);
            fs::remove_file(&path).map_err(failed_to("remove", &path))?;
            self.catalog.remove_stamps(name)?;
        }
        Ok(())
    }
}

/// BLAKE3 of the length, of the blocks that are not zero, and of the hash of their offsets. Holes
/// are never read, and filling them in changes nothing.
fn digest(file: &File, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<String> {
    let (mut data, mut offsets) = (blake3::Hasher::new(), blake3::Hasher::new());
    sparse::for_each_run(file, |offset, run| {
        data.update(run);
        for block in (offset..offset + run.len() as u64).step_by(BLOCK_BYTES as usize) {
            offsets.update(&block.to_le_bytes());
        }
        visit(offset, run)
    })?;
    let length = file.metadata()?.len().to_le_bytes();
    let parts = [&length[..], data.finalize().as_bytes(), offsets.finalize().as_bytes()].concat();
    Ok(blake3::hash(&parts).to_hex().to_string())
}

fn stamp(file: &fs::Metadata) -> String {
    let (device, inode, bytes) = (file.dev(), file.ino(), file.len());
    format!("{device}:{inode}:{bytes}:{}.{:09}", file.ctime(), file.ctime_nsec())
}
