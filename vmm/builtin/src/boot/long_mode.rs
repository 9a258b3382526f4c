//! The processor state in which a 64-bit kernel expects to be entered.

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;

use crate::error::{During, Result};
use crate::layout::{BOOT_STACK_TOP, GDT, PAGE_TABLES, ZERO_PAGE};
use crate::memory::Memory;

/// The boot protocol wants flat code at selector 0x10 and flat data at 0x18.
const DESCRIPTORS: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

const PRESENT_AND_WRITABLE: u64 = 0b11;
const LARGE_PAGE: u64 = 1 << 7;
const CR0_PROTECTED_AND_PAGED: u64 = 1 << 31 | 1 << 4 | 1;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE_ACTIVE: u64 = 1 << 10 | 1 << 8;

/// Points the first vCPU at `entry`, with the first GiB mapped to itself. Linux starts the others.
pub fn enter_long_mode(vcpu: &VcpuFd, memory: &Memory, entry: u64) -> Result<()> {
    let put = |address, words: &[u64]| {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        super::put(memory, address, &bytes)
    };
    let [top, middle, directory] = [0, 1, 2].map(|level| PAGE_TABLES + level * 4096);
    let pages: Vec<_> = (0..512).map(|at| at << 21 | LARGE_PAGE | PRESENT_AND_WRITABLE).collect();
    put(top, &[middle | PRESENT_AND_WRITABLE])?;
    put(middle, &[directory | PRESENT_AND_WRITABLE])?;
    put(directory, &pages)?;
    put(GDT, &DESCRIPTORS)?;

    let mut special = vcpu.get_sregs().during("KVM_GET_SREGS")?;
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };
    special.cs = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    [special.ds, special.es, special.fs, special.gs, special.ss] = [data; 5];
    // Intel enters a 64-bit guest only if its task register is of the busy 64-bit type.
    special.tr = kvm_segment { type_: 0xb, limit: 0xffff, present: 1, ..Default::default() };
    let limit = size_of_val(&DESCRIPTORS) as u16 - 1;
    special.gdt = kvm_dtable { base: GDT, limit, ..Default::default() };
    special.idt = kvm_dtable::default();
    (special.cr0, special.cr3, special.cr4) = (CR0_PROTECTED_AND_PAGED, top, CR4_PAE);
    special.efer = EFER_LONG_MODE_ACTIVE;
    vcpu.set_sregs(&special).during("KVM_SET_SREGS")?;

    let (rip, rsp, rsi) = (entry, BOOT_STACK_TOP, ZERO_PAGE);
    vcpu.set_regs(&kvm_regs { rip, rsp, rsi, rflags: 2, ..Default::default() })
        .during("KVM_SET_REGS")
}
