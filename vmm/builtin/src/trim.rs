//! Giving back the private pages that are equal to the snapshot's.
//!
//! Many are: a lock or a reference count is put back as it was, a walk of the guest's page tables
//! counts as a write, and a page that was copied ahead may never be written.

use std::io;

use rustix::mm::{Advice, madvise};
use vm_memory::VolatileSlice;
use warmfork_layers::{BLOCK_BYTES, Reader, Runs};

use crate::memory::{self, Memory, Span};

/// Those among `pages` that read as `mapped` does. Of a running guest that is only a guess.
pub fn unchanged(memory: &Memory, mapped: &mut Reader, pages: &Runs) -> io::Result<Runs> {
    let ([mut original, mut current], mut equal) = ([[0; BLOCK_BYTES as usize]; 2], Vec::new());
    let pages = pages.chunks(BLOCK_BYTES).flat_map(|page| memory::spans(memory, page));
    for Span { offset, pointer, length } in pages {
        mapped.read_at(&mut original, offset)?;
        // SAFETY: the span is mapped.
        unsafe { VolatileSlice::new(pointer, length) }.copy_to(&mut current);
        equal.extend((original == current).then_some(offset / BLOCK_BYTES));
    }
    Ok(Runs::of_blocks(equal))
}

/// No byte of the memory changes, so no log needs to hear of it.
///
/// # Safety
/// `memory` must be a private mapping of `mapped`, and nothing may write to it during the call.
pub unsafe fn share_again(memory: &Memory, mapped: &mut Reader, pages: &Runs) -> io::Result<()> {
    for run in unchanged(memory, mapped, pages)?.iter() {
        for Span { pointer, length, .. } in memory::spans(memory, run.clone()) {
            // SAFETY: the span stays mapped, and reads as its layer does, which is as it does now.
            unsafe { madvise(pointer.cast(), length, Advice::LinuxDontNeed) }?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use vm_memory::{Bytes, GuestAddress};
    use warmfork_layers::Stack;

    use super::*;

    #[test]
    fn only_pages_that_are_as_they_were_are_shared_again() {
        let file = std::sync::Arc::<File>::new(tempfile::tempfile().unwrap());
        file.set_len(32 << 20).unwrap();
        file.write_all_at(&[7; 3 << 12], 0).unwrap();
        let stack = Stack::flat(file.clone()).unwrap();
        let memory = memory::copy_on_write(&stack).unwrap();
        let last_of = |page: u64| GuestAddress((page << 12) + 4095);
        for (page, byte) in [(0, 7_u8), (1, 8), (2, 7)] {
            memory.write_obj(byte, last_of(page)).unwrap();
        }
        // SAFETY: it maps that stack, and this thread alone has it.
        unsafe { share_again(&memory, &mut stack.into_reader(), &Runs::of_blocks([0, 1, 2])) }
            .unwrap();
        // Only a page that is shared shows a change to the file.
        file.write_all_at(&[9; 3 << 12], 0).unwrap();
        assert_eq!([0, 1, 2].map(|page| memory.read_obj::<u8>(last_of(page)).unwrap()), [9, 8, 9]);
    }
}
