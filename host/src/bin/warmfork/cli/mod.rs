//! The command line: its flags, and which command does what.

pub mod advice;
mod bench;
mod branch;
mod build;
pub mod client;
mod cluster;
mod copy;
mod doctor;
mod front;
mod host_setup;
mod lineage;
mod listings;
mod manual;
mod mcp;
mod nodes;
mod operator;
mod packs;
mod remote;
mod report;
mod run;
mod selftest;
mod serve;
mod shell;
pub mod signals;
mod unix_socket;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Parser, Subcommand};
use warmfork::{Config, Engine, Isolation};

use crate::progress::Progress;

/// When a command that passes on the code's exit status fails itself.
const EXIT_NOT_RUN: u8 = 125;

#[derive(Parser)]
#[command(name = "warmfork", version, about)]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Options for every command")]
struct Settings {
    /// Where snapshots are kept [default: ~/.local/share/warmfork]
    #[arg(
        long,
        alias = "snapshot-root",
        global = true,
        env = "WARMFORK_DATA_DIR",
        value_name = "DIR"
    )]
    data_dir: Option<PathBuf>,
    /// The engine for new snapshots: auto, firecracker or builtin
    #[arg(long, global = true, env = "WARMFORK_ENGINE", default_value = "auto", value_parser = parse_engine)]
    engine: EngineChoice,
    /// The weakest isolation allowed: microvm, container or process [default: microvm where the
    /// CPU can virtualise]
    #[arg(long, global = true, env = "WARMFORK_MIN_ISOLATION", value_name = "CLASS")]
    min_isolation: Option<Isolation>,
    /// How the log on standard error is written
    #[arg(
        long,
        global = true,
        env = "WARMFORK_LOG_FORMAT",
        default_value = "text",
        value_name = "FORMAT"
    )]
    log_format: LogFormat,
    /// forkd's state file. Its folder is the data folder, unless one is named
    #[arg(long, global = true, env = "FORKD_STATE", hide = true)]
    state: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone)]
struct EngineChoice(Option<Engine>);

fn parse_engine(text: &str) -> Result<EngineChoice, String> {
    let engine = (text != "auto").then(|| text.parse()).transpose();
    engine.map(EngineChoice).map_err(|error| format!("{error}, or auto"))
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE")
}

#[derive(Subcommand)]
enum Command {
    /// Fork sandboxes, run code in each, print the results and clean up
    Run(run::Arguments),
    /// Make a warm snapshot from an image or a recipe
    Build(Box<build::Arguments>),
    /// Serve the REST API
    Serve(Box<serve::Arguments>),
    /// Serve the REST API over the fleets of several regions
    Front(front::Arguments),
    /// Serve MCP, over a daemon if one is named, and else with sandboxes of its own
    Mcp(mcp::Arguments),
    /// Say what works on this host, why the rest does not, and the fix
    Doctor(doctor::Arguments),
    /// Check that guests stay whole across forks on this host, and print a report to share
    Selftest(selftest::Arguments),
    /// Measure this host, beside any forkd server
    Bench(Box<bench::Arguments>),
    /// Say how a daemon's rungs stand
    Status(operator::Operation),
    /// Have a daemon ready a rung's parent
    Warm(operator::Warm),
    /// Have a daemon end the parents that are idle, too old or orphaned
    Reap(operator::Operation),
    /// List a fleet's workers
    Nodes(nodes::Nodes),
    /// Move a worker's microVMs to others, and give it no more sandboxes
    Drain(nodes::Drain),
    /// List a daemon's sandboxes
    Ls(listings::Ls),
    /// Run a command in a daemon's sandbox
    Exec(remote::Exec),
    /// Run Python in a daemon's sandbox
    Eval(remote::Eval),
    /// Open a terminal in a daemon's sandbox
    Shell(shell::Arguments),
    /// Copy a file or a folder into or out of a daemon's sandbox
    Cp(copy::Arguments),
    /// Take a snapshot of a daemon's sandbox, which runs on
    Branch(branch::Branch),
    /// Give a daemon's sandbox a snapshot's memory and disk, under the same id
    Rollback(branch::Rollback),
    /// Store a daemon's sandbox, and free its memory
    Pause(branch::Target),
    /// Let a paused sandbox go on
    Resume(branch::Target),
    /// Delete sandboxes of a daemon
    Kill(remote::Kill),
    /// List snapshots
    Snapshots(listings::ListSnapshots),
    /// Show which snapshot came from which, and how much each changed
    Tree(lineage::Tree),
    /// Describe a snapshot, its chain and its files, as JSON
    Info(lineage::Info),
    /// Copy a snapshot, with all its layers in one
    Compact(lineage::Compact),
    /// Delete snapshots
    Rmi(lineage::Rmi),
    /// Write a snapshot as one file
    Pack(packs::Pack),
    /// Take in a snapshot from a file
    Unpack(packs::Unpack),
    /// Send a snapshot to an OCI registry
    Push(packs::Push),
    /// Take in a snapshot from an OCI registry
    Pull(packs::Pull),
    /// Remove cached steps, layers and images. No snapshot is harmed
    Prune,
    /// Install something that warmfork can use, or ready the host for it
    #[command(subcommand)]
    Setup(doctor::Setup),
    /// Print the script that completes these commands in a shell
    Completions(manual::Completions),
    /// Print the manual page, for `man -l -`
    Man,
}

