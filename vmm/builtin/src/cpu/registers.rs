//! All the state of one vCPU but its time.

use kvm_bindings::{
    Xsave, kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_regs, kvm_sregs, kvm_vcpu_events,
    kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::msr;
use crate::error::{During, Error, Result};

/// The large parts are boxed so that decoding them does not spread over many pages of stack.
#[derive(Serialize, Deserialize)]
pub struct Registers {
    run_state: kvm_mp_state,
    general: kvm_regs,
    special: Box<kvm_sregs>,
    xcrs: Box<kvm_xcrs>,
    xsave: Xsave,
    debug: kvm_debugregs,
    local_apic: Box<kvm_lapic_state>,
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

/// The most that KVM reads or writes as a vCPU's XSAVE area.
pub fn xsave_bytes(vm: &VmFd) -> usize {
    // Kernels before 5.17 answer 0, and always use the fixed size.
    usize::try_from(vm.check_extension_int(Cap::Xsave2)).unwrap_or(0).max(size_of::<kvm_xsave>())
}

impl Registers {
    /// The vCPU must be parked, and `xsave_bytes` must come from [`xsave_bytes`].
    pub fn read(vcpu: &VcpuFd, msrs: &[u32], xsave_bytes: usize) -> Result<Self> {
        Ok(Self {
            // First, because it makes KVM act on a pending INIT, which changes the rest.
            run_state: vcpu.get_mp_state().during("KVM_GET_MP_STATE")?,
            general: vcpu.get_regs().during("KVM_GET_REGS")?,
            special: vcpu.get_sregs().during("KVM_GET_SREGS")?.into(),
            xcrs: vcpu.get_xcrs().during("KVM_GET_XCRS")?.into(),
            xsave: read_xsave(vcpu, xsave_bytes)?,
            debug: vcpu.get_debug_regs().during("KVM_GET_DEBUGREGS")?,
            local_apic: vcpu.get_lapic().during("KVM_GET_LAPIC")?.into(),
            msrs: msr::read(vcpu, msrs)?,
            events: vcpu.get_vcpu_events().during("KVM_GET_VCPU_EVENTS")?,
        })
    }

    /// The vCPU must be new but for its CPUID, and `xsave_bytes` must come from [`xsave_bytes`].
    pub fn write(&self, vcpu: &VcpuFd, xsave_bytes: usize) -> Result<()> {
        let found = size_of::<kvm_xsave>() + size_of_val(self.xsave.as_slice());
        if found < xsave_bytes {
            let (needed, found) = (xsave_bytes as u64, found as u64);
            return Err(Error::TooSmall { what: "this host's XSAVE area", needed, found });
        }
        vcpu.set_regs(&self.general).during("KVM_SET_REGS")?;
        // These hold the local APIC's mode, by which its registers are then read.
        vcpu.set_sregs(&self.special).during("KVM_SET_SREGS")?;
        vcpu.set_mp_state(self.run_state).during("KVM_SET_MP_STATE")?;
        vcpu.set_xcrs(&self.xcrs).during("KVM_SET_XCRS")?;
        // SAFETY: KVM reads at most `xsave_bytes`, and the area was checked to be that long.
        unsafe { vcpu.set_xsave2(&self.xsave) }.during("KVM_SET_XSAVE")?;
        vcpu.set_debug_regs(&self.debug).during("KVM_SET_DEBUGREGS")?;
        vcpu.set_lapic(&self.local_apic).during("KVM_SET_LAPIC")?;
        msr::write(vcpu, &self.msrs)?;
        // Last, because setting the general registers drops a pending exception.
        vcpu.set_vcpu_events(&self.events).during("KVM_SET_VCPU_EVENTS")
    }
}

fn read_xsave(vcpu: &VcpuFd, bytes: usize) -> Result<Xsave> {
    const SIZING: &str = "sizing the XSAVE area";
    let extra_words = (bytes - size_of::<kvm_xsave>()).div_ceil(size_of::<u32>());
    if extra_words == 0 {
        return Xsave::from_header(vcpu.get_xsave().during("KVM_GET_XSAVE")?.into()).during(SIZING);
    }
    let mut area = Xsave::new(extra_words).during(SIZING)?;
    // SAFETY: the area is at least `bytes` long, which is the most that KVM writes.
    unsafe { vcpu.get_xsave2(&mut area) }.during("KVM_GET_XSAVE2")?;
    Ok(area)
}
