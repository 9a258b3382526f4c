//! The warm process that evaluates JavaScript, one call at a time, in forkd's protocol.
//!
//! Each message is a line of JSON. It prints `{"ready": true}`, then reads `{"id", "code"}` and
//! prints `{"id", "result"}` or `{"id", "error", "stack"}`. All else that it prints is the code's.

mod program;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

pub use program::choose;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;
use serde_json::json;
use serde_json::value::RawValue;
use warmfork_protocol::{Ending, Exception, Limits, Reply, Setting, Status, Stream};

use crate::environment::Environment;
use crate::host::{Caller, Host};
use crate::output::{Capture, OutputPipes};
use crate::process::{Process, not_started};
use crate::workload::Workload;

/// Over the largest output limit, so a longer line is no reply that could be used.
const MAX_LINE_BYTES: usize = 65 << 20;
const MAX_TEXT_CHARS: usize = 8192;

pub struct Evaluator {
    argv: Vec<String>,
    running: Option<Running>,
    /// The first is being run, once the process is ready.
    tasks: VecDeque<Task>,
    calls_sent: u64,
    loss_unreported: bool,
}

struct Running {
    process: Process,
    stdin: OwnedFd,
    unsent: Vec<u8>,
    line: Vec<u8>,
    /// What it printed before it was ready. `None` once it is.
    startup_log: Option<Vec<u8>>,
    /// The id that it owes a reply to, and its CPU time when that was sent.
    asked: Option<(String, Duration)>,
}

enum Task {
    Start(Caller),
    Renew(Option<Caller>, String),
    Eval { capture: Capture, code: String, deadline: Option<Instant> },
}

impl Evaluator {
    pub fn new(argv: Vec<String>) -> Self {
        Self { argv, running: None, tasks: VecDeque::new(), calls_sent: 0, loss_unreported: false }
    }

    pub fn status() -> Status {
        Status { has_evaluator: true, ..Status::default() }
    }

    pub fn runs(&self, argv: &[String]) -> bool {
        self.argv == argv
    }

    /// Answers once it is ready.
    pub fn warm(&mut self, caller: Caller) {
        self.tasks.push_back(Task::Start(caller));
    }

    pub fn eval(&mut self, caller: Caller, code: String, limits: Limits) {
        let mut capture = Capture::new(caller, limits.output_bytes);
        capture.is_value_json = true;
        let deadline = Some(Instant::now() + limits.timeout);
        self.tasks.push_back(Task::Eval { capture, code, deadline });
    }

    /// A call that the snapshot caught goes on first, and the fork does not wait for that.
    pub fn renew(
        &mut self,
        caller: Caller,
        (entropy, variables): (Option<[u8; 32]>, &[(String, String)]),
        host: &mut Host,
    ) {
        let waits = self.running.is_some() && self.tasks.is_empty();
        if self.running.is_some() {
            let task = Task::Renew(waits.then_some(caller), program::renewal(entropy, variables));
            self.tasks.insert(self.tasks.len().min(1), task);
        }
        if !waits {
            host.reply(caller, Reply::Done);
        }
    }

    /// Returns the pipes that it leaves.
    pub fn end(self, workload: &mut Workload) -> Option<OutputPipes> {
        Some(self.running?.process.end(workload))
    }

    /// Each descriptor to read, and whether it has something to write.
    pub fn descriptors(&self) -> impl Iterator<Item = (BorrowedFd<'_>, bool)> {
        self.running.iter().flat_map(|Running { process, stdin, unsent, .. }| {
            let input = (!unsent.is_empty()).then(|| (stdin.as_fd(), true));
            process.pipes.descriptors().map(|pipe| (pipe, false)).chain(input)
        })
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.tasks.iter().filter_map(Task::deadline).min()
    }

