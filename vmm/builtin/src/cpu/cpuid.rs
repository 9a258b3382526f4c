//! What CPUID tells a guest: all that KVM supports, less what we do not save or wish to expose.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::Kvm;
use serde::{Deserialize, Serialize};

use super::baseline::masks_of;
use crate::error::{During, Result};

pub(super) type Leaf = kvm_cpuid_entry2;

pub(super) const EAX: usize = 0;
pub(super) const EBX: usize = 1;
pub(super) const ECX: usize = 2;
pub(super) const EDX: usize = 3;

const TOPOLOGY: u32 = 0xb;
pub(super) const XSAVE: u32 = 0xd;
pub(super) const KVM_FEATURES: u32 = 0x4000_0001;
pub(super) const AMD_FEATURES: u32 = 0x8000_0001;
pub(super) const SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;

/// The XSAVE components of Processor Trace, CET, branch records and AMX.
const HIDDEN_COMPONENTS: [u32; 6] = [8, 11, 12, 15, 17, 18];

const HIDDEN_LEAVES: &[u32] = &[
    0x5,         // MONITOR
    0xa,         // performance counters
    TOPOLOGY,    // made anew for each vCPU
    0x12,        // SGX
    0x14,        // Processor Trace
    0x1a,        // hybrid cores
    0x1c,        // branch records
    0x1d,        // AMX tiles
    0x1e,        // AMX arithmetic
    0x1f,        // extended topology, for which Linux falls back on 0xb
    0x23,        // more performance counters
    0x8000_000a, // SVM
    0x8000_001b, // instruction sampling
    0x8000_001f, // memory encryption
    0x8000_0022, // performance counters
    0x8000_0026, // extended topology
];

/// The words whose bits each promise a feature, as leaf, subleaf and register. Snapshots record
/// them in this order, so add only at the end.
pub const FEATURE_WORDS: [(u32, u32, usize); 19] = [
    (1, 0, ECX),
    (1, 0, EDX),
    (7, 0, EBX),
    (7, 0, ECX),
    (7, 0, EDX),
    (7, 1, EAX),
    (7, 1, EDX),
    (7, 2, EDX),
    (XSAVE, 0, EAX),
    (XSAVE, 0, EDX),
    (XSAVE, 1, EAX),
    (KVM_FEATURES, 0, EAX),
    (AMD_FEATURES, 0, ECX),
    (AMD_FEATURES, 0, EDX),
    (0x8000_0007, 0, EDX),
    (SIZES, 0, EBX),
    (0x8000_0021, 0, EAX),
    (7, 1, ECX),
    (0x8000_0021, 0, ECX),
];

pub(super) fn bits(positions: &[u32]) -> u32 {
    positions.iter().fold(0, |mask, position| mask | 1 << position)
}

fn registers(leaf: &Leaf) -> [u32; 4] {
    [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]
}

/// The leaves that all vCPUs of a guest have in common.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cpuid(Vec<Leaf>);

