//! Where everything is in the guest: its size, addresses, ports and interrupt pins.

use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const MIB: u64 = 1 << 20;
const VCPUS: RangeInclusive<u64> = 1..=32;
/// AMD reserves the addresses just under 1 TiB.
const MEMORY_MIB: RangeInclusive<u64> = 32..=1000 * 1024;

pub const GDT: u64 = 0x500;
pub const ZERO_PAGE: u64 = 0x7000;
pub const BOOT_STACK_TOP: u64 = 0x8ff0;
/// Three pages, one for each level.
pub const PAGE_TABLES: u64 = 0x9000;
pub const COMMAND_LINE: u64 = 0x2_0000;
/// Memory that Linux is told to leave alone.
pub const FIRMWARE: Range<u64> = 0x9_f000..MIB;
pub const GENERATION_ID: u64 = 0xd_f000;
pub const ACPI_TABLES: u64 = 0xe_0000;

/// Addresses that belong to devices. Memory that does not fit below goes above.
pub const HOLE: Range<u64> = 3 << 30..4 << 30;
pub const WINDOW_BYTES: u64 = 0x1000;
pub const IO_APIC: u64 = 0xfec0_0000;
pub const LOCAL_APIC: u64 = 0xfee0_0000;
/// One page and three pages that KVM needs for real mode on Intel.
pub const IDENTITY_MAP: u64 = 0xfffb_c000;
pub const TSS: u64 = 0xfffb_d000;

pub const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
pub const KEYBOARD_PORT: u16 = 0x64;
/// The keyboard controller's command to pulse the reset line. ACPI's reset register is the same.
pub const RESET_COMMAND: u8 = 0xfe;
pub const SLEEP_PORT: u16 = 0x600;
pub const SLEEP_TYPE_OFF: u8 = 5;

pub const SERIAL_PIN: u8 = 4;
pub const GENERATION_PIN: u8 = 5;

/// The register window and the interrupt pin of a virtio-mmio device.
#[derive(Clone, Copy)]
pub struct Slot {
    pub base: u64,
    pub pin: u8,
}

pub const BLOCK: Slot = Slot { base: 0xd000_0000, pin: 6 };
pub const VSOCK: Slot = Slot { base: 0xd000_1000, pin: 7 };
pub const BALLOON: Slot = Slot { base: 0xd000_2000, pin: 8 };
pub const VIRTIO_SLOTS: [Slot; 3] = [BLOCK, VSOCK, BALLOON];

/// The size of a guest.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u8,
    pub memory_mib: u32,
}

impl Shape {
    pub fn check(self) -> Result<()> {
        let within = |unit, limits: RangeInclusive<u64>, asked| match limits.contains(&asked) {
            true => Ok(()),
            false => {
                Err(Error::OutOfRange { unit, min: *limits.start(), max: *limits.end(), asked })
            }
        };
        within("vCPUs", VCPUS, self.vcpus.into())?;
        within("MiB of memory", MEMORY_MIB, self.memory_mib.into())
    }

    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) * MIB
    }

    pub fn low_memory_end(self) -> u64 {
        self.memory_bytes().min(HOLE.start)
    }

    /// The guest addresses that are memory. The memory file holds them back to back.
    pub fn regions(self) -> impl Iterator<Item = Range<u64>> {
        let above = self.memory_bytes() - self.low_memory_end();
        [0..self.low_memory_end(), HOLE.end..HOLE.end + above]
            .into_iter()
            .filter(|region| !region.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn regions(memory_mib: u32) -> Vec<(u64, u64)> {
        let shape = Shape { vcpus: 1, memory_mib };
        shape.regions().map(|region| (region.start / MIB, region.end / MIB)).collect()
    }

    #[test]
    fn memory_goes_around_the_hole() {
        assert_eq!(regions(512), [(0, 512)]);
        assert_eq!(regions(3072), [(0, 3072)]);
        assert_eq!(regions(3073), [(0, 3072), (4096, 4097)]);
        assert_eq!(regions(512 * 1024), [(0, 3072), (4096, 513 * 1024)]);
    }

    #[test]
    fn an_impossible_shape_is_named() {
        let check = |vcpus, memory_mib| Shape { vcpus, memory_mib }.check();
        check(32, 512 * 1024).unwrap();
        assert_eq!(check(33, 512).unwrap_err().to_string(), "a guest has 1 to 32 vCPUs, not 33");
        assert!(check(0, 512).is_err() && check(1, 0).is_err() && check(1, u32::MAX).is_err());
    }
}
