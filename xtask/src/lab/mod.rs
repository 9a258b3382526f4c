//! The lab: real KVM guests on a machine that has none.
//!
//! QEMU's software emulation offers AMD SVM with nested paging, so a Debian kernel booted under it
//! has a working `/dev/kvm`. That emulated host sees this machine's files over 9p, beneath an
//! overlay that is thrown away, runs one command as root, and ends.
//!
//! ```text
//! kernel -> init.sh waits -> (saved once, resumed by each run) -> supervise.sh -> job -> COMMAND
//! ```

mod boot;
mod devices;
mod emulator;
mod guest_files;
mod job;
mod lock;
pub mod prepared;
mod qemu;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs};

use anyhow::{Context, Result};
use warmfork_rootfs::Cache;

use crate::{cargo, machine, say};
use guest_files::GuestFiles;

/// On tmpfs, and first on the lab's `PATH`.
const BIN_DIR: &str = "/lab/bin";

const PROGRAMS: [(&str, &str); 3] =
    [("depmod", "kmod"), ("mkfs.ext4", "e2fsprogs"), ("mkfs.xfs", "xfsprogs")];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    hardware: Hardware,
    /// Put this file or folder on tmpfs, in /lab/bin, which is on the lab's PATH
    #[arg(long, value_name = "PATH")]
    copy: Vec<PathBuf>,
    /// The folder that the lab sees as /results [default: target/lab/results]
    #[arg(long, value_name = "DIR")]
    results: Option<PathBuf>,
    /// Use the release warmfork as it was last built, or none
    #[arg(long)]
    no_build: bool,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args, Clone)]
pub struct Hardware {
    /// Make the lab's clock count instructions, one to a nanosecond, and skip idle time
    #[arg(long)]
    pub virtual_clock: bool,
    /// The lab's memory
    #[arg(long, value_name = "MIB", default_value_t = Self::default().memory)]
    pub memory: u32,
    /// QEMU's CPU model, such as EPYC-Rome; SVM and nested paging are added
    #[arg(long, value_name = "MODEL", default_value_t = Self::default().cpu)]
    pub cpu: String,
    /// The lab's own kernel
    #[arg(long, value_enum, default_value_t = Self::default().kernel)]
    pub kernel: KernelSeries,
}

impl Default for Hardware {
    fn default() -> Self {
        Self { virtual_clock: false, memory: 6144, cpu: "max".into(), kernel: KernelSeries::V6_12 }
    }
}

#[derive(clap::ValueEnum, Clone, Copy)]
pub enum KernelSeries {
    #[value(name = "6.12")]
    V6_12,
    #[value(name = "6.1")]
    V6_1,
}

pub fn main(args: Args) -> Result<u8> {
    let mut lab = Lab::new(args.hardware)?;
    let warmfork =
        if args.no_build { cargo::last_built_warmfork() } else { Some(cargo::build_warmfork()?) };
    for path in warmfork.iter().chain(&args.copy) {
        lab.copy(path)?;
    }
    if let Some(results) = args.results {
        lab.results = std::path::absolute(results)?;
    }
    lab.run(&args.command)
}

/// A lab that is set up, and not booted yet.
pub struct Lab {
    hardware: Hardware,
    emulator: PathBuf,
    kernel: boot::Kernel,
    guest_files: GuestFiles,
    job: job::Script,
    /// The folder here that the lab sees as `/results`.
    pub results: PathBuf,
}

impl Lab {
    /// Installs and downloads what the lab needs, and what `warmfork build` will need inside it.
    pub fn new(hardware: Hardware) -> Result<Self> {
        machine::ensure_programs(&PROGRAMS)?;
        machine::ensure_static_busybox()?;
        machine::ensure_image_tools()?;
        let cache = Cache::at(Cache::default_dir()?);
        let kernel = boot::Kernel::fetch(&cache, hardware.kernel)?;
        let guest_files = GuestFiles::fetch(&cache)?;
        let emulator = emulator::program()?;

        let mut job = job::Script::default();
        job.step(["mkdir", BIN_DIR]);
        job.step(["ln".into(), "-sf".into(), kernel.modules_dir(), "/lib/modules/".into()]);
        // The virtual clock jumps ahead while the lab waits for 9p or a disk.
        guest_files.mount(&mut job, hardware.virtual_clock);
        let results = cargo::target_dir().join("lab/results");
        let mut lab = Self { hardware, emulator, kernel, guest_files, job, results };

        lab.cd(&env::current_dir()?);
        lab.env("WARMFORK_TIME_SCALE", if lab.hardware.virtual_clock { "1" } else { "10" });
        for (name, value) in env::vars_os() {
            if let Some(name) = name.to_str().filter(|name| is_passed_in(name)) {
                lab.env(name, value);
            }
        }
        lab.env("WARMFORK_IN_LAB", "1");
        lab.env("WARMFORK_CACHE_DIR", cache.dir());
        if let Some(firecracker) = machine::firecracker()? {
            let copy = lab.copy_as(&firecracker, "firecracker".as_ref())?;
            lab.env("WARMFORK_FIRECRACKER", copy);
        }
        Ok(lab)
    }

