//! A snapshot's start command, which runs in the background.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::process::ExitStatus;

use rustix::process::{Pid, Signal, kill_process};
use warmfork_protocol::{Ending, ServiceState};

use crate::process::Process;

const MAX_LOG_BYTES: usize = 32 << 10;

pub struct Service {
    pub process: Process,
    ending: Option<Ending>,
    log: VecDeque<u8>,
}

impl Service {
    pub fn new(process: Process) -> Self {
        Self { process, ending: None, log: VecDeque::new() }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.process.pipes.descriptors()
    }

    pub fn keep_output(&mut self) {
        self.process.pipes.drain(|_, bytes| self.log.extend(bytes));
        self.log.drain(..self.log.len().saturating_sub(MAX_LOG_BYTES));
    }

    pub fn reaped(&mut self, pid: Pid, status: ExitStatus) {
        if pid == self.process.pid && self.ending.is_none() {
            self.ending = Some(self.process.ending(status));
        }
    }

    pub fn stop(&self, is_forced: bool) {
        match self.ending {
            None if !is_forced => drop(kill_process(self.process.pid, Signal::TERM)),
            _ => self.process.job.kill(),
        }
    }

    pub fn report(&mut self) -> ServiceState {
        self.keep_output();
        ServiceState {
            ending: self.ending.clone(),
            is_running: self.ending.is_none() || !self.process.job.is_empty(),
            cpu_time: self.process.job.cpu_time(),
            log: std::mem::take(&mut self.log).into(),
        }
    }
}
