//! A guest's driver, played in plain memory.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use kvm_bindings::kvm_msi;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::Device;
use super::mmio::{State, Transport, register};
use super::queue::QUEUE_SIZE;
use crate::devices::io_apic::{self, IoApic, Line};
use crate::layout::Shape;
use crate::memory::{self, Memory};

pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;
#[cfg(test)]
pub const INDIRECT: u16 = 4;
pub const MEMORY_BYTES: u64 = 64 << 20;
const SIZE: u64 = QUEUE_SIZE as u64;
const FIRST_BUFFER: u64 = 1 << 20;

/// The descriptor table, the available ring and the used ring of a queue.
pub fn areas(queue: usize) -> [u64; 3] {
    [0x1000, 0x2000, 0x3000].map(|offset| 0x1_0000 * queue as u64 + offset)
}

fn unmasked_line() -> (Line, Receiver<kvm_msi>) {
    let (sender, messages) = channel();
    let io_apic = IoApic::new(Default::default(), move |message| sender.send(message).unwrap());
    io_apic.write(io_apic::SELECT, io_apic::FIRST_ROUTE.into());
    io_apic.write(io_apic::WINDOW, 0x30);
    (io_apic.line(0), messages)
}

#[derive(Clone, Copy, Default)]
struct Progress {
    descriptors: u16,
    offered: u16,
    collected: u16,
}

pub struct Driver<D> {
    pub transport: Transport<D>,
    pub memory: Arc<Memory>,
    pub interrupts: Receiver<kvm_msi>,
    progress: [Progress; 3],
    next_buffer: u64,
}

impl<D: Device> Driver<D> {
    pub fn new(device: D) -> Self {
        let shape = Shape { vcpus: 1, memory_mib: (MEMORY_BYTES >> 20) as u32 };
        let memory = memory::blank(shape).unwrap();
        let (line, interrupts) = unmasked_line();
        let transport = Transport::new(device, State::default(), &memory, line).unwrap();
        let progress = Default::default();
        let mut driver =
            Self { transport, memory, interrupts, progress, next_buffer: FIRST_BUFFER };
        driver.start();
        driver
    }

    /// Resets the device, and sets it up again with empty queues.
    pub fn restart(&mut self) {
        self.transport.write(register::STATUS, 0);
        memory::discard(&self.memory, 0..FIRST_BUFFER);
        (self.progress, self.next_buffer) = (Default::default(), FIRST_BUFFER);
        self.start();
    }

    fn start(&mut self) {
        let transport = &mut self.transport;
        for (half, features) in [(0, 1 << 29), (1, 1)] {
            transport.write(register::DRIVER_FEATURES_SELECT, half);
            transport.write(register::DRIVER_FEATURES, features);
        }
        for queue in 0..D::QUEUES {
            transport.write(register::QUEUE_SELECT, queue as u32);
            let places = [register::DESCRIPTORS_LOW, register::AVAILABLE_LOW, register::USED_LOW];
            for (place, area) in places.into_iter().zip(areas(queue)) {
                transport.write(place, area as u32);
            }
            transport.write(register::QUEUE_READY, 1);
        }
        transport.write(register::STATUS, 0xf);
    }

    /// Puts `device` behind a transport rebuilt from this one's saved bytes.
    pub fn restore_with(&mut self, device: D) {
        let saved = postcard::to_stdvec(&self.transport.state()).unwrap();
        let (line, interrupts) = unmasked_line();
        let state = postcard::from_bytes(&saved).unwrap();
        self.transport = Transport::new(device, state, &self.memory, line).unwrap();
        self.interrupts = interrupts;
    }

