//! What firmware and a boot loader would do, by Linux's 64-bit boot protocol.

mod acpi;
mod long_mode;

use std::fs::File;
use std::io::{Seek, SeekFrom};

use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{Bytes, GuestAddress};

use crate::error::{During, Error, Result};
use crate::layout::{self, FIRMWARE, Shape};
use crate::memory::Memory;
pub use long_mode::enter_long_mode;

const COMMAND_LINE_BYTES: u64 = 2048;
const E820_USABLE: u32 = 1;
const E820_RESERVED: u32 = 2;

pub struct Linux {
    pub kernel: File,
    pub initramfs: File,
    pub arguments: String,
}

/// Puts Linux and the description of its machine in memory, and returns its entry point.
pub fn load(memory: &Memory, shape: Shape, mut linux: Linux) -> Result<u64> {
    let kernel = Elf::load(memory, None, &mut linux.kernel, Some(GuestAddress(FIRMWARE.end)))
        .during("loading the ELF kernel into guest memory")?;

    const READING: &str = "reading the initramfs";
    let initramfs_bytes = linux.initramfs.seek(SeekFrom::End(0)).during(READING)?;
    let initramfs_start = place_initramfs(shape, kernel.kernel_end, initramfs_bytes)?;
    linux.initramfs.rewind().during(READING)?;
    let start = GuestAddress(initramfs_start);
    (memory.read_exact_volatile_from(start, &mut linux.initramfs, initramfs_bytes as usize))
        .during(READING)?;

    // The terminator is there already, since the memory is blank.
    let needed = linux.arguments.len() as u64 + 1;
    if needed > COMMAND_LINE_BYTES {
        let what = "the kernel's command line";
        return Err(Error::TooSmall { what, needed, found: COMMAND_LINE_BYTES });
    }
    put(memory, layout::COMMAND_LINE, linux.arguments.as_bytes())?;
    put(memory, layout::ACPI_TABLES, &acpi::tables(shape.vcpus))?;

    let mut params = boot_params { acpi_rsdp_addr: layout::ACPI_TABLES, ..Default::default() };
    params.hdr.boot_flag = 0xaa55;
    params.hdr.header = u32::from_le_bytes(*b"HdrS");
    params.hdr.type_of_loader = 0xff;
    params.hdr.kernel_alignment = 16 << 20;
    params.hdr.cmd_line_ptr = layout::COMMAND_LINE as u32;
    params.hdr.ramdisk_image = initramfs_start as u32;
    params.hdr.ramdisk_size = initramfs_bytes as u32;
    let map = memory_map(shape);
    params.e820_table[..map.len()].copy_from_slice(&map);
    params.e820_entries = map.len() as u8;
    put(memory, layout::ZERO_PAGE, vm_memory::ByteValued::as_slice(&params))?;
    Ok(kernel.kernel_load.0)
}

fn put(memory: &Memory, address: u64, bytes: &[u8]) -> Result<()> {
    memory.write_slice(bytes, GuestAddress(address)).during("writing boot data")
}

/// On a page boundary, as high as it goes under the hole.
fn place_initramfs(shape: Shape, kernel_end: u64, bytes: u64) -> Result<u64> {
    let span = bytes.next_multiple_of(4096);
    let (needed, found) = (kernel_end.saturating_add(span), shape.low_memory_end());
    if needed > found {
        return Err(Error::TooSmall { what: "the kernel with its initramfs", needed, found });
    }
    Ok(found - span)
}

fn memory_map(shape: Shape) -> Vec<boot_e820_entry> {
    let usable = shape.regions().map(|ram| (ram.start.max(FIRMWARE.end)..ram.end, E820_USABLE));
    [(0..FIRMWARE.start, E820_USABLE), (FIRMWARE, E820_RESERVED)]
        .into_iter()
        .chain(usable)
        .map(|(range, r#type)| boot_e820_entry {
            addr: range.start,
            size: range.end - range.start,
            r#type,
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: Shape = Shape { vcpus: 1, memory_mib: 8192 };

    #[test]
    fn linux_may_use_all_memory_but_the_firmwares() {
        let usable: Vec<_> = (memory_map(LARGE).into_iter())
            .filter(|entry| entry.r#type == E820_USABLE)
            .map(|entry| entry.addr..entry.addr + entry.size)
            .collect();
        assert_eq!(usable, [0..0x9_f000, 1 << 20..3 << 30, 4 << 30..9 << 30]);
        assert!(!usable.iter().any(|range| range.contains(&layout::GENERATION_ID)));
    }

    #[test]
    fn the_initramfs_stays_between_the_kernel_and_the_hole() {
        assert_eq!(place_initramfs(LARGE, 64 << 20, 5000).unwrap(), (3 << 30) - 8192);
        assert!(place_initramfs(Shape { memory_mib: 64, ..LARGE }, 60 << 20, 5 << 20).is_err());
    }
}