impl Command {
    /// What to call it if it is slow. The rest are quick, serve, or show what the user's code prints.
    fn work(&self) -> Option<&'static str> {
        Some(match self {
            Self::Build(_) => "building",
            Self::Doctor(_) | Self::Selftest(_) | Self::Status(_) => "checking",
            Self::Warm(_) => "warming",
            Self::Drain(_) => "draining",
            Self::Cp(_) | Self::Compact(_) | Self::Pack(_) | Self::Unpack(_) => "copying",
            Self::Branch(_) | Self::Pause(_) => "storing",
            Self::Rollback(_) | Self::Resume(_) => "restoring",
            Self::Kill(_) | Self::Rmi(_) | Self::Prune | Self::Reap(_) => "deleting",
            Self::Push(_) => "uploading",
            Self::Pull(_) | Self::Setup(doctor::Setup::Firecracker { .. }) => "downloading",
            _ => return None,
        })
    }
}

impl Arguments {
    pub fn log_format(&self) -> LogFormat {
        self.settings.log_format
    }

    pub fn failure_status(&self) -> u8 {
        match self.command {
            Command::Run(_) | Command::Exec(_) | Command::Eval(_) | Command::Shell(_) => {
                EXIT_NOT_RUN
            }
            _ => 1,
        }
    }

    /// Returns the exit status.
    pub async fn run(self) -> Result<u8> {
        let (config, _progress) =
            (|| self.settings.config(), self.command.work().map(Progress::of));
        match self.command {
            Command::Run(command) => command.run(config()?).await,
            Command::Build(command) => command.run(config()?).await,
            Command::Serve(command) => command.run(config()?).await,
            Command::Front(command) => command.run(config()?).await,
            Command::Mcp(command) => command.run(config()?).await,
            Command::Shell(command) => command.run().await,
            Command::Cp(command) => command.run(),
            Command::Doctor(command) => command.run(config()?).await,
            Command::Selftest(command) => command.run(config()?).await,
            Command::Bench(command) => command.run(config()?).await,
            Command::Completions(command) => command.run(),
            Command::Man => manual::man(),
            Command::Status(command) => command.status(),
            Command::Warm(command) => command.run(),
            Command::Reap(command) => command.reap(),
            Command::Nodes(command) => command.run(),
            Command::Drain(command) => command.run(),
            Command::Ls(command) => command.run(),
            Command::Exec(command) => command.run(),
            Command::Eval(command) => command.run(),
            Command::Branch(command) => command.run(),
            Command::Rollback(command) => command.run(),
            Command::Pause(target) => target.change("pause", None),
            Command::Resume(target) => target.change("resume", None),
            Command::Kill(command) => command.run(),
            Command::Snapshots(command) => command.run(config()?).await,
            Command::Tree(command) => command.run(config()?).await,
            Command::Info(command) => command.run(config()?).await,
            Command::Compact(command) => command.run(config()?).await,
            Command::Rmi(command) => command.run(config()?).await,
            Command::Pack(command) => command.run(config()?).await,
            Command::Unpack(command) => command.run(config()?).await,
            Command::Push(command) => command.run(config()?).await,
            Command::Pull(command) => command.run(config()?).await,
            Command::Prune => packs::prune(config()?).await,
            Command::Setup(command) => command.run(config()?).await,
        }
    }
}

impl Settings {
    fn config(&self) -> Result<Config> {
        let beside_state =
            self.state.as_deref().and_then(Path::parent).map(|folder| Path::new(".").join(folder));
        let mut config =
            self.data_dir.clone().or(beside_state).map_or_else(Config::from_env, Config::new)?;
        (config.engine, config.min_isolation) = (self.engine.0, self.min_isolation);
        Ok(config)
    }
}
