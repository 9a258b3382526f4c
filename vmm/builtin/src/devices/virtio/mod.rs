//! Virtio 1.x devices on the MMIO transport.
//!
//! A device works on the vCPU thread that notified it, so none is at work once the vCPUs are
//! parked. All that it reads from a queue is hostile, and the work for one notification is bounded.

pub mod balloon;
pub mod block;
pub mod mmio;
mod queue;
#[cfg(test)]
mod test_driver;
pub mod vsock;

use queue::Queue;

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
