use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use warmfork::{ProcessInfo, Spawn, Stream};

use super::Outcome;

/// By number, from 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
    CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

#[derive(Deserialize, ToSchema)]
pub struct StartProcess {
    /// A program and its arguments. No shell is implied.
    args: Vec<String>,
    /// Variables, over the sandbox's and the image's.
    env: Option<BTreeMap<String, String>>,
    /// A name or a number, and perhaps `:` and a group's.
    user: Option<String>,
    workdir: Option<String>,
    /// Keeps its input open.
    #[serde(default)]
    stdin: bool,
    /// Gives it a terminal.
    pty: Option<Window>,
    /// The default is no limit.
    timeout_secs: Option<u64>,
    /// How much of the end of its output is kept. The default is 1 MiB, and the most is 16 MiB.
    max_output_bytes: Option<usize>,
    /// Drops no output that has not been read: the process waits, as at a pipe.
    #[serde(default)]
    hold_output: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Window {
    pub rows: u16,
    pub cols: u16,
}

impl From<StartProcess> for Spawn {
    fn from(request: StartProcess) -> Self {
        let mut spawn = request.user.into_iter().fold(Self::new(request.args), Self::user);
        spawn = request.workdir.into_iter().fold(spawn, Self::workdir);
        spawn =
            request.env.into_iter().flatten().fold(spawn, |it, (name, text)| it.env(name, text));
        spawn =
            request.timeout_secs.map(Duration::from_secs).into_iter().fold(spawn, Self::timeout);
        spawn = request.max_output_bytes.into_iter().fold(spawn, Self::output_bytes);
        spawn = spawn.hold_output(request.hold_output);
        match (request.pty, request.stdin) {
            (Some(Window { rows, cols }), _) => spawn.terminal(rows, cols),
            (None, true) => spawn.open_stdin(),
            (None, false) => spawn,
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Process {
    pub id: u64,
    /// In the guest.
    pub pid: u32,
    /// Their first 2 KiB.
    pub args: Vec<String>,
    pub pty: bool,
    /// `running` or `ended`.
    pub status: String,
    pub outcome: Option<Outcome>,
    /// The exit status, minus the signal that killed it, or 1 if it has neither.
    pub exit_code: Option<i32>,
    /// Why it has no exit status.
    pub error: Option<String>,
    pub cpu_ms: f64,
    /// The offset of the oldest output that is kept.
    pub output_start: u64,
    pub output_end: u64,
}

impl From<ProcessInfo> for Process {
    fn from(info: ProcessInfo) -> Self {
        let (outcome, exit_code) = info.outcome.as_ref().map(Outcome::of).unzip();
        Self {
            id: info.id,
            pid: info.pid,
            args: info.argv,
            pty: info.has_terminal,
            status: if outcome.is_some() { "ended" } else { "running" }.into(),
            error: info
                .outcome
                .filter(|_| outcome != Some(Outcome::Exited))
                .map(|it| it.to_string()),
            outcome,
            exit_code,
            cpu_ms: info.cpu_time.as_micros() as f64 / 1000.0,
            output_start: info.output.start,
            output_end: info.output.end,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct OutputEvent {
    pub stream: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// In base64.
    pub data: String,
}

impl OutputEvent {
    pub fn new(stream: Stream, offset: Option<u64>, bytes: &[u8]) -> Self {
        let stream = if stream == Stream::Stdout { "stdout" } else { "stderr" };
        Self { stream: stream.into(), offset, data: STANDARD.encode(bytes) }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct WaitQuery {
    /// Waits this long for it to end.
    #[serde(default)]
    pub wait_secs: u64,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct OutputQuery {
    /// In the bytes of both streams together.
    #[serde(default)]
    pub offset: u64,
    /// Goes on until the process has ended.
    #[serde(default)]
    pub follow: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct StdinQuery {
    /// Ends its input after the body.
    #[serde(default)]
    pub close: bool,
}

#[derive(Deserialize, ToSchema)]
pub struct SendSignal {
    signal: Signal,
}

/// A number, or a name such as `TERM` or `SIGTERM`.
#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum Signal {
    Number(i32),
    Name(String),
}

impl SendSignal {
    pub fn number(&self) -> Result<i32, String> {
        let name = match &self.signal {
            Signal::Number(number) => return Ok(*number),
            Signal::Name(name) => name.to_ascii_uppercase(),
        };
        let bare = name.strip_prefix("SIG").unwrap_or(&name);
        let found = (1..).zip(SIGNALS.split(' ')).find(|(_, known)| *known == bare);
        found
            .map(|(number, _)| number)
            .ok_or_else(|| format!("{name:.20} is not a signal, as TERM is"))
    }
}
