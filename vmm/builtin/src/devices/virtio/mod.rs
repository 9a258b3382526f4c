//! Virtio 1.x devices on the MMIO transport.
//!
//! A device works on the vCPU thread that notified it, so none is at work once the vCPUs are
//! parked. All that it reads from a queue is hostile, and the work for one notification is bounded.

pub mod balloon;
pub mod block;
pub mod mmio;
mod queue;
#[cfg(any(test, feature = "fuzzing"))]
mod test_driver;
pub mod vsock;

use queue::Queue;

/// The devices that a guest drives, and a driver for them.
#[cfg(feature = "fuzzing")]
pub mod fuzzing {
    pub use vm_memory::ByteValued;

    pub use super::Device;
    pub use super::balloon::Balloon;
    pub use super::block::Block;
    pub use super::test_driver::{Driver, MEMORY_BYTES, NEXT, WRITABLE, areas};
    pub use super::vsock::{Vsock, packet};
}

pub trait Device {
    const ID: u32;
    const QUEUES: usize;
    /// Beyond those of the transport.
    const FEATURES: u64;

    /// The configuration space, which is constant.
    fn config(&self) -> Vec<u8>;

    /// The driver has added buffers to `queues[index]`, or says so.
    fn notify(&mut self, index: usize, queues: &mut [Queue]);

    /// The driver has reset the device, and its buffers are gone.
    fn reset(&mut self) {}
}
