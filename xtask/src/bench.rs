//! Builds the benchmarks, and runs them on this host's KVM or in the lab.

use std::ffi::OsString;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use warmfork_bench::ladder::Rung;

use crate::cargo::{self, Programs};
use crate::lab::{Hardware, Lab};
use crate::process::Run;
use crate::{machine, say};

/// Room for three targets' images and snapshots on tmpfs.
const LAB_MEMORY_MIB: u32 = 8192;
const REPORT: &str = "bench.json";

/// The flags of [`Args`] that `warmfork-bench` does not take.
const OWN_FLAGS: [&str; 2] = ["--real-clock", "--no-build"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: warmfork_bench::Options,
    /// In the lab, use the real clock, which mostly measures the emulator
    #[arg(long)]
    real_clock: bool,
    /// Use the release warmfork as it was last built
    #[arg(long)]
    no_build: bool,
    /// Measure the conversion of images instead, with no lab [default: all parts]
    #[arg(long, value_name = "PARTS", value_parser = ["convert", "large", "rebuild"], value_delimiter = ',', num_args = 0..=1, default_missing_value = "convert,large,rebuild", conflicts_with_all = ["rungs", "upload", "crowd", "engines", "measures", "peer_url", "large"])]
    images: Option<Vec<String>>,
}

pub fn main(args: Args) -> Result<u8> {
    let only_converts =
        args.images.as_ref().is_some_and(|parts| parts.iter().all(|part| part != "rebuild"));
    let warmfork = match (args.options.peer_only || only_converts, args.no_build) {
        (true, _) => None,
        (_, true) => Some(cargo::last_built_warmfork().context("no release warmfork is built")?),
        (_, false) => Some(cargo::build_warmfork()?),
    };
    let programs = Programs::build(&["--package", "warmfork-bench"])?;
    if let Some(parts) = &args.images {
        machine::ensure_programs(&[("umoci", "umoci"), ("mke2fs", "e2fsprogs")])?;
        let mut images = Command::new(programs.path("images")?);
        images.envs(warmfork.map(|path| ("WARMFORK_BIN", path)));
        return images.args(parts).exit_code();
    }
    let bench = programs.path("warmfork-bench")?;
    let options = env::args_os().skip(2).filter(|word| !OWN_FLAGS.iter().any(|flag| word == flag));
    let results = cargo::target_dir().join("bench");
    fs::create_dir_all(&results)?;
    let report = results.join(REPORT);
    // An older report must not pass for this run's.
    let _ = fs::remove_file(&report);

    let rungs = args.options.rungs.as_deref();
    if rungs.is_some_and(|rungs| rungs != [Rung::Microvm]) {
        machine::ensure_programs(&[("crun", "crun")])?;
        if Command::new("/usr/bin/python3").args(["-c", "import pandas"]).read().is_err() {
            machine::install(&["python3-pandas"])?;
        }
    }
    let code = if !args.options.needs_kvm() || machine::has_hardware_virtualisation()? {
        machine::ensure_image_tools()?;
        let mut command = Command::new(bench);
        command.envs(warmfork.map(|path| ("WARMFORK_BIN", path)));
        command.arg("--save").arg(&report).args(options).exit_code()?
    } else {
        let virtual_clock = !args.real_clock;
        let clock = if virtual_clock { "lab's virtual clock" } else { "lab's real clock" };
        say!("this CPU shows neither vmx nor svm, so the figures are taken on the {clock}");
        let mut lab =
            Lab::new(Hardware { virtual_clock, memory: LAB_MEMORY_MIB, ..Hardware::default() })?;
        lab.results = results;
        if let Some(warmfork) = warmfork {
            let copy = lab.copy(&warmfork)?;
            lab.env("WARMFORK_BIN", copy);
        }
        let mut command = vec![OsString::from(lab.copy(&bench)?)];
        command.extend(
            ["--clock", clock, "--save", &format!("/results/{REPORT}")].map(OsString::from),
        );
        command.extend(options);
        lab.run(&command)?
    };
    if report.exists() {
        say!("the report is also in {}", report.display());
    }
    Ok(code)
}
