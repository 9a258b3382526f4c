//! Commands that run for an `Exec` call.

use std::io;
use std::os::fd::BorrowedFd;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::process::Pid;
use warmfork_protocol::{Ending, Limits};

use crate::host::{Caller, Host};
use crate::output::{Capture, OutputPipes};
use crate::process::{Process, not_started};
use crate::workload::Workload;

#[derive(Default)]
pub struct Commands {
    running: Vec<Command>,
    /// Pipes that a background job still holds. Closing them would kill it with SIGPIPE.
    abandoned: Vec<OutputPipes>,
}

struct Command {
    process: Process,
    capture: Capture,
    /// When to kill it, or, once killed, when to stop waiting for the last of its tree.
    deadline: Instant,
    grace: Duration,
    killed: bool,
}

impl Commands {
    /// Sees a process to its end, or tells why `program` did not start.
    pub fn watch(
        &mut self,
        caller: Caller,
        (program, started): (&str, io::Result<Process>),
        limits: Limits,
        host: &mut Host,
    ) {
        let capture = Capture::new(caller, limits.output_bytes);
        match started {
            Ok(process) => {
                let deadline = Instant::now() + limits.timeout;
                let grace = limits.grace;
                self.running.push(Command { process, capture, deadline, grace, killed: false });
            }
            Err(error) => capture.finish(host, not_started(program, &error), Duration::ZERO, false),
        }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let running = self.running.iter().map(|command| &command.process.pipes);
        running.chain(&self.abandoned).flat_map(OutputPipes::descriptors)
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.running.iter().map(|command| command.deadline).min()
    }

    pub fn forward_output(&mut self, host: &mut Host) {
        self.running.iter_mut().for_each(|command| command.forward_output(host));
        self.abandoned.retain_mut(|pipes| {
            pipes.drain(|_, _| {});
            pipes.is_open()
        });
    }

    /// Keeps reading, and dropping, whatever is still written to `pipes`.
    pub fn abandon(&mut self, pipes: impl Into<Option<OutputPipes>>) {
        self.abandoned.extend(pipes.into().filter(OutputPipes::is_open));
    }

    pub fn reaped(
        &mut self,
        pid: Pid,
        status: ExitStatus,
        workload: &mut Workload,
        host: &mut Host,
    ) {
        let exited = |command: &Command| command.process.pid == pid && !command.killed;
        if let Some(index) = self.running.iter().position(exited) {
            let command = self.running.swap_remove(index);
            let ending = command.process.ending(status);
            self.finish(command, ending, workload, host);
        }
    }

    /// Kills commands that are out of time. Each is answered once its whole tree is gone, so that
    /// the caller finds its ports and locks free.
    pub fn enforce_deadlines(&mut self, now: Instant, workload: &mut Workload, host: &mut Host) {
        for command in &mut self.running {
            if !command.killed && now >= command.deadline {
                (command.killed, command.deadline) = (true, now + command.grace);
            }
            if command.killed {
                command.process.job.kill();
            }
        }
        let is_over = |command: &mut Command| {
            command.killed && (now >= command.deadline || command.process.job.is_empty())
        };
        for command in self.running.extract_if(.., is_over).collect::<Vec<_>>() {
            self.finish(command, Ending::TimedOut, workload, host);
        }
    }

    fn finish(
        &mut self,
        mut command: Command,
        ending: Ending,
        workload: &mut Workload,
        host: &mut Host,
    ) {
        command.forward_output(host);
        let Process { job, pipes, .. } = command.process;
        command.capture.finish(host, ending, job.cpu_time(), false);
        // The caller need not wait for the clean-up.
        host.flush();
        self.abandon(pipes);
        workload.retire(job);
    }
}

impl Command {
    fn forward_output(&mut self, host: &mut Host) {
        self.process.pipes.drain(|stream, bytes| self.capture.forward(host, stream, bytes));
    }
}
