//! One thread for each vCPU, and the gate at which they wait while the guest is paused.

use std::os::unix::thread::JoinHandleExt;
use std::process::exit;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};

use kvm_ioctls::{VcpuExit, VcpuFd};
use vmm_sys_util::signal::{register_signal_handler, unblock_signal};
use warmfork_control::builtin::EXIT_GUEST_FAULT;

use crate::devices::Devices;
use crate::error::{During, Result, die};
use crate::seccomp;

const KICK: libc::c_int = libc::SIGUSR1;
const STACK_BYTES: usize = 256 * 1024;

/// Threads and vCPUs last as long as the process.
pub struct VcpuThreads {
    gate: Arc<Gate>,
    threads: Vec<VcpuThread>,
}

struct VcpuThread {
    handle: JoinHandle<()>,
    /// Locked by its thread unless that is parked.
    vcpu: &'static Mutex<VcpuFd>,
    /// While this is set, `KVM_RUN` finishes the pending port or MMIO access and then returns.
    immediate_exit: &'static AtomicU8,
}

impl VcpuThreads {
    /// Returns once all are confined and parked.
    pub fn spawn(vcpus: Vec<VcpuFd>, devices: &Arc<Devices>) -> Result<Self> {
        extern "C" fn only_interrupt(
            _: libc::c_int,
            _: *mut libc::siginfo_t,
            _: *mut libc::c_void,
        ) {
        }
        register_signal_handler(KICK, only_interrupt).during("handling SIGUSR1")?;
        unblock_signal(KICK).during("unblocking SIGUSR1")?;

        let gate = Arc::new(Gate::default());
        let start = |mut vcpu: VcpuFd| {
            let flag = &raw mut vcpu.get_kvm_run().immediate_exit;
            // SAFETY: the byte is in a mapping that lives as long as the vCPU, which is leaked
            // next, and nothing in this process reads or writes it by another path.
            let immediate_exit = unsafe { AtomicU8::from_ptr(flag) };
            let vcpu = &*Box::leak(Box::new(Mutex::new(vcpu)));
            let (gate, devices) = (Arc::clone(&gate), Arc::clone(devices));
            let builder = thread::Builder::new().name("vcpu".into()).stack_size(STACK_BYTES);
            let spawned = builder.spawn(move || {
                seccomp::confine(seccomp::Thread::Vcpu).unwrap_or_else(|error| die(error));
                loop {
                    gate.pass();
                    run_until_interrupted(&mut vcpu.lock().unwrap(), &devices);
                }
            });
            Ok(VcpuThread { handle: spawned.during("starting a thread")?, vcpu, immediate_exit })
        };
        let threads: Vec<_> = vcpus.into_iter().map(start).collect::<Result<_>>()?;
        gate.wait_for(threads.len());
        Ok(Self { gate, threads })
    }

    /// Returns once no vCPU runs, has an access half done, or is at work in a device.
    pub fn park(&self) {
        self.gate.set_open(false);
        for thread in &self.threads {
            thread.immediate_exit.store(1, Ordering::SeqCst);
            // SAFETY: the handle has not been joined or detached, so it still names the thread.
            unsafe { libc::pthread_kill(thread.handle.as_pthread_t(), KICK) };
        }
        self.gate.wait_for(self.threads.len());
    }

    pub fn release(&self) {
        for thread in &self.threads {
            thread.immediate_exit.store(0, Ordering::SeqCst);
        }
        self.gate.set_open(true);
    }

    pub fn borrow_parked(&self) -> Vec<MutexGuard<'_, VcpuFd>> {
        self.threads.iter().map(|thread| thread.vcpu.lock().unwrap()).collect()
    }
}

fn run_until_interrupted(vcpu: &mut VcpuFd, devices: &Devices) {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::MmioRead(address, data)) => devices.read_mmio(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => devices.write_mmio(address, data),
            Ok(VcpuExit::IoIn(port, data)) => data.fill_with(|| devices.read_port(port)),
            Ok(VcpuExit::IoOut(port, data)) => {
                if let Some(status) = data.iter().find_map(|&byte| devices.write_port(port, byte)) {
                    exit(status);
                }
            }
            Ok(VcpuExit::Shutdown) => exit(EXIT_GUEST_FAULT),
            Ok(VcpuExit::InternalError) => {
                // SAFETY: the exit reason says that this member of the union is the one filled.
                let kind = unsafe { vcpu.get_kvm_run().__bindgen_anon_1.internal.suberror };
                let rip = vcpu.get_regs().unwrap_or_default().rip;
                die(format_args!("KVM_EXIT_INTERNAL_ERROR of kind {kind} at {rip:#x}"))
            }
            Ok(other) => die(format_args!("unexpected exit from KVM_RUN: {other:x?}")),
            Err(error) if error.errno() == libc::EINTR => return,
            // A secondary vCPU was woken from waiting for its first start.
            Err(error) if error.errno() == libc::EAGAIN => {}
            Err(error) => die(format_args!("KVM_RUN failed: {error}")),
        }
    }
}

#[derive(Default)]
struct Gate {
    state: Mutex<GateState>,
    opened: Condvar,
    arrived: Condvar,
}

#[derive(Default)]
struct GateState {
    open: bool,
    waiting: usize,
}

impl Gate {
    fn pass(&self) {
        let mut state = self.state.lock().unwrap();
        state.waiting += 1;
        self.arrived.notify_one();
        self.opened.wait_while(state, |state| !state.open).unwrap().waiting -= 1;
    }

    fn set_open(&self, open: bool) {
        self.state.lock().unwrap().open = open;
        if open {
            self.opened.notify_all();
        }
    }

    fn wait_for(&self, threads: usize) {
        let state = self.state.lock().unwrap();
        drop(self.arrived.wait_while(state, |state| state.waiting < threads).unwrap());
    }
}
