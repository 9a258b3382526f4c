//! `warmfork run`.

use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, stream};
use rustix::process::{Signal, getpid, kill_process};
use serde_json::json;
use warmfork::{
    Config, Controller, Env, Error, Eval, Exec, Execution, Fork, Isolation, Limits, Rung, Stream,
};

use super::signals::with_controller;
use super::{EXIT_NOT_RUN, report};
use crate::progress::Progress;
use crate::rest::wire::{ErrorBody, EvalReply, ExecReply};
use crate::text;

/// The longest that a snippet may run.
const MAX_SNIPPET_TIME: Duration = Duration::from_secs(3000);
/// How many snippets run at a time.
const SNIPPETS_AT_ONCE: usize = 64;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct Arguments {
    /// The snapshot to fork [default: Python with numpy, built on first use]
    #[arg(long, env = "WARMFORK_TAG")]
    tag: Option<String>,
    /// monty, wasm, forkserver, container or microvm [default: the cheapest that can]
    #[arg(long, conflicts_with = "tag")]
    rung: Option<Rung>,
    /// How many sandboxes to fork, from 1 to 1,000. Their results are printed in order
    #[arg(short, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    n: u16,
    /// Python code. The value of a last expression is printed, unless it is None
    #[arg(short, group = "what", value_name = "CODE", allow_hyphen_values = true)]
    code: Option<String>,
    /// A Python file, or - for standard input
    #[arg(group = "what")]
    file: Option<PathBuf>,
    /// A program in the sandbox, and its arguments
    #[arg(group = "what", last = true)]
    argv: Vec<String>,
    /// Stop the code after this long [default: never, or 3,000 for -c without a microVM]
    #[arg(long, alias = "timeout-secs", value_name = "SECONDS")]
    timeout: Option<u64>,
    /// The most memory that each sandbox may take from the host
    #[arg(long, value_name = "MIB")]
    memory_limit_mib: Option<u64>,
    /// The most output to keep of each stream of each sandbox
    #[arg(long, value_name = "BYTES", default_value_t = 16 << 20)]
    max_output_bytes: usize,
    /// Leave Python's and numpy's global generators as the snapshot had them
    #[arg(long)]
    keep_seeds: bool,
    /// A variable to set in each sandbox; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = super::variable)]
    env: Vec<(String, String)>,
    /// Print an array with each sandbox's result
    #[arg(long)]
    json: bool,
}

#[derive(Clone)]
enum Job {
    Exec(Exec),
    Eval(Eval),
}

impl Arguments {
    pub async fn run(self, config: Config) -> Result<u8> {
        let job = self.job()?;
        with_controller(config, async |controller| {
            // Only a snapshot has files, programs, variables and seeds to keep.
            let is_routed = self.tag.is_none()
                && !self.keep_seeds
                && self.env.is_empty()
                && self.rung.is_none()
                && controller.floor() < Isolation::MicroVm;
            let has_no_snapshots = matches!(self.rung, Some(Rung::Monty | Rung::Wasm));
            match (&self.code, self.rung) {
                (_, Some(rung)) if has_no_snapshots && !self.env.is_empty() => {
                    bail!("the {rung} rung has no environment variables")
                }
                (Some(code), _) if is_routed || has_no_snapshots => {
                    self.run_snippets(controller, code, &job).await
                }
                (None, Some(rung)) if has_no_snapshots => {
                    bail!("the {rung} rung runs only code given with -c")
                }
                _ => self.run_in_sandboxes(controller, &job).await,
            }
        })
        .await
    }

    async fn run_snippets(&self, controller: &Controller, code: &str, job: &Job) -> Result<u8> {
        let router = self.rung.into_iter().fold(controller.router(), warmfork::Router::pin);
        let timeout = self.timeout.map_or(MAX_SNIPPET_TIME, Duration::from_secs);
        let mut env = Env::default().timeout(timeout).on_output(self.shower());
        (env.memory_mib, env.output_bytes, env.wants_value) =
            (self.memory_limit_mib, self.max_output_bytes, true);
        let _progress = Progress::on_a_terminal("running");
        let run = async |_| (None, router.run(code, &env).await.map(|result| result.execution));
        self.report(stream::iter(0..self.n).map(&run).buffered(SNIPPETS_AT_ONCE), job).await
    }

