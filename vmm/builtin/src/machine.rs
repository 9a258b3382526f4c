//! One guest and its life, in which the main thread makes every change.
//!
//! ```text
//! boot, or restore and start ──> running ── save: pause, keep, resume ─┐
//!                                   ^──────────────────────────────────┘
//! ```

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_CAP_SPLIT_IRQCHIP, KVM_PMU_CAP_DISABLE, kvm_enable_cap,
};
use kvm_ioctls::{Kvm, VmFd};
use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};
use warmfork_control::builtin::{MAX_TRIMMED_BYTES, Prefault};
use warmfork_layers::{CowDisk, Stack};

use crate::boot::{self, Linux};
use crate::capture::Changes;
use crate::cpu::clock::Instant;
use crate::cpu::registers::{self, Registers};
use crate::cpu::threads::VcpuThreads;
use crate::cpu::{self, Model};
use crate::devices::{self, Devices, Limiter};
use crate::error::{During, Error, Result, die};
use crate::layout::{self, Shape};
use crate::memory::{self, Memory};
use crate::{prefault, seccomp, state_file, trim};

/// What a machine is given, whether it boots or is restored.
pub struct Host {
    pub kvm: Kvm,
    pub disk: CowDisk,
    /// The epoll instance that reports on vsock streams.
    pub poller: Arc<OwnedFd>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    shape: Shape,
    model: Model,
    instant: Instant,
    vcpus: Vec<Registers>,
    devices: devices::State,
}

pub struct Machine {
    shape: Shape,
    model: Model,
    /// Asked before the seccomp filter forbids it.
    xsave_bytes: usize,
    vm: Arc<VmFd>,
    changes: Changes,
    devices: Arc<Devices>,
    vcpus: VcpuThreads,
    /// From its restore until its start.
    saved_at: Option<Instant>,
}

impl Machine {
    pub fn boot(
        host: Host,
        shape: Shape,
        cpu_features: Option<&[u32]>,
        linux: Linux,
    ) -> Result<Self> {
        shape.check()?;
        let memory = memory::blank(shape)?;
        let entry = boot::load(&memory, shape, linux)?;
        let vm = create_vm(&host.kvm, &memory)?;
        let (model, vcpus) = cpu::create_for_boot(&host.kvm, &vm, shape, cpu_features)?;
        boot::enter_long_mode(&vcpus[0], &memory, entry)?;
        let devices = Devices::new(&vm, &memory, host.disk, host.poller, Default::default())?;
        devices::write_generation_id(&memory)?;

        let xsave_bytes = registers::xsave_bytes(&vm);
        let vcpus = VcpuThreads::spawn(vcpus, &devices)?;
        seccomp::confine(seccomp::Thread::Main)?;
        show_as_running();
        vcpus.release();
        Ok(Self {
            shape,
            model,
            xsave_bytes,
            changes: Changes::new(&vm, memory),
            vm,
            devices,
            vcpus,
            saved_at: None,
        })
    }

    pub fn restore(
        host: Host,
        state_file: &File,
        memory: Arc<Memory>,
        prefault: &Prefault,
    ) -> Result<Self> {
        let Saved { shape, model, instant, vcpus, devices } =
            state_file::read(state_file).during("reading the state file")?;
        shape.check()?;
        let (needed, found) = (shape.memory_bytes(), memory::bytes(&memory));
        if found != needed {
            return Err(Error::TooSmall { what: "the guest's memory", needed, found });
        }
        let vm = create_vm(&host.kvm, &memory)?;
        let xsave_bytes = registers::xsave_bytes(&vm);
        let vcpus = cpu::recreate(&vm, &model, &vcpus, xsave_bytes)?;
        if let (Prefault::Map { touched, written }, Some(vcpu)) = (prefault, vcpus.first()) {
            prefault::copy(&memory, written);
            prefault::map(&memory, vcpu, touched);
        }
        let devices = Devices::new(&vm, &memory, host.disk, host.poller, devices)?;
        devices::write_generation_id(&memory)?;
        devices.announce_new_generation();

        let vcpus = VcpuThreads::spawn(vcpus, &devices)?;
        seccomp::confine(seccomp::Thread::Main)?;
        let changes = Changes::new(&vm, memory);
        Ok(Self { shape, model, xsave_bytes, vm, changes, devices, vcpus, saved_at: Some(instant) })
    }

    pub fn start(&mut self) -> Result<()> {
        let instant = self.saved_at.take().ok_or(Error::WrongPhase("already started"))?;
        show_as_running();
        self.resume(&instant)
    }

    /// `mapped` must be what it was restored from.
    pub fn trim(&mut self, memory: &Memory, mapped: Stack) -> Result<()> {
        let written = self.changes.all()?.filter(|written| written.bytes() <= MAX_TRIMMED_BYTES);
        let Some(written) = written.filter(|_| self.saved_at.is_none()) else { return Ok(()) };
        let mapped = &mut mapped.into_reader();
        // So that the guest stands still for fewer pages, and for none that is on the disk.
        let likely = trim::unchanged(memory, mapped, written).during("comparing pages")?;
        self.vcpus.park();
        // SAFETY: only the vCPUs' threads and this one write to the memory.
        let trimmed = unsafe { trim::share_again(memory, mapped, &likely) };
        self.vcpus.release();
        trimmed.during("sharing pages again")
    }

