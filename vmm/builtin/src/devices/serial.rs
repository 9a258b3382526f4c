//! The guest's console: a 16550 that writes to standard output and has no input.

use std::convert::Infallible;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};

use super::io_apic::Line;
use crate::error::{During, Result};

#[derive(Default, Serialize, Deserialize)]
pub struct State(#[serde(with = "Registers")] SerialState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

pub struct Console(Serial<Line, NoEvents, LossyStdout>);

impl Console {
    pub fn new(state: State, line: Line) -> Result<Self> {
        let serial = Serial::from_state(&state.0, line, NoEvents, LossyStdout);
        serial.map(Self).during("restoring the serial port")
    }

    pub fn state(&self) -> State {
        State(self.0.state())
    }

    pub fn read(&mut self, register: u8) -> u8 {
        self.0.read(register)
    }

    pub fn write(&mut self, register: u8, value: u8) {
        // Neither the line nor the output can fail.
        let _ = self.0.write(register, value);
    }
}

impl Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.raise();
        Ok(())
    }
}

/// Unbuffered, so that a guest's last words are out when it ends. A guest outlives its reader.
struct LossyStdout;

impl Write for LossyStdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written =
            rustix::io::retry_on_intr(|| rustix::io::write(rustix::stdio::stdout(), bytes));
        Ok(written.unwrap_or(bytes.len()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
