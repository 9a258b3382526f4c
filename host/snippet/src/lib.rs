//! What the rungs that have no guest agent, `wasm` and `monty`, are given and give back.

mod integers;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

pub use integers::has_wide_integer;
pub use warmfork_protocol::{Ending, Exception, Stream};

/// What tracebacks call a snippet.
pub const FILE_NAME: &str = "<string>";

#[derive(Clone)]
pub struct Snippet {
    /// A module's text, in which top-level `await` is legal.
    pub source: String,
    /// Whether the `repr` of a last expression is wanted, as [`Stream::Value`].
    pub wants_value: bool,
    /// JSON: `{"vars": {name: value}, "async": [name], "sync": [name], "token": text}`. Each
    /// variable becomes a global, and so does a stub for each callback, in the form named.
    pub context: String,
    /// Wall time, with that spent in callbacks.
    pub timeout: Duration,
    /// The most bytes kept of each stream.
    pub output_bytes: usize,
    pub memory_bytes: u64,
    pub bridge: Bridge,
}

/// Serves one callback, and checks all about it. It always answers, within its own time limit.
///
/// A request is JSON: `{"token", "helper": name, "args": [..], "kwargs": {..}}`. A reply is
/// `{"ok": true, "result": value}`, or `{"ok": false, "error": text}`, for which the stub raises
/// `RuntimeError(text)`. A stub that is given anything but JSON values raises `TypeError`.
///
/// A rung passes on at most 16 requests at a time, and the others wait in the child. A stub whose
/// request is over 1 MiB raises `RuntimeError("bridge_error:RequestTooLarge (the limit is 1 MiB)")`.
pub type Bridge =
    Arc<dyn Fn(Vec<u8>) -> Pin<Box<dyn Future<Output = Vec<u8>> + Send>> + Send + Sync>;

/// What a snippet did. Every ending is its own doing.
#[derive(Debug, Clone)]
pub struct Ran {
    pub ending: Ending,
    /// By `Stream as usize`. What was printed survives any ending.
    pub output: [Vec<u8>; 3],
    /// The streams that reached their limit.
    pub truncated: Vec<Stream>,
    pub cpu_time: Duration,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum Failure {
    /// The rung lacks something that this code needs. Legal only while no callback has fired.
    #[error("{0}")]
    Rejected(String),
    /// The machinery broke, or cannot be set up. It may end in `. Fix: ` and what to do.
    #[error("{0}")]
    Broken(String),
}
