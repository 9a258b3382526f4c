//! What the host and the Monty processes say to each other.
//!
//! The parent keeps [`SPARE_CHILDREN`] offers waiting on its control socket, and makes another for
//! each byte that the host sends. A child reads a [`Job`], and then trades [`Report`]s for
//! [`Reply`]s. It prints into a shared file, so that its output survives however it ends.

use std::time::Duration;

pub use postcard::from_bytes as decode;
use serde::{Deserialize, Serialize};

pub const SPARE_CHILDREN: usize = 3;
pub const MAX_CALLS_AT_ONCE: usize = 16;
pub const MAX_REQUEST_BYTES: usize = 1 << 20;
/// A frame starts with the length of the rest, as a little-endian `u32`.
pub const FRAME_HEADER_BYTES: usize = 4;
/// The shared file starts with the count of bytes printed, kept or not, as a native `u64`.
pub const STDOUT_HEADER_BYTES: usize = 8;

/// A child's pid, or why there is none. Its socket, its pidfd and its shared file come with it.
pub type Offer<'a> = Result<i32, &'a str>;

#[derive(Serialize, Deserialize)]
pub struct Job<'a> {
    pub source: &'a str,
    pub context: &'a str,
    pub file_name: &'a str,
    pub wants_value: bool,
    pub timeout: Duration,
    pub output_bytes: usize,
    pub memory_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Reply<'a> {
    pub call: u32,
    pub json: &'a str,
}

#[derive(Serialize, Deserialize)]
pub enum Report<'a> {
    Call { call: u32, json: &'a str },
    Finished { outcome: Outcome, cpu_time: Duration },
}

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    Done {
        value: String,
        is_cut: bool,
    },
    Raised(Raised),
    /// CPython might have done otherwise. It is a result only once a callback has fired.
    Gap(Raised),
    OutOfMemory {
        may_be_gap: bool,
    },
    Broken(String),
}

#[derive(Serialize, Deserialize)]
pub struct Raised {
    pub class: String,
    pub message: String,
    pub traceback: String,
    pub line: Option<u32>,
}

impl Raised {
    pub fn without_frames(class: &str, message: String, line: Option<u32>) -> Self {
        Self { class: class.into(), traceback: format!("{class}: {message}\n"), message, line }
    }
}

impl Outcome {
    pub fn lacks(feature: &str, line: Option<u32>) -> Self {
        let message = format!("Monty lacks {feature}");
        Self::Gap(Raised::without_frames("NotImplementedError", message, line))
    }
}

pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![0; FRAME_HEADER_BYTES])
        .expect("every message can be encoded");
    write_header(&mut bytes);
    bytes
}

/// Frames a message without allocating, if it fits.
pub fn frame_into<'a>(message: &impl Serialize, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let length = postcard::to_slice(message, buffer.get_mut(FRAME_HEADER_BYTES..)?).ok()?.len();
    let bytes = &mut buffer[..FRAME_HEADER_BYTES + length];
    write_header(bytes);
    Some(bytes)
}

fn write_header(bytes: &mut [u8]) {
    let (header, body) = bytes.split_at_mut(FRAME_HEADER_BYTES);
    header.copy_from_slice(&(body.len() as u32).to_le_bytes());
}
