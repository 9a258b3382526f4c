//! The guest's processors: what they claim to be, their state, their time and their threads.

pub mod baseline;
pub mod clock;
mod cpuid;
mod msr;
pub mod profile;
pub mod registers;
pub mod threads;

use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};

use kvm_bindings::CpuId;
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use crate::error::{During, Error, Result};
use crate::layout::Shape;
use cpuid::Cpuid;
use registers::Registers;

/// What is decided at boot and then holds for a guest and all its copies, on any host.
#[derive(Clone, Serialize, Deserialize)]
pub struct Model {
    cpuid: Cpuid,
    tsc_khz: u32,
    /// The MSRs that make up a vCPU's state.
    pub msrs: Vec<u32>,
}

pub fn adopt_kvm(descriptor: OwnedFd) -> Kvm {
    // SAFETY: the descriptor is open, and its ownership moves to the result.
    unsafe { Kvm::from_raw_fd(descriptor.into_raw_fd()) }
}

pub fn create_for_boot(
    kvm: &Kvm,
    vm: &VmFd,
    shape: Shape,
    features: Option<&[u32]>,
) -> Result<(Model, Vec<VcpuFd>)> {
    let cpuid = features.into_iter().fold(Cpuid::of_host(kvm)?, Cpuid::limited_to);
    let needed = shape.regions().last().map_or(0, |region| region.end);
    let found = 1 << cpuid.physical_address_bits();
    if needed > found {
        return Err(Error::TooSmall { what: "the guest's address space", needed, found });
    }
    let vcpus: Vec<_> =
        (0..shape.vcpus).map(|id| create(vm, &cpuid, id, shape.vcpus)).collect::<Result<_>>()?;
    let msrs = msr::find_saved(kvm, &vcpus[0])?;
    vcpus.iter().try_for_each(|vcpu| msr::write(vcpu, &msr::SET_BY_FIRMWARE))?;
    let tsc_khz = vcpus[0].get_tsc_khz().during("KVM_GET_TSC_KHZ")?;
    Ok((Model { cpuid, tsc_khz, msrs }, vcpus))
}

/// Makes vCPUs that are as they were saved, but for their time.
pub fn recreate(
    vm: &VmFd,
    model: &Model,
    saved: &[Registers],
    xsave_bytes: usize,
) -> Result<Vec<VcpuFd>> {
    // All exist before any has state, as creating one can disturb the others' clocks.
    let count = saved.len() as u8;
    let vcpus: Vec<_> =
        (0..count).map(|id| create(vm, &model.cpuid, id, count)).collect::<Result<_>>()?;
    for (vcpu, registers) in vcpus.iter().zip(saved) {
        let (needed, host) = (model.tsc_khz, vcpu.get_tsc_khz().during("KVM_GET_TSC_KHZ")?);
        if !clock::same_rate(host, needed) {
            if !vm.check_extension(Cap::TscControl) {
                return Err(Error::TscMismatch { needed, host });
            }
            vcpu.set_tsc_khz(needed).during("KVM_SET_TSC_KHZ")?;
        }
        registers.write(vcpu, xsave_bytes)?;
    }
    Ok(vcpus)
}

fn create(vm: &VmFd, cpuid: &Cpuid, id: u8, count: u8) -> Result<VcpuFd> {
    let vcpu = vm.create_vcpu(id.into()).during("KVM_CREATE_VCPU")?;
    let leaves = CpuId::from_entries(&cpuid.for_vcpu(id, count)).during("listing CPUID leaves")?;
    vcpu.set_cpuid2(&leaves).during("KVM_SET_CPUID2")?;
    Ok(vcpu)
}
