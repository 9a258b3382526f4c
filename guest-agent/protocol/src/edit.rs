//! Changes to a sandbox's files, in pieces of a bounded size.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A batch ends once it has this many bytes. No piece of a file is larger.
pub const EDIT_BATCH_BYTES: usize = 256 << 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    #[serde(with = "serde_bytes")]
    pub path: Vec<u8>,
    pub change: Change,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// One that is there already keeps what it holds, unless `is_emptied`.
    Folder {
        mode: u32,
        is_emptied: bool,
    },
    /// The piece at offset 0 comes first, and makes the file anew. Gaps are zeros.
    File {
        mode: u32,
        /// Since the Unix epoch.
        modified: Option<Duration>,
        offset: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Link {
        #[serde(with = "serde_bytes")]
        target: Vec<u8>,
    },
    Remove,
    /// Another name for a file that an earlier edit made.
    HardLink {
        #[serde(with = "serde_bytes")]
        target: Vec<u8>,
    },
}

impl Edit {
    /// About how long it is when encoded.
    pub fn bytes(&self) -> usize {
        let content = match &self.change {
            Change::File { bytes, .. }
            | Change::Link { target: bytes }
            | Change::HardLink { target: bytes } => bytes.len(),
            Change::Folder { .. } | Change::Remove => 0,
        };
        self.path.len() + content + 32
    }
}

/// The next batch of `edits`, which is empty at their end.
pub fn next_batch<E>(edits: &mut impl Iterator<Item = Result<Edit, E>>) -> Result<Vec<Edit>, E> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while bytes < EDIT_BATCH_BYTES
        && let Some(edit) = edits.next().transpose()?
    {
        bytes += edit.bytes();
        batch.push(edit);
    }
    Ok(batch)
}
