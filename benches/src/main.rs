use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use warmfork_bench::Options;

#[derive(Parser)]
#[command(about)]
struct Args {
    #[command(flatten)]
    options: Options,
    /// The binary to measure
    #[arg(long, env = "WARMFORK_BIN", default_value = "warmfork")]
    warmfork: PathBuf,
    /// The clock that the figures are on, for the report
    #[arg(long, default_value = "real clock")]
    clock: String,
    /// Also write the report to this file, as JSON
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    if args.options.upload {
        println!("{}", warmfork_bench::upload::run(&args.warmfork, &args.options.data_parent)?);
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(kinds) = &args.options.crowd {
        print!("{}", warmfork_bench::crowd::run(kinds, &args.warmfork, &args.options.data_parent)?);
        return Ok(ExitCode::SUCCESS);
    }
    let (table, json, is_sound) = match &args.options.rungs {
        Some(rungs) => {
            let (table, json) = warmfork_bench::ladder::run(&args.options, rungs, &args.warmfork)?;
            (table, json, true)
        }
        None => {
            let report = warmfork_bench::run(&args.options, &args.warmfork)?;
            (report.table(&args.clock), report.json(&args.clock), report.problems.is_empty())
        }
    };
    let json = format!("{json:#}\n");
    print!("{}", if args.options.json { &json } else { &table });
    if let Some(file) = &args.save {
        fs::write(file, json).with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
