//! The built-in monitor's virtio devices, under a guest that is played in plain memory.
//!
//! While the guest keeps its rings in order, each device is held to a model, whatever the requests
//! hold. After any [`Mischief`] the model is off, and the device must work again after a reset.

mod balloon;
mod block;
mod vsock;

use serde::{Deserialize, Serialize};
use warmfork_builtin::fuzzing::{Device, Driver, MEMORY_BYTES, NEXT, WRITABLE, areas};

use crate::Target;

pub const VIRTIO: Target = Target { name: "virtio", seeds, check, max_heap_bytes: 8 << 20 };
pub const VSOCK: Target =
    Target { name: "vsock", seeds: vsock::seeds, check: vsock::check, max_heap_bytes: 32 << 20 };

const QUEUE_NOTIFY: u64 = 0x50;
const INDIRECT: u16 = 4;

/// The first byte picks the device.
fn check(input: &[u8]) -> bool {
    match input.split_first() {
        Some((device, steps)) if device % 2 == 0 => block::check(steps),
        Some((_, steps)) => balloon::check(steps),
        None => false,
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let of =
        |device, seeds: Vec<Vec<u8>>| seeds.into_iter().map(move |it| [vec![device], it].concat());
    of(0, block::seeds()).chain(of(1, balloon::seeds())).collect()
}

/// What no honest driver does.
#[derive(Serialize, Deserialize)]
enum Mischief {
    /// Each descriptor's address, length, flags and successor.
    Chain {
        queue: u8,
        descriptors: Vec<(u64, u32, u16, u8)>,
    },
    /// Writes to a descriptor table, an available ring or a used ring.
    Scribble {
        queue: u8,
        area: u8,
        offset: u16,
        value: u16,
    },
    Poke {
        address: u32,
        value: u64,
    },
    WriteRegister {
        index: u8,
        value: u32,
    },
    ReadRegister {
        offset: u16,
        length: u8,
    },
    Notify(u8),
}

impl Mischief {
    fn commit<D: Device>(self, driver: &mut Driver<D>) {
        let existing = |queue| usize::from(queue) % D::QUEUES;
        match self {
            Self::Chain { queue, descriptors } => {
                let widen =
                    |(address, length, flags, next)| (address, length, flags, u16::from(next));
                driver.offer_raw(
                    existing(queue),
                    &Vec::from_iter(descriptors.into_iter().map(widen)),
                );
            }
            Self::Scribble { queue, area, offset, value } => {
                let start = areas(existing(queue))[usize::from(area) % 3];
                driver.put(start + u64::from(offset) % 4096, value);
            }
            Self::Poke { address, value } => {
                driver.put(u64::from(address) % (MEMORY_BYTES - 7), value)
            }
            Self::WriteRegister { index, value } => {
                driver.transport.write(4 * u64::from(index), value)
            }
            Self::ReadRegister { offset, length } => {
                driver.transport.read(offset.into(), &mut [0; 8][..usize::from(length) % 9]);
            }
            Self::Notify(queue) => driver.transport.write(QUEUE_NOTIFY, queue.into()),
        }
    }

    /// One of each kind, for seeds.
    fn samples(queue: u8) -> impl Iterator<Item = Self> {
        let table = 0x8_0000;
        let looped = vec![(table, 16, NEXT, 1), (MEMORY_BYTES - 513, 513, WRITABLE | NEXT, 0)];
        [
            Self::Chain { queue, descriptors: looped },
            Self::Poke { address: table as u32, value: 1 << 20 },
            Self::Poke { address: table as u32 + 8, value: u64::from(WRITABLE) << 32 | 4096 },
            Self::Chain { queue, descriptors: vec![(table, 16, INDIRECT, 0)] },
            Self::Scribble { queue, area: 1, offset: 2, value: 200 },
            Self::Notify(queue),
            Self::WriteRegister { index: 0x38 / 4, value: 8 },
            Self::ReadRegister { offset: 0x100, length: 8 },
            Self::ReadRegister { offset: 0x10, length: 4 },
        ]
        .into_iter()
    }
}

/// Whatever state a guest has left a device in, it can be saved, restored and reset. `stand_in`
/// only holds the device's place meanwhile.
fn recover<D: Device>(driver: &mut Driver<D>, stand_in: D) {
    let device = std::mem::replace(&mut driver.transport.device, stand_in);
    driver.restore_with(device);
    driver.restart();
}
