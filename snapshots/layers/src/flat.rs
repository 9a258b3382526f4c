//! A disk that is one plain file, for a monitor that can be served no other kind.
//!
//! With reflinks, holding an instant is a clone, and FIEMAP tells what changed. Without, the file
//! is compared with its base while the guest stands still.

use std::fs::File;
use std::io;

use rustix::fs::ioctl_ficlone;

use crate::{Runs, Stack, fiemap, sparse};

#[derive(Debug)]
pub struct FlatDisk {
    live: File,
    base: Stack,
    /// A clone of the live file from when it was equal to the base.
    reference: Option<File>,
    held: Option<Held>,
}

#[derive(Debug)]
enum Held {
    Clone(File),
    Changes(File, Runs),
}

impl FlatDisk {
    /// Writes `base` to `live`. Both files are empty, and on one filesystem.
    pub fn create(live: File, base: Stack, scratch: File) -> io::Result<Self> {
        base.flatten_into(&live)?;
        let reference = ioctl_ficlone(&scratch, &live).ok().map(|()| scratch);
        Ok(Self { live, base, reference, held: None })
    }

    /// One that has been in use since it was `base`.
    pub fn resume(live: File, base: Stack) -> Self {
        Self { live, base, reference: None, held: None }
    }

    /// Keeps the disk as it is now, in `scratch`. The guest must not be using it.
    pub fn hold(&mut self, scratch: File) -> io::Result<()> {
        self.held = Some(match ioctl_ficlone(&scratch, &self.live) {
            Ok(()) => Held::Clone(scratch),
            Err(_) => {
                let runs = self.base.differences(&self.live, &self.all_data(&self.live)?)?;
                sparse::copy_runs(&self.live, 0, &scratch, &runs)?;
                Held::Changes(scratch, runs)
            }
        });
        Ok(())
    }

    /// Copies what differed from the base at the last [`Self::hold`] to `target`, and says which.
    pub fn export(&self, target: &File) -> io::Result<Runs> {
        let (source, runs) = match self.held.as_ref().ok_or(io::ErrorKind::NotFound)? {
            Held::Changes(file, runs) => (file, runs.clone()),
            Held::Clone(file) => {
                let unshared = self.reference.as_ref().map(|old| fiemap::unshared(old, file));
                let candidates = unshared.and_then(Result::ok);
                let candidates = candidates.map_or_else(|| self.all_data(file), Ok)?;
                (file, self.base.differences(file, &candidates)?)
            }
        };
        sparse::copy_runs(source, 0, target, &runs).map(|()| runs)
    }

    /// `base` must hold what the disk did at the last [`Self::hold`].
    pub fn rebase(&mut self, base: Stack) {
        self.base = base;
        self.reference = match self.held.take() {
            Some(Held::Clone(file)) => Some(file),
            _ => None,
        };
    }

    fn all_data(&self, file: &File) -> io::Result<Runs> {
        Ok(sparse::extents(file)?.union(&self.base.data()?))
    }
}
