//! Whether a guest saved on one host can run on another.

use std::os::fd::BorrowedFd;

use kvm_ioctls::Cap;
use serde::{Deserialize, Serialize};

use super::clock;
use super::cpuid::{Cpuid, FEATURE_WORDS};
use crate::error::{During, Error};

/// The processor that guests of a host see.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CpuProfile {
    pub vendor: String,
    /// A word with one bit for each physical address bit above 32, then CPUID's feature words in
    /// a fixed order. In all of them a guest may rely on any bit that is set.
    pub features: Vec<u32>,
    pub tsc_khz: u32,
    pub can_scale_tsc: bool,
}

/// Asks `/dev/kvm` what a guest booted here would see. It makes an empty VM, and runs nothing.
pub fn host_cpu(kvm: BorrowedFd<'_>) -> Result<CpuProfile, Error> {
    let kvm = super::adopt_kvm(kvm.try_clone_to_owned().during("duplicating KVM's descriptor")?);
    let cpuid = Cpuid::of_host(&kvm)?;
    // Before Linux 5.19 only a vCPU can tell the frequency.
    let vm = kvm.create_vm().during("KVM_CREATE_VM")?;
    let vcpu = vm.create_vcpu(0).during("KVM_CREATE_VCPU")?;
    Ok(CpuProfile {
        vendor: cpuid.vendor(),
        features: cpuid.features(),
        tsc_khz: vcpu.get_tsc_khz().during("KVM_GET_TSC_KHZ")?,
        can_scale_tsc: kvm.check_extension(Cap::TscControl),
    })
}

impl CpuProfile {
    /// Whether this host can restore a guest that was booted on `needed`, and if not, why.
    pub fn can_run(&self, needed: &CpuProfile) -> Result<(), String> {
        if self.vendor != needed.vendor {
            return Err(format!("it needs a {} CPU, not {}", needed.vendor, self.vendor));
        }
        for (position, wanted) in needed.features.iter().enumerate() {
            let missing = wanted & !self.features.get(position).unwrap_or(&0);
            if missing != 0 {
                return Err(format!("this CPU lacks {}", describe(position, missing)));
            }
        }
        if !self.can_scale_tsc && !clock::same_rate(self.tsc_khz, needed.tsc_khz) {
            return Err(
                Error::TscMismatch { needed: needed.tsc_khz, host: self.tsc_khz }.to_string()
            );
        }
        Ok(())
    }
}

pub(super) fn describe(position: usize, missing: u32) -> String {
    match position.checked_sub(1).map(|word| FEATURE_WORDS.get(word)) {
        None => format!("{}-bit physical addresses", 33 + missing.ilog2()),
        Some(Some(&(leaf, subleaf, register))) => {
            let register = ["EAX", "EBX", "ECX", "EDX"][register];
            format!("bits {missing:#x} of CPUID leaf {leaf:#x}.{subleaf} {register}")
        }
        Some(None) => format!("bits {missing:#x} of feature word {position}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn intel(features: &[u32], tsc_khz: u32) -> CpuProfile {
        let vendor = "GenuineIntel".into();
        CpuProfile { vendor, features: features.into(), tsc_khz, can_scale_tsc: false }
    }

    #[test]
    fn a_host_needs_the_vendor_and_every_feature() {
        let old = intel(&[0x3fff, 1, 1, 0x20], 2_000_000);
        let new = intel(&[0x3fff, 1, 1, 0x1_0020], 2_000_000);
        assert_eq!(new.can_run(&old), Ok(()));
        let refusal = |needed| old.can_run(&needed).unwrap_err();
        assert_eq!(refusal(new), "this CPU lacks bits 0x10000 of CPUID leaf 0x7.0 EBX");
        assert_eq!(refusal(intel(&[0xf_ffff], 0)), "this CPU lacks 52-bit physical addresses");
        assert!(refusal(intel(&[0, 0, 0, 0, 1], 0)).contains("leaf 0x7.0 ECX"));
        assert!(
            refusal(CpuProfile { vendor: "AuthenticAMD".into(), ..old.clone() }).contains("AMD")
        );
    }

    #[test]
    fn another_tsc_rate_needs_scaling() {
        let host = intel(&[], 2_000_000);
        assert_eq!(host.can_run(&intel(&[], 2_000_400)), Ok(()));
        let faster = intel(&[], 2_001_000);
        assert!(host.can_run(&faster).unwrap_err().contains("2001000 kHz"));
        assert_eq!(CpuProfile { can_scale_tsc: true, ..host }.can_run(&faster), Ok(()));
    }
}
