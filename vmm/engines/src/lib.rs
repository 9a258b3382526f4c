//! One jailed microVM, on Firecracker or on the built-in engine.

mod adoption;
mod builtin;
mod engine;
mod error;
pub mod firecracker;
mod habits;
pub mod jail;
pub mod kvm;
mod memory;
mod overlays;
mod pager;
mod parcel;
mod spare;
mod throttle;

pub use adoption::{Adoption, KeptVm};
pub use builtin::Builtin;
pub use engine::{Boot, Changed, Engine, Need, Prepared, Restore, Targets, Vm};
pub use error::Error;
pub use firecracker::Firecracker;
pub use habits::Habits;
pub use memory::Memory;
pub use pager::{Pager, userfaultfd_weakness};
pub use parcel::{Parcel, Place};
pub use spare::Spares;
pub use throttle::Throttle;
