//! The warm Python interpreter, and the calls that run in it.
//!
//! A call runs on the interpreter's main thread, through the main lane, where a signal can
//! interrupt it. While that is busy, calls take the side lane and get a thread each.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::process::{Pid, WaitStatus};
use warmfork_protocol::{Ending, Exception, Limits, Program, Renewal, Reply, Status, Stream};

use crate::boot::AGENT_DIR;
use crate::cgroup::Workload;
use crate::host::{Caller, Host};
use crate::lane::{self, Lane, Message};
use crate::output::{Capture, OutputPipes};
use crate::process::{Process, find_program, not_started};

const RUNNER_SOURCE: &str = include_str!("runner.py");
/// A real-time signal, which user code is unlikely to handle. `runner.py` has the same number.
const INTERRUPT_SIGNAL: libc::c_int = 44;
const MAX_STARTUP_ERROR_BYTES: usize = 4096;

#[derive(Default)]
pub struct Interpreter {
    runner: Option<Runner>,
    preload: Vec<String>,
    status: Status,
    tasks: Vec<Task>,
    tickets_issued: u64,
    /// The interpreter died with no call to tell.
    loss_unreported: bool,
}

struct Runner {
    process: Process,
    /// The main lane, then the side lane. `None` once either has failed.
    lanes: Option<[Lane; 2]>,
    main_ticket: Option<u64>,
    startup_errors: Vec<u8>,
}

struct Task {
    ticket: u64,
    work: Work,
}

enum Work {
    /// A restart has no caller.
    Warm(Option<Caller>),
    Renew(Caller),
    /// Waits for a restart, whose time is not the code's.
    Queued(Caller, Program, Limits),
    Eval(Eval),
}

struct Eval {
    capture: Capture,
    cpu_at_start: Duration,
    /// When to interrupt it, or, once interrupted, when to give up on it.
    deadline: Instant,
    grace: Duration,
    interrupted: bool,
}

impl Interpreter {
    pub fn status(&self) -> Status {
        self.status.clone()
    }

