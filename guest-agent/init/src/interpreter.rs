//! The warm Python interpreter, and the calls that run in it.
//!
//! A call runs on the interpreter's main thread, through the main lane, where a signal can
//! interrupt it. While that is busy, calls take the side lane and get a thread each.

use std::io;
use std::mem::replace;
use std::os::fd::BorrowedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::process::Pid;
use warmfork_protocol::{
    Ending, Exception, Limits, MAX_CALLBACKS_IN_FLIGHT, Program, Reply, Status, Stream,
};

use crate::environment::Environment;
use crate::host::{Caller, Host};
use crate::lane::{self, Message};
use crate::output::{Capture, OutputPipes};
use crate::process::{not_started, plain_ending};
use crate::runner::{DISPLAY_MODULE, Runner};
use crate::workload::Workload;

/// How many grace periods a restart may add to a call. The host waits for ten.
const RESTART_GRACES: u32 = 6;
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

struct Task {
    ticket: u64,
    work: Work,
}

enum Work {
    /// A restart has no caller.
    Warm(Option<Caller>),
    Renew(Caller),
    /// Waits for a restart, whose time is not the code's, up to the instant given.
    Queued(Caller, Program, Limits, Instant),
    Eval(Eval),
}

struct Eval {
    capture: Capture,
    cpu_at_start: Duration,
    /// When to interrupt it, or, once interrupted, when to give up on it.
    deadline: Instant,
    time_limit: Instant,
    grace: Duration,
    interrupted: bool,
    has_interrupted_subprocesses: bool,
    /// By the caller, and so it has not timed out.
    is_asked_to_stop: bool,
    /// The side lane has taken the interruption, so the interpreter's lock is not stuck.
    heard: bool,
    /// How many more callbacks may await their answers. `None` if nobody serves them.
    callback_room: Option<usize>,
}

impl Interpreter {
    /// One that a parent has warmed, or that has no Python if there is no `runner`.
    pub fn forked(runner: Option<Runner>, preload: Vec<String>, status: Status) -> Self {
        Self { runner, preload, status, ..Self::default() }
    }

    pub fn status(&self) -> Status {
        self.status.clone()
    }

    pub fn pid(&self) -> Option<Pid> {
        self.runner.as_ref().map(|runner| runner.process.pid)
    }

