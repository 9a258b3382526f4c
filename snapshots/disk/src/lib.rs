//! A copy-on-write disk over an image and sealed layers.
//!
//! Opening one costs the same whatever its size, on any filesystem with sparse files.

mod disk;
mod layer;
pub mod sparse;

pub use disk::CowDisk;

/// The unit of copy-on-write.
pub const BLOCK_BYTES: u64 = 4096;
