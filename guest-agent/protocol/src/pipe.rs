//! Byte streams inside the link: file transfers, and connections to the guest's ports.
//!
//! The host pulls and pushes each piece, so neither side holds more than it has asked for.

use serde::{Deserialize, Serialize};

/// Chosen by the host, and unique within a session, with which every pipe ends.
pub type PipeId = u64;

/// The most bytes in one read or write.
pub const MAX_PIECE_BYTES: usize = 256 << 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum PipeOrder {
    /// Starts a task, as `user` or else the sandbox's.
    OpenFiles { task: FileTask, user: Option<String> },
    /// Answered once the port has accepted.
    OpenPort(u16),
    /// Answered once all of it has been taken.
    Write(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Says that what was written is whole.
    Finish,
    /// Answered by [`crate::Reply::Bytes`], which is empty at a good end.
    Read,
    /// Gives up whatever was not finished.
    Close,
    /// Like `OpenFiles`, but the task first reads the [`crate::Bypass`] of this id to its end.
    OpenBypassed { task: FileTask, user: Option<String>, bypass: u64 },
}

/// What it has to tell is read from its pipe: [`FileInfo`] in postcard, unless noted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FileTask {
    /// Stores what is written.
    Upload {
        path: String,
        mode: Option<u32>,
    },
    /// Tells the mode (u32, little-endian), and then the bytes.
    Download {
        path: String,
    },
    Stat {
        path: String,
    },
    /// Tells of each entry.
    List {
        path: String,
    },
    MakeFolder {
        path: String,
        mode: Option<u32>,
    },
    Move {
        from: String,
        to: String,
    },
    /// Tells nothing.
    Remove {
        path: String,
        is_recursive: bool,
    },
    /// Unpacks the tar archive that is written.
    Unpack {
        path: String,
    },
    /// Tells a tar archive.
    Archive {
        path: String,
    },
}

/// The most entries of a folder that are listed.
pub const MAX_LISTED: usize = 100_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileInfo {
    pub name: String,
    /// All of `st_mode`.
    pub mode: u32,
    pub size: u64,
    pub uid: u32,
    pub gid: u32,
    pub modified_unix: i64,
    pub target: Option<String>,
}
