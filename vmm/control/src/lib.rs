//! Messages between a controller and the processes that it jails.

pub mod builtin;
mod channel;
pub mod launcher;
pub mod servers;

pub use channel::{Channel, MAX_DESCRIPTORS};
