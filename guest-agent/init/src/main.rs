//! The guest agent: PID 1 of every sandbox, started from the initramfs.
//!
//! It is one thread around one `poll`, so that a fork wakes little and dirties few pages.

mod agent;
mod boot;
mod cgroup;
mod commands;
mod host;
mod identity;
mod interpreter;
mod lane;
mod output;
mod process;
mod quiet;
mod runner;

use std::convert::Infallible;

use rustix::system::{RebootCommand, reboot};

fn main() {
    if std::process::id() != 1 {
        eprintln!("warmfork-agent runs only as PID 1 of a guest");
        std::process::exit(2);
    }
    let Err(error) = run();
    // The host shows the end of the console when a guest stops.
    eprintln!("warmfork-agent: {error:#}");
    let _ = reboot(RebootCommand::Restart);
}

fn run() -> anyhow::Result<Infallible> {
    boot::prepare_guest()?;
    agent::Agent::new()?.run()
}
