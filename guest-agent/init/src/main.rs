//! The guest agent: PID 1 of every sandbox, in a VM or in namespaces of the host's kernel.
//!
//! It is one thread around one `poll`, so that a fork wakes little and dirties few pages.

mod agent;
mod background;
mod boot;
mod commands;
mod edits;
mod environment;
mod evaluator;
mod feed;
mod files;
mod free_pages;
mod host;
mod identity;
mod interpreter;
mod lane;
mod launch;
mod modules;
mod network;
mod output;
mod parent;
mod pipes;
mod probe;
mod process;
mod quiet;
mod runner;
mod service;
mod user;
mod volumes;
mod workload;

use std::convert::Infallible;

use rustix::system::{RebootCommand, reboot};
use warmfork_protocol::parent::LAUNCH_ARGUMENT;

fn main() {
    // A kernel passes on what it does not know of its command line, so the name decides.
    let mut arguments = std::env::args();
    let name = arguments.next().unwrap_or_default();
    let is_guest = name == "/init" && std::process::id() == 1;
    let Err(error) = match arguments.next().as_deref() {
        _ if is_guest => run_guest(),
        _ if modules::is_modprobe(&name) => modules::modprobe(&name),
        Some(LAUNCH_ARGUMENT) => parent::launch(),
        Some(parent::SERVE_ARGUMENT) => parent::serve(),
        _ => Err(anyhow::anyhow!("only warmfork starts this program")),
    };
    // The host shows the end of the console when a guest stops.
    eprintln!("warmfork-agent: {error:#}");
    if is_guest {
        let _ = reboot(RebootCommand::Restart);
    }
    std::process::exit(2);
}

fn run_guest() -> anyhow::Result<Infallible> {
    boot::prepare_guest()?;
    agent::Agent::in_guest()?.run()
}
