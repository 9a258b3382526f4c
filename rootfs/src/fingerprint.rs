//! Tells whether a file or a folder has changed, without reading its content.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::Error;

pub(crate) struct Fingerprint {
    pub hex: String,
    last_change: Duration,
}

impl Fingerprint {
    /// It covers each entry's ctime, which every change moves and no program can set back.
    pub fn of(root: &Path) -> Result<Self, Error> {
        let unreadable = |cause: &dyn std::fmt::Display| Error::BadRootFilesystem {
            path: root.to_owned(),
            why: format!("{cause}. Check the path and its permissions"),
        };
        let root = root.canonicalize().map_err(|cause| unreadable(&cause))?;
        let mut hash = Sha256::new();
        let mut last_change = Duration::ZERO;
        for entry in WalkDir::new(&root).sort_by_file_name() {
            let entry = entry.map_err(|cause| unreadable(&cause))?;
            let stat = entry.metadata().map_err(|cause| unreadable(&cause))?;
            hash.update(entry.path().as_os_str().as_bytes());
            hash.update([0]);
            let times = [stat.mtime(), stat.mtime_nsec(), stat.ctime(), stat.ctime_nsec()];
            let access = [stat.mode(), stat.uid(), stat.gid()].map(u64::from);
            let identity = [stat.dev(), stat.ino(), stat.size()];
            for field in times.map(i64::cast_unsigned).iter().chain(&access).chain(&identity) {
                hash.update(field.to_le_bytes());
            }
            let changed = Duration::new(stat.ctime().max(0) as u64, stat.ctime_nsec() as u32);
            last_change = last_change.max(changed);
        }
        Ok(Self { hex: hex::encode(hash.finalize()), last_change })
    }

    /// Call it before reading the content. Two writes in one tick of the filesystem's clock leave
    /// the same ctime, so this waits until the tick of the last write is over.
    pub fn settle(&self) {
        let counts_seconds = self.last_change.subsec_nanos() == 0;
        let tick = Duration::from_millis(if counts_seconds { 2000 } else { 20 });
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        thread::sleep((self.last_change + tick).saturating_sub(now).min(tick));
    }
}

/// A file name that stands for `text`.
pub(crate) fn key(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..20])
}