    /// Does all that is due: reads replies, ends late calls, starts the process, sends the next call.
    pub fn advance(&mut self, environment: &Environment, workload: &mut Workload, host: &mut Host) {
        self.read_output(host);
        self.enforce_deadlines(host);
        if self.running.is_none() && !self.tasks.is_empty() {
            match Running::spawn(&self.argv, environment, workload) {
                Ok(running) => self.running = Some(running),
                Err(error) => {
                    let program = self.argv.first().map_or("", String::as_str);
                    return self.fail_all(&not_started(program, &error), host);
                }
            }
        }
        let Some(running) = self.running.as_mut().filter(|it| it.startup_log.is_none()) else {
            return;
        };
        while running.asked.is_none() {
            match self.tasks.front() {
                None => break,
                Some(Task::Start(caller)) => {
                    host.reply(*caller, Reply::Status(Self::status()));
                    self.tasks.pop_front();
                }
                Some(Task::Renew(_, code) | Task::Eval { code, .. }) => {
                    self.calls_sent += 1;
                    let id = format!("warmfork-{}", self.calls_sent);
                    running.unsent.extend(format!("{}\n", json!({"id": id, "code": code})).bytes());
                    running.asked = Some((id, running.process.job.cpu_time()));
                }
            }
        }
        running.flush();
    }

    /// If `pid` was the evaluator, ends its call, and returns the pipes that it leaves.
    pub fn reaped(
        &mut self,
        pid: Pid,
        status: ExitStatus,
        workload: &mut Workload,
        host: &mut Host,
    ) -> Option<OutputPipes> {
        self.running.as_ref().filter(|running| running.process.pid == pid)?;
        self.read_output(host);
        self.loss_unreported = true;
        let running = self.running.as_ref()?;
        let ending = running.process.ending(status);
        match &running.startup_log {
            Some(log) => {
                let (argv, log) = (&self.argv, String::from_utf8_lossy(log));
                let reason = format!("{argv:?} stopped before it was ready ({ending:?}) {log}");
                self.fail_all(&Ending::NotStarted(reason.trim_end().into()), host);
            }
            None => self.complete(ending, host),
        }
        let Process { job, pipes, .. } = self.running.take()?.process;
        workload.retire(job);
        Some(pipes)
    }

    /// JavaScript cannot be interrupted, so the call that runs takes its process with it.
    fn enforce_deadlines(&mut self, host: &mut Host) {
        let now = Instant::now();
        while let Some(index) =
            self.tasks.iter().position(|task| task.deadline().is_some_and(|at| now >= at))
        {
            let busy = self.running.as_ref().filter(|it| index == 0 && it.asked.is_some());
            if let (Some(running), Task::Eval { deadline, .. }) = (busy, &mut self.tasks[index]) {
                running.process.job.kill();
                *deadline = None;
            } else if let Some(task) = self.tasks.remove(index) {
                task.finish(host, Ending::TimedOut, Duration::ZERO, false);
            }
        }
    }

    fn read_output(&mut self, host: &mut Host) {
        let Some(running) = &mut self.running else { return };
        let mut chunks = Vec::new();
        running.process.pipes.drain(|stream, bytes| chunks.push((stream, bytes.to_vec())));
        // Errors first, as the reply in the other stream ends their call.
        for (stream, bytes) in chunks.into_iter().rev() {
            if stream == Stream::Stderr {
                self.show(stream, &bytes, host);
                continue;
            }
            for part in bytes.split_inclusive(|byte| *byte == b'\n') {
                let Some(Running { line, .. }) = &mut self.running else { return };
                line.extend(part);
                if line.ends_with(b"\n") || line.len() > MAX_LINE_BYTES {
                    let line = std::mem::take(line);
                    self.handle(&line, host);
                }
            }
        }
    }

