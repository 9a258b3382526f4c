//! One jailed microVM, on Firecracker or on the built-in engine.

mod builtin;
mod engine;
mod error;
pub mod firecracker;
pub mod jail;
pub mod kvm;
mod spare;

pub use builtin::Builtin;
pub use engine::{Boot, Capture, Disk, Engine, Restore, Vm};
pub use error::Error;
pub use firecracker::Firecracker;
