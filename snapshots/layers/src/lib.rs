//! Files made of layers.
//!
//! A layer is a sparse file that holds some blocks, each at its own offset. A [`Map`] says which
//! layer holds each block, and a [`Stack`] is a map with its layers. Guest memory and disks are
//! both stacks. Opening one costs the same whatever its size, and whatever its history.

pub mod compressed;
mod disk;
mod fiemap;
mod flat;
mod map;
mod overlay;
mod plan;
mod runs;
pub mod sparse;
mod stack;
pub mod supply;

pub use disk::CowDisk;
pub use flat::FlatDisk;
pub use map::{Kind, MAX_LAYERS, Map, Piece};
pub use overlay::Overlay;
pub use runs::Runs;
pub use stack::{Reader, Stack};

/// The unit of copy-on-write: a page of memory, or a block of a disk.
pub const BLOCK_BYTES: u64 = 4096;

fn malformed(reason: impl Into<String>) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, reason.into())
}