    pub fn warm(
        &mut self,
        caller: Caller,
        preload: Vec<String>,
        environment: &Environment,
        workload: &mut Workload,
        host: &mut Host,
    ) {
        self.preload = preload;
        match self.start(Some(caller), environment, workload) {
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
        environment: &Environment,
        workload: &mut Workload,
        host: &mut Host,
    ) {
        if self.runner.is_none()
            && let Err(error) = self.start(None, environment, workload)
        {
            let ending = not_started("python3", &error);
            return Capture::new(caller, 0).finish(host, ending, Duration::ZERO, false);
        }
        if self.tasks.iter().any(|task| matches!(task.work, Work::Warm(_))) {
            let latest = Instant::now() + limits.timeout + limits.grace * RESTART_GRACES;
            self.tasks
                .push(Task { ticket: 0, work: Work::Queued(caller, program, limits, latest) });
        } else {
            self.dispatch_eval(caller, program, limits);
        }
    }

    pub fn renew(
        &mut self,
        caller: Caller,
        (entropy, variables): (Option<[u8; 32]>, &[(String, String)]),
        host: &mut Host,
    ) {
        let entropy = entropy.as_ref().map_or(&[][..], |bytes| bytes);
        self.tell(caller, (lane::RENEW, vec![entropy]), variables, host);
    }

    pub fn set_variables(
        &mut self,
        caller: Caller,
        variables: &[(String, String)],
        host: &mut Host,
    ) {
        self.tell(caller, (lane::SET_VARIABLES, Vec::new()), variables, host);
    }

    /// Changes its working directory, once it is done with what it has been sent.
    pub fn enter(&mut self, folder: &str, host: &mut Host) {
        self.tell(Caller::NOBODY, (lane::ENTER, vec![folder.as_bytes()]), &[], host);
    }

    fn tell<'a>(
        &mut self,
        caller: Caller,
        (kind, mut fields): (u8, Vec<&'a [u8]>),
        variables: &'a [(String, String)],
        host: &mut Host,
    ) {
        if self.runner.is_none() {
            return host.reply(caller, Reply::Done);
        }
        fields.extend(variables.iter().flat_map(|(name, text)| [name.as_bytes(), text.as_bytes()]));
        self.dispatch(kind, &fields, Work::Renew(caller));
    }

    /// Brings each call's deadline forward to now, unless it has timed out already.
    pub fn interrupt(&mut self) {
        for Task { work, .. } in &mut self.tasks {
            if let Work::Eval(eval) = work
                && !eval.has_timed_out()
            {
                (eval.deadline, eval.is_asked_to_stop) = (Instant::now(), true);
                eval.forget_interruption();
            }
        }
    }

    /// Returns the pipes that it leaves.
    pub fn end(self, workload: &mut Workload) -> Option<OutputPipes> {
        Some(self.runner?.process.end(workload))
    }

    pub fn answer(&mut self, caller: Caller, number: u64, reply: &[u8]) {
        let Some(runner) = &mut self.runner else { return };
        for Task { ticket, work } in &mut self.tasks {
            if let Work::Eval(Eval { capture, callback_room: Some(room), .. }) = work
                && capture.caller == caller
            {
                *room += 1;
                runner.send(false, lane::ANSWER, *ticket, &[&number.to_le_bytes(), reply]);
            }
        }
    }

    /// Fails the callbacks of calls whose callers a fork or a pause has left behind. Asking again
    /// would fire each a second time.
    pub fn disconnect_orphans(&mut self, host: &Host) {
        let Some(runner) = &mut self.runner else { return };
        for Task { ticket, work } in &mut self.tasks {
            if let Work::Eval(eval) = work
                && !host.is_waiting(eval.capture.caller)
                && eval.callback_room.take().is_some()
            {
                runner.send(false, lane::ANSWER, *ticket, &[]);
            }
        }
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
            Work::Queued(.., latest) => Some(*latest),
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
        let fault = self.runner.as_mut().and_then(|runner| runner.fault.take());
        messages.into_iter().for_each(|message| self.handle(&message, host));
        if let Some(message) = fault {
            self.fail_calls(message, host);
        }
    }

    pub fn enforce_deadlines(&mut self, now: Instant, host: &mut Host) {
        let Some(runner) = &mut self.runner else { return };
        self.tasks.retain(|task| {
            let Work::Queued(caller, .., latest) = task.work else { return true };
            if now >= latest {
                let ending = Ending::NotStarted("the interpreter is still restarting".into());
                Capture::new(caller, 0).finish(host, ending, Duration::ZERO, true);
            }
            now < latest
        });
        let mut abandoned = Vec::new();
        for Task { ticket, work } in &mut self.tasks {
            let Work::Eval(eval) = work else { continue };
            if now < eval.deadline {
                continue;
            }
            eval.deadline = now + eval.grace;
            if now >= eval.time_limit && replace(&mut eval.is_asked_to_stop, false) {
                eval.forget_interruption();
            }
            match (replace(&mut eval.interrupted, true), runner.main_ticket == Some(*ticket)) {
                (false, true) => runner.interrupt_main_thread(),
                (false, false) => runner.send(false, lane::INTERRUPT, *ticket, &[]),
                // `os.system` heeds nothing until its command has ended.
                (true, true)
                    if !replace(&mut eval.has_interrupted_subprocesses, true)
                        && runner.interrupt_subprocesses() => {}
                // Its variables are worth the wait, for as long as the call may run.
                (true, _) if eval.is_asked_to_stop => eval.deadline = eval.time_limit,
                // One stuck thread is no reason to take the interpreter from the other calls.
                (true, false) if eval.heard => abandoned.push(*ticket),
                (true, _) => runner.process.job.kill(),
            }
        }
        abandoned.into_iter().for_each(|ticket| self.complete(ticket, Ending::TimedOut, host));
    }

    /// If `pid` was the interpreter, ends its calls, and returns the pipes that it leaves.
    pub fn reaped(
        &mut self,
        pid: Pid,
        status: ExitStatus,
        workload: &mut Workload,
        host: &mut Host,
    ) -> Option<OutputPipes> {
        self.runner.as_ref().filter(|runner| runner.process.pid == pid)?;
        self.pump(host);
        let runner = self.runner.take()?;
        let ending = match runner.process.ending(status) {
            // Its cgroup also counts kills of its subprocesses, in calls long past.
            Ending::OutOfMemory if status.signal() != Some(libc::SIGKILL) => plain_ending(status),
            ending => ending,
        };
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

    /// The code has written to a lane, so nothing more from this interpreter can be understood.
    fn fail_calls(&mut self, message: String, host: &mut Host) {
        let (class, traceback) = ("ProtocolError".into(), format!("ProtocolError: {message}\n"));
        let ending = Ending::Raised(Exception { class, message, traceback, line: None });
        self.end_calls(&ending, host);
    }

    /// Answers every call, and kills the interpreter.
    pub fn end_calls(&mut self, ending: &Ending, host: &mut Host) {
        self.forward_output(host);
        let is_eval = |task: &&Task| matches!(task.work, Work::Eval(_));
        let tickets: Vec<_> = self.tasks.iter().filter(is_eval).map(|task| task.ticket).collect();
        tickets.into_iter().for_each(|ticket| self.complete(ticket, ending.clone(), host));
        host.flush();
        self.runner.iter().for_each(|runner| runner.process.job.kill());
    }

    fn start(
        &mut self,
        caller: Option<Caller>,
        environment: &Environment,
        workload: &mut Workload,
    ) -> io::Result<()> {
        if self.runner.is_none() {
            self.runner = Some(Runner::spawn(environment, workload)?);
        }
        let preload = self.preload.clone();
        let modules: Vec<_> = preload.iter().map(String::as_bytes).collect();
        self.dispatch(lane::WARM, &modules, Work::Warm(caller));
        Ok(())
    }

    fn dispatch_eval(&mut self, caller: Caller, program: Program, limits: Limits) {
        let Some(runner) = &self.runner else { return };
        let time_limit = Instant::now() + limits.timeout;
        let eval = Eval {
            capture: Capture::new(caller, limits.output_bytes),
            cpu_at_start: runner.process.job.cpu_time(),
            deadline: time_limit,
            time_limit,
            grace: limits.grace,
            interrupted: false,
            has_interrupted_subprocesses: false,
            is_asked_to_stop: false,
            heard: false,
            callback_room: (!program.context.is_empty()).then_some(MAX_CALLBACKS_IN_FLIGHT),
        };
        let fields = [
            program.source.as_bytes(),
            program.file_name.as_deref().unwrap_or("").as_bytes(),
            program.context.as_bytes(),
            &limits.output_bytes.to_le_bytes(),
            if program.is_last { b"1" } else { b"" },
            if program.is_rich { DISPLAY_MODULE.as_bytes() } else { b"" },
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
                    b"3" => Stream::Value,
                    _ => Stream::Display,
                };
                eval.capture.forward(host, stream, message.bytes(1));
            }
            (lane::CALLBACK, Some(Work::Eval(eval))) => {
                let number = message.bytes(0).try_into().map(u64::from_le_bytes);
                if let (Ok(number), Some(room @ 1..)) = (number, &mut eval.callback_room) {
                    *room -= 1;
                    let request = message.bytes(1).to_vec();
                    host.reply(eval.capture.caller, Reply::Callback { number, request });
                }
            }
            (lane::INTERRUPT, Some(Work::Eval(eval))) => eval.heard = true,
            (lane::DONE, Some(Work::Warm(_))) => {
                self.status = message.status();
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
                    if let Work::Queued(caller, program, mut limits, latest) = task.work {
                        limits.timeout = limits.timeout.min(latest - Instant::now());
                        self.dispatch_eval(caller, program, limits);
                    }
                }
            }
            Work::Queued(..) => {}
        }
    }
}

impl Eval {
    fn has_timed_out(&self) -> bool {
        self.interrupted && !self.is_asked_to_stop
    }

    /// The code may have caught it, so the next one starts as gently.
    fn forget_interruption(&mut self) {
        (self.interrupted, self.has_interrupted_subprocesses, self.heard) = (false, false, false);
    }

    fn finish(self, host: &mut Host, ending: Ending, cpu_now: Duration, restarted: bool) {
        let ending = if self.has_timed_out() { Ending::TimedOut } else { ending };
        self.capture.finish(host, ending, cpu_now.saturating_sub(self.cpu_at_start), restarted);
    }
}
