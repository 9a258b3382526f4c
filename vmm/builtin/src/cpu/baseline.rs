//! Guests that see only what all of a vendor's servers have had since some generation.

use std::os::fd::BorrowedFd;

use kvm_bindings::KVM_MAX_CPUID_ENTRIES;

use super::cpuid::{
    AMD_FEATURES, EAX, EBX, ECX, EDX, FEATURE_WORDS, KVM_FEATURES, Leaf, SIZES, XSAVE, bits,
};
use super::profile::{CpuProfile, describe};
use crate::error::{During, Error};

/// 40 bits, as [`CpuProfile::features`] counts them.
const ADDRESS_WIDTH: u32 = 0xff;

#[derive(Clone, Copy, PartialEq)]
enum On {
    /// The x86-64 psABI's level needs it, or its state.
    Level,
    All,
    Intel,
    Amd,
}

type Word = (u32, u32, usize);

/// From which level on, for whom, where, and which bits.
const KEPT: &[(u8, On, Word, &[u32])] = &[
    // SSE3 to SSE4.2, CMPXCHG16B and POPCNT; LAHF.
    (2, On::Level, (1, 0, ECX), &[0, 9, 13, 19, 20, 23]),
    (2, On::Level, (AMD_FEATURES, 0, ECX), &[0]),
    // PCLMULQDQ, x2APIC, the TSC deadline timer, AES and "hypervisor".
    (2, On::All, (1, 0, ECX), &[1, 21, 24, 25, 31]),
    (
        2,
        On::All,
        (1, 0, EDX),
        &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 15, 16, 17, 19, 23, 24, 25, 26],
    ),
    (2, On::All, (XSAVE, 0, EAX), &[0, 1]),
    (2, On::All, (KVM_FEATURES, 0, EAX), &[1, 3, 5, 6, 7, 9, 11, 13, 24]),
    // SYSCALL, NX, RDTSCP and long mode; the invariant TSC.
    (2, On::All, (AMD_FEATURES, 0, EDX), &[11, 20, 27, 29]),
    (2, On::All, (0x8000_0007, 0, EDX), &[8]),
    // PCID; the controls of speculation.
    (2, On::Intel, (1, 0, ECX), &[17]),
    (2, On::Intel, (7, 0, EDX), &[10, 26, 27, 31]),
    // PREFETCHW and the topology's leaves; the controls of speculation.
    (2, On::Amd, (AMD_FEATURES, 0, ECX), &[8, 22]),
    (2, On::Amd, (SIZES, 0, EBX), &[12, 25]),
    // FMA, MOVBE, XSAVE, AVX and F16C; BMI and AVX2; LZCNT.
    (3, On::Level, (1, 0, ECX), &[12, 22, 26, 28, 29]),
    (3, On::Level, (7, 0, EBX), &[3, 5, 8]),
    (3, On::Level, (AMD_FEATURES, 0, ECX), &[5]),
    (3, On::Level, (XSAVE, 0, EAX), &[2]),
    // RDRAND; FSGSBASE and SMEP; XSAVEOPT; pages of 1 GiB.
    (3, On::All, (1, 0, ECX), &[30]),
    (3, On::All, (7, 0, EBX), &[0, 7]),
    (3, On::All, (XSAVE, 1, EAX), &[0]),
    (3, On::All, (AMD_FEATURES, 0, EDX), &[26]),
    // Haswell's ERMS and INVPCID, and Zen's RDSEED, ADX, SMAP, CLFLUSHOPT and SHA.
    (3, On::Intel, (7, 0, EBX), &[9, 10]),
    (3, On::Amd, (7, 0, EBX), &[18, 19, 20, 23, 29]),
    // AVX-512 F, DQ, CD, BW and VL.
    (4, On::Level, (7, 0, EBX), &[16, 17, 28, 30, 31]),
    (4, On::Level, (XSAVE, 0, EAX), &[5, 6, 7]),
    // What Skylake and Zen 4 both have: those above but SHA, and CLWB.
    (4, On::All, (1, 0, ECX), &[17]),
    (4, On::All, (7, 0, EBX), &[9, 10, 18, 19, 20, 23, 24]),
];

/// A change to one register of one of KVM's leaves.
#[derive(Debug, Clone, Copy)]
pub struct CpuidMask {
    pub leaf: u32,
    pub subleaf: u32,
    pub flags: u32,
    /// From 0 for EAX to 3 for EDX.
    pub register: usize,
    /// The bits that stay as they are. The others become those of `set`.
    pub kept: u32,
    pub set: u32,
}

impl CpuProfile {
    /// Its features, cut down to a level of x86-64 from 2 to 4. Fails if it is below that level.
    pub fn baseline(&self, level: u8) -> Result<Vec<u32>, String> {
        let own = if self.vendor == "GenuineIntel" { On::Intel } else { On::Amd };
        let mask = |word: Word, chosen: &[On]| {
            let rows = KEPT
                .iter()
                .filter(|row| row.0 <= level && chosen.contains(&row.1) && row.2 == word);
            rows.fold(0, |all, row| all | bits(row.3))
        };
        let mut features = vec![self.features.first().map_or(0, |width| width & ADDRESS_WIDTH)];
        for (position, word) in (1..).zip(FEATURE_WORDS) {
            let found = self.features.get(position).unwrap_or(&0);
            match mask(word, &[On::Level]) & !found {
                0 => features.push(found & mask(word, &[On::Level, On::All, own])),
                missing => return Err(format!("this CPU lacks {}", describe(position, missing))),
            }
        }
        Ok(features)
    }
}

/// What hides from a guest of this host all but `features`.
pub fn cpuid_masks(kvm: BorrowedFd<'_>, features: &[u32]) -> Result<Vec<CpuidMask>, Error> {
    let kvm = super::adopt_kvm(kvm.try_clone_to_owned().during("duplicating KVM's descriptor")?);
    let leaves =
        kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).during("KVM_GET_SUPPORTED_CPUID")?;
    Ok(leaves.as_slice().iter().flat_map(|leaf| masks_of(leaf, features)).collect())
}

pub(super) fn masks_of(leaf: &Leaf, features: &[u32]) -> Vec<CpuidMask> {
    let (width, words) = features.split_first().unwrap_or((&0, &[]));
    // Virtual addresses of 48 bits, and then the physical ones.
    let sizes = ((SIZES, 0, EAX), 0, 48 << 8 | (32 + width.count_ones()));
    let all =
        FEATURE_WORDS.into_iter().zip(words).map(|(word, kept)| (word, *kept, 0)).chain([sizes]);
    let own =
        all.filter(|((function, index, _), ..)| (*function, *index) == (leaf.function, leaf.index));
    let flags = leaf.flags;
    own.map(|((leaf, subleaf, register), kept, set)| CpuidMask {
        leaf,
        subleaf,
        flags,
        register,
        kept,
        set,
    })
    .collect()
}