    /// Makes another image of the cache quick to read in the lab.
    pub fn add_image(&mut self, image: &Path) {
        self.guest_files.mount_extra(image, &mut self.job);
    }

    pub fn cd(&mut self, folder: &Path) {
        self.job.step([Path::new("cd"), folder]);
    }

    pub fn env(&mut self, name: &str, value: impl AsRef<OsStr>) {
        let mut assignment = OsString::from(format!("{name}="));
        assignment.push(value);
        self.job.step(["export".into(), assignment]);
    }

    /// Puts a file or folder on the lab's tmpfs, and says where it will be.
    pub fn copy(&mut self, path: &Path) -> Result<PathBuf> {
        let name = path.file_name().with_context(|| format!("{} has no name", path.display()))?;
        self.copy_as(path, name)
    }

    fn copy_as(&mut self, path: &Path, name: &OsStr) -> Result<PathBuf> {
        let from =
            path.canonicalize().with_context(|| format!("cannot copy {}", path.display()))?;
        let to = Path::new(BIN_DIR).join(name);
        self.job.step(["cp".as_ref(), "-R".as_ref(), from.as_os_str(), to.as_os_str()]);
        if self.hardware.virtual_clock {
            machine::shared_libraries(&from).iter().for_each(|file| self.job.keep_in_memory(file));
        }
        Ok(to)
    }

    /// Waits for the machine's lock, starts the lab, and gives the command's exit status.
    pub fn run<W: AsRef<OsStr>>(mut self, command: &[W]) -> Result<u8> {
        let mut path = OsString::from(format!("{BIN_DIR}:"));
        path.push(env::var_os("PATH").unwrap_or("/usr/bin:/bin".into()));
        path.push(":/usr/sbin:/sbin");
        self.env("PATH", path);

        fs::create_dir_all(&self.results).with_context(|| self.results.display().to_string())?;
        let machine = qemu::Machine {
            hardware: &self.hardware,
            emulator: &self.emulator,
            kernel: &self.kernel.elf(),
            initramfs: &self.kernel.initramfs()?,
            image_disk: &self.guest_files.image_disk()?,
            disks: &devices::Disks::new()?,
            results: &self.results,
        };
        let limit = time_limit()?;
        let _lock = lock::acquire()?;
        let booted = machine.booted()?;

        let start = Instant::now();
        loop {
            let (mut job, now) = (self.job.clone(), SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
            job.step(["sh", "-c", &format!("date -s @{now} >/dev/null")]);
            // Through env(1), or busybox would run its own applet of the command's name.
            let words =
                [OsStr::new("/usr/bin/env")].into_iter().chain(command.iter().map(W::as_ref));
            let left = limit.map(|limit| limit.saturating_sub(start.elapsed()));
            match machine.resume(&booted, &job.exec(words), left)? {
                Some(status) => return Ok(status),
                None => say!("the lab's power was cut, and its command starts again"),
            }
        }
    }
}

/// Unlike timeout(1), this leaves out the build and the wait for the lock.
fn time_limit() -> Result<Option<Duration>> {
    let Ok(seconds) = env::var("WARMFORK_LAB_TIMEOUT") else { return Ok(None) };
    let seconds = seconds.parse().context("WARMFORK_LAB_TIMEOUT must be whole seconds")?;
    Ok(Some(Duration::from_secs(seconds)))
}

fn show_progress(line: &str) {
    say!("{line}");
}

fn is_passed_in(name: &str) -> bool {
    let is_shell_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let is_ours = name.starts_with("WARMFORK_") || name.starts_with("RUST_");
    is_shell_name && (is_ours || matches!(name, "HOME" | "CI" | "NO_COLOR"))
}
