//! Model-specific registers: which belong to a guest's state, and checked access to them.

use std::ops::RangeInclusive;

use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};

use crate::error::{During, Error, Result};

pub const TSC: u32 = 0x10;
pub const TSC_DEADLINE: u32 = 0x6e0;
const MISC_ENABLE: u32 = 0x1a0;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;

/// Fast string instructions, with branch tracing and event sampling marked absent; and write-back
/// caching for all memory.
pub const SET_BY_FIRMWARE: [(u32, u64); 2] = [(MISC_ENABLE, 0x1801), (MTRR_DEFAULT_TYPE, 0x806)];

const NOT_SAVED: &[RangeInclusive<u32>] = &[
    // Time, which is set for all vCPUs together and after everything else.
    TSC..=TSC,
    TSC_DEADLINE..=TSC_DEADLINE,
    // Setting the wall clock's address is a request that dirties a page; 0x12 is an old alias.
    0x11..=0x12,
    0x4b56_4d00..=0x4b56_4d00,
    // The rest belong to hidden features. Asynchronous page faults, and Hyper-V:
    0x4b56_4d02..=0x4b56_4d02,
    0x4b56_4d06..=0x4b56_4d07,
    0x4000_0000..=0x4000_ffff,
    // VMX and SVM:
    0x480..=0x493,
    0xc000_0104..=0xc000_0104,
    0xc001_0117..=0xc001_0117,
    // AMX, WAITPKG, Processor Trace and CET:
    0x1c4..=0x1c5,
    0xe1..=0xe1,
    0x560..=0x587,
    0x6a0..=0x6a8,
    // Intel's performance counters:
    0xc1..=0xc8,
    0x186..=0x197,
    0x309..=0x30c,
    0x345..=0x345,
    0x38d..=0x392,
    0x3f1..=0x3f2,
    0x600..=0x600,
    // AMD's:
    0xc000_0300..=0xc000_0303,
    0xc001_0000..=0xc001_0007,
    0xc001_0200..=0xc001_020b,
];

/// The MSRs to save, found by trying KVM's list on a vCPU that has its CPUID and has not run.
pub fn find_saved(kvm: &Kvm, vcpu: &VcpuFd) -> Result<Vec<u32>> {
    let listed = kvm.get_msr_index_list().during("KVM_GET_MSR_INDEX_LIST")?;
    let round_trip = |index| read(vcpu, &[index]).and_then(|values| write(vcpu, &values));
    Ok(choose_saved(listed.as_slice(), |index| round_trip(index).is_ok()))
}

/// KVM's list is the host's: it has registers that a given vCPU lacks, and it omits the MTRRs.
fn choose_saved(listed: &[u32], vcpu_has: impl Fn(u32) -> bool) -> Vec<u32> {
    let wanted = |index: &u32| !NOT_SAVED.iter().any(|range| range.contains(index));
    let candidates = listed.iter().copied().chain([MTRR_DEFAULT_TYPE]);
    candidates.filter(wanted).filter(|&index| vcpu_has(index)).collect()
}

/// Each index with its value.
pub fn read(vcpu: &VcpuFd, indices: &[u32]) -> Result<Vec<(u32, u64)>> {
    let mut list = to_list(indices.iter().map(|&index| (index, 0)))?;
    let done = vcpu.get_msrs(&mut list).during("KVM_GET_MSRS")?;
    check_count("read", &list, done)?;
    Ok(list.as_slice().iter().map(|entry| (entry.index, entry.data)).collect())
}

/// Sets the values in order.
pub fn write(vcpu: &VcpuFd, values: &[(u32, u64)]) -> Result<()> {
    let list = to_list(values.iter().copied())?;
    check_count("write", &list, vcpu.set_msrs(&list).during("KVM_SET_MSRS")?)
}

fn to_list(values: impl Iterator<Item = (u32, u64)>) -> Result<Msrs> {
    let entries: Vec<_> =
        values.map(|(index, data)| kvm_msr_entry { index, data, reserved: 0 }).collect();
    Msrs::from_entries(&entries).during("listing MSRs")
}

/// KVM stops at the first register that it refuses, and still reports success.
fn check_count(verb: &'static str, list: &Msrs, done: usize) -> Result<()> {
    match list.as_slice().get(done) {
        Some(entry) => Err(Error::MsrRefused { verb, index: entry.index }),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LSTAR: u32 = 0xc000_0082;
    const SPEC_CTRL: u32 = 0x48;
    const KVMCLOCK: u32 = 0x4b56_4d01;

    #[test]
    fn intel_keeps_guest_state_and_drops_hidden_features() {
        let bndcfgs = 0xd90;
        let listed = [
            LSTAR,
            TSC,
            SPEC_CTRL,
            bndcfgs,
            0x570,
            0x309,
            0xc1,
            0x1c4,
            0x12,
            KVMCLOCK,
            0x4000_0000,
            TSC_DEADLINE,
            MISC_ENABLE,
            0x480,
        ];
        let saved = choose_saved(&listed, |index| index != bndcfgs);
        assert_eq!(saved, [LSTAR, SPEC_CTRL, KVMCLOCK, MISC_ENABLE, MTRR_DEFAULT_TYPE]);
    }

    #[test]
    fn amd_keeps_guest_state_and_registers_newer_than_this_code() {
        let (hwcr, unknown) = (0xc001_0015, 0xc001_7777);
        let listed = [LSTAR, 0xc001_0117, 0xc001_0000, 0xc001_0201, 0xc000_0104, hwcr, unknown];
        assert_eq!(choose_saved(&listed, |_| true), [LSTAR, hwcr, unknown, MTRR_DEFAULT_TYPE]);
    }

    #[test]
    fn a_short_count_names_the_register() {
        let list = to_list([(LSTAR, 0), (SPEC_CTRL, 0)].into_iter()).unwrap();
        check_count("write", &list, 2).unwrap();
        let error = check_count("write", &list, 1).unwrap_err();
        assert_eq!(error.to_string(), "KVM refused to write MSR 0x48");
    }
}
