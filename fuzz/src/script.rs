//! An input as a list of steps, each in postcard.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Bounds an input's time, and the buffers that its steps ask for.
const MAX_STEPS: usize = 64;

/// Bytes that are no step are skipped, so that a mutation spoils one step and not the rest.
pub fn steps<T: DeserializeOwned>(mut input: &[u8]) -> impl Iterator<Item = T> {
    let next = move || {
        while let Some((_, after_first)) = input.split_first() {
            let parsed = postcard::take_from_bytes(input).ok();
            input = parsed.as_ref().map_or(after_first, |&(_, rest)| rest);
            if let Some((step, _)) = parsed {
                return Some(step);
            }
        }
        None
    };
    std::iter::from_fn(next).take(MAX_STEPS)
}

pub fn encode<T: Serialize>(steps: &[T]) -> Vec<u8> {
    steps.iter().flat_map(|step| postcard::to_stdvec(step).unwrap()).collect()
}

/// A change to something that is valid, and too long or too intricate to come from an input.
#[derive(Default, Serialize, Deserialize)]
pub struct Splice {
    pub at: u16,
    pub removed: u8,
    pub inserted: Vec<u8>,
}

impl Splice {
    pub fn apply(&self, bytes: &mut Vec<u8>) {
        let start = usize::from(self.at) % (bytes.len() + 1);
        let end = bytes.len().min(start + usize::from(self.removed));
        bytes.splice(start..end, self.inserted.iter().copied());
    }
}

/// `bytes`, and then a hole up to `length`.
pub fn file_of(bytes: &[u8], length: u64) -> File {
    let file = File::from(memfd_create("fuzz", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(length).unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file
}
