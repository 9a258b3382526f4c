//! Frees what can be fetched or made again, and spares what is in use.
//!
//! Whoever needs a file to keep its name holds a lock on it. A file that is only read needs none,
//! as it outlives its name.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::Cache;
use crate::error::{During, Error};

/// Layers, manifests and configurations from registries, by digest.
pub(crate) const BLOBS: &str = "blobs";
pub(crate) const CONVERTED: &str = "converted";
pub(crate) const RESIZED: &str = "resized";
/// What each tag and each archive turned out to be.
pub(crate) const RESOLVED: &str = "resolved";

/// An image that [`Cache::prune`] spares until this is dropped.
#[derive(Debug)]
pub(crate) struct Lease {
    pub path: PathBuf,
    _locked: File,
}

impl Lease {
    /// Nothing, if there is no file at `path`.
    pub fn take(path: PathBuf) -> Result<Option<Self>, Error> {
        let file = match File::open(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.during("open", &path)?,
        };
        file.lock_shared().during("lock", &path)?;
        Ok(is_named(&file, &path).then_some(Self { path, _locked: file }))
    }

    /// Calls `make` again if what it made is pruned before it is locked.
    pub fn of(mut make: impl FnMut() -> Result<PathBuf, Error>) -> Result<Self, Error> {
        loop {
            if let Some(lease) = Self::take(make()?)? {
                return Ok(lease);
            }
        }
    }
}

impl Cache {
    /// Removes downloaded layers, converted and resized images, and what killed conversions left.
    /// It waits for nobody, and leaves what a build is using. Returns the bytes freed.
    pub fn prune(&self) -> Result<u64, Error> {
        let mut freed = 0;
        for shelf in [RESOLVED, CONVERTED, RESIZED, BLOBS] {
            for path in list(&self.dir().join(shelf))? {
                freed += remove_unless_locked(&path, &path)?;
            }
        }
        for path in list(&self.dir().join("builds"))? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let is_ours = name.starts_with(CONVERTED) || name.starts_with(RESIZED);
            if is_ours && name.ends_with(".partial") {
                freed += remove_unless_locked(&path, &path.with_extension("lock"))?;
            }
        }
        Ok(freed)
    }
}

fn list(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    match fs::read_dir(dir) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .during("list", dir),
    }
}

fn remove_unless_locked(path: &Path, lock: &Path) -> Result<u64, Error> {
    let remove = || -> io::Result<u64> {
        let file = File::open(lock)?;
        if file.try_lock().is_err() || !is_named(&file, lock) {
            return Ok(0);
        }
        let entries = WalkDir::new(path).into_iter().flatten().flat_map(|entry| entry.metadata());
        let bytes = entries.filter(|stat| stat.nlink() == 1).map(|stat| stat.blocks() * 512).sum();
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
        Ok(bytes)
    };
    match remove() {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(0),
        removed => removed.during("remove", path),
    }
}

fn is_named(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), fs::metadata(path)), (Ok(a), Ok(b)) if a.ino() == b.ino())
}
