//! An I/O APIC for edge-triggered lines, which is all that this machine has.
//!
//! It turns an edge into a message to a local APIC in KVM: one system call, and no end-of-interrupt
//! to follow.

use std::sync::{Arc, Mutex};

use kvm_bindings::kvm_msi;
use serde::{Deserialize, Serialize};

use crate::layout::LOCAL_APIC;

const PINS: usize = 24;
pub(super) const SELECT: u64 = 0x00;
pub(super) const WINDOW: u64 = 0x10;

const ID: u8 = 0x00;
const VERSION: u8 = 0x01;
pub(super) const FIRST_ROUTE: u8 = 0x10;

const VECTOR_AND_DELIVERY_MODE: u32 = 0x7ff;
const LOGICAL_DESTINATION: u32 = 1 << 11;
const READ_ONLY_STATUS: u32 = 1 << 12 | 1 << 14;
const MASKED: u32 = 1 << 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    selected: u8,
    id: u32,
    /// The low and the high word of each pin's route.
    routes: [[u32; 2]; PINS],
    /// Edges not yet sent, because their pin is masked.
    pending: [bool; PINS],
}

impl Default for State {
    fn default() -> Self {
        Self { selected: 0, id: 0, routes: [[MASKED, 0]; PINS], pending: [false; PINS] }
    }
}

impl State {
    /// The pin and the word of its route that the guest has selected.
    fn selected_route(&self) -> Option<(usize, usize)> {
        let word = usize::from(self.selected.checked_sub(FIRST_ROUTE)?);
        (word < 2 * PINS).then_some((word / 2, word % 2))
    }
}

pub struct IoApic {
    state: Mutex<State>,
    send: Box<dyn Fn(kvm_msi) + Send + Sync>,
}

impl IoApic {
    pub fn new(state: State, send: impl Fn(kvm_msi) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { state: Mutex::new(state), send: Box::new(send) })
    }

    pub fn state(&self) -> State {
        self.state.lock().unwrap().clone()
    }

    pub fn line(self: &Arc<Self>, pin: u8) -> Line {
        Line { io_apic: Arc::clone(self), pin: pin.into() }
    }

    pub fn read(&self, offset: u64) -> u32 {
        let state = self.state.lock().unwrap();
        match (offset, state.selected, state.selected_route()) {
            (SELECT, selected, _) => selected.into(),
            (WINDOW, ID, _) => state.id,
            (WINDOW, VERSION, _) => (PINS as u32 - 1) << 16 | 0x11,
            (WINDOW, _, Some((pin, word))) => state.routes[pin][word],
            _ => 0,
        }
    }

    pub fn write(&self, offset: u64, value: u32) {
        let mut state = self.state.lock().unwrap();
        match (offset, state.selected, state.selected_route()) {
            (SELECT, ..) => state.selected = value as u8,
            (WINDOW, ID, _) => state.id = value,
            (WINDOW, _, Some((pin, word))) => {
                state.routes[pin][word] = value & !READ_ONLY_STATUS;
                self.send_pending(state, pin);
            }
            _ => {}
        }
    }

    fn send_pending(&self, mut state: std::sync::MutexGuard<'_, State>, pin: usize) {
        let [low, high] = state.routes[pin];
        if low & MASKED != 0 || !std::mem::take(&mut state.pending[pin]) {
            return;
        }
        drop(state);
        let logical = u32::from(low & LOGICAL_DESTINATION != 0);
        (self.send)(kvm_msi {
            address_lo: LOCAL_APIC as u32 | (high >> 24) << 12 | logical << 2,
            data: low & VECTOR_AND_DELIVERY_MODE,
            ..Default::default()
        });
    }
}

/// A device's wire to the I/O APIC.
pub struct Line {
    io_apic: Arc<IoApic>,
    pin: usize,
}

impl Line {
    pub fn raise(&self) {
        let mut state = self.io_apic.state.lock().unwrap();
        state.pending[self.pin] = true;
        self.io_apic.send_pending(state, self.pin);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, channel};

    use super::*;

    fn set(io_apic: &IoApic, register: u8, value: u32) {
        io_apic.write(SELECT, register.into());
        io_apic.write(WINDOW, value);
    }

    fn watched(state: State) -> (Arc<IoApic>, Receiver<kvm_msi>) {
        let (sender, messages) = channel();
        (IoApic::new(state, move |message| sender.send(message).unwrap()), messages)
    }

    #[test]
    fn an_edge_on_a_masked_pin_waits_even_across_a_save() {
        let (saved, early) = watched(State::default());
        saved.line(2).raise();
        let (io_apic, messages) = watched(saved.state());
        set(&io_apic, FIRST_ROUTE + 5, 3 << 24);
        assert!(early.try_recv().is_err() && messages.try_recv().is_err());
        for _ in 0..2 {
            set(&io_apic, FIRST_ROUTE + 4, LOGICAL_DESTINATION | 0x41);
        }
        let sent: Vec<_> = messages.try_iter().map(|sent| (sent.address_lo, sent.data)).collect();
        assert_eq!(sent, [(0xfee0_3004, 0x41)]);
    }

    #[test]
    fn registers_past_the_last_route_hold_nothing() {
        let (io_apic, _messages) = watched(State::default());
        for register in FIRST_ROUTE..=u8::MAX {
            set(&io_apic, register, 1);
            assert_eq!(io_apic.read(WINDOW), u32::from(register < 0x40));
        }
    }
}
