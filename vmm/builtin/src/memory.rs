//! Guest memory: how it is mapped, given to KVM and written to a file.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use vm_memory::{
    Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
    GuestRegionMmap, MmapRegion,
};
use warmfork_disk::sparse;

use crate::error::{During, Error, Result};
use crate::layout::Shape;

const PAGE_BYTES: usize = 4096;
/// Divides every region, since those are whole MiB.
const CHUNK_BYTES: usize = 64 * 1024;

/// The monitor reaches guest memory only by copying through this type, never by pointer or
/// reference. Its parameter, a dirty bitmap, therefore hears of every write, used rings included.
pub type Memory = GuestMemoryMmap<()>;

pub fn blank(shape: Shape) -> Result<Arc<Memory>> {
    map(shape, None)
}

/// Maps `file` privately: pages stay shared with every other guest of it until they are written.
pub fn copy_on_write(shape: Shape, mut file: File) -> Result<Arc<Memory>> {
    let found = file.seek(SeekFrom::End(0)).during("measuring the memory file")?;
    let needed = shape.memory_bytes();
    if found < needed {
        return Err(Error::TooSmall { what: "the memory file", needed, found });
    }
    map(shape, Some(Arc::new(file)))
}

fn map(shape: Shape, file: Option<Arc<File>>) -> Result<Arc<Memory>> {
    let backing = if file.is_some() { libc::MAP_FILE } else { libc::MAP_ANONYMOUS };
    let flags = libc::MAP_PRIVATE | libc::MAP_NORESERVE | backing;
    let mut regions = Vec::new();
    let mut offset = 0;
    for range in shape.regions() {
        let bytes = range.end - range.start;
        let source = file.clone().map(|file| FileOffset::from_arc(file, offset));
        let mapping =
            MmapRegion::build(source, bytes as usize, libc::PROT_READ | libc::PROT_WRITE, flags)
                .during("mapping guest memory")?;
        let region = GuestRegionMmap::new(mapping, GuestAddress(range.start));
        regions.push(region.expect("32 bits of MiB end within 64 bits of address"));
        offset += bytes;
    }
    Memory::from_regions(regions).map(Arc::new).during("arranging guest memory")
}

/// Gives `memory` to `vm` for the life of the process.
pub fn register(memory: &Arc<Memory>, vm: &VmFd) -> Result<()> {
    std::mem::forget(Arc::clone(memory));
    for (slot, region) in (0..).zip(memory.iter()) {
        let slot = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        // SAFETY: the slot is exactly one mapping, which the count leaked above keeps in place.
        unsafe { vm.set_user_memory_region(slot) }.during("KVM_SET_USER_MEMORY_REGION")?;
    }
    Ok(())
}

/// Writes the memory of a paused guest to `file`, which is empty, with holes for pages of zeros.
pub fn save(memory: &Memory, file: &File) -> Result<()> {
    const ACTION: &str = "writing the memory file";
    file.set_len(memory.iter().map(GuestMemoryRegion::len).sum()).during(ACTION)?;
    let addresses = memory
        .iter()
        .flat_map(|region| (region.start_addr().0..=region.last_addr().0).step_by(CHUNK_BYTES));
    let mut chunk = vec![0; CHUNK_BYTES];
    for (address, offset) in addresses.zip((0..).step_by(CHUNK_BYTES)) {
        memory.read_slice(&mut chunk, GuestAddress(address)).during("reading guest memory")?;
        let empty: [bool; CHUNK_BYTES / PAGE_BYTES] =
            std::array::from_fn(|page| sparse::is_zero(&chunk[page * PAGE_BYTES..][..PAGE_BYTES]));
        let mut start = 0;
        for run in empty.chunk_by(PartialEq::eq) {
            let bytes = &chunk[start..][..run.len() * PAGE_BYTES];
            if !run[0] {
                file.write_all_at(bytes, offset + start as u64).during(ACTION)?;
            }
            start += bytes.len();
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::HOLE;

    const SMALL: Shape = Shape { vcpus: 1, memory_mib: 32 };

    #[test]
    fn saved_memory_is_sparse_and_its_copies_are_private() {
        let (original, file) = (blank(SMALL).unwrap(), tempfile::tempfile().unwrap());
        let across_chunks = GuestAddress(CHUNK_BYTES as u64 - 4);
        original.write_obj(u64::MAX, across_chunks).unwrap();
        save(&original, &file).unwrap();
        let extents = sparse::extents(&file).unwrap();
        assert!(extents.iter().map(|extent| extent.end - extent.start).sum::<u64>() <= 4 << 20);

        let copy = || copy_on_write(SMALL, file.try_clone().unwrap()).unwrap();
        copy().write_obj(1_u64, across_chunks).unwrap();
        assert_eq!(copy().read_obj::<u64>(across_chunks).unwrap(), u64::MAX);
    }

    #[test]
    fn the_file_has_no_gap_for_the_hole() {
        let shape = Shape { vcpus: 1, memory_mib: 3073 };
        let file = tempfile::tempfile().unwrap();
        file.set_len(shape.memory_bytes()).unwrap();
        file.write_all_at(&[7], HOLE.start).unwrap();
        let memory = copy_on_write(shape, file).unwrap();
        assert_eq!(memory.read_obj::<u8>(GuestAddress(HOLE.end)).unwrap(), 7);
        assert!(memory.read_obj::<u8>(GuestAddress(HOLE.start)).is_err());
    }

    #[test]
    fn a_short_file_is_refused() {
        let error = copy_on_write(SMALL, tempfile::tempfile().unwrap()).unwrap_err();
        assert_eq!(error.to_string(), "the memory file needs 33554432 bytes, but there are 0");
    }
}