    pub fn changes(&mut self) -> &mut Changes {
        &mut self.changes
    }

    /// The guest runs on, also after a failure. Returns how long it stood still.
    pub fn save(&mut self, state_file: &File, overlay: File, pipe: File) -> Result<Duration> {
        let room = self.changes.make_room()?;
        let stopped = std::time::Instant::now();
        self.vcpus.park();
        let instant = Instant::read(&self.vm, &self.vcpus.borrow_parked());
        let instant = instant.inspect_err(|_| self.vcpus.release())?;
        let saved = self.read_paused(instant.clone()).and_then(|saved| {
            self.changes.keep_rest(room, pipe)?;
            self.devices.block().device.disk.switch_to(overlay).during("switching overlays")?;
            Ok(saved)
        });
        // A guest that cannot be resumed must not pass for one that has hung itself.
        self.resume(&instant).unwrap_or_else(|error| die(error));
        let paused_for = stopped.elapsed();
        state_file::write(state_file, &saved?).during("writing the state file")?;
        Ok(paused_for)
    }

    pub fn commit(&mut self, disk: Stack) -> Result<()> {
        self.changes.commit();
        self.devices.block().device.disk.rebase(disk).during("rebasing the disk")
    }

    pub fn limit_disk(&self, limiter: Option<Limiter>) {
        self.devices.block().device.limiter = limiter;
        self.serve_disk();
    }

    pub fn serve_disk(&self) {
        self.devices.serve_disk();
    }

    fn read_paused(&self, instant: Instant) -> Result<Saved> {
        // First, because it writes to memory and leaves an interrupt in a local APIC.
        self.devices.vsock().drive(|vsock, queues| vsock.reset_transport(queues));
        let vcpus = (self.vcpus.borrow_parked().iter())
            .map(|vcpu| Registers::read(vcpu, &self.model.msrs, self.xsave_bytes))
            .collect::<Result<_>>()?;
        let (model, devices) = (self.model.clone(), self.devices.state());
        Ok(Saved { shape: self.shape, model, instant, vcpus, devices })
    }

    fn resume(&self, instant: &Instant) -> Result<()> {
        instant.continue_from(&self.vm, &self.vcpus.borrow_parked())?;
        self.serve_streams();
        self.vcpus.release();
        Ok(())
    }

    pub fn connect(&self, stream: OwnedFd, guest_port: u32) -> Result<()> {
        self.devices.vsock().device.connect(stream, guest_port).during("connecting a stream")?;
        self.serve_streams();
        Ok(())
    }

    pub fn stream_changed(&self, host_port: u32, events: EventFlags) {
        self.devices.vsock().device.note_events(host_port, events);
        self.serve_streams();
    }

    fn serve_streams(&self) {
        self.devices.vsock().drive(|vsock, queues| vsock.serve_streams(queues));
    }
}

/// Until then, `ps` shows the monitor as idle.
fn show_as_running() {
    let _ = rustix::thread::set_name(c"warmfork-vm");
}

fn create_vm(kvm: &Kvm, memory: &Arc<Memory>) -> Result<Arc<VmFd>> {
    let vm = kvm.create_vm().during("KVM_CREATE_VM")?;
    memory::register(memory, &vm)?;
    vm.set_identity_map_address(layout::IDENTITY_MAP).during("KVM_SET_IDENTITY_MAP_ADDR")?;
    vm.set_tss_address(layout::TSS as usize).during("KVM_SET_TSS_ADDR")?;
    let enable = |cap, argument: u32| {
        let args = [argument.into(), 0, 0, 0];
        vm.enable_cap(&kvm_enable_cap { cap, args, ..Default::default() })
    };
    // Local APICs only. KVM's own PIC and I/O APIC would each wait for SRCU to join its I/O buses.
    // No routes are reserved, since only level-triggered interrupts need them.
    enable(KVM_CAP_SPLIT_IRQCHIP, 0).during("enabling KVM_CAP_SPLIT_IRQCHIP")?;
    // Kernels before 5.18 lack this, and there CPUID alone hides the counters.
    let _ = enable(KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE);
    Ok(Arc::new(vm))
}

#[cfg(test)]
mod tests {
    use warmfork_layers::sparse;

    use super::*;

    /// `states` has a real guest's state of each version. Never change one.
    #[test]
    fn a_stored_state_is_read_whole() {
        let stored = File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/states/2")).unwrap();
        let (saved, again): (Saved, _) =
            (state_file::read(&stored).unwrap(), tempfile::tempfile().unwrap());
        assert_eq!((saved.shape.memory_mib, saved.vcpus.len()), (512, 2));
        state_file::write(&again, &saved).unwrap();
        let [stored, again] = [stored, again].map(|it| sparse::read_whole(&it, 1 << 20).unwrap());
        assert!(stored == again);
    }
}
