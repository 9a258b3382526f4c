//! Every check of the project: lints, the tests that need no guest, and the real-guest suite.

mod images;
mod installs;
mod lint;
mod suites;
pub mod tools;

use std::panic::resume_unwind;
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::lab::{Hardware, KernelSeries};
use crate::{machine, say};
use suites::Subject;

/// Room for a 4 GiB guest, and for its diff.
const FULL_LAB_MIB: u32 = 12288;
const SECOND_CPU_MODEL: &str = "EPYC-Rome";
/// The tests that depend most on the host's CPU and kernel.
const CPU_TESTS: &str = "cpu::";

#[derive(clap::Args)]
pub struct Args {
    /// Full-size tests of the release binary, and the `cpu::` tests again on a second CPU model and on Linux 6.1
    #[arg(long)]
    full: bool,
    /// Leave out the real-guest suite
    #[arg(long)]
    quick: bool,
    /// Run only the real-guest suite
    #[arg(long, conflicts_with_all = ["quick", "lint"])]
    guests: bool,
    /// Alone: the lints and nothing else. With FILTER: the lints as well
    #[arg(long)]
    lint: bool,
    /// Only make the images that tests build from, and print the value of WARMFORK_TEST_IMAGES
    #[arg(long, exclusive = true)]
    images: bool,
    /// Run only the tests whose names contain this, or any of a list with commas, and no lints
    filter: Option<String>,
}

impl Args {
    pub fn at_full_size(filter: &str, quick: bool) -> Self {
        Self {
            full: true,
            quick,
            guests: false,
            lint: false,
            images: false,
            filter: Some(filter.into()),
        }
    }
}

pub fn main(args: Args) -> Result<u8> {
    if args.images {
        println!("{}", images::layout()?.display());
        return Ok(0);
    }
    let mut steps = Steps::default();
    let lints_only = args.lint && !args.full && !args.quick && args.filter.is_none();
    let subject =
        if lints_only { None } else { steps.run("set-up", || Subject::prepare(args.full)) };
    let without_guests = subject.as_ref().filter(|_| !args.guests);
    // The lab has one CPU, so the others compile meanwhile. They run no tests, which would starve it.
    thread::scope(|scope| {
        let compiling = scope.spawn(|| lint_and_compile(&args, without_guests));
        let guests = subject.as_ref().filter(|_| !args.quick);
        let tested = guests.map_or(Ok(()), |subject| test_guests(&args, subject, &mut steps));
        steps.done.extend(joined(compiling).done);
        tested
    })?;
    if let Some(subject) = without_guests {
        if !subject.has_s3_server() {
            steps.warn(
                "THERE IS NO S3 SERVER, SO FLEETS ARE TESTED ON A FOLDER, AND THE `on_s3` TESTS ARE \
                 LEFT OUT. Put `minio` or `micromamba` on PATH.",
            );
        }
        steps.run("tests without guests", || subject.test_without_guests(args.filter.as_deref()));
    }
    Ok(steps.summarise())
}

/// Leaves the calling thread, and so all that it starts, at the lowest priority.
fn lint_and_compile(args: &Args, subject: Option<&Subject>) -> Steps {
    // SAFETY: nice takes an integer only.
    unsafe { libc::nice(19) };
    let mut steps = Steps::default();
    if args.lint || args.filter.is_none() && !args.guests {
        lint::run(&mut steps);
    }
    if let Some(subject) = subject {
        steps.run("building the tests without guests", suites::build_tests_without_guests);
        if args.filter.as_ref().is_none_or(|list| list.split(',').any(|it| it == "installs")) {
            steps.run("installs", || installs::check(&subject.warmfork));
        }
    }
    steps
}

fn joined<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

fn test_guests(args: &Args, subject: &Subject, steps: &mut Steps) -> Result<()> {
    let filter = args.filter.as_deref();
    // The tests that use this client give the verdict; the others need not wait on a registry.
    if let Err(error) = tools::install_node_client() {
        say!("{error:#}");
        steps.warn("FORKD'S NPM CLIENT COULD NOT BE INSTALLED, SO IT CANNOT BE TESTED.");
    }
    if machine::firecracker()?.is_none() {
        steps.warn(
            "FIRECRACKER IS ABSENT, SO ONLY THE BUILT-IN ENGINE IS TESTED. Put `firecracker` on \
             PATH, or name it in WARMFORK_FIRECRACKER.",
        );
    }
    if machine::has_hardware_virtualisation()? {
        steps.run("guests, on this host's KVM", || subject.test_guests_here(filter));
    } else {
        let memory = if args.full { FULL_LAB_MIB } else { Hardware::default().memory };
        let hardware = Hardware { memory, ..Hardware::default() };
        steps.run("guests, in the lab", || subject.test_guests_in_lab(hardware, filter));
    }
    if args.full && filter.is_none_or(|filter| filter.contains(CPU_TESTS)) {
        let second_cpu = Hardware { cpu: SECOND_CPU_MODEL.into(), ..Hardware::default() };
        let older_kernel = Hardware { kernel: KernelSeries::V6_1, ..Hardware::default() };
        for (name, hardware) in [(SECOND_CPU_MODEL, second_cpu), ("Linux 6.1", older_kernel)] {
            let name = format!("{CPU_TESTS} guests, in the lab on {name}");
            steps.run(&name, || subject.test_guests_in_lab(hardware, Some(CPU_TESTS)));
        }
    }
    Ok(())
}

/// Steps go on after a failure, so that one run shows all that is wrong.
#[derive(Default)]
struct Steps {
    done: Vec<Step>,
    warnings: Vec<&'static str>,
}

struct Step {
    name: String,
    took: Duration,
    passed: bool,
}

impl Steps {
    fn run<T>(&mut self, name: &str, step: impl FnOnce() -> Result<T>) -> Option<T> {
        say!("== {name}");
        let start = Instant::now();
        let outcome = step().inspect_err(|error| say!("{name}: {error:#}")).ok();
        self.done.push(Step {
            name: name.into(),
            took: start.elapsed(),
            passed: outcome.is_some(),
        });
        outcome
    }

    /// Says it now, and again at the end, where it will be read.
    fn warn(&mut self, warning: &'static str) {
        say!("WARNING: {warning}");
        self.warnings.push(warning);
    }

    fn summarise(&self) -> u8 {
        say!("== summary");
        for Step { name, took, passed } in &self.done {
            say!("{:<6} {:>5} s  {name}", if *passed { "ok" } else { "FAILED" }, took.as_secs());
        }
        for warning in &self.warnings {
            say!("WARNING: {warning}");
        }
        self.done.iter().any(|step| !step.passed).into()
    }
}
