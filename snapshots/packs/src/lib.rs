//! Snapshots as files and as OCI artifacts. Every call blocks.
//!
//! ```text
//! a snapshot's files ── cut and compress ──▶ parts ──▶ a registry, or a tar file
//! ```
//!
//! Whatever is read is untrusted. `docs/packs.md` states the format.

mod archive;
mod artifact;
mod error;
mod export;
mod file;
mod import;
mod part;
mod pulls;
mod remote;
mod workers;

use warmfork_snapshots::Summary;

pub use error::{Error, ErrorKind};
pub use file::{pack, unpack};
pub use pulls::prune;
pub use remote::{pull, push};

/// Is given one line at a time, for a person to read.
pub type Progress<'a> = &'a (dyn Fn(&str) + Send + Sync);

/// Bytes are those of compressed parts, and leave out the few of metadata.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Transfer {
    pub moved_bytes: u64,
    /// What was there already.
    pub skipped_bytes: u64,
    /// Of the OCI manifest.
    pub digest: Option<String>,
}

/// Is given the tag and the summary, and refuses with a reason.
pub type Check<'a> = &'a dyn Fn(&str, &Summary) -> Result<(), String>;

pub struct Import<'a> {
    /// By default, the tag that it was packed under.
    pub tag: Option<String>,
    /// Whether it may take the tag from a different snapshot.
    pub replace: bool,
    /// Called before any bulk data is read. Its reason becomes [`Error::Refused`].
    pub check: Check<'a>,
}

impl Transfer {
    fn count(&mut self, bytes: u64, has_moved: bool) {
        *if has_moved { &mut self.moved_bytes } else { &mut self.skipped_bytes } += bytes;
    }

    /// Tells of the part `index`, of `count`.
    fn report(&self, progress: Progress, verb: &str, index: usize, count: usize) {
        let mib = self.moved_bytes as f64 / f64::from(1 << 20);
        progress(&format!("{verb} part {} of {count}, {mib:.1} MiB so far", index + 1));
    }
}
