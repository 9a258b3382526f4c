//! How a controller drives the processes that serve a guest's disk and its pages.

use serde::{Deserialize, Serialize};

/// The most pages in a working set.
pub const MAX_WORKING_SET_PAGES: usize = 8192;

/// Each is answered by a `Result<(), String>`.
#[derive(Debug, Serialize, Deserialize)]
pub enum DiskCommand {
    /// Sends later writes to a new overlay. Descriptor: the overlay.
    Switch,
    /// Lets go of all overlays but the last. Descriptors: a stack that holds what they did.
    Rebase,
    /// See [`crate::builtin::Command::Mark`].
    Mark(String),
}

/// Each is answered by a `Result<Vec<u32>, String>`, and none before the working set is in place.
#[derive(Debug, Serialize, Deserialize)]
pub enum PageCommand {
    /// The answer is empty.
    Ping,
    /// The answer is the numbers of the first pages that the guest had to wait for.
    Touched,
    /// See [`crate::builtin::Command::Mark`].
    Mark(String),
}

/// A part of a guest's memory.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Region {
    /// Where it is in the monitor.
    #[serde(rename = "base_host_virt_addr")]
    pub address: u64,
    /// Where it is among the memory's bytes.
    pub offset: u64,
    pub size: u64,
}
