//! What to run in a sandbox, and what came of it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use warmfork_protocol::{Ending, Program, Setting, Stream as AgentStream};

use crate::error::check_range;
use crate::launch::{check_env, check_text};
use crate::{Callbacks, Display, Error, Rung};

pub(crate) const MAX_OUTPUT_BYTES: usize = 64 << 20;
pub(crate) const MAX_CODE_BYTES: usize = 2 << 20;
pub(crate) const MAX_VARIABLES_BYTES: usize = 16 << 20;
/// Longer limits mean the same, and would overflow a clock.
pub(crate) const MAX_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 86_400);

/// The bounds of one call.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Limits {
    /// After this long the code is stopped. The default is 30 s.
    pub timeout: Duration,
    /// The most bytes kept of each stream, up to 64 MiB. The default is 1 MiB.
    pub output_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(30), output_bytes: 1 << 20 }
    }
}

impl Limits {
    /// Sets [`Limits::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets [`Limits::output_bytes`].
    pub fn output_bytes(self, output_bytes: usize) -> Self {
        Self { output_bytes, ..self }
    }

    pub(crate) fn for_agent(self, grace: Duration) -> Result<warmfork_protocol::Limits, Error> {
        check_range("the output limit", self.output_bytes, 0..=MAX_OUTPUT_BYTES)?;
        let (timeout, output_bytes) = (self.timeout.min(MAX_TIMEOUT), self.output_bytes as u32);
        Ok(warmfork_protocol::Limits { timeout, grace, output_bytes })
    }
}

/// One of a call's two output streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// Is given a call's output as it arrives.
#[derive(Clone)]
pub(crate) struct Listener(pub Arc<OnOutput>);

type OnOutput = dyn Fn(Stream, &[u8]) + Send + Sync;

impl fmt::Debug for Listener {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Listener")
    }
}

/// A command. It runs as the snapshot's user in its working directory, which are root and `/` by
/// default, with no shell and an empty standard input.
#[derive(Debug, Clone)]
pub struct Exec {
    pub(crate) argv: Vec<String>,
    pub(crate) setting: Setting,
    pub(crate) stdin: Vec<u8>,
    pub(crate) limits: Limits,
    pub(crate) listener: Option<Listener>,
}

impl Exec {
    /// A program and its arguments.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let argv = argv.into_iter().map(Into::into).collect();
        let (setting, stdin) = Default::default();
        Self { argv, setting, stdin, limits: Limits::default(), listener: None }
    }

    /// Sets a variable, over the sandbox's and the image's.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.setting.env.insert(name.into(), value.into());
        self
    }

    /// Who runs it: a name or a number, and perhaps `:` and a group's. Without a VM there is one
    /// user, so this sets only `HOME`.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.setting.user = Some(user.into());
        self
    }

    /// Where it runs. A relative path starts in the snapshot's working directory.
    pub fn workdir(mut self, workdir: impl Into<String>) -> Self {
        self.setting.workdir = Some(workdir.into());
        self
    }

    /// All its standard input, up to 2 MiB.
    pub fn stdin(self, stdin: impl Into<Vec<u8>>) -> Self {
        Self { stdin: stdin.into(), ..self }
    }

    /// Replaces the default limits.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Passes output to `listener` as it arrives, as well as returning it.
    pub fn on_output(self, listener: impl Fn(Stream, &[u8]) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Listener(Arc::new(listener))), ..self }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_range("the input's size in bytes", self.stdin.len(), 0..=MAX_CODE_BYTES)?;
        check_command(&self.argv, &self.setting)
    }
}

pub(crate) fn check_command(argv: &[String], setting: &Setting) -> Result<(), Error> {
    if argv.first().is_none_or(String::is_empty) {
        return Err(Error::invalid("args must start with the name of a program"));
    }
    if let Some(index) = argv.iter().position(|word| word.contains('\0')) {
        return Err(Error::invalid(format!("argument {index} holds a NUL byte")));
    }
    check_env(&setting.env)?;
    setting.user.iter().try_for_each(|user| check_text("the user", user))?;
    setting.workdir.iter().try_for_each(|path| check_text("the working directory", path))?;
    let bytes = argv.iter().map(|word| word.len() + 1).sum();
    check_range("the arguments' size in bytes", bytes, 0..=MAX_CODE_BYTES)
}

