//! The folder of blobs.
//!
//! Whoever uses a blob holds a shared lock on it, and the collector removes only what it can lock
//! alone. A blob is hashed again only when its stamp, which any write changes, is not on record, so
//! checking one costs the same whatever its size. Names change only under the folder's own lock.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use warmfork_layers::sparse;

use crate::background::Chores;
use crate::blob::{Blob, BlobRef, Draft, STAGED_PREFIX, digest, is_blob_name};
use crate::catalog::Catalog;
use crate::error::{Error, failed_to};
use crate::{lock, random_name};

/// A blob, or what is wrong with it.
pub(crate) type Checked = Result<Arc<Blob>, String>;

#[derive(Debug)]
pub(crate) struct Blobs {
    pub directory: PathBuf,
    catalog: Arc<Catalog>,
    chores: Chores,
    known: Mutex<HashMap<String, Known>>,
}

/// What this process remembers of a name.
#[derive(Debug, Default)]
struct Known {
    open: Weak<Blob>,
    good_stamp: Stamp,
    is_in_page_cache: bool,
}

impl Blobs {
    pub fn new(directory: PathBuf, catalog: Arc<Catalog>, chores: Chores) -> Self {
        Self { directory, catalog, chores, known: Mutex::default() }
    }

    pub fn open(&self, reference: &BlobRef) -> Result<Checked, Error> {
        if let Some(blob) = self.open_and_unchanged(reference) {
            return Ok(Ok(blob));
        }
        let fault = |what: &str| {
            Ok(Err(format!("{} {what}", self.directory.join(&reference.name).display())))
        };
        let Some((blob, metadata)) = self.hold(reference)? else {
            // A staged blob may have been sealed since its manifest was written.
            return match self.catalog.digest_of(&reference.name)? {
                Some(name) => self.open(&BlobRef { name, bytes: reference.bytes }),
                None => fault("is missing"),
            };
        };
        if metadata.len() != reference.bytes {
            return fault(&format!("has {} bytes, not {}", metadata.len(), reference.bytes));
        }
        let stamp = Stamp::of(&metadata);
        if blob.is_sealed() && self.know(&reference.name, |known| known.good_stamp != stamp) {
            let found = match self.catalog.digest_of(&stamp.key())? {
                Some(digest) => digest,
                None => {
                    let (digest, _) = digest(&blob.file).map_err(failed_to("read", &blob.path))?;
                    self.catalog.add_stamp(&stamp.key(), &digest)?;
                    digest
                }
            };
            if found != reference.name {
                return fault("does not match its checksum");
            }
            self.know(&reference.name, |known| known.good_stamp = stamp);
        }
        Ok(Ok(blob))
    }

    /// What each fork of a deep chain finds, for hundreds of files.
    fn open_and_unchanged(&self, reference: &BlobRef) -> Option<Arc<Blob>> {
        let known = |it: &Known| Some((it.open.upgrade()?, it.good_stamp));
        let (blob, good) = lock(&self.known).get(&reference.name).and_then(known)?;
        let now = blob.file.metadata().ok().filter(|file| file.nlink() > 0)?;
        (Stamp::of(&now) == good && good.bytes == reference.bytes).then_some(blob)
    }

    /// Starts reading a blob into the page cache, once. KVM gives a guest a private copy of each
    /// page that it had to wait for.
    pub fn prefetch(&self, blob: &Blob) {
        let name = &blob.reference.name;
        if !self.know(name, |known| std::mem::replace(&mut known.is_in_page_cache, true)) {
            blob.prefetch();
        }
    }

    /// A file of `bytes` zeros.
    pub fn draft(&self, bytes: u64) -> Result<Draft, Error> {
        let name = format!("{STAGED_PREFIX}{}", random_name());
        let path = self.directory.join(&name);
        let create = || {
            // The collector takes this alone, so it never sees a draft that is not locked.
            let directory = File::open(&self.directory)?;
            directory.lock_shared()?;
            let file = File::create_new(&path)?.into();
            let draft = Draft { name, path: path.clone(), file, is_kept: false };
            draft.file.lock_shared().and_then(|()| draft.file.set_len(bytes)).map(|()| draft)
        };
        create().map_err(failed_to("write to", &self.directory))
    }

