//! Mapping the pages that a guest is expected to touch, which would otherwise cost an exit each.
//!
//! All of it is advice: whatever fails here is faulted in when the guest needs it.

use std::os::fd::AsRawFd;

use kvm_bindings::kvm_pre_fault_memory;
use kvm_ioctls::VcpuFd;
use rustix::mm::{Advice, madvise};
use warmfork_control::builtin::Pages;

use crate::layout::HOLE;
use crate::memory::{self, Memory, Span};
use crate::seccomp::KVM_PRE_FAULT_MEMORY;

/// Makes the private copies that writes to these would.
pub fn copy(memory: &Memory, written: &Pages) {
    for Span { pointer, length, .. } in spans(memory, written) {
        // SAFETY: the span is mapped, and this advice changes none of its bytes.
        let _ = unsafe { madvise(pointer.cast(), length, Advice::LinuxPopulateWrite) };
    }
}

/// Fills KVM's own page tables, from Linux 6.11. It maps the pages that have been copied as
/// writable, and logs them as dirty.
pub fn map(memory: &Memory, vcpu: &VcpuFd, touched: &Pages) {
    for Span { offset, length, .. } in spans(memory, touched) {
        let gpa = if offset < HOLE.start { offset } else { offset - HOLE.start + HOLE.end };
        let mut request = kvm_pre_fault_memory { gpa, size: length as u64, ..Default::default() };
        // SAFETY: this request reads and writes one `kvm_pre_fault_memory`.
        if unsafe { libc::ioctl(vcpu.as_raw_fd(), KVM_PRE_FAULT_MEMORY as _, &mut request) } < 0 {
            return;
        }
    }
}

fn spans(memory: &Memory, pages: &Pages) -> impl Iterator<Item = Span> {
    pages.offsets().flat_map(|offsets| memory::spans(memory, offsets))
}
