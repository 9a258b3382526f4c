//! What a host says to the agent as a warm parent, on the rungs that have no VM.
//!
//! The agent is started with [`LAUNCH_ARGUMENT`] and a [`crate::Channel`] as its standard input. It
//! is sent one [`Setup`], and then [`Order`]s, each of which it answers in turn with a
//! `Result<Status, String>`. It ends, with all its children, when the channel does.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Setting;

pub const LAUNCH_ARGUMENT: &str = "launch";
/// Who a root's sandboxes are on the host. Limits on processes do not bind root itself.
pub const UNPRIVILEGED_ID: u32 = 0x6fff_ffff;

#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    /// The image, as a folder. `None` gives an empty one, to find out whether confinement works.
    pub tree: Option<OsString>,
    /// The OCI runtime to start the parent with, if it is to be a container.
    pub runtime: Option<OsString>,
    /// The reading of `CLOCK_BOOTTIME` at which the kernel kills it.
    pub expires_at: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Starts Python, if the image has one, and imports these modules into it.
    Warm { preload: Vec<String> },
    /// Makes a sandbox, and answers with its pidfd. Its agent takes each connection beside a
    /// byte on the channel sent, and ends when that channel and the last connection have.
    Fork { memory_bytes: u64 },
    /// Forks the parent itself. The copy takes its orders from the channel sent.
    Layer,
    /// Comes before all others. Where it `is_for_build`, its sandboxes can tell their edits.
    Configure { setting: Setting, is_for_build: bool },
}