    /// A draft, as the blob that it is going to be.
    pub fn foresee(&self, draft: &Draft, reference: BlobRef) -> Result<Arc<Blob>, Error> {
        let file = File::open(&draft.path).and_then(|file| file.lock_shared().map(|()| file));
        let file = file.map_err(failed_to("open", &draft.path))?.into();
        let (path, chores) = (self.directory.join(&reference.name), self.chores.clone());
        Ok(Blob { reference, path, file, sealed: Mutex::default(), chores }.into())
    }

    /// Ends the writing.
    pub fn stage(&self, mut draft: Draft) -> Result<Arc<Blob>, Error> {
        let reference = BlobRef { name: draft.name.clone(), bytes: draft.fill(sparse::length)? };
        let blob = self.open(&reference)?.map_err(|fault| self.lost(fault))?;
        self.know(&reference.name, |known| known.is_in_page_cache = true);
        draft.is_kept = true;
        Ok(blob)
    }

    /// Copies a user's file in, unless it is unchanged since it was last copied.
    pub fn import(&self, path: &Path) -> Result<Arc<Blob>, Error> {
        let source = File::open(path).map_err(failed_to("open", path))?;
        let metadata = source.metadata().map_err(failed_to("read", path))?;
        if let Some(name) = self.catalog.digest_of(&Stamp::of(&metadata).key())?
            && let Ok(blob) = self.open(&BlobRef { name, bytes: metadata.len() })?
        {
            return Ok(blob);
        }
        let draft = self.draft(metadata.len())?;
        draft.fill(|file| sparse::for_each_run(&source, |at, run| file.write_all_at(run, at)))?;
        let blob = self.seal(&self.stage(draft)?)?;
        self.catalog.add_stamp(&Stamp::of(&metadata).key(), &blob.reference.name)?;
        Ok(blob)
    }

    /// The same bytes, without zeros, on the disk and named by content. The name itself is
    /// durable after [`Self::sync_names`].
    pub fn seal(&self, blob: &Arc<Blob>) -> Result<Arc<Blob>, Error> {
        if blob.is_sealed() {
            return Ok(blob.clone());
        }
        let mut sealed = lock(&blob.sealed);
        if let Some(sealed) = &*sealed {
            return Ok(sealed.clone());
        }
        let (name, zeros) = digest(&blob.file).map_err(failed_to("read", &blob.path))?;
        // Another process may be sealing it too, and have gone further.
        if let Ok(writable) = File::options().write(true).open(&blob.path) {
            sparse::punch(&writable, &zeros).map_err(failed_to("write", &blob.path))?;
        }
        // Jails read it under their own uids. The folder keeps everyone else out.
        let read_only = blob.file.set_permissions(Permissions::from_mode(0o444));
        read_only.map_err(failed_to("write", &blob.path))?;
        // Linux reports a failed write to the disk once, so a second try would seem to work.
        let synced = blob.file.sync_all().inspect_err(|_| drop(fs::remove_file(&blob.path)));
        synced.map_err(failed_to("sync", &blob.path))?;
        Ok(sealed.insert(self.rename(blob, BlobRef { name, bytes: blob.bytes() })?).clone())
    }

    pub fn sync_names(&self) -> Result<(), Error> {
        let synced = File::open(&self.directory).and_then(|directory| directory.sync_all());
        synced.map_err(failed_to("sync", &self.directory))
    }

    pub fn names(&self) -> Result<Vec<String>, Error> {
        let entries = fs::read_dir(&self.directory).map_err(failed_to("list", &self.directory))?;
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        Ok(names.filter(|name| is_blob_name(name)).collect())
    }

