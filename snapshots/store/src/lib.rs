//! Tagged snapshots and their images on local storage. Every call blocks.
//!
//! Any number of processes may share one store. `docs/storage.md` states the formats.

mod blobs;
mod catalog;
mod error;
mod manifest;
mod store;

pub use blobs::Blob;
pub use error::Error;
pub use manifest::{BlobRef, Cpu, Machine, Manifest, Origin};
pub use store::{Captured, Snapshot, Store};