/// Python code for the sandbox's warm interpreter. The names that it sets stay for later calls.
#[derive(Debug, Clone)]
pub struct Eval {
    pub(crate) program: Program,
    pub(crate) callbacks: Option<Callbacks>,
    pub(crate) limits: Limits,
    pub(crate) listener: Option<Listener>,
}

impl Eval {
    /// Statements, an expression, or both. A last expression gives [`Execution::value`].
    pub fn cell(source: impl Into<String>) -> Self {
        let program = Program {
            source: source.into(),
            file_name: None,
            context: String::new(),
            is_last: false,
            is_rich: false,
            sandbox_expires_in: None,
        };
        Self { program, callbacks: None, limits: Limits::default(), listener: None }
    }

    /// A file's text, which tracebacks call `file_name`. It has no value.
    pub fn script(file_name: impl Into<String>, source: impl Into<String>) -> Self {
        let mut script = Self::cell(source);
        script.program.file_name = Some(file_name.into());
        script
    }

    /// Lets the code call these, and `FINAL_VAR`, until this call ends. In a sandbox that was forked
    /// or resumed in the middle of the call, they raise `bridge_error:Disconnected`.
    pub fn callbacks(self, callbacks: Callbacks) -> Self {
        Self { callbacks: Some(callbacks), ..self }
    }

    /// Gathers its plots and tables in [`Execution::displays`], and has no value for `None`.
    pub fn rich(mut self) -> Self {
        self.program.is_rich = true;
        self
    }

    /// Ends as a Python process does: waits for the code's threads, and runs its exit handlers.
    /// Use it only for a sandbox's last call.
    pub fn last(mut self) -> Self {
        self.program.is_last = true;
        self
    }

    /// Replaces the default limits.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Passes output to `listener` as it arrives, as well as returning it.
    pub fn on_output(self, listener: impl Fn(Stream, &[u8]) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Listener(Arc::new(listener))), ..self }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let Program { source, file_name, .. } = &self.program;
        check_range("the code's size in bytes", source.len(), 0..=MAX_CODE_BYTES)?;
        check_range("the file name's length", file_name.as_ref().map_or(1, String::len), 1..=4096)?;
        self.callbacks.iter().try_for_each(Callbacks::check)
    }
}

/// What came of running code. Every [`Outcome`] is the code's own doing.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Execution {
    /// How it ended.
    pub outcome: Outcome,
    /// What it wrote to standard output, however it ended.
    pub stdout: Vec<u8>,
    /// What it wrote to standard error.
    pub stderr: Vec<u8>,
    /// The `repr` of a cell's last expression.
    pub value: Option<String>,
    /// The snapshot's language is Node, so `value` is the JSON of what the code returned.
    pub is_value_json: bool,
    /// What a [rich](Eval::rich) cell showed, in order.
    pub displays: Vec<Display>,
    /// Some of `displays` were left out, at the limit.
    pub displays_truncated: bool,
    /// `stdout` was cut at the limit.
    pub stdout_truncated: bool,
    /// `stderr` was cut at the limit.
    pub stderr_truncated: bool,
    /// `value` was cut at the limit.
    pub value_truncated: bool,
    /// The CPU time that it used. Little of it before a timeout means that it waited or starved.
    pub cpu_time: Duration,
    /// The interpreter and its names were lost, during this call or since the last one.
    pub interpreter_restarted: bool,
    /// The rung that ran it.
    pub rung: &'static str,
    /// What it gave to `FINAL_VAR`, by name, and under `__FINAL__` the last of those names.
    pub reported: BTreeMap<String, Value>,
    /// A callback did not answer within its time limit.
    pub callback_timed_out: bool,
}