    /// Removes a blob, by either of its names, if no tag names it and nobody holds it.
    pub fn collect(&self, name: &str) -> Result<(), Error> {
        if self.catalog.is_referenced(name)? {
            return Ok(());
        }
        let (path, folder_lock) = (self.directory.join(name), self.lock_names()?);
        let Ok(file) = File::open(&path) else {
            drop(folder_lock);
            lock(&self.known).remove(name);
            return self.catalog.digest_of(name)?.map_or(Ok(()), |digest| self.collect(&digest));
        };
        // A holder may have tagged it, and let go of it, since the first look.
        if file.try_lock().is_ok() && !self.catalog.is_referenced(name)? {
            fs::remove_file(&path).map_err(failed_to("remove", &path))?;
            crate::step("collect.removed");
            lock(&self.known).remove(name);
            self.catalog.remove_stamps(name)?;
        }
        // Before the file is closed, which frees its blocks and may take long.
        drop(folder_lock);
        Ok(())
    }

    /// Gives a staged blob its content's name, or finds the blob that has it already.
    fn rename(&self, blob: &Blob, reference: BlobRef) -> Result<Arc<Blob>, Error> {
        let _folder_lock = self.lock_names()?;
        self.catalog.add_stamp(&blob.reference.name, &reference.name)?;
        crate::step("store.hashed");
        if let Ok(existing) = self.open(&reference)? {
            let _ = fs::remove_file(&blob.path);
            return Ok(existing);
        }
        let path = self.directory.join(&reference.name);
        let renamed = fs::rename(&blob.path, &path).and_then(|()| blob.file.metadata());
        let metadata = renamed.map_err(failed_to("write", &path))?;
        crate::step("store.renamed");
        self.catalog.add_stamp(&Stamp::of(&metadata).key(), &reference.name)?;
        let was_cached = self.know(&blob.reference.name, |known| known.is_in_page_cache);
        self.know(&reference.name, |known| known.is_in_page_cache = was_cached);
        self.open(&reference)?.map_err(|fault| self.lost(fault))
    }

    /// Opens and locks a file, once for the whole process. `None` if it is missing.
    fn hold(&self, reference: &BlobRef) -> Result<Option<(Arc<Blob>, Metadata)>, Error> {
        let with_metadata = |blob: Arc<Blob>| {
            let metadata = blob.file.metadata().map_err(failed_to("read", &blob.path))?;
            Ok((metadata.nlink() > 0).then_some((blob, metadata)))
        };
        let open = lock(&self.known).get(&reference.name).and_then(|known| known.open.upgrade());
        if let Some(held) = open.map(with_metadata).transpose()?.flatten() {
            return Ok(Some(held));
        }
        let path = self.directory.join(&reference.name);
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.map_err(failed_to("open", &path))?,
        };
        file.lock_shared().map_err(failed_to("lock", &path))?;
        let (sealed, chores) = (Mutex::default(), self.chores.clone());
        let blob = Blob { reference: reference.clone(), path, file: file.into(), sealed, chores };
        let blob = Arc::new(blob);
        self.know(&reference.name, |known| known.open = Arc::downgrade(&blob));
        with_metadata(blob)
    }

    fn know<T>(&self, name: &str, visit: impl FnOnce(&mut Known) -> T) -> T {
        visit(lock(&self.known).entry(name.into()).or_default())
    }

    fn lock_names(&self) -> Result<File, Error> {
        let locked = File::open(&self.directory).and_then(|folder| folder.lock().map(|()| folder));
        locked.map_err(failed_to("lock", &self.directory))
    }

    fn lost(&self, fault: String) -> Error {
        failed_to("keep a file in", &self.directory)(io::Error::other(fault))
    }
}

/// Changes with every write to a file.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Stamp {
    device: u64,
    inode: u64,
    bytes: u64,
    changed: (i64, i64),
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        let changed = (file.ctime(), file.ctime_nsec());
        Self { device: file.dev(), inode: file.ino(), bytes: file.len(), changed }
    }

    /// As the catalog has it.
    fn key(self) -> String {
        let Self { device, inode, bytes, changed: (seconds, nanoseconds) } = self;
        format!("{device}:{inode}:{bytes}:{seconds}.{nanoseconds:09}")
    }
}
