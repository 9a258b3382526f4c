//! Guest time, which stands still from a pause until the resume or restore that follows it.
//!
//! KVM's clocks cannot be stopped, so they are read at the pause and set back afterwards.

use std::ops::Deref;

use kvm_bindings::kvm_clock_data;
use kvm_ioctls::{VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::msr::{self, TSC, TSC_DEADLINE};
use crate::error::{During, Result};

/// Whether two TSC frequencies are within the 250 ppm in which KVM itself does not scale.
pub fn same_rate(host_khz: u32, needed_khz: u32) -> bool {
    host_khz.abs_diff(needed_khz) <= host_khz / 4000
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Instant {
    kvmclock_ns: u64,
    /// One value for all vCPUs, which keeps them in step.
    tsc: u64,
    /// When each vCPU's timer fires, on the TSC.
    deadlines: Vec<u64>,
}

impl Instant {
    /// Call this before reading the local APICs: a timer that fires in between is then saved in
    /// both places, and not in neither.
    pub fn read(vm: &VmFd, vcpus: &[impl Deref<Target = VcpuFd>]) -> Result<Self> {
        let (mut tsc, mut deadlines) = (0, Vec::new());
        for vcpu in vcpus {
            let values = msr::read(vcpu, &[TSC, TSC_DEADLINE])?;
            tsc = values[0].1.max(tsc);
            deadlines.push(values[1].1);
        }
        Ok(Self { kvmclock_ns: vm.get_clock().during("KVM_GET_CLOCK")?.clock, tsc, deadlines })
    }

    /// The local APICs must be in place, since a deadline is ignored in other timer modes.
    pub fn continue_from(&self, vm: &VmFd, vcpus: &[impl Deref<Target = VcpuFd>]) -> Result<()> {
        for (id, vcpu) in vcpus.iter().enumerate().take(self.deadlines.len()) {
            msr::write(vcpu, &self.writes_for(id))?;
            // This tells the guest's watchdogs of the stop. It is invalid before Linux has set up
            // kvmclock, when there is nobody to tell.
            match vcpu.kvmclock_ctrl() {
                Err(error) if error.errno() == libc::EINVAL => {}
                result => result.during("KVM_KVMCLOCK_CTRL")?,
            }
        }
        // With no flags, KVM does not add the real time that has passed.
        let clock = kvm_clock_data { clock: self.kvmclock_ns, ..Default::default() };
        vm.set_clock(&clock).during("KVM_SET_CLOCK")
    }

    /// KVM takes a TSC value within a second of the last one written as a wish to share that
    /// vCPU's offset. This is what aligns the later vCPUs exactly, but it would discard the first
    /// one's value after a short pause or in a young guest. A distant value beforehand stops that.
    fn writes_for(&self, id: usize) -> Vec<(u32, u64)> {
        let distant = (id == 0).then_some((TSC, self.tsc.wrapping_add(1 << 48)));
        distant.into_iter().chain([(TSC, self.tsc), (TSC_DEADLINE, self.deadlines[id])]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_vcpu_gets_the_same_tsc_before_its_own_deadline() {
        let instant = Instant { kvmclock_ns: 0, tsc: 100, deadlines: vec![150, 170] };
        let first = instant.writes_for(0);
        assert!(first[0].0 == TSC && first[0].1 > 10_000_000_000);
        assert_eq!(first[1..], [(TSC, 100), (TSC_DEADLINE, 150)]);
        assert_eq!(instant.writes_for(1), [(TSC, 100), (TSC_DEADLINE, 170)]);
    }
}
