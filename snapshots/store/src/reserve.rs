//! A little space held back, because even deleting a tag writes to the catalog.

use std::fs::{self, File};
use std::path::PathBuf;

use rustix::fs::{FallocateFlags, fallocate};

use crate::Error;

const BYTES: u64 = 4 << 20;

#[derive(Debug)]
pub(crate) struct Reserve(pub PathBuf);

impl Reserve {
    /// Takes it again if there is ample room, so that it is never what fills the disk.
    pub fn refill(&self) {
        let free = self.0.parent().and_then(|folder| rustix::fs::statvfs(folder).ok());
        if free.is_some_and(|free| free.f_bavail.saturating_mul(free.f_frsize) > 2 * BYTES)
            && let Ok(file) = File::create_new(&self.0)
        {
            let _ = fallocate(file, FallocateFlags::empty(), 0, BYTES);
        }
    }

    /// If the catalog fails, gives the space up and tries once more. SQLite calls some failures for
    /// lack of space I/O errors.
    pub fn drawing_on<T>(&self, work: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
        match work() {
            Err(Error::Catalog(_)) if fs::remove_file(&self.0).is_ok() => work(),
            other => other,
        }
    }
}
