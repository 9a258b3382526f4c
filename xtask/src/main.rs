//! The project's own commands. Each does all its own set-up; `docs/testing.md` is the manual.

mod bench;
mod cargo;
mod debian;
mod demo;
mod dist;
mod fuzz;
mod lab;
mod machine;
mod process;
mod soak;
mod test;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask", about)]
enum Task {
    /// Run a command on an emulated KVM host that sees this machine's files
    Lab(lab::Args),
    /// Run the lints, the tests that need no guest, and the real-guest suite
    Test(test::Args),
    /// Warm Python with numpy, fork it into eight microVMs, and print each one's answer
    Demo(demo::Args),
    /// Measure warmfork on each engine, beside any forkd server
    Bench(bench::Args),
    /// Fuzz the parsers of what guests and packs hold, guided by coverage
    Fuzz(fuzz::Args),
    /// Put daemons under mixed load, and kill them and their sandboxes
    Soak(soak::Args),
    /// Make a tarball, a Debian package, a wheel and an npm package
    Dist(dist::Args),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Lab(args) => lab::main(args),
        Task::Test(args) => test::main(args),
        Task::Demo(args) => demo::main(args),
        Task::Bench(args) => bench::main(args),
        Task::Fuzz(args) => fuzz::main(args),
        Task::Soak(args) => soak::main(args),
        Task::Dist(args) => dist::main(args),
    };
    outcome.map(ExitCode::from).unwrap_or_else(|error| {
        say!("error: {error:#}");
        // As with env(1) and timeout(1), this tells our failure from the command's own.
        ExitCode::from(125)
    })
}

/// Reports progress on stderr, so that stdout stays the command's own.
macro_rules! say {
    ($($words:tt)*) => { eprintln!("xtask: {}", format_args!($($words)*)) };
}
use say;
