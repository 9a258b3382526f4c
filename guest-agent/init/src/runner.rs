//! The Python process that runs `runner.py`.

use std::io;
use std::os::fd::AsFd;

use crate::boot::AGENT_DIR;
use crate::cgroup::Workload;
use crate::lane::{Lane, Message};
use crate::process::{Process, find_program};

const RUNNER_SOURCE: &str = include_str!("runner.py");
/// A real-time signal, which user code is unlikely to handle. `runner.py` has the same number.
const INTERRUPT_SIGNAL: libc::c_int = 44;

pub struct Runner {
    pub process: Process,
    /// The main lane, then the side lane. `None` once either has failed.
    pub lanes: Option<[Lane; 2]>,
    pub main_ticket: Option<u64>,
    pub startup_errors: Vec<u8>,
}

impl Runner {
    pub fn spawn(sandbox_id: &str, workload: &mut Workload) -> io::Result<Self> {
        let python = find_program("python3").or_else(|| find_program("python"));
        let missing = || io::Error::new(io::ErrorKind::NotFound, "the image has no Python");
        let script = format!("{AGENT_DIR}/runner.py");
        std::fs::write(&script, RUNNER_SOURCE)?;
        let ((main, main_end), (side, side_end)) = (Lane::new()?, Lane::new()?);
        let argv = [python.ok_or_else(missing)?, script];
        let process =
            Process::spawn(&argv, sandbox_id, &[main_end.as_fd(), side_end.as_fd()], workload)?;
        Ok(Self {
            process,
            lanes: Some([main, side]),
            main_ticket: None,
            startup_errors: Vec::new(),
        })
    }

    pub fn send(&mut self, on_main: bool, kind: u8, ticket: u64, fields: &[&[u8]]) {
        if let Some([main, side]) = &mut self.lanes {
            if on_main { main } else { side }.send(kind, ticket, fields);
        }
    }

    pub fn exchange(&mut self) -> Vec<Message> {
        let mut messages = Vec::new();
        let healthy = self.lanes.iter_mut().flatten().all(|lane| {
            lane.flush();
            lane.receive().map(|arrived| messages.extend(arrived)).is_some()
        });
        if !healthy {
            // It is exiting, or has become another program. Its calls end when it is reaped.
            self.lanes = None;
        }
        messages
    }

    pub fn interrupt_main_thread(&self) {
        let pid = self.process.pid.as_raw_nonzero().get();
        // SAFETY: `tgkill` takes no pointers, and the pid is that of a child not yet reaped.
        unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, INTERRUPT_SIGNAL) };
    }
}
