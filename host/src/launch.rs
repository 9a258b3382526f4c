//! How programs are started in a snapshot's sandboxes. A manifest stores this.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use warmfork_protocol::Setting;
use warmfork_snapshots::Machine;

use crate::error::check_range;
use crate::{Error, ErrorCode};

const MAX_ENV_BYTES: usize = 128 << 10;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Launch {
    pub env: BTreeMap<String, String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub ready: Option<Ready>,
    /// `None` leaves it to the image.
    pub language: Option<Language>,
    pub node_modules: Vec<String>,
    /// The start command ran to its end in the build, so no sandbox runs it again.
    pub has_finished: bool,
}

/// What a snapshot's evals are written in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Language {
    /// Python, if the image has it.
    Python,
    /// JavaScript: the body of an async function, whose result comes back as JSON.
    Node,
    /// No interpreter is warmed.
    None,
}

crate::config::named!(Language, "a language", Python = "python", Node = "node", None = "none");

/// How to tell that a start command is ready. It is tried until it passes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ready {
    pub(crate) check: ReadyCheck,
    pub(crate) timeout_secs: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ReadyCheck {
    Command(Vec<String>),
    Port(u16),
    Http { port: u16, target: String },
}

impl Ready {
    /// This program, with its arguments, exits with status 0.
    pub fn command(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::by(ReadyCheck::Command(argv.into_iter().map(Into::into).collect()))
    }

    /// The sandbox accepts a connection to this TCP port on its loopback.
    pub fn port(port: u16) -> Self {
        Self::by(ReadyCheck::Port(port))
    }

    /// A `GET` of this URL, such as `http://localhost:8000/health`, has a status from 200 to 399.
    pub fn http(url: &str) -> Result<Self, Error> {
        let read = || {
            let url: ureq::http::Uri = url.parse().ok()?;
            let is_own = ["localhost", "127.0.0.1", "[::1]", "0.0.0.0"].contains(&url.host()?);
            let has_port = url.authority()?.as_str() != url.host()?;
            let port = if has_port { url.port_u16()? } else { 80 };
            let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
            let target = format!("{}{query}", url.path());
            (is_own && url.scheme_str() == Some("http"))
                .then_some(ReadyCheck::Http { port, target })
        };
        read().map(Self::by).ok_or_else(|| {
            Error::invalid(format!(
                "{url:?} is not a plain HTTP address of the sandbox itself; write one like \
                 \"http://localhost:8000/health\""
            ))
        })
    }

    fn by(check: ReadyCheck) -> Self {
        Self { check, timeout_secs: 60 }
    }
}

impl fmt::Display for Ready {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.check {
            ReadyCheck::Command(argv) => write!(formatter, "`{}`", show_command(argv)),
            ReadyCheck::Port(port) => write!(formatter, "port {port}"),
            ReadyCheck::Http { port, target } => {
                write!(formatter, "http://localhost:{port}{target}")
            }
        }
    }
}

impl Launch {
    pub fn of(machine: &Machine) -> Result<Self, Error> {
        Option::deserialize(&machine.launch).map(Option::unwrap_or_default).map_err(|error| {
            let message = format!("the snapshot's settings are of a later version: {error}");
            Error::new(ErrorCode::SnapshotIncompatible, message)
        })
    }

    pub fn stored(&self) -> serde_json::Value {
        serde_json::to_value(self).expect("a launch is plain data")
    }

    pub fn setting(&self) -> Setting {
        Setting { env: self.env.clone(), workdir: self.workdir.clone(), user: self.user.clone() }
    }

    /// Empty if there is none.
    pub fn start_command(&self) -> Vec<String> {
        [&self.entrypoint[..], &self.cmd].concat()
    }

    pub fn starts_like(&self, other: &Self) -> bool {
        self.start_command() == other.start_command() && self.setting() == other.setting()
    }
}

/// The arguments that have `/bin/sh` run `script`.
#[doc(hidden)]
pub fn shell(script: impl Into<String>) -> [String; 3] {
    ["/bin/sh".into(), "-c".into(), script.into()]
}

/// One short line, for a person.
pub(crate) fn show_command(argv: &[String]) -> String {
    let words = if argv.starts_with(&shell("")[..2]) { &argv[2..] } else { argv };
    let text = words.iter().flat_map(|word| word.split_whitespace()).collect::<Vec<_>>().join(" ");
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

pub(crate) fn check_env(env: &BTreeMap<String, String>) -> Result<(), Error> {
    for (name, text) in env {
        // What follows an `=` is a value, and may be secret.
        let shown: String =
            name.split_inclusive('=').take(1).flat_map(str::chars).take(80).collect();
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(Error::invalid(format!("{shown:?} cannot be the name of a variable")));
        }
        if text.contains('\0') {
            return Err(Error::invalid(format!("the variable {shown} holds a NUL byte")));
        }
    }
    let bytes = env.iter().map(|(name, text)| name.len() + text.len() + 2).sum();
    check_range("the variables' size in bytes", bytes, 0..=MAX_ENV_BYTES)
}

/// For a path or a name that a guest's kernel is given.
pub(crate) fn check_text(what: &str, text: &str) -> Result<(), Error> {
    check_range(&format!("the size of {what} in bytes"), text.len(), 1..=4095)?;
    if text.contains('\0') {
        Err(Error::invalid(format!("{what} holds a NUL byte")))
    } else {
        Ok(())
    }
}
