//! Processes that belong to the sandbox, and not to a call.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Ending, Setting, Stream};

/// Chosen by the agent, and never used twice in a sandbox or its branches' children.
pub type ProcessId = u64;

/// The most that a sandbox remembers.
pub const MAX_PROCESSES: usize = 256;
/// The most output kept of one process, and of all those that have ended together.
pub const MAX_KEPT_BYTES: usize = 16 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub argv: Vec<String>,
    pub setting: Setting,
    pub input: Input,
    pub timeout: Option<Duration>,
    pub kept_bytes: u32,
    /// No output is dropped until a reader has asked for what follows it.
    pub holds_output: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Input {
    Empty,
    Open,
    Terminal(Window),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ProcessOrder {
    /// Answered by [`crate::Reply::Progress`]: with the output from `offset` on, if there is one.
    /// It waits up to `wait` for such output, or for the end.
    Watch {
        offset: Option<u64>,
        wait: Duration,
    },
    /// Answered once all of it has been taken.
    Write(#[serde(with = "serde_bytes")] Vec<u8>),
    CloseInput,
    Signal(i32),
    Resize(Window),
    /// Kills all that it started.
    Forget,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProcessState {
    pub id: ProcessId,
    pub pid: u32,
    /// Cut short, if it is long.
    pub argv: Vec<String>,
    pub has_terminal: bool,
    pub ending: Option<Ending>,
    pub cpu_time: Duration,
    /// The offsets of the output that is kept.
    pub output: std::ops::Range<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    pub stream: Stream,
    pub offset: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}
