//! `warmfork exec`, `eval` and `kill`, which act on a daemon's sandboxes.

use std::io::Read;

use anyhow::{Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use ureq::http::Method;
use warmfork::Stream;

use super::client::{Daemon, by_labels};
use super::report;
use crate::rest::wire::{EvalReply, ExecReply, Sandbox};
use crate::text;

/// In base64 it must fit in a request.
const MAX_INPUT_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
struct Call {
    /// The sandbox
    id: String,
    /// Stop the code after this long
    #[arg(long, alias = "timeout-secs", value_name = "SECONDS", default_value_t = 30)]
    timeout: u64,
    /// The most output to keep of each stream
    #[arg(long, value_name = "BYTES", default_value_t = 16 << 20)]
    max_output_bytes: usize,
    /// Print the daemon's reply as JSON
    #[arg(long)]
    json: bool,
}

impl Call {
    fn send<T: DeserializeOwned>(&self, daemon: &Daemon, verb: &str, mut body: Value) -> Result<T> {
        body["timeout_secs"] = self.timeout.into();
        body["max_output_bytes"] = self.max_output_bytes.into();
        daemon.call(Method::POST, &["sandboxes", &self.id, verb], Some(body))
    }
}

#[derive(clap::Args)]
pub struct Exec {
    #[command(flatten)]
    call: Call,
    /// A variable to set; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = super::variable)]
    env: Vec<(String, String)>,
    /// Who runs it
    #[arg(short, long)]
    user: Option<String>,
    /// Where it runs
    #[arg(short, long)]
    workdir: Option<String>,
    /// Give it this command's standard input, read to its end first; `shell` streams it instead
    #[arg(short = 'i', long)]
    stdin: bool,
    /// A program in the sandbox, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    argv: Vec<String>,
    #[command(flatten)]
    daemon: Daemon,
}

impl Exec {
    pub fn run(self) -> Result<u8> {
        let mut body = json!({"args": self.argv, "env": std::collections::BTreeMap::from_iter(self.env), "user": self.user, "workdir": self.workdir});
        if self.stdin {
            let mut input = Vec::new();
            std::io::stdin().take(MAX_INPUT_BYTES + 1).read_to_end(&mut input)?;
            ensure!(input.len() as u64 <= MAX_INPUT_BYTES, "the input is over 1 MiB: use `shell`");
            body["stdin_base64"] = STANDARD.encode(input).into();
        }
        let reply: ExecReply = self.call.send(&self.daemon, "exec", body)?;
        if self.call.json {
            text::json(&reply)?;
        } else {
            show_output(&reply.stdout, &reply.stderr);
        }
        Ok(report::exec_ending(&reply, ""))
    }
}

#[derive(clap::Args)]
pub struct Eval {
    #[command(flatten)]
    call: Call,
    /// Python code. The value of a last expression is printed, unless it is None
    #[arg(allow_negative_numbers = true)]
    code: String,
    #[command(flatten)]
    daemon: Daemon,
}

impl Eval {
    pub fn run(self) -> Result<u8> {
        let reply: EvalReply = self.call.send(&self.daemon, "eval", json!({"code": self.code}))?;
        if self.call.json {
            text::json(&reply)?;
        } else {
            show_output(&reply.stdout, &reply.stderr);
            report::value(&reply, "");
        }
        Ok(report::eval_ending(&reply, ""))
    }
}

fn show_output(stdout: &str, stderr: &str) {
    report::write(Stream::Stdout, stdout.as_bytes(), "");
    report::write(Stream::Stderr, stderr.as_bytes(), "");
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct Kill {
    /// The sandboxes
    #[arg(group = "which")]
    ids: Vec<String>,
    /// Every sandbox
    #[arg(long, group = "which")]
    all: bool,
    /// Every sandbox forked from this snapshot
    #[arg(long, group = "which")]
    tag: Option<String>,
    /// Every sandbox with this label; may be repeated
    #[arg(short, long, group = "which", value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    #[command(flatten)]
    daemon: Daemon,
}

impl Kill {
    pub fn run(mut self) -> Result<u8> {
        if self.ids.is_empty() {
            let mut sandboxes: Vec<Sandbox> = self.daemon.call_with_query(
                Method::GET,
                &["sandboxes"],
                &by_labels(&self.label),
                None,
            )?;
            sandboxes
                .retain(|sandbox| self.tag.as_ref().is_none_or(|tag| *tag == sandbox.snapshot_tag));
            self.ids = sandboxes.into_iter().map(|sandbox| sandbox.id).collect();
        }
        let delete = |id: &String| self.daemon.call(Method::DELETE, &["sandboxes", id], None);
        Ok(self.ids.iter().map(|id| deletion_status(id, delete(id))).max().unwrap_or(0))
    }
}

/// Names what was deleted, or says why not. One failure does not stop the other deletions.
pub fn deletion_status(name: &str, result: Result<()>) -> u8 {
    match &result {
        Ok(()) => text::line(name),
        Err(error) => text::note(super::advice::explain(error)),
    }
    result.is_err().into()
}
