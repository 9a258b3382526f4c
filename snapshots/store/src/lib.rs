//! Tagged snapshots, their layers and their lineage, on local storage. Every call blocks.
//!
//! ```text
//! drafts ── publish ──▶ tagged, and can be forked ── in the background ──▶ durable
//!                                                   compact, hash, sync
//! ```
//!
//! Any number of processes may share one store. `docs/storage.md` states the formats.

mod arrival;
mod background;
mod blob;
mod blobs;
mod catalog;
mod compaction;
mod contents;
mod error;
mod lineage;
mod manifest;
mod portable;
mod publish;
mod reserve;
mod store;

pub use arrival::Arrival;
pub use blob::{Blob, Draft};
pub use contents::{Contents, Layered};
pub use error::Error;
pub use lineage::{Dependents, Lineage, Node};
pub use manifest::{Cpu, Machine, Origin, Summary, boot_id};
pub use portable::Portable;
pub use publish::{Base, Captured, Change, Naming};
pub use store::{Listed, Snapshot, Store};

/// Locks plain data, which a panic elsewhere cannot leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Logs a point between two changes, at which a kill must do no harm.
fn step(name: &str) {
    tracing::trace!(target: "step", step = name);
}

/// 64 hex digits that nothing else has.
fn random_name() -> String {
    let mut bytes = [0; 32];
    let flags = rustix::rand::GetRandomFlags::empty();
    let filled = rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags));
    assert_eq!(filled, Ok(32), "the kernel fills any request of up to 256 random bytes");
    blake3::Hash::from_bytes(bytes).to_hex().to_string()
}
