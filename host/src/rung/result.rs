//! What a snippet did, or why it has no result.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;

use crate::{Error, Exception, Execution, Outcome};

const MAX_MESSAGE_CHARACTERS: usize = 500;
/// Output within the default limit, and an error, fit in 2 MiB of JSON however much is escaped.
const MAX_ESCAPED_BYTES: usize = (2 << 20) - (16 << 10);

/// What a snippet did.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SnippetResult {
    /// Empty on every confined rung: a snippet's own assignments die with its child. What it gave
    /// to `FINAL_VAR` is [`Execution::reported`].
    pub updated_vars: BTreeMap<String, Value>,
    /// What it printed, then `[output truncated]` if that was cut, then any `error`.
    pub stdout: String,
    /// `execution_error:<Class>`, with the message and the line, if the snippet failed.
    pub error: Option<String>,
    /// The rung that ran it.
    pub rung: &'static str,
    /// Each rung that was tried first, with its reason for passing the snippet on.
    pub passed_by: Vec<(&'static str, String)>,
    /// All else that is known of the run.
    pub execution: Execution,
}

/// Why a snippet has no result.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// This rung cannot run this code, and nothing observable happened. Another rung may be tried.
    #[error("the {backend} rung cannot run this code: {reason}")]
    Rejected {
        /// The rung.
        backend: &'static str,
        /// What it lacks.
        reason: String,
    },
    /// The machinery broke, or the request was wrong.
    #[error(transparent)]
    Fatal(#[from] Error),
}

/// What an error's text needs to know of its run.
#[derive(Default)]
pub(super) struct Bounds {
    /// How many lines were put in front of the snippet.
    pub tool_lines: u32,
    pub timeout: Option<Duration>,
    pub memory_mib: Option<u64>,
}

impl Bounds {
    fn describe(&self, outcome: &Outcome) -> String {
        let mut summary: String =
            outcome.to_string().chars().take(MAX_MESSAGE_CHARACTERS).collect();
        let memory = self.memory_mib.map(|mib| format!(" (the limit is {mib} MiB)"));
        let detail = match outcome {
            Outcome::TimedOut => self.timeout.map(|limit| format!(" ({} s)", limit.as_secs_f64())),
            Outcome::OutOfMemory => memory,
            Outcome::Raised(Exception { class, line, .. }) => {
                // A syntax error's own text counts the tools' lines too.
                summary.truncate(summary.rfind(" (<string>, line ").unwrap_or(summary.len()));
                if class == "MemoryError" {
                    summary = summary.trim_end().to_owned() + &memory.unwrap_or_default();
                }
                let own = line.and_then(|line| line.checked_sub(self.tool_lines));
                own.filter(|line| *line > 0).map(|line| format!(" (line {line})"))
            }
            _ => None,
        };
        format!("execution_error:{summary}{}", detail.unwrap_or_default())
    }
}

impl From<Execution> for SnippetResult {
    fn from(execution: Execution) -> Self {
        Self::new(execution, &Bounds::default())
    }
}

impl SnippetResult {
    pub(super) fn new(execution: Execution, bounds: &Bounds) -> Self {
        let error = (!execution.outcome.is_success()).then(|| bounds.describe(&execution.outcome));
        let mut stdout = printed(&execution);
        if let Some(error) = &error {
            stdout.extend((!stdout.is_empty() && !stdout.ends_with('\n')).then_some('\n'));
            stdout.push_str(error);
        }
        let (updated_vars, passed_by) = Default::default();
        Self { updated_vars, stdout, error, rung: execution.rung, passed_by, execution }
    }

    /// The value that the snippet last gave to `FINAL_VAR`.
    pub fn answer(&self) -> Option<&Value> {
        let reported = &self.execution.reported;
        reported.get(reported.get("__FINAL__")?.as_str()?)
    }

    /// For traces, the most severe thing that happened: `sandbox_exec_timeout`,
    /// `host_tool_timeout`, `model_generated_bad_code` or `sandbox_escalated`.
    pub fn label(&self) -> Option<&'static str> {
        let labels = [
            (self.execution.outcome == Outcome::TimedOut, "sandbox_exec_timeout"),
            (self.execution.callback_timed_out, "host_tool_timeout"),
            (self.error.is_some(), "model_generated_bad_code"),
            (!self.passed_by.is_empty(), "sandbox_escalated"),
        ];
        labels.into_iter().find_map(|(applies, label)| applies.then_some(label))
    }
}

fn printed(execution: &Execution) -> String {
    let mut text = String::from_utf8_lossy(&execution.stdout).into_owned();
    if execution.stdout_truncated && text.ends_with(char::REPLACEMENT_CHARACTER) {
        // The cut has split a character.
        text.pop();
    }
    let mut room = MAX_ESCAPED_BYTES.max(3 * execution.stdout.len());
    let overflow = text.char_indices().find(|(_, character)| {
        let escaped = match character {
            '"' | '\\' | '\n' | '\r' | '\t' => 2,
            ..' ' => 6,
            other => other.len_utf8(),
        };
        room.checked_sub(escaped).map(|rest| room = rest).is_none()
    });
    text.truncate(overflow.map_or(text.len(), |(index, _)| index));
    if execution.stdout_truncated || overflow.is_some() {
        text.push_str("\n[output truncated]");
    }
    text
}
