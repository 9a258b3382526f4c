//! `warmfork bench`, for any build of warmfork and on any clock.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use warmfork_bench::Options;

#[derive(Parser)]
#[command(about, args_override_self = true)]
struct Args {
    #[command(flatten)]
    options: Options,
    /// The binary to measure
    #[arg(long, env = "WARMFORK_BIN", default_value = "warmfork")]
    warmfork: PathBuf,
    /// The clock that the figures are on, for the report
    #[arg(long, default_value = "real clock")]
    clock: String,
}

fn main() -> Result<ExitCode> {
    let Args { options, warmfork, clock } = Args::parse();
    Ok(u8::from(!options.measure(&warmfork, &clock)?).into())
}
