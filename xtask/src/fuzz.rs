//! Runs the targets of `fuzz/` under libFuzzer, on the stable toolchain.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cargo::{self, Programs};
use crate::process::Run;
use crate::{machine, say};

const PROGRAM: &str = "warmfork-fuzz";
const COVERAGE_FLAGS: [&str; 5] = [
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];
/// An input that takes longer is a finding.
const INPUT_SECONDS: u32 = 30;

#[derive(clap::Args)]
pub struct Args {
    /// The target to run; by default each in turn
    target: Option<String>,
    /// How long each target runs
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Run the target once on this input, such as a finding
    #[arg(long, value_name = "FILE", requires = "target", conflicts_with = "seconds")]
    replay: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<u8> {
    let folder = cargo::target_dir().join("fuzz");
    let program = build(&folder)?;
    let corpora = folder.join("corpus");
    let listing = Command::new(&program).env("WARMFORK_FUZZ_SEEDS", &corpora).read()?;
    let mut targets: Vec<_> = listing.lines().collect();
    if let Some(chosen) = &args.target {
        ensure!(targets.contains(&&**chosen), "{chosen} is not among {}", targets.join(", "));
        targets = vec![chosen];
    }
    let findings = folder.join("findings");
    fs::create_dir_all(&findings)?;

    let mut failed = Vec::new();
    for target in targets {
        say!("== {target}");
        let mut fuzzer = Command::new(&program);
        fuzzer.env("WARMFORK_FUZZ_TARGET", target).die_with_us();
        fuzzer.arg(format!("-artifact_prefix={}/{target}-", findings.display()));
        fuzzer.arg(format!("-max_total_time={}", args.seconds));
        fuzzer.args([&format!("-timeout={INPUT_SECONDS}"), "-print_funcs=0"]);
        // Sooner than by default, as a script needs many steps to go deep.
        fuzzer.arg("-len_control=20");
        if fuzzer.arg(args.replay.clone().unwrap_or(corpora.join(target))).exit_code()? != 0 {
            failed.push(target);
        }
    }
    match failed.is_empty() {
        true => say!("no finding"),
        false => say!("FAILED: {}. Inputs are in {}", failed.join(", "), findings.display()),
    }
    Ok(u8::from(!failed.is_empty()))
}

/// In a folder of its own, as these flags would have every crate of the ordinary build rebuilt.
fn build(folder: &Path) -> Result<PathBuf> {
    machine::ensure_programs(&[("c++", "g++")])?;
    let mut cargo = cargo::command();
    cargo.args(["build", "--package", PROGRAM, "--features", "libfuzzer"]);
    // Naming a target keeps the flags from build scripts, which have no libFuzzer to link.
    cargo.args(["--target", "x86_64-unknown-linux-gnu", "--target-dir"]).arg(folder);
    Programs::built_by(cargo.env("RUSTFLAGS", COVERAGE_FLAGS.join(" ")))?.path(PROGRAM)
}
