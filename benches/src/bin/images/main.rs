//! Converting an OCI image, beside `umoci unpack` and `mke2fs -d`, and building from it twice.
//!
//! Ours starts from the layout with an empty cache, and checks every digest. Each step is a process
//! of its own, and starts with the layout in the page cache and no write pending.

mod layout;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use warmfork_rootfs::{Cache, ImageOptions, Source};

/// Lists what the host's Python needs to run.
const PYTHON_FILES: &str = r#"
import glob, os, re, subprocess, sys
library = os.path.dirname(os.__file__)
programs = [sys.executable, *glob.glob(library + "/lib-dynload/*.so")]
needed = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
print(sys.executable, library, *set(needed))
"#;

#[derive(ValueEnum, Clone, Copy, PartialEq)]
enum Part {
    /// Time and memory, beside umoci and mke2fs
    Convert,
    /// Memory for an image ten times as large
    Large,
    /// `warmfork build` from nothing, and then unchanged
    Rebuild,
}

#[derive(Parser)]
struct Args {
    #[arg(value_enum, default_values = ["convert", "large", "rebuild"])]
    parts: Vec<Part>,
    /// What the image's files add up to
    #[arg(long, default_value_t = 1000)]
    megabytes: u64,
    /// Where to work. `large` needs 15 times the image's size
    #[arg(long, default_value = "/var/tmp")]
    scratch: PathBuf,
    /// The binary for `rebuild`
    #[arg(long, env = "WARMFORK_BIN", default_value = "warmfork")]
    warmfork: PathBuf,
    /// Be the process that converts the layout in the current folder
    #[arg(long, hide = true)]
    child: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.child {
        return convert_as_child();
    }
    for part in &args.parts {
        let work = tempfile::Builder::new().prefix("warmfork-bench-").tempdir_in(&args.scratch)?;
        let megabytes = args.megabytes * if *part == Part::Large { 10 } else { 1 };
        eprintln!("bench: generating an image of {megabytes} MB");
        let made = layout::generate(&work.path().join("layout"), megabytes * 1_000_000)?;
        let packed = made.packed_bytes / 1_000_000;
        println!("\n{megabytes} MB in {} entries, {packed} MB as gzip layers:", made.entries);
        match part {
            Part::Convert => compare(work.path())?,
            Part::Large => drop(convert(work.path())?),
            Part::Rebuild => rebuild(work.path(), &args.warmfork)?,
        }
    }
    Ok(())
}

fn convert_as_child() -> Result<()> {
    let cache = Cache::at(env::current_dir()?.join("cache"));
    let image = cache.image(&Source::parse("oci:layout")?, &ImageOptions::default(), &|_| ())?;
    // What `wait` reports could be the peak of the parent, from before `exec`.
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1);
    print!("{} {}", peak.context("the kernel tells no peak of memory")?, image.path.display());
    Ok(())
}

fn convert(work: &Path) -> Result<f64> {
    let (said, seconds) = timed("ours", Command::new(env::current_exe()?).arg("--child"), work)?;
    let (peak_kib, image) = said.split_once(' ').context("the child gave no report")?;
    println!("  our peak memory: {:.0} MiB (goal: under 256)", peak_kib.parse::<f64>()? / 1024.0);
    run(tool("e2fsck -fn").arg(image), work)?;
    Ok(seconds)
}

fn compare(work: &Path) -> Result<()> {
    let ours = convert(work)?;
    let mut umoci = tool(&format!("umoci unpack --image layout:{}", layout::TAG));
    // SAFETY: geteuid takes no arguments and cannot fail.
    umoci.args((unsafe { libc::geteuid() } != 0).then_some("--rootless")).arg("bundle");
    let (_, unpack) = timed("umoci unpack", &mut umoci, work)?;
    let mut mke2fs = tool("mke2fs -q -t ext4 -O ^has_journal -d bundle/rootfs theirs.ext4 4G");
    let (_, copy) = timed("mke2fs -d", &mut mke2fs, work)?;
    println!("  ours over theirs: {:.3} (goal: at most 0.5)", ours / (unpack + copy));
    Ok(())
}

fn rebuild(work: &Path, warmfork: &Path) -> Result<()> {
    // The `forkserver` rung runs the image's own Python.
    let files = run(Command::new("/usr/bin/python3").args(["-c", PYTHON_FILES]), work)?;
    run(tool("tar --ignore-failed-read -chf python.tar").args(files.split_whitespace()), work)?;
    run(
        &mut tool(&format!("umoci raw add-layer --image layout:{} python.tar", layout::TAG)),
        work,
    )?;

    let mut build = Command::new(fs::canonicalize(warmfork).unwrap_or(warmfork.into()));
    let flags = "--min-isolation process --rung forkserver --tag bench --image oci:layout";
    build.arg("build").args(flags.split(' '));
    build.env("WARMFORK_CACHE_DIR", work.join("cache")).env("WARMFORK_DATA_DIR", work.join("data"));
    let (_, first) = timed("first build", &mut build, work)?;
    let (_, again) = timed("unchanged build", &mut build, work)?;
    println!("  unchanged over first: {:.2}% (goal: under 2%)", 100.0 * again / first);
    Ok(())
}

/// Debian leaves the `sbin` folders off a user's `PATH`.
fn tool(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap_or_default());
    let path = env::var("PATH").unwrap_or_default();
    command.args(words).env("PATH", format!("{path}:/usr/sbin:/sbin"));
    command
}

fn run(command: &mut Command, work: &Path) -> Result<String> {
    let output = command.current_dir(work).output();
    let output = output.with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let [said, log] = [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into());
    ensure!(output.status.success(), "{command:?} failed:\n{said}{log}");
    Ok(said)
}

/// Prints the time, and returns it with the command's output.
fn timed(name: &str, command: &mut Command, work: &Path) -> Result<(String, f64)> {
    run(&mut tool("sync -f ."), work)?;
    let (cpu_before, start) = (children_cpu_seconds()?, Instant::now());
    let said = run(command, work)?;
    let seconds = start.elapsed().as_secs_f64();
    println!("  {name}: {seconds:.3} s, {:.2} s of CPU", children_cpu_seconds()? - cpu_before);
    Ok((said, seconds))
}

/// `cutime` and `cstime`, which are in hundredths of a second.
fn children_cpu_seconds() -> Result<f64> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let after_name = stat.rsplit(") ").next().unwrap_or_default();
    after_name.split(' ').skip(13).take(2).map(|ticks| Ok(ticks.parse::<f64>()? / 100.0)).sum()
}