    async fn run_in_sandboxes(&self, controller: &Controller, job: &Job) -> Result<u8> {
        let progress = self.tag.is_none().then(|| Progress::of("warming the default snapshot"));
        let tag = match (&self.tag, self.rung) {
            (Some(tag), _) => tag.clone(),
            (None, Some(rung)) => {
                controller.default_snapshot_on(rung, |step| text::note(step)).await?
            }
            (None, None) => controller.default_snapshot(|step| text::note(step)).await?,
        };
        drop(progress);
        let progress = Progress::on_a_terminal("forking");
        let fork = Fork::new(tag).count(self.n.into()).keep_seeds(self.keep_seeds);
        let fork = self.memory_limit_mib.into_iter().fold(fork, Fork::memory_limit_mib);
        let fork = self.env.iter().fold(fork, |fork, (name, value)| fork.env(name, value));
        let sandboxes = controller.fork(fork).await?;
        drop(progress);
        let runs = stream::iter(&sandboxes).map(async |sandbox| {
            let result = match job.clone() {
                Job::Exec(exec) => sandbox.exec(exec).await,
                Job::Eval(eval) => sandbox.eval(eval).await,
            };
            (Some(sandbox.id()), result)
        });
        self.report(runs.buffered(sandboxes.len()), job).await
    }

    /// One sandbox's output is shown as it comes. That of several would interleave.
    fn streams(&self) -> bool {
        self.n == 1 && !self.json
    }

    fn shower(&self) -> impl Fn(Stream, &[u8]) + Send + Sync + use<> {
        let streams = self.streams();
        move |stream: Stream, bytes: &[u8]| {
            if streams && !report::write(stream, bytes, "") {
                // As in `warmfork run -- yes | head`, which would otherwise never end.
                let _ = kill_process(getpid(), Signal::TERM);
            }
        }
    }

    fn job(&self) -> Result<Job> {
        let timeout = self.timeout.map_or(Duration::MAX, Duration::from_secs);
        let limits = Limits::default().timeout(timeout).output_bytes(self.max_output_bytes);
        let show = self.shower();
        let eval = match (&self.code, &self.file) {
            (Some(code), _) => Eval::cell(code),
            (None, Some(path)) if path.as_os_str() == "-" => {
                let mut bytes = Vec::new();
                io::stdin().read_to_end(&mut bytes).context("cannot read standard input")?;
                Eval::script(
                    "<stdin>",
                    text::decode(bytes).context("standard input is not UTF-8 text")?,
                )
            }
            (None, Some(path)) => {
                Eval::script(path.to_string_lossy(), text::read_file(path, "the script")?)
            }
            (None, None) => {
                return Ok(Job::Exec(Exec::new(&self.argv).limits(limits).on_output(show)));
            }
        };
        Ok(Job::Eval(eval.last().limits(limits).on_output(show)))
    }

    /// Returns the status of the first sandbox that failed.
    async fn report(
        &self,
        results: impl futures_util::Stream<Item = (Option<&str>, Result<Execution, Error>)>,
        job: &Job,
    ) -> Result<u8> {
        let (mut results, mut first_failure, mut replies) =
            (std::pin::pin!(results.enumerate()), 0, Vec::new());
        while let Some((index, (id, result))) = results.next().await {
            let label = if self.n > 1 { format!("[{index}] ") } else { String::new() };
            let (status, mut reply) = match result {
                Ok(execution) => self.show(job, execution, &label),
                Err(error) => {
                    text::note(format_args!("{label}{error}"));
                    (EXIT_NOT_RUN, json!(ErrorBody::from(&error)))
                }
            };
            if self.json {
                id.inspect(|id| reply["id"] = (*id).into());
                replies.push(reply);
            }
            first_failure = if first_failure == 0 { status } else { first_failure };
        }
        if self.json {
            text::json(&replies)?;
        }
        Ok(first_failure)
    }

    fn show(&self, job: &Job, execution: Execution, label: &str) -> (u8, serde_json::Value) {
        // Scripts get exactly what the code printed. People are told whose line it is.
        let stdout_label = if io::stdout().is_terminal() { label } else { "" };
        if !self.streams() && !self.json {
            report::write(Stream::Stdout, &execution.stdout, stdout_label);
            report::write(Stream::Stderr, &execution.stderr, label);
        }
        match job {
            Job::Exec(_) => {
                let reply = ExecReply::from(execution);
                (
                    report::exec_ending(&reply, label),
                    if self.json { json!(reply) } else { json!(null) },
                )
            }
            Job::Eval(_) => {
                let reply = EvalReply::from(execution);
                if !self.json {
                    report::value(&reply, stdout_label);
                }
                (
                    report::eval_ending(&reply, label),
                    if self.json { json!(reply) } else { json!(null) },
                )
            }
        }
    }
}
