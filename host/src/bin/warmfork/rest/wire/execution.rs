use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use warmfork::{Exec, Execution, Limits};

use super::NamedCallbacks;

#[derive(Deserialize, ToSchema)]
pub struct ExecRequest {
    /// A program and its arguments. No shell is implied.
    pub args: Vec<String>,
    /// Variables, over the sandbox's and the image's.
    pub env: Option<BTreeMap<String, String>>,
    /// The default is 30.
    pub timeout_secs: Option<u64>,
    /// For each stream. The default is 1 MiB, and the most is 64 MiB.
    pub max_output_bytes: Option<usize>,
    /// A name or a number, and perhaps `:` and a group's. The default is the snapshot's.
    user: Option<String>,
    /// A relative one starts in the snapshot's.
    workdir: Option<String>,
    /// All its input.
    stdin: Option<String>,
    /// The same, for bytes that are not text.
    stdin_base64: Option<String>,
    /// Makes the reply lines of JSON: an `output` event for each piece, and last `result` or `error`.
    #[serde(default)]
    pub stream: bool,
}

impl ExecRequest {
    pub fn into_exec(self) -> Result<Exec, &'static str> {
        let stdin = match (self.stdin, self.stdin_base64) {
            (Some(_), Some(_)) => return Err("give `stdin` or `stdin_base64`, not both"),
            (_, Some(text)) => STANDARD.decode(text).or(Err("`stdin_base64` is not base64"))?,
            (text, None) => text.unwrap_or_default().into(),
        };
        let exec = Exec::new(self.args).limits(limits(self.timeout_secs, self.max_output_bytes));
        let exec = self.user.into_iter().fold(exec.stdin(stdin), Exec::user);
        let exec = self.workdir.into_iter().fold(exec, Exec::workdir);
        Ok(self.env.into_iter().flatten().fold(exec, |exec, (name, value)| exec.env(name, value)))
    }
}

#[derive(Deserialize, ToSchema)]
pub struct EvalRequest {
    /// Statements, an expression, or both. Names stay for later calls.
    pub code: String,
    /// The default is 30.
    pub timeout_secs: Option<u64>,
    /// For each stream, and for the result. The default is 1 MiB, and the most is 64 MiB.
    pub max_output_bytes: Option<usize>,
    /// Makes the reply lines of JSON, with an `output` event for each piece.
    #[serde(default)]
    pub stream: bool,
    #[serde(flatten)]
    pub named: NamedCallbacks,
}

pub fn limits(timeout_secs: Option<u64>, max_output_bytes: Option<usize>) -> Limits {
    let limits =
        timeout_secs.map(Duration::from_secs).into_iter().fold(Limits::default(), Limits::timeout);
    max_output_bytes.into_iter().fold(limits, Limits::output_bytes)
}

/// Each is the code's own doing. A fault of ours is an error with the code `sandbox_lost`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Exited,
    Signaled,
    NotStarted,
    Exception,
    Timeout,
    OutOfMemory,
    GuestCrashed,
    GuestShutDown,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Ending {
    pub outcome: Outcome,
    pub timed_out: bool,
    /// Some output was cut at `max_output_bytes`.
    pub truncated: bool,
    /// Which: `stdout`, `stderr`, `result` or `displays`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub truncated_fields: Vec<String>,
    /// The CPU time that the code used.
    pub cpu_ms: f64,
    pub rung: String,
}

impl Outcome {
    /// With the exit code that forkd would give.
    pub fn of(outcome: &warmfork::Outcome) -> (Self, i32) {
        use warmfork::Outcome as Core;
        match outcome {
            Core::Exited(status) => (Outcome::Exited, *status),
            Core::Signaled(signal) => (Outcome::Signaled, -signal),
            Core::NotStarted(_) => (Outcome::NotStarted, 1),
            Core::Raised(error) if error.class == "MemoryError" => (Outcome::OutOfMemory, 1),
            Core::TimedOut => (Outcome::Timeout, 1),
            Core::OutOfMemory => (Outcome::OutOfMemory, -9),
            Core::GuestCrashed => (Outcome::GuestCrashed, 1),
            Core::GuestShutDown => (Outcome::GuestShutDown, 1),
            _ => (Outcome::Exception, 1),
        }
    }
}

impl Ending {
    /// With the exit code.
    pub fn of(execution: &Execution) -> (Self, i32) {
        let (outcome, exit_code) = Outcome::of(&execution.outcome);
        let fields = [
            ("stdout", execution.stdout_truncated),
            ("stderr", execution.stderr_truncated),
            ("result", execution.value_truncated),
            ("displays", execution.displays_truncated),
        ];
        let truncated_fields: Vec<_> =
            fields.iter().filter(|(_, cut)| *cut).map(|(name, _)| name.to_string()).collect();
        let ending = Self {
            outcome,
            timed_out: outcome == Outcome::Timeout,
            truncated: !truncated_fields.is_empty(),
            truncated_fields,
            cpu_ms: execution.cpu_time.as_micros() as f64 / 1000.0,
            rung: execution.rung.into(),
        };
        (ending, exit_code)
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ExecReply {
    /// Bytes that are not UTF-8 become U+FFFD.
    pub stdout: String,
    pub stderr: String,
    /// The exit status, minus the signal that killed it, or 1 if it has neither.
    pub exit_code: i32,
    /// Why it has no exit status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(flatten)]
    pub ending: Ending,
}

impl From<Execution> for ExecReply {
    fn from(execution: Execution) -> Self {
        let (ending, exit_code) = Ending::of(&execution);
        Self {
            error: (ending.outcome != Outcome::Exited).then(|| execution.outcome.to_string()),
            stdout: text(execution.stdout),
            stderr: text(execution.stderr),
            exit_code,
            ending,
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct EvalReply {
    /// The `repr` of a last expression.
    pub result: Option<String>,
    /// Where the snapshot's language is Node, the JSON of what the code returned. So is `result`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result_json: Option<String>,
    /// `Class: message`.
    pub error: Option<String>,
    pub exit_code: i32,
    /// Left out when empty: some clients show it, if it is there, in place of `result`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub stdout: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub stderr: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceback: Option<String>,
    /// The interpreter and its names were lost, during this call or since the last one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interpreter_restarted: bool,
    /// What it gave to `FINAL_VAR`, which a call with callbacks has.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub reported: BTreeMap<String, serde_json::Value>,
    #[serde(flatten)]
    pub ending: Ending,
}

impl From<Execution> for EvalReply {
    fn from(execution: Execution) -> Self {
        let (ending, exit_code) = Ending::of(&execution);
        Self {
            result_json: execution.is_value_json.then(|| execution.value.clone()).flatten(),
            result: execution.value,
            error: (!execution.outcome.is_success()).then(|| execution.outcome.to_string()),
            exit_code,
            stdout: text(execution.stdout),
            stderr: text(execution.stderr),
            traceback: match execution.outcome {
                warmfork::Outcome::Raised(error) => Some(error.traceback),
                _ => None,
            },
            interpreter_restarted: execution.interpreter_restarted,
            reported: execution.reported,
            ending,
        }
    }
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}