    /// Offers a descriptor for each of `readable`, then one for each length in `writable`.
    pub fn offer(&mut self, queue: usize, readable: &[&[u8]], writable: &[usize]) {
        let blanks: Vec<_> = writable.iter().map(|&length| vec![0xee; length]).collect();
        let parts = readable.iter().map(|&bytes| (bytes, 0));
        let mut chain = Vec::new();
        for (bytes, flags) in parts.chain(blanks.iter().map(|bytes| (&bytes[..], WRITABLE))) {
            self.memory.write_slice(bytes, GuestAddress(self.next_buffer)).unwrap();
            let is_last = chain.len() + 1 == readable.len() + writable.len();
            let flags = if is_last { flags } else { flags | NEXT };
            chain.push((self.next_buffer, bytes.len() as u32, flags, chain.len() as u16 + 1));
            self.next_buffer += bytes.len() as u64;
        }
        self.offer_raw(queue, &chain);
    }

    /// Offers descriptors as address, length, flags and the position of the next among them. Like
    /// Linux, it notifies only if the device has asked to hear of this entry.
    pub fn offer_raw(&mut self, queue: usize, chain: &[(u64, u32, u16, u16)]) {
        let [table, available, used] = areas(queue);
        let Progress { descriptors: head, offered, .. } = self.progress[queue];
        let slot = |position: u16| (head + position) % QUEUE_SIZE;
        for (position, &(address, length, flags, next)) in (0..).zip(chain) {
            let descriptor = Descriptor::new(address, length, flags, slot(next));
            self.put(table + 16 * u64::from(slot(position)), descriptor);
        }
        self.put(available + 4 + 2 * (u64::from(offered) % SIZE), head);
        self.put(available + 2, offered + 1);
        self.progress[queue].descriptors = slot(chain.len() as u16);
        self.progress[queue].offered += 1;
        if self.get::<u16>(used + 4 + 8 * SIZE) == offered {
            self.transport.write(register::QUEUE_NOTIFY, queue as u32);
        }
    }

    /// All the writable bytes of the next finished chain, or as many as the device says it wrote.
    pub fn collect(&mut self, queue: usize, only_written: bool) -> Option<Vec<u8>> {
        let [table, available, used] = areas(queue);
        let collected = self.progress[queue].collected;
        if self.get::<u16>(used + 2) == collected {
            self.put(available + 4 + 2 * SIZE, collected);
            return None;
        }
        self.progress[queue].collected += 1;
        let [mut slot, written]: [u32; 2] = self.get(used + 4 + 8 * (u64::from(collected) % SIZE));
        let mut bytes = Vec::new();
        while bytes.len() < written as usize || !only_written {
            let descriptor: Descriptor = self.get(table + 16 * u64::from(slot));
            if descriptor.is_write_only() {
                let length = descriptor.len() as usize;
                self.memory.write_all_volatile_to(descriptor.addr(), &mut bytes, length).unwrap();
            }
            if !descriptor.has_next() {
                break;
            }
            slot = descriptor.next().into();
        }
        bytes.truncate(if only_written { written as usize } else { usize::MAX });
        Some(bytes)
    }

    /// Fills the rings and registers with noise and notifies, many times over.
    #[cfg(test)]
    pub fn misbehave(&mut self) {
        let mut seed = 0x2545_f491_4f6c_dd1d_u64;
        let mut random = move || {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            // Mostly small, so that many addresses and lengths pass the first check.
            seed.rotate_left(24) >> (seed >> 58)
        };
        for round in 0..3000 {
            let queue = round % D::QUEUES;
            let mut descriptor =
                || (random(), random() as u32, random() as u16, random() as u8 as u16 % 4);
            let chain = [descriptor(), descriptor(), descriptor()];
            self.offer_raw(queue, &chain);
            self.transport.write(register::QUEUE_NOTIFY, random() as u32 % 4);
            if round > 2000 {
                self.put(areas(queue)[1] + 2, random() as u16);
                self.transport.write(random() % 0x44 * 4, random() as u32);
                self.transport.read(random() % 0x1000, &mut [0; 8][..random() as usize % 9]);
            }
        }
    }

    pub fn put(&self, address: u64, value: impl ByteValued) {
        self.memory.write_obj(value, GuestAddress(address)).unwrap();
    }

    fn get<T: ByteValued>(&self, address: u64) -> T {
        self.memory.read_obj(GuestAddress(address)).unwrap()
    }
}
