//! The virtio-mmio register window, version 2.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_queue::{QueueState, QueueT};

use super::Device;
use super::queue::{QUEUE_SIZE, Queue};
use crate::devices::io_apic::Line;
use crate::error::{During, Result};
use crate::memory::Memory;

pub(super) mod register {
    pub const MAGIC: u64 = 0x00;
    pub const VERSION: u64 = 0x04;
    pub const DEVICE_ID: u64 = 0x08;
    pub const DEVICE_FEATURES: u64 = 0x10;
    pub const DEVICE_FEATURES_SELECT: u64 = 0x14;
    pub const DRIVER_FEATURES: u64 = 0x20;
    pub const DRIVER_FEATURES_SELECT: u64 = 0x24;
    pub const QUEUE_SELECT: u64 = 0x30;
    pub const QUEUE_SIZE_MAX: u64 = 0x34;
    pub const QUEUE_SIZE: u64 = 0x38;
    pub const QUEUE_READY: u64 = 0x44;
    pub const QUEUE_NOTIFY: u64 = 0x50;
    pub const INTERRUPT_STATUS: u64 = 0x60;
    pub const INTERRUPT_ACK: u64 = 0x64;
    pub const STATUS: u64 = 0x70;
    pub const DESCRIPTORS_LOW: u64 = 0x80;
    pub const DESCRIPTORS_HIGH: u64 = 0x84;
    pub const AVAILABLE_LOW: u64 = 0x90;
    pub const AVAILABLE_HIGH: u64 = 0x94;
    pub const USED_LOW: u64 = 0xa0;
    pub const USED_HIGH: u64 = 0xa4;
    pub const CONFIG: u64 = 0x100;
}

const EVENT_IDX: u64 = 1 << 29;
const VERSION_1: u64 = 1 << 32;
const DRIVER_OK: u32 = 4;
const FEATURES_OK: u32 = 8;
const USED_BUFFERS: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    driver_features: u64,
    queue_select: u32,
    interrupt_status: u32,
}

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    registers: Registers,
    rings: Vec<SavedRing>,
}

#[derive(Serialize, Deserialize)]
struct SavedRing(#[serde(with = "RingFields")] QueueState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct RingFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

pub struct Transport<D> {
    pub device: D,
    registers: Registers,
    queues: Vec<Queue>,
    line: Line,
}

impl<D: Device> Transport<D> {
    const OFFERED: u64 = D::FEATURES | VERSION_1 | EVENT_IDX;

    pub fn new(device: D, state: State, memory: &Arc<Memory>, line: Line) -> Result<Self> {
        let queue = |index| {
            let ring = match state.rings.get(index) {
                Some(&SavedRing(saved)) => saved.try_into(),
                None => virtio_queue::Queue::new(QUEUE_SIZE),
            };
            Ok(Queue::new(ring.during("restoring a virtqueue")?, memory))
        };
        let queues = (0..D::QUEUES).map(queue).collect::<Result<_>>()?;
        Ok(Self { device, registers: state.registers, queues, line })
    }

    pub fn state(&self) -> State {
        let rings = self.queues.iter().map(|queue| SavedRing(queue.ring.state())).collect();
        State { registers: self.registers.clone(), rings }
    }

    /// Lets the device work on its queues, if a driver is there, and then interrupts if need be.
    pub fn drive(&mut self, work: impl FnOnce(&mut D, &mut [Queue])) {
        if self.registers.status & (FEATURES_OK | DRIVER_OK) != FEATURES_OK | DRIVER_OK {
            return;
        }
        work(&mut self.device, &mut self.queues);
        if self.queues.iter_mut().fold(false, |any, queue| any | queue.wants_interrupt()) {
            self.registers.interrupt_status |= USED_BUFFERS;
            self.line.raise();
        }
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        if let Some(start) = offset.checked_sub(register::CONFIG) {
            let config = self.device.config().into_iter().skip(start as usize);
            data.iter_mut().zip(config).for_each(|(byte, value)| *byte = value);
        } else if data.len() == 4 {
            data.copy_from_slice(&self.read_register(offset).to_le_bytes());
        }
    }

    fn read_register(&self, offset: u64) -> u32 {
        let queue = self.queues.get(self.registers.queue_select as usize);
        match offset {
            register::MAGIC => u32::from_le_bytes(*b"virt"),
            register::VERSION => 2,
            register::DEVICE_ID => D::ID,
            register::DEVICE_FEATURES => match self.registers.device_features_select {
                half @ 0..2 => (Self::OFFERED >> (32 * half)) as u32,
                _ => 0,
            },
            register::QUEUE_SIZE_MAX => queue.map_or(0, |queue| queue.ring.max_size().into()),
            register::QUEUE_READY => queue.is_some_and(|queue| queue.ring.ready()).into(),
            register::INTERRUPT_STATUS => self.registers.interrupt_status,
            register::STATUS => self.registers.status,
            _ => 0,
        }
    }

    pub fn write(&mut self, offset: u64, value: u32) {
        let registers = &mut self.registers;
        match offset {
            register::DEVICE_FEATURES_SELECT => registers.device_features_select = value,
            register::DRIVER_FEATURES_SELECT => registers.driver_features_select = value,
            register::DRIVER_FEATURES if registers.driver_features_select < 2 => {
                let shift = 32 * registers.driver_features_select;
                registers.driver_features &= !(u64::from(u32::MAX) << shift);
                registers.driver_features |= u64::from(value) << shift;
            }
            register::QUEUE_SELECT => registers.queue_select = value,
            register::QUEUE_NOTIFY if (value as usize) < D::QUEUES => {
                self.drive(|device, queues| device.notify(value as usize, queues));
            }
            register::INTERRUPT_ACK => registers.interrupt_status &= !value,
            register::STATUS if value == 0 => self.reset(),
            register::STATUS => self.set_status(value),
            _ => self.configure_queue(offset, value),
        }
    }

    /// The ring ignores values that it cannot hold, and checks each address when it uses it.
    fn configure_queue(&mut self, offset: u64, value: u32) {
        let Some(Queue { ring, .. }) = self.queues.get_mut(self.registers.queue_select as usize)
        else {
            return;
        };
        match offset {
            register::QUEUE_SIZE => ring.set_size(value.try_into().unwrap_or(0)),
            register::QUEUE_READY => ring.set_ready(value == 1),
            register::DESCRIPTORS_LOW => ring.set_desc_table_address(Some(value), None),
            register::DESCRIPTORS_HIGH => ring.set_desc_table_address(None, Some(value)),
            register::AVAILABLE_LOW => ring.set_avail_ring_address(Some(value), None),
            register::AVAILABLE_HIGH => ring.set_avail_ring_address(None, Some(value)),
            register::USED_LOW => ring.set_used_ring_address(Some(value), None),
            register::USED_HIGH => ring.set_used_ring_address(None, Some(value)),
            _ => {}
        }
    }

    fn set_status(&mut self, status: u32) {
        let chosen = self.registers.driver_features;
        let acceptable = chosen & !Self::OFFERED == 0 && chosen & VERSION_1 != 0;
        self.registers.status = if acceptable { status } else { status & !FEATURES_OK };
        for queue in &mut self.queues {
            queue.ring.set_event_idx(chosen & EVENT_IDX != 0);
        }
    }

    fn reset(&mut self) {
        self.registers = Registers::default();
        self.queues.iter_mut().for_each(|queue| queue.ring.reset());
        self.device.reset();
    }
}
