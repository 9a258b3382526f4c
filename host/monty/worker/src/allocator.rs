//! Turns a failed allocation into an outcome, where Rust would abort.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering};

use warmfork_monty_wire::Outcome;

static MAY_BE_GAP: AtomicBool = AtomicBool::new(false);

/// Says whether the snippet has iterators that Monty holds whole, and CPython does not.
pub fn set_has_eager_iterators(has_them: bool) {
    MAY_BE_GAP.store(has_them, Ordering::Relaxed);
}

pub fn out_of_memory() -> Outcome {
    Outcome::OutOfMemory { may_be_gap: MAY_BE_GAP.load(Ordering::Relaxed) }
}

struct Reporting;

#[global_allocator]
static ALLOCATOR: Reporting = Reporting;

fn or_report(memory: *mut u8) -> *mut u8 {
    if memory.is_null() {
        crate::child::finish(out_of_memory())
    }
    memory
}

// SAFETY: every block is `System`'s, and the report of a failure neither allocates nor unwinds.
unsafe impl GlobalAlloc for Reporting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller gives a layout of non-zero size.
        or_report(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller gives a layout of non-zero size.
        or_report(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller gives a valid size, and a block that `System` made with this layout.
        or_report(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller gives a block that `System` made with this layout.
        unsafe { System.dealloc(memory, layout) }
    }
}