impl Execution {
    /// A result with no output, for a rung of your own to fill in.
    pub fn ended(rung: &'static str, outcome: Outcome) -> Self {
        Self { rung, ..Self::new(Rung::MicroVm, outcome, Default::default(), &[], Duration::ZERO) }
    }

    pub(crate) fn new(
        rung: Rung,
        outcome: Outcome,
        [stdout, stderr, value]: [Vec<u8>; 3],
        truncated: &[AgentStream],
        cpu_time: Duration,
    ) -> Self {
        let value_truncated = truncated.contains(&AgentStream::Value);
        let has_value = outcome.is_success() && (!value.is_empty() || value_truncated);
        Self {
            outcome,
            stdout,
            stderr,
            value: has_value.then(|| String::from_utf8_lossy(&value).into_owned()),
            stdout_truncated: truncated.contains(&AgentStream::Stdout),
            stderr_truncated: truncated.contains(&AgentStream::Stderr),
            value_truncated,
            displays: Vec::new(),
            displays_truncated: truncated.contains(&AgentStream::Display),
            cpu_time,
            is_value_json: false,
            interpreter_restarted: false,
            rung: rung.as_str(),
            reported: BTreeMap::new(),
            callback_timed_out: false,
        }
    }
}

/// How code ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It ran to its end, or exited, with this status.
    Exited(i32),
    /// This signal killed it.
    Signaled(i32),
    /// The program is missing or cannot be run, for this reason.
    NotStarted(String),
    /// Python code raised an exception.
    Raised(Exception),
    /// It ran past its time limit.
    TimedOut,
    /// It ran out of memory.
    OutOfMemory,
    /// The guest's kernel crashed.
    GuestCrashed,
    /// The guest was shut down or rebooted.
    GuestShutDown,
}

impl Outcome {
    /// Whether it ended with status 0.
    pub fn is_success(&self) -> bool {
        *self == Self::Exited(0)
    }

    /// What a command did, to follow its name.
    pub(crate) fn describe(&self) -> String {
        match self {
            Self::Exited(status) => format!("exited with status {status}"),
            Self::Signaled(signal) => format!("was killed by signal {signal}"),
            Self::NotStarted(reason) => format!("did not start: {reason}"),
            Self::TimedOut => "ran past its time limit".into(),
            Self::OutOfMemory => "ran out of memory".into(),
            Self::Raised(_) | Self::GuestCrashed | Self::GuestShutDown => format!("failed: {self}"),
        }
    }

    pub(crate) fn of_ending(ending: Ending) -> Self {
        match ending {
            Ending::Exited(status) => Self::Exited(status),
            Ending::Signaled(signal) => Self::Signaled(signal.clamp(0, 64)),
            Ending::NotStarted(reason) => Self::NotStarted(reason),
            Ending::Raised(warmfork_protocol::Exception { class, message, traceback, line }) => {
                Self::Raised(Exception { class, message, traceback, line })
            }
            Ending::TimedOut => Self::TimedOut,
            Ending::OutOfMemory => Self::OutOfMemory,
        }
    }
}

/// In Python's style, `Class: message`.
impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(status) => write!(formatter, "SystemExit: {status}"),
            Self::Signaled(signal) => write!(formatter, "Killed: by signal {signal}"),
            Self::NotStarted(reason) => write!(formatter, "NotStarted: {reason}"),
            Self::Raised(error) => write!(formatter, "{}: {}", error.class, error.message),
            Self::TimedOut => formatter.write_str("TimeoutError: the time limit was reached"),
            Self::OutOfMemory => formatter.write_str("MemoryError: the sandbox ran out of memory"),
            Self::GuestCrashed => formatter.write_str("GuestCrashed: the guest's kernel crashed"),
            Self::GuestShutDown => formatter.write_str("GuestShutDown: the guest was shut down"),
        }
    }
}

/// An uncaught Python exception.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exception {
    /// The name of its class.
    pub class: String,
    /// Its `str`.
    pub message: String,
    /// What Python would have printed.
    pub traceback: String,
    /// The line of the submitted code that was running.
    pub line: Option<u32>,
}
