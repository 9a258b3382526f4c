//! The Python process that runs `runner.py`.

use std::io;
use std::os::fd::AsFd;

use rustix::process::{Signal, getpgid};

use crate::boot::AGENT_DIR;
use crate::environment::{Environment, Surroundings};
use crate::lane::{Broken, Lane, Message};
use crate::process::Process;
use crate::workload::Workload;

const MODULES: [(&str, &str); 2] = [
    ("runner.py", include_str!("python/runner.py")),
    ("warmfork_bridge.py", include_str!("python/warmfork_bridge.py")),
];
/// Sent with each cell, so that only a sandbox that runs cells pays for it.
pub const DISPLAY_MODULE: &str = include_str!("python/warmfork_display.py");
/// A real-time signal, which user code is unlikely to handle. `runner.py` has the same number.
const INTERRUPT_SIGNAL: libc::c_int = 44;

pub struct Runner {
    pub process: Process,
    /// The main lane, then the side lane. `None` once either has failed.
    pub lanes: Option<[Lane; 2]>,
    pub main_ticket: Option<u64>,
    pub startup_errors: Vec<u8>,
    /// What was wrong on a lane, until that is dealt with.
    pub fault: Option<String>,
}

/// Writes the runner's modules where Python can run them, and finds that Python.
pub fn install(surroundings: &Surroundings) -> io::Result<String> {
    let is_third = |path: &String| {
        std::fs::canonicalize(path).is_ok_and(|real| !real.to_string_lossy().contains("python2"))
    };
    let python = surroundings.find_program("python3");
    let python = python.or_else(|| surroundings.find_program("python").filter(is_third));
    let missing = || {
        let fix = match surroundings.find_program("node") {
            Some(_) => "build with the language `node`",
            None => "build from one that has python3, or run a command in place of code",
        };
        io::Error::new(io::ErrorKind::NotFound, format!("the image has no Python. Fix: {fix}"))
    };
    for (name, source) in MODULES {
        std::fs::write(format!("{AGENT_DIR}/{name}"), source)?;
    }
    python.ok_or_else(missing)
}

impl Runner {
    pub fn spawn(environment: &Environment, workload: &mut Workload) -> io::Result<Self> {
        let surroundings = environment.surroundings(&Default::default())?;
        let argv = [install(&surroundings)?, format!("{AGENT_DIR}/runner.py")];
        let ((main, main_end), (side, side_end)) = (Lane::new()?, Lane::new()?);
        let lanes = [main_end.as_fd(), side_end.as_fd()];
        let process = Process::spawn(&argv, &surroundings, (None, &lanes), workload)?;
        Ok(Self::new(process, [main, side]))
    }

    pub fn new(process: Process, lanes: [Lane; 2]) -> Self {
        Self {
            process,
            lanes: Some(lanes),
            main_ticket: None,
            startup_errors: Vec::new(),
            fault: None,
        }
    }

    pub fn send(&mut self, on_main: bool, kind: u8, ticket: u64, fields: &[&[u8]]) {
        if let Some([main, side]) = &mut self.lanes {
            if on_main { main } else { side }.send(kind, ticket, fields);
        }
    }

    pub fn exchange(&mut self) -> Vec<Message> {
        let mut messages = Vec::new();
        let exchanged = self.lanes.iter_mut().flatten().try_for_each(|lane| {
            lane.flush();
            lane.receive().map(|arrived| messages.extend(arrived))
        });
        match exchanged {
            Ok(()) => {}
            // It is exiting, or has become another program. Its calls end when it is reaped.
            Err(Broken::Closed) => self.lanes = None,
            Err(Broken::Garbled(fault)) => (self.lanes, self.fault) = (None, Some(fault)),
        }
        messages
    }

    pub fn interrupt_main_thread(&self) {
        let pid = self.process.pid.as_raw_nonzero().get();
        // SAFETY: `tgkill` takes no pointers, and the pid is that of a child not yet reaped.
        unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, INTERRUPT_SIGNAL) };
    }

    /// As Ctrl-C would, to those in its process group. Returns whether there were any.
    pub fn interrupt_subprocesses(&self) -> bool {
        let own = self.process.pid;
        let group = getpgid(Some(own));
        self.process.job.signal_those(Signal::INT, |pid| pid != own && getpgid(Some(pid)) == group)
    }
}
