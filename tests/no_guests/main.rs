//! What the binary does before any guest starts. These run on a host without KVM.

mod access;
mod cli;
mod connections;
mod first_steps;
mod front_door;
mod requests;
mod stored;

use std::process::Command;

use tempfile::TempDir;
use warmfork_tests::{Daemon, scratch};

/// A daemon with a data folder of its own, and a floor that lets it start anywhere.
fn daemon(configure: impl FnOnce(&mut Command, &std::path::Path)) -> (Daemon, TempDir) {
    let folder = scratch();
    let mut command = Daemon::command(&folder.path().join("data"));
    configure(command.args(["--min-isolation", "process"]), folder.path());
    (Daemon::start(&mut command), folder)
}
