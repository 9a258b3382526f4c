//! A virtqueue, and the only path by which a virtio device reads or writes guest memory.

use std::ops::Range;
use std::sync::Arc;

use virtio_queue::{DescriptorChain, QueueOwnedT, QueueT};
use vm_memory::{Address, Bytes, GuestAddress, GuestMemory, Permissions};

use crate::memory::Memory;

/// The most entries in a queue, and the most descriptors in a chain.
pub const QUEUE_SIZE: u16 = 256;

pub struct Queue {
    pub ring: virtio_queue::Queue,
    memory: Arc<Memory>,
    has_unannounced: bool,
}

impl Queue {
    pub fn new(ring: virtio_queue::Queue, memory: &Arc<Memory>) -> Self {
        Self { ring, memory: Arc::clone(memory), has_unannounced: false }
    }

    /// The next chain. After `None`, the driver will notify us when it adds one.
    pub fn take(&mut self) -> Option<Chain> {
        self.pop().or_else(|| {
            let raced = self.ring.ready() && self.ring.enable_notification(&*self.memory).ok()?;
            raced.then(|| self.pop())?
        })
    }

    /// Every waiting chain. None is finished meanwhile, so an honest driver cannot add more than
    /// the queue holds, and it will notify us of its next.
    pub fn take_all(&mut self) -> Vec<Chain> {
        std::iter::from_fn(|| self.take()).take(usize::from(QUEUE_SIZE) + 1).collect()
    }

    /// Undoes the latest `take` that is not undone yet.
    pub fn put_back(&mut self, _chain: Chain) {
        self.ring.go_to_previous_position();
    }

    /// Hands a chain back to the driver, with what was written to it.
    pub fn finish(&mut self, chain: Chain) {
        let added = self.ring.add_used(&*self.memory, chain.head, chain.writable.written);
        self.has_unannounced |= added.is_ok();
    }

    /// Whether the driver wants an interrupt for the chains finished since the last call.
    pub fn wants_interrupt(&mut self) -> bool {
        std::mem::take(&mut self.has_unannounced)
            && self.ring.needs_notification(&*self.memory).unwrap_or(true)
    }

    fn pop(&mut self) -> Option<Chain> {
        let descriptors = self.ring.pop_descriptor_chain(&*self.memory)?;
        Some(Chain::new(descriptors, &self.memory))
    }
}

/// One request. Its descriptors are copied, so the guest cannot change them once they are checked.
/// A malformed chain has no bytes either way.
pub struct Chain {
    head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

impl Chain {
    fn new(descriptors: DescriptorChain<&Memory>, memory: &Arc<Memory>) -> Self {
        let head = descriptors.head_index();
        let (mut readable, mut writable) = (Vec::new(), Vec::new());
        let mut is_whole = false;
        for descriptor in descriptors.take(QUEUE_SIZE.into()) {
            let (address, length) = (descriptor.addr(), descriptor.len() as usize);
            if !memory.check_range(address, length, Permissions::ReadWrite) {
                break;
            }
            let side = if descriptor.is_write_only() { &mut writable } else { &mut readable };
            side.push((address, length));
            is_whole = !descriptor.has_next();
        }
        let buffers = |mut segments: Vec<_>| {
            segments.retain(|&(_, length)| is_whole && length != 0);
            segments.reverse();
            Buffers { memory: Arc::clone(memory), segments, written: 0 }
        };
        Self { head, readable: buffers(readable), writable: buffers(writable) }
    }
}

/// The bytes of one direction of a chain, consumed from the front.
pub struct Buffers {
    memory: Arc<Memory>,
    /// What is left, last first.
    segments: Vec<(GuestAddress, usize)>,
    written: u32,
}

impl Buffers {
    pub fn remaining(&self) -> usize {
        self.segments.iter().map(|(_, length)| length).sum()
    }

    /// Where what is left lies in the guest, in any order.
    pub fn addresses(&self) -> impl Iterator<Item = Range<u64>> {
        self.segments.iter().map(|&(GuestAddress(start), length)| start..start + length as u64)
    }

    /// Fills `bytes`, or returns `None` if too few are left.
    pub fn read(&mut self, mut bytes: &mut [u8]) -> Option<()> {
        while !bytes.is_empty() {
            let (address, length) = self.advance(bytes.len())?;
            self.memory.read_slice(bytes.split_off_mut(..length)?, address).ok()?;
        }
        Some(())
    }

    /// Stores `bytes`, or returns `None` if there is too little room.
    pub fn write(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let (address, length) = self.advance(bytes.len())?;
            self.memory.write_slice(bytes.split_off(..length)?, address).ok()?;
            self.written = self.written.saturating_add(length as u32);
        }
        Some(())
    }

    pub fn skip(&mut self, mut count: usize) {
        while count > 0
            && let Some((_, length)) = self.advance(count)
        {
            count -= length;
        }
    }

    fn advance(&mut self, most: usize) -> Option<(GuestAddress, usize)> {
        let (address, length) = self.segments.pop()?;
        if length > most {
            self.segments.push((address.unchecked_add(most as u64), length - most));
        }
        Some((address, length.min(most)))
    }
}
