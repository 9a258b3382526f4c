//! Where pulls keep their downloads until they end: a folder for each OCI manifest, whose lock
//! belongs to the pull that is using it.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use warmfork_snapshots::Store;

use crate::error::{Error, failed_to};
use crate::{Progress, export};

pub(crate) struct Downloads {
    pub folder: PathBuf,
    _lock: File,
}

impl Downloads {
    /// Waits for any other pull of the same manifest, which may leave nothing to do.
    pub fn claim(store: &Store, hex: &str, progress: Progress) -> Result<Self, Error> {
        let folder = root(store).join(hex);
        let claim = || loop {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            let Some(lock) = unless_gone(File::open(&folder))? else { continue };
            if lock.try_lock().is_err() {
                progress("waiting for another pull of the same pack");
                lock.lock()?;
            }
            if is_at(&lock, &folder)? {
                return Ok(lock);
            }
        };
        Ok(Self { _lock: claim().map_err(failed_to("make", &folder))?, folder })
    }

    /// Whatever this leaves, [`prune`] takes.
    pub fn discard(self) {
        let _ = fs::remove_dir_all(&self.folder);
    }

    /// Keeps the folder only if it holds more than the files `cheap`.
    pub fn discard_if_only(self, cheap: [&str; 2]) {
        cheap.iter().for_each(|name| drop(fs::remove_file(self.folder.join(name))));
        let _ = fs::remove_dir(&self.folder);
    }
}

/// Removes what interrupted pulls kept, and gives its bytes. A running pull keeps its own.
pub fn prune(store: &Store) -> Result<u64, Error> {
    export::forget_collected(store)?;
    let root = root(store);
    let remove_all = || {
        let folders = unless_gone(fs::read_dir(&root))?.into_iter().flatten();
        folders.map(|entry| remove_if_idle(&entry?.path())).sum::<io::Result<u64>>()
    };
    remove_all().map_err(failed_to("prune", &root))
}

fn remove_if_idle(folder: &Path) -> io::Result<u64> {
    let Some(lock) = unless_gone(File::open(folder))? else { return Ok(0) };
    if !lock.metadata()?.is_dir() || lock.try_lock().is_err() || !is_at(&lock, folder)? {
        return Ok(0);
    }
    let lengths = fs::read_dir(folder)?.map(|entry| Ok(entry?.metadata()?.len()));
    let bytes = lengths.sum::<io::Result<u64>>()?;
    fs::remove_dir_all(folder).map(|()| bytes)
}

/// The lock's last holder may have removed the folder, and another pull made it anew.
fn is_at(lock: &File, folder: &Path) -> io::Result<bool> {
    let inode = lock.metadata()?.ino();
    Ok(unless_gone(folder.metadata())?.is_some_and(|now| now.ino() == inode))
}

fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn root(store: &Store) -> PathBuf {
    store.blob_directory().with_file_name("pulls")
}
