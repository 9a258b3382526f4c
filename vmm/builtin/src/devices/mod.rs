//! Every device, and the routing of a guest's accesses to them.
//!
//! Each device has a lock of its own, and may take the I/O APIC's while it holds it.

mod io_apic;
mod serial;
mod virtio;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use kvm_ioctls::VmFd;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress};
use warmfork_control::builtin::{EXIT_GUEST_POWER_OFF, EXIT_GUEST_RESET};
use warmfork_layers::CowDisk;

use crate::error::{During, Result};
use crate::layout::{self, BALLOON, BLOCK, IO_APIC, SERIAL_PORTS, VSOCK, WINDOW_BYTES};
use crate::memory::{self, Memory};
use io_apic::IoApic;
use serial::Console;
use virtio::Device;
use virtio::balloon::Balloon;
use virtio::block::Block;
pub use virtio::block::Limiter;
#[cfg(feature = "fuzzing")]
pub use virtio::fuzzing;
use virtio::mmio::{self, Transport};
use virtio::vsock::{self, Vsock};

/// What a bus answers where there is no device.
const NOTHING_THERE: u8 = 0xff;
/// Ready for a command, so that a reset does not wait; and with output that never drains, so that
/// a probe for a keyboard gives up at once.
const KEYBOARD_STATUS: u8 = 0b01;
const POWER_OFF_COMMAND: u8 = 1 << 5 | layout::SLEEP_TYPE_OFF << 2;

/// The default is the state at power-on.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    io_apic: io_apic::State,
    console: serial::State,
    block_transport: mmio::State,
    block_has_backlog: bool,
    vsock_transport: mmio::State,
    vsock: vsock::State,
    balloon_transport: mmio::State,
}

pub struct Devices {
    io_apic: Arc<IoApic>,
    console: Mutex<Console>,
    block: Mutex<Transport<Block>>,
    vsock: Mutex<Transport<Vsock>>,
    balloon: Mutex<Transport<Balloon>>,
}

impl Devices {
    pub fn new(
        vm: &Arc<VmFd>,
        memory: &Arc<Memory>,
        disk: CowDisk,
        poller: Arc<OwnedFd>,
        state: State,
    ) -> Result<Arc<Self>> {
        let balloon = new_balloon(Arc::clone(vm), Arc::clone(memory));
        let vm = Arc::clone(vm);
        // KVM refuses a message that no vCPU accepts, which is the guest's own affair.
        let io_apic = IoApic::new(state.io_apic, move |message| _ = vm.signal_msi(message));
        let console = Console::new(state.console, io_apic.line(layout::SERIAL_PIN))?;
        let (block, vsock) = (Block::new(disk), Vsock::new(state.vsock, poller));
        let block = Transport::new(block, state.block_transport, memory, io_apic.line(BLOCK.pin))?;
        let vsock = Transport::new(vsock, state.vsock_transport, memory, io_apic.line(VSOCK.pin))?;
        let balloon =
            Transport::new(balloon, state.balloon_transport, memory, io_apic.line(BALLOON.pin))?;
        let (console, block, vsock) = (console.into(), block.into(), vsock.into());
        let devices = Self { io_apic, console, block, vsock, balloon: balloon.into() };
        if state.block_has_backlog {
            devices.serve_disk();
        }
        Ok(Arc::new(devices))
    }

    pub fn state(&self) -> State {
        let (block, vsock) = (self.block(), self.vsock());
        State {
            io_apic: self.io_apic.state(),
            console: self.console().state(),
            block_transport: block.state(),
            block_has_backlog: block.device.has_backlog,
            vsock_transport: vsock.state(),
            vsock: vsock.device.state(),
            balloon_transport: self.balloon().state(),
        }
    }

    /// Takes up the requests that a limit has held back.
    pub fn serve_disk(&self) {
        self.block().drive(|block, queues| block.notify(0, queues));
    }

    pub fn announce_new_generation(&self) {
        self.io_apic.line(layout::GENERATION_PIN).raise();
    }

    pub fn read_mmio(&self, address: u64, data: &mut [u8]) {
        let offset = address % WINDOW_BYTES;
        match address - offset {
            base if base == BLOCK.base => self.block().read(offset, data),
            base if base == VSOCK.base => self.vsock().read(offset, data),
            base if base == BALLOON.base => self.balloon().read(offset, data),
            IO_APIC if data.len() == 4 => {
                data.copy_from_slice(&self.io_apic.read(offset).to_le_bytes());
            }
            _ => data.fill(NOTHING_THERE),
        }
    }

    /// Every register that can be written is 32 bits wide.
    pub fn write_mmio(&self, address: u64, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return };
        let offset = address % WINDOW_BYTES;
        match address - offset {
            base if base == BLOCK.base => self.block().write(offset, value),
            base if base == VSOCK.base => self.vsock().write(offset, value),
            base if base == BALLOON.base => self.balloon().write(offset, value),
            IO_APIC => self.io_apic.write(offset, value),
            _ => {}
        }
    }

    pub fn read_port(&self, port: u16) -> u8 {
        match port {
            layout::KEYBOARD_PORT => KEYBOARD_STATUS,
            layout::SLEEP_PORT => 0,
            _ => serial_register(port).map_or(NOTHING_THERE, |at| self.console().read(at)),
        }
    }

    /// Returns the monitor's exit status if this write ends the machine.
    pub fn write_port(&self, port: u16, value: u8) -> Option<i32> {
        match (port, value) {
            (layout::KEYBOARD_PORT, layout::RESET_COMMAND) => Some(EXIT_GUEST_RESET),
            (layout::SLEEP_PORT, POWER_OFF_COMMAND) => Some(EXIT_GUEST_POWER_OFF),
            _ => {
                let register = serial_register(port)?;
                self.console().write(register, value);
                None
            }
        }
    }

    pub fn vsock(&self) -> MutexGuard<'_, Transport<Vsock>> {
        self.vsock.lock().unwrap()
    }

    pub fn block(&self) -> MutexGuard<'_, Transport<Block>> {
        self.block.lock().unwrap()
    }

    fn balloon(&self) -> MutexGuard<'_, Transport<Balloon>> {
        self.balloon.lock().unwrap()
    }

    fn console(&self) -> MutexGuard<'_, Console> {
        self.console.lock().unwrap()
    }
}

fn new_balloon(vm: Arc<VmFd>, memory: Arc<Memory>) -> Balloon {
    Balloon::new(move |addresses| {
        memory::discard(&memory, addresses.clone());
        memory::forget_written(&memory, &vm, addresses);
    })
}

fn serial_register(port: u16) -> Option<u8> {
    SERIAL_PORTS.contains(&port).then(|| (port - SERIAL_PORTS.start) as u8)
}

/// Gives the guest a new VMGenID, from which Linux reseeds its random numbers once it is told.
pub fn write_generation_id(memory: &Memory) -> Result<()> {
    let mut id = [0_u8; 16];
    getrandom(&mut id, GetRandomFlags::empty()).during("getrandom")?;
    memory.write_slice(&id, GuestAddress(layout::GENERATION_ID)).during("writing the VMGenID")
}