    pub fn warm(
        &mut self,
        caller: Caller,
        preload: Vec<String>,
        sandbox_id: &str,
        workload: &mut Workload,
        host: &mut Host,
    ) {
        self.preload = preload;
        match self.start(Some(caller), sandbox_id, workload) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.preload.is_empty() => {
                host.reply(caller, Reply::Status(self.status()));
            }
            Err(error) => {
                host.reply(caller, Reply::Failed(format!("cannot start Python: {error}")))
            }
        }
    }

    pub fn eval(
        &mut self,
        caller: Caller,
        (program, limits): (Program, Limits),
        sandbox_id: &str,
        workload: &mut Workload,
        host: &mut Host,
    ) {
        if self.runner.is_none()
            && let Err(error) = self.start(None, sandbox_id, workload)
        {
            let ending = not_started("python3", &error);
            return Capture::new(caller, 0).finish(host, ending, Duration::ZERO, false);
        }
        if self.tasks.iter().any(|task| matches!(task.work, Work::Warm(_))) {
            self.tasks.push(Task { ticket: 0, work: Work::Queued(caller, program, limits) });
        } else {
            self.dispatch_eval(caller, program, limits);
        }
    }

    pub fn renew(&mut self, caller: Caller, renewal: &Renewal, host: &mut Host) {
        if self.runner.is_none() {
            return host.reply(caller, Reply::Done);
        }
        let entropy = renewal.interpreter_entropy.as_ref().map_or(&[][..], |bytes| bytes);
        self.dispatch(lane::RENEW, &[entropy, renewal.sandbox_id.as_bytes()], Work::Renew(caller));
    }

    /// Each descriptor to read, and whether it has something to write.
    pub fn descriptors(&self) -> impl Iterator<Item = (BorrowedFd<'_>, bool)> {
        self.runner.iter().flat_map(|runner| {
            let lanes = runner.lanes.iter().flatten();
            let pipes = runner.process.pipes.descriptors().map(|pipe| (pipe, false));
            pipes.chain(lanes.map(|lane| (lane.descriptor(), lane.has_output())))
        })
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let deadline = |task: &Task| match &task.work {
            Work::Eval(eval) => Some(eval.deadline),
            _ => None,
        };
        self.tasks.iter().filter_map(deadline).min()
    }

    /// Moves what is ready on the lanes and the pipes.
    pub fn pump(&mut self, host: &mut Host) {
        let Some(runner) = &mut self.runner else { return };
        let messages = runner.exchange();
        // After the lanes, so that all that a finished call printed is already in the pipes.
        self.forward_output(host);
        messages.into_iter().for_each(|message| self.handle(&message, host));
    }

    pub fn enforce_deadlines(&mut self, now: Instant, host: &mut Host) {
        let Some(runner) = &mut self.runner else { return };
        let mut abandoned = Vec::new();
        for Task { ticket, work } in &mut self.tasks {
            let Work::Eval(eval) = work else { continue };
            if now < eval.deadline {
                continue;
            }
            eval.deadline = now + eval.grace;
            match (
                std::mem::replace(&mut eval.interrupted, true),
                runner.main_ticket == Some(*ticket),
            ) {
                (false, true) => runner.interrupt_main_thread(),
                (false, false) => runner.send(false, lane::INTERRUPT, *ticket, &[]),
                (true, true) => runner.process.job.kill(),
                // One stuck thread is no reason to take the interpreter from the other calls.
                (true, false) => abandoned.push(*ticket),
            }
        }
        abandoned.into_iter().for_each(|ticket| self.complete(ticket, Ending::TimedOut, host));
    }

    /// If `pid` was the interpreter, ends its calls, and returns the pipes that it leaves.
    pub fn reaped(
        &mut self,
        pid: Pid,
        status: WaitStatus,
        workload: &mut Workload,
        host: &mut Host,
    ) -> Option<OutputPipes> {
        self.runner.as_ref().filter(|runner| runner.process.pid == pid)?;
        self.pump(host);
        let runner = self.runner.take()?;
        let ending = runner.process.ending(status);
        let cpu_time = runner.process.job.cpu_time();
        let errors = String::from_utf8_lossy(&runner.startup_errors);
        let failure = format!("the Python interpreter stopped ({ending:?}) {errors}");
        self.loss_unreported = true;
        for task in self.tasks.drain(..) {
            match task.work {
                Work::Warm(None) => {}
                Work::Warm(Some(caller)) | Work::Renew(caller) => {
                    host.reply(caller, Reply::Failed(failure.trim_end().into()));
                }
                Work::Queued(caller, ..) => {
                    let ending = Ending::NotStarted(failure.trim_end().into());
                    Capture::new(caller, 0).finish(host, ending, cpu_time, true);
                }
                Work::Eval(eval) => {
                    self.loss_unreported &= !host.is_waiting(eval.capture.caller);
                    eval.finish(host, ending.clone(), cpu_time, true);
                }
            }
        }
        workload.retire(runner.process.job);
        Some(runner.process.pipes)
    }

    fn start(
        &mut self,
        caller: Option<Caller>,
        sandbox_id: &str,
        workload: &mut Workload,
    ) -> io::Result<()> {
        if self.runner.is_none() {
            self.runner = Some(Runner::spawn(sandbox_id, workload)?);
        }
        let preload = self.preload.clone();
        let modules: Vec<_> = preload.iter().map(String::as_bytes).collect();
        self.dispatch(lane::WARM, &modules, Work::Warm(caller));
        Ok(())
    }

    fn dispatch_eval(&mut self, caller: Caller, program: Program, limits: Limits) {
        let Some(runner) = &self.runner else { return };
        let eval = Eval {
            capture: Capture::new(caller, limits.output_bytes),
            cpu_at_start: runner.process.job.cpu_time(),
            deadline: Instant::now() + limits.timeout,
            grace: limits.grace,
            interrupted: false,
        };
        let fields = [
            program.source.as_bytes(),
            program.file_name.as_deref().unwrap_or("").as_bytes(),
            program.variables.as_bytes(),
            &limits.output_bytes.to_le_bytes(),
        ];
        self.dispatch(lane::EVAL, &fields, Work::Eval(eval));
    }

    fn dispatch(&mut self, kind: u8, fields: &[&[u8]], work: Work) {
        let Some(runner) = &mut self.runner else { return };
        self.tickets_issued += 1;
        let ticket = self.tickets_issued;
        let on_main = *runner.main_ticket.get_or_insert(ticket) == ticket;
        runner.send(on_main, kind, ticket, fields);
        self.tasks.push(Task { ticket, work });
    }

    /// The pipes belong to the call on the main thread. Other calls print through their lane.
    fn forward_output(&mut self, host: &mut Host) {
        let Some(runner) = &mut self.runner else { return };
        let main = self.tasks.iter_mut().find(|task| Some(task.ticket) == runner.main_ticket);
        let mut work = main.map(|task| &mut task.work);
        runner.process.pipes.drain(|stream, bytes| match &mut work {
            Some(Work::Eval(eval)) => eval.capture.forward(host, stream, bytes),
            Some(Work::Warm(_)) if stream == Stream::Stderr => {
                runner.startup_errors.extend(bytes);
                runner.startup_errors.truncate(MAX_STARTUP_ERROR_BYTES);
            }
            _ => {}
        });
    }

    fn handle(&mut self, message: &Message, host: &mut Host) {
        let task = self.tasks.iter_mut().find(|task| task.ticket == message.ticket);
        match (message.kind, task.map(|task| &mut task.work)) {
            (lane::OUTPUT, Some(Work::Eval(eval))) => {
                let stream = match message.bytes(0) {
                    b"1" => Stream::Stdout,
                    b"2" => Stream::Stderr,
                    _ => Stream::Value,
                };
                eval.capture.forward(host, stream, message.bytes(1));
            }
            (lane::DONE, Some(Work::Warm(_))) => {
                let version = |index| Some(message.text(index)).filter(|text| !text.is_empty());
                self.status = Status { python_version: version(0), numpy_version: version(1) };
                self.complete(message.ticket, Ending::Exited(0), host);
            }
            (lane::DONE, _) => {
                let status = message.text(0).parse().unwrap_or(0);
                self.complete(message.ticket, Ending::Exited(status), host);
            }
            (lane::RAISED, _) => {
                let exception = Exception {
                    class: message.text(0),
                    message: message.text(1),
                    traceback: message.text(2),
                    line: message.text(3).parse().ok(),
                };
                self.complete(message.ticket, Ending::Raised(exception), host);
            }
            _ => {}
        }
    }

    fn complete(&mut self, ticket: u64, ending: Ending, host: &mut Host) {
        let index = self.tasks.iter().position(|task| task.ticket == ticket);
        let (Some(index), Some(runner)) = (index, &mut self.runner) else { return };
        runner.main_ticket.take_if(|main| *main == ticket);
        let reply = |success| match &ending {
            Ending::Raised(error) => Reply::Failed(format!("{}: {}", error.class, error.message)),
            _ => success,
        };
        match self.tasks.remove(index).work {
            Work::Eval(eval) => {
                let restarted = self.loss_unreported;
                self.loss_unreported &= !host.is_waiting(eval.capture.caller);
                eval.finish(host, ending, runner.process.job.cpu_time(), restarted);
            }
            Work::Renew(caller) => host.reply(caller, reply(Reply::Done)),
            Work::Warm(caller) => {
                runner.startup_errors = Vec::new();
                if let Some(caller) = caller {
                    host.reply(caller, reply(Reply::Status(self.status())));
                }
                let is_queued = |task: &mut Task| matches!(task.work, Work::Queued(..));
                for task in self.tasks.extract_if(.., is_queued).collect::<Vec<_>>() {
                    if let Work::Queued(caller, program, limits) = task.work {
                        self.dispatch_eval(caller, program, limits);
                    }
                }
            }
            Work::Queued(..) => {}
        }
    }
}

impl Eval {
    fn finish(self, host: &mut Host, ending: Ending, cpu_now: Duration, restarted: bool) {
        let ending = if self.interrupted { Ending::TimedOut } else { ending };
        self.capture.finish(host, ending, cpu_now.saturating_sub(self.cpu_at_start), restarted);
    }
}

impl Runner {
    fn spawn(sandbox_id: &str, workload: &mut Workload) -> io::Result<Self> {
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

    fn send(&mut self, on_main: bool, kind: u8, ticket: u64, fields: &[&[u8]]) {
        if let Some([main, side]) = &mut self.lanes {
            if on_main { main } else { side }.send(kind, ticket, fields);
        }
    }

    fn exchange(&mut self) -> Vec<Message> {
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

    fn interrupt_main_thread(&self) {
        let pid = self.process.pid.as_raw_nonzero().get();
        // SAFETY: `tgkill` takes no pointers, and the pid is that of a child not yet reaped.
        unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, INTERRUPT_SIGNAL) };
    }
}
