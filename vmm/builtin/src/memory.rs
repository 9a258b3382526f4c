//! Guest memory: how it is mapped and given to KVM, and which of its pages have been written.
//!
//! An *offset* counts the memory's bytes, with no gap for the hole among its addresses.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_clear_dirty_log, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};
use vm_memory::bitmap::AtomicBitmap;
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap,
    MmapRegion,
};
use warmfork_layers::{Piece, Runs, Stack, sparse};

use crate::error::{During, Error, Result};
use crate::layout::Shape;
use crate::seccomp::KVM_CLEAR_DIRTY_LOG;

const PAGE_BYTES: u64 = 4096;

/// The monitor writes guest memory only by copying through this type, never by pointer or
/// reference. Its parameter, a dirty bitmap, therefore hears of every write, used rings included.
pub type Memory = GuestMemoryMmap<AtomicBitmap>;
type Region = GuestRegionMmap<AtomicBitmap>;

pub fn blank(shape: Shape) -> Result<Arc<Memory>> {
    shape.check()?;
    let map = |range: Range<u64>| {
        let flags = libc::MAP_PRIVATE | libc::MAP_NORESERVE | libc::MAP_ANONYMOUS;
        let bytes = (range.end - range.start) as usize;
        let mapping = MmapRegion::build(None, bytes, libc::PROT_READ | libc::PROT_WRITE, flags)
            .during("mapping guest memory")?;
        let region = GuestRegionMmap::new(mapping, GuestAddress(range.start));
        Ok(region.expect("32 bits of MiB end within 64 bits of address"))
    };
    let regions = shape.regions().map(map).collect::<Result<_>>()?;
    Memory::from_regions(regions).map(Arc::new).during("arranging guest memory")
}

/// Maps each layer privately: pages stay shared with every other guest of it until they are written.
pub fn copy_on_write(stack: &Stack) -> Result<Arc<Memory>> {
    let needed = stack.size();
    let found = sparse::length(stack.layer(0)).during("measuring the memory file")?;
    if found < needed {
        return Err(Error::TooSmall { what: "the memory file", needed, found });
    }
    let memory = blank(Shape { vcpus: 1, memory_mib: (needed >> 20) as u32 })?;
    let bottom = Piece { range: 0..needed, layer: 0 };
    for Piece { range, layer } in [bottom].into_iter().chain(stack.map().strokes()) {
        for Span { offset, pointer, length } in spans(&memory, range) {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
            // SAFETY: the span lies within a mapping of `memory`, which nothing has used yet.
            unsafe { mmap(pointer.cast(), length, access, flags, stack.layer(layer), offset) }
                .during("mapping a layer of guest memory")?;
        }
    }
    Ok(memory)
}

pub fn bytes(memory: &Memory) -> u64 {
    memory.iter().map(GuestMemoryRegion::len).sum()
}

/// Bytes that lie side by side in this process. A guest may write them at any time.
pub struct Span {
    pub offset: u64,
    pub pointer: *mut u8,
    pub length: usize,
}

/// Where the memory at `offsets` is. Offsets past its end are left out.
pub fn spans(memory: &Memory, offsets: Range<u64>) -> impl Iterator<Item = Span> {
    with_offsets(memory).filter_map(move |(first, region)| {
        let (start, end) = (offsets.start.max(first), offsets.end.min(first + region.len()));
        (start < end).then(|| Span {
            offset: start,
            pointer: region.as_ptr().wrapping_add((start - first) as usize),
            length: (end - start) as usize,
        })
    })
}