impl Cpuid {
    pub fn of_host(kvm: &Kvm) -> Result<Self> {
        let supported =
            kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).during("KVM_GET_SUPPORTED_CPUID")?;
        Ok(Self::from_supported(supported.as_slice()))
    }

    fn from_supported(supported: &[Leaf]) -> Self {
        let hidden = |leaf: &&Leaf| {
            HIDDEN_LEAVES.contains(&leaf.function)
                || leaf.function == XSAVE && HIDDEN_COMPONENTS.contains(&leaf.index)
        };
        Self(supported.iter().filter(|leaf| !hidden(leaf)).copied().map(mask_features).collect())
    }

    pub fn limited_to(mut self, features: &[u32]) -> Self {
        for leaf in &mut self.0 {
            for mask in masks_of(leaf, features) {
                let words = [&mut leaf.eax, &mut leaf.ebx, &mut leaf.ecx, &mut leaf.edx];
                *words[mask.register] = *words[mask.register] & mask.kept | mask.set;
            }
        }
        self
    }

    /// As [`super::profile::CpuProfile`] has them.
    pub fn features(&self) -> Vec<u32> {
        let address_width = (1 << (self.physical_address_bits() - 32)) - 1;
        [address_width].into_iter().chain(FEATURE_WORDS.map(|at| self.word(at))).collect()
    }

    /// The leaves of one of `count` single-threaded cores in one package.
    pub fn for_vcpu(&self, id: u8, count: u8) -> Vec<Leaf> {
        let (id, count) = (u32::from(id), u32::from(count));
        let id_space = count.next_power_of_two();
        let is_amd = matches!(self.vendor().as_str(), "AuthenticAMD" | "HygonGenuine");
        let mut leaves = self.0.clone();
        for leaf in &mut leaves {
            match leaf.function {
                1 => {
                    leaf.ebx = id << 24 | id_space << 16 | leaf.ebx & 0xffff;
                    leaf.edx |= u32::from(count > 1) << 28;
                }
                4 | AMD_CACHES if leaf.eax & 0x1f != 0 => {
                    let is_shared = leaf.eax >> 5 & 7 >= 3;
                    let other_users = if is_shared { id_space - 1 } else { 0 };
                    let other_cores = if leaf.function == 4 { id_space - 1 } else { 0 };
                    leaf.eax = other_cores << 26 | other_users << 14 | leaf.eax & 0x3fff;
                }
                SIZES if is_amd => leaf.ecx = id_space.ilog2() << 12 | (count - 1),
                AMD_TOPOLOGY => (leaf.eax, leaf.ebx, leaf.ecx) = (id, id, 0),
                _ => {}
            }
        }
        let level = |index: u32, id_bits, members| Leaf {
            function: TOPOLOGY,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: id_bits,
            ebx: members,
            ecx: (index + 1) << 8 | index,
            edx: id,
            ..Default::default()
        };
        leaves.extend([level(0, 0, 1), level(1, id_space.ilog2(), count)]);
        // An absent leaf reads as zeros too, and KVM searches this list hundreds of times.
        leaves.retain(|leaf| registers(leaf) != [0; 4]);
        leaves
    }

    pub fn vendor(&self) -> String {
        let name = [EBX, EDX, ECX].map(|register| self.word((0, 0, register)).to_le_bytes());
        String::from_utf8_lossy(name.as_flattened()).into_owned()
    }

    pub fn physical_address_bits(&self) -> u32 {
        // The second field is set where nested paging reaches less far than the processor.
        match self.word((SIZES, 0, EAX)).to_le_bytes() {
            [bits, _, 0, _] | [_, _, bits, _] => u32::from(bits).clamp(32, 52),
        }
    }

    pub fn word(&self, (function, index, register): (u32, u32, usize)) -> u32 {
        let leaf = self.0.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
        leaf.map_or(0, |leaf| registers(leaf)[register])
    }
}

fn mask_features(mut leaf: Leaf) -> Leaf {
    match (leaf.function, leaf.index) {
        (1, _) => {
            // Debug store (2, 4), MONITOR, VMX, SMX, counter capabilities, and OSXSAVE, which
            // KVM keeps equal to the guest's CR4.
            leaf.ecx &= !bits(&[2, 3, 4, 5, 6, 15, 27]);
            // The TSC deadline timer, which KVM emulates on every host, and "hypervisor".
            leaf.ecx |= bits(&[24, 31]);
            // Debug store, and the flag for several cores, which depends on the guest.
            leaf.edx &= !bits(&[21, 28]);
        }
        // Of power management, only that the APIC timer always runs.
        (6, _) => (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (bits(&[2]), 0, 0, 0),
        (7, 0) => {
            // SGX and Processor Trace.
            leaf.ebx &= !bits(&[2, 25]);
            // OSPKE, which follows CR4, then WAITPKG, shadow stacks and SGX launch control.
            leaf.ecx &= !bits(&[4, 5, 7, 30]);
            // Hybrid cores, branch records, branch tracking and AMX (22, 24, 25).
            leaf.edx &= !bits(&[15, 19, 20, 22, 24, 25]);
        }
        (7, 1) => {
            // More counters, FRED and AMX; then AMX again and supervisor shadow stacks.
            leaf.eax &= !bits(&[8, 17, 21]);
            leaf.edx &= !bits(&[8, 18]);
        }
        (XSAVE, 0) => leaf.eax &= !bits(&HIDDEN_COMPONENTS),
        // No XFD, which serves only AMX, and no supervisor components.
        (XSAVE, 1) => (leaf.eax, leaf.ecx, leaf.edx) = (leaf.eax & !bits(&[4]), 0, 0),
        // kvmclock (3, 24), no I/O delay, steal time, and the cheaper EOI, spinlocks, TLB flush,
        // IPI and yield. Asynchronous page faults are left out: each restore would begin with an
        // interrupt on every vCPU.
        (KVM_FEATURES, _) => leaf.eax &= bits(&[1, 3, 5, 6, 7, 9, 11, 13, 24]),
        // SVM, instruction sampling, performance counters (23, 24, 27, 28) and MONITORX.
        (AMD_FEATURES, _) => leaf.ecx &= !bits(&[2, 10, 23, 24, 27, 28, 29]),
        _ => {}
    }
    leaf
}

#[cfg(test)]
mod tests;