    fn handle(&mut self, line: &[u8], host: &mut Host) {
        let Some(running) = &mut self.running else { return };
        let id = running.asked.as_ref().map(|(id, _)| id.clone());
        // The code may have printed something with no line break ahead of it.
        let mark = id.as_ref().map_or(r#"{"ready":"#.into(), |id| format!(r#"{{"id":"{id}""#));
        let start = line.windows(mark.len()).position(|it| it == mark.as_bytes()).unwrap_or(0);
        let message: HashMap<String, &RawValue> =
            serde_json::from_slice(&line[start..]).unwrap_or_default();
        let text = |name| {
            let raw = message.get(name)?.get();
            let text: String = serde_json::from_str(raw).unwrap_or_else(|_| raw.into());
            (raw != "null").then(|| text.chars().take(MAX_TEXT_CHARS).collect::<String>())
        };
        if running.startup_log.is_some() && text("ready").as_deref() == Some("true") {
            running.startup_log = None;
        } else if id.is_none() || text("id") != id {
            self.show(Stream::Stdout, line, host);
        } else {
            self.show(Stream::Stdout, &line[..start], host);
            let ending = text("error").map(|error| raised(&error, text("stack")));
            if ending.is_none() {
                let value = message.get("result").map_or("null", |result| result.get());
                self.show(Stream::Value, value.as_bytes(), host);
            }
            self.complete(ending.unwrap_or(Ending::Exited(0)), host);
        }
    }

    fn show(&mut self, stream: Stream, bytes: &[u8], host: &mut Host) {
        match (&mut self.running, self.tasks.front_mut()) {
            (Some(Running { startup_log: Some(log), .. }), _) => {
                log.extend(bytes);
                log.drain(..log.len().saturating_sub(MAX_TEXT_CHARS));
            }
            (Some(Running { asked: Some(_), .. }), Some(Task::Eval { capture, .. })) => {
                capture.forward(host, stream, bytes);
            }
            _ => {}
        }
    }

    /// Ends the call that was sent, if there is one.
    fn complete(&mut self, ending: Ending, host: &mut Host) {
        let Some(running) = &mut self.running else { return };
        let Some((_, cpu_before)) = running.asked.take() else { return };
        let Some(task) = self.tasks.pop_front() else { return };
        let is_told =
            matches!(&task, Task::Eval { capture, .. } if host.is_waiting(capture.caller));
        let cpu_time = running.process.job.cpu_time().saturating_sub(cpu_before);
        task.finish(host, ending, cpu_time, self.loss_unreported);
        self.loss_unreported &= !is_told;
    }

    fn fail_all(&mut self, ending: &Ending, host: &mut Host) {
        for task in self.tasks.drain(..) {
            task.finish(host, ending.clone(), Duration::ZERO, self.loss_unreported);
        }
    }
}

impl Running {
    fn spawn(
        argv: &[String],
        environment: &Environment,
        workload: &mut Workload,
    ) -> io::Result<Self> {
        let (input, stdin) = pipe_with(PipeFlags::CLOEXEC)?;
        rustix::io::ioctl_fionbio(&stdin, true)?;
        let surroundings = environment.surroundings(&Setting::default())?;
        let process = Process::spawn(argv, &surroundings, (Some(input), &[]), workload)?;
        let (unsent, line, startup_log) = (Vec::new(), Vec::new(), Some(Vec::new()));
        Ok(Self { process, stdin, unsent, line, startup_log, asked: None })
    }

    fn flush(&mut self) {
        if !self.unsent.is_empty() {
            match rustix::io::write(&self.stdin, &self.unsent) {
                Ok(count) => drop(self.unsent.drain(..count)),
                Err(rustix::io::Errno::AGAIN) => {}
                Err(_) => self.unsent.clear(),
            }
        }
    }
}

impl Task {
    /// An eval has none once it has been killed.
    fn deadline(&self) -> Option<Instant> {
        if let Self::Eval { deadline, .. } = self { *deadline } else { None }
    }

    fn finish(self, host: &mut Host, ending: Ending, cpu_time: Duration, restarted: bool) {
        match self {
            Self::Eval { capture, deadline, .. } => {
                let ending = if deadline.is_some() { ending } else { Ending::TimedOut };
                capture.finish(host, ending, cpu_time, restarted);
            }
            Self::Start(caller) | Self::Renew(Some(caller), _) => {
                let reply = match ending {
                    Ending::Exited(0) => Reply::Done,
                    Ending::NotStarted(reason) => Reply::Failed(reason),
                    Ending::Raised(error) => Reply::Failed(error.traceback),
                    other => Reply::Failed(format!("the evaluator stopped ({other:?})")),
                };
                host.reply(caller, reply);
            }
            Self::Renew(None, _) => {}
        }
    }
}

fn raised(error: &str, stack: Option<String>) -> Ending {
    let named = error
        .split_once(": ")
        .filter(|(class, _)| class.ends_with("Error") && !class.contains(' '));
    let (class, message) = named.unwrap_or(("Error", error));
    let traceback = format!("{}\n", stack.as_deref().unwrap_or(error));
    Ending::Raised(Exception {
        class: class.into(),
        message: message.into(),
        traceback,
        line: None,
    })
}