/// Gives `memory` to `vm` for the life of the process.
pub fn register(memory: &Arc<Memory>, vm: &VmFd) -> Result<()> {
    std::mem::forget(Arc::clone(memory));
    for (slot, region) in (0..).zip(memory.iter()) {
        let slot = kvm_userspace_memory_region {
            slot,
            flags: KVM_MEM_LOG_DIRTY_PAGES,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        // SAFETY: the slot is exactly one region, which the count leaked above keeps in place.
        unsafe { vm.set_user_memory_region(slot) }.during("KVM_SET_USER_MEMORY_REGION")?;
    }
    Ok(())
}

/// Adds to `written` what has been written since the last call: by the guest, which KVM logs, and
/// by devices, which it does not.
pub fn take_written(memory: &Memory, vm: &VmFd, written: &mut Runs) -> Result<()> {
    for (slot, (first, region)) in (0..).zip(with_offsets(memory)) {
        let by_guest = vm.get_dirty_log(slot, region.len() as usize).during("KVM_GET_DIRTY_LOG")?;
        let by_devices = MmapRegion::bitmap(region).get_and_reset();
        let words = by_guest.iter().zip(by_devices).map(|(guest, devices)| guest | devices);
        let pages = (first / PAGE_BYTES..).step_by(64).zip(words).flat_map(|(first, mut word)| {
            std::iter::from_fn(move || {
                let bit = (word != 0).then(|| word.trailing_zeros())?;
                word &= word - 1;
                Some(first + u64::from(bit))
            })
        });
        *written = written.union(&Runs::of_blocks(pages));
    }
    Ok(())
}

/// Gives the whole pages at `addresses` back to the host. They then read as they did when the
/// monitor started, which splits no mapping. No log hears of that, and none need: a guest writes to
/// a free page before it relies on it.
pub fn discard(memory: &Memory, addresses: Range<u64>) {
    if let Some((_, region, pages)) = whole_pages(memory, addresses, 1) {
        let start = region.as_ptr().wrapping_add((pages.start * PAGE_BYTES) as usize);
        let length = ((pages.end - pages.start) * PAGE_BYTES) as usize;
        // SAFETY: the pages lie within the region, which stays mapped and is never referred to.
        let _ = unsafe { madvise(start.cast(), length, Advice::LinuxDontNeed) };
    }
}

/// Spares the next capture the free pages at `addresses`. A failure only makes it larger.
pub fn forget_written(memory: &Memory, vm: &VmFd, addresses: Range<u64>) {
    // KVM takes whole words of its bitmap.
    let Some((slot, region, pages)) = whole_pages(memory, addresses, 64) else { return };
    let count = pages.end - pages.start;
    let [start, length] = [pages.start, count].map(|pages| (pages * PAGE_BYTES) as usize);
    MmapRegion::bitmap(region).reset_addr_range(start, length);

    let mut all = vec![u64::MAX; count as usize / 64];
    let (first_page, num_pages) = (pages.start, count as u32);
    let mut request = kvm_clear_dirty_log { slot, first_page, num_pages, ..Default::default() };
    request.__bindgen_anon_1.dirty_bitmap = all.as_mut_ptr().cast();
    // SAFETY: this request reads one `kvm_clear_dirty_log`, and a bit of `all` for each page.
    unsafe { libc::ioctl(vm.as_raw_fd(), KVM_CLEAR_DIRTY_LOG as _, &mut request) };
}

/// The slot and region in which `addresses` start, and the numbers there of the pages that they
/// cover, in whole groups of `group`.
fn whole_pages(
    memory: &Memory,
    addresses: Range<u64>,
    group: u64,
) -> Option<(u32, &Region, Range<u64>)> {
    let (slot, region, start) = (0..).zip(memory.iter()).find_map(|(slot, region)| {
        Some((slot, region, region.to_region_addr(GuestAddress(addresses.start))?.0))
    })?;
    let (end, bytes) =
        (region.len().min(addresses.end - region.start_addr().0), group * PAGE_BYTES);
    let pages = start.div_ceil(bytes) * group..end / bytes * group;
    (!pages.is_empty()).then_some((slot, region, pages))
}

fn with_offsets(memory: &Memory) -> impl Iterator<Item = (u64, &Region)> {
    memory
        .iter()
        .scan(0, |next, region| Some((std::mem::replace(next, *next + region.len()), region)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use vm_memory::Bytes;
    use warmfork_layers::{Kind, Map};

    use super::*;
    use crate::layout::HOLE;

    const SIZE: u64 = 3073 << 20;

    fn layer(fill: u8, runs: &Runs) -> Arc<std::fs::File> {
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE).unwrap();
        runs.chunks(4096).for_each(|page| file.write_all_at(&[fill], page.start).unwrap());
        file.into()
    }

    #[test]
    fn layers_are_mapped_privately_on_both_sides_of_the_hole() {
        let across = Runs::from(HOLE.start - 8192..HOLE.start + 8192);
        let within = Runs::from(HOLE.start..HOLE.start + 4096);
        let map = Map::flat(SIZE, Kind::Plain).with_layer(&across).0.with_layer(&within).0;
        let layers = vec![layer(1, &(0..4096).into()), layer(2, &across), layer(3, &within)];
        let stack = Stack::in_memory(map, layers).unwrap();

        copy_on_write(&stack).unwrap().write_obj(9_u8, GuestAddress(HOLE.end)).unwrap();
        let memory = copy_on_write(&stack).unwrap();
        let addresses = [0, HOLE.start - 4096, HOLE.end, HOLE.end + 4096, HOLE.end + 8192];
        let bytes = addresses.map(|address| memory.read_obj::<u8>(GuestAddress(address)).unwrap());
        assert_eq!(bytes, [1, 2, 3, 2, 0]);
        assert!(memory.read_obj::<u8>(GuestAddress(HOLE.start)).is_err());
    }

    #[test]
    fn whole_pages_are_discarded_and_show_their_layer_again() {
        let pages = Runs::from(HOLE.start..HOLE.start + 4 * PAGE_BYTES);
        let memory = copy_on_write(&Stack::flat(layer(1, &pages)).unwrap()).unwrap();
        let starts = [0, 1, 2, 3].map(|page| GuestAddress(HOLE.end + page * PAGE_BYTES));
        starts.iter().for_each(|&start| memory.write_obj(9_u8, start).unwrap());
        discard(&memory, starts[0].0 + 1..starts[3].0 + 1);
        assert_eq!(starts.map(|start| memory.read_obj::<u8>(start).unwrap()), [9, 1, 1, 9]);
    }

    #[test]
    fn only_groups_that_are_wholly_free_leave_the_log() {
        let memory = blank(Shape { vcpus: 1, memory_mib: 3073 }).unwrap();
        let groups =
            |addresses| whole_pages(&memory, addresses, 64).map(|found| (found.0, found.2));
        assert_eq!(groups(1..(1 << 20) - 1), Some((0, 64..192)));
        assert_eq!(groups(HOLE.end..u64::MAX), Some((1, 0..256)));
        assert_eq!([groups(4096..256 << 10), groups(HOLE)], [None, None]);
    }

    #[test]
    fn a_short_file_is_refused() {
        let empty = vec![tempfile::tempfile().unwrap().into()];
        let stack = Stack::in_memory(Map::flat(32 << 20, Kind::Plain), empty).unwrap();
        let error = copy_on_write(&stack).unwrap_err();
        assert_eq!(error.to_string(), "the memory file needs 33554432 bytes, but there are 0");
    }
}
