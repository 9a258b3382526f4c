//! Messages between a controller and the processes that it jails.

pub mod builtin;
pub mod launcher;
pub mod servers;

pub use warmfork_protocol::{Channel, MAX_DESCRIPTORS};
