//! Runs the emulator. A lab boots once, and is saved while it waits for a job; each run resumes it.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::devices::{self, Devices, Disks, Unnamed};
use super::{Hardware, prepared};
use crate::process::Run;
use crate::say;

/// QEMU translates code afresh for each address that it runs at, so programs keep theirs.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check \
    cryptomgr.notests norandmaps";

/// What `init.sh` prints before it mounts anything of this machine's.
const WAITING: &str = "waiting for a job";
const SAVE: &str = "migrate_set_parameter max-bandwidth 10G\nmigrate \"exec:cat >state\"\n\
    info migrate\nquit\n";

/// In place of a status, this has the emulator killed.
const CUT: &str = "cut";
/// The status that timeout(1) gives.
const TIMED_OUT: u8 = 124;
const BOOT_LIMIT: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(20);
const CONSOLE_LINES_SHOWN: usize = 40;

pub struct Machine<'a> {
    pub hardware: &'a Hardware,
    pub emulator: &'a Path,
    pub kernel: &'a Path,
    pub initramfs: &'a [u8],
    pub image_disk: &'a Path,
    pub disks: &'a Disks,
    pub results: &'a Path,
}

impl Machine<'_> {
    /// The folder of this machine's saved state. Boots it, if that has never been done.
    pub fn booted(&self) -> Result<PathBuf> {
        let software = (
            (self.emulator, Command::new(self.emulator).arg("--version").read()?),
            self.kernel,
            KERNEL_ARGUMENTS,
            self.initramfs,
        );
        let hardware = (devices::board(self.hardware), include_str!("devices.rs"), self.image_disk);
        prepared::folder("booted", (software, hardware), |folder| self.boot_and_save(folder))
    }

    /// Passes on the job's output, and gives its exit status, or `None` if it had the power cut.
    pub fn resume(&self, booted: &Path, job: &[u8], limit: Option<Duration>) -> Result<Option<u8>> {
        let start = Instant::now();
        let mut emulator = self.start(booted, job, |qemu| {
            qemu.args(["-incoming", "exec:cat state", "-monitor", "none"]).stdin(Stdio::null())
        })?;
        let mut status = Vec::new();
        loop {
            // In this order, no output that came before the end is missed.
            let running = emulator.check_running();
            let devices = &mut emulator.devices;
            devices.status.relay(&mut status)?;
            devices.stdout.relay(io::stdout()).context("cannot pass on the lab's output")?;
            devices.stderr.relay(io::stderr()).context("cannot pass on the lab's output")?;
            if let Some(code) = String::from_utf8_lossy(&status).strip_suffix('\n') {
                return (code != CUT)
                    .then(|| code.parse())
                    .transpose()
                    .with_context(|| format!("the lab gave the status {code:?}"));
            }
            running?;
            if limit.is_some_and(|limit| start.elapsed() > limit) {
                say!("the lab was stopped at its time limit");
                return Ok(Some(TIMED_OUT));
            }
            sleep(POLL);
        }
    }

    fn boot_and_save(&self, folder: &Path) -> Result<()> {
        say!("booting this kind of lab for the first time; later runs resume it");
        let mut monitor_output = Unnamed::holding(&[])?;
        let to_monitor_output = std::fs::File::create(monitor_output.path())?;
        let mut emulator = self.start(folder, &[], |qemu| {
            qemu.args(["-monitor", "stdio"]).stdin(Stdio::piped()).stdout(to_monitor_output)
        })?;
        let deadline = Instant::now() + BOOT_LIMIT;
        while !emulator.console_tail()?.contains(WAITING) {
            emulator.check_running()?;
            ensure!(
                Instant::now() < deadline,
                "the lab did not boot:\n{}",
                emulator.console_tail()?
            );
            sleep(POLL);
        }
        // Kept open: QEMU may drop its monitor at the end of input, before it has saved.
        let mut monitor = emulator.process.stdin.take().context("QEMU has no monitor")?;
        monitor.write_all(SAVE.as_bytes())?;
        emulator.process.wait()?;
        let mut said = Vec::new();
        monitor_output.relay(&mut said)?;
        let said = String::from_utf8_lossy(&said);
        ensure!(said.contains("completed"), "QEMU did not save the booted lab:\n{said}");
        Ok(())
    }

    fn start(
        &self,
        folder: &Path,
        job: &[u8],
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<Emulator> {
        let (devices, initramfs) = (Devices::new(job)?, Unnamed::holding(self.initramfs)?);
        let mut qemu = Command::new(self.emulator);
        qemu.args(devices::board(self.hardware)).arg("-kernel").arg(self.kernel);
        qemu.args(["-initrd", &initramfs.path(), "-append", KERNEL_ARGUMENTS]);
        devices.attach(&mut qemu, self.disks, self.image_disk, self.results)?;
        let process = adjust(&mut qemu).current_dir(folder).die_with_us().spawn();
        let process = process.context("cannot start QEMU")?;
        Ok(Emulator { process, devices, console: Vec::new(), _initramfs: initramfs })
    }
}

struct Emulator {
    process: Child,
    devices: Devices,
    console: Vec<u8>,
    _initramfs: Unnamed,
}

impl Emulator {
    fn check_running(&mut self) -> Result<()> {
        if let Some(how) = self.process.try_wait()? {
            bail!(
                "the lab stopped early (QEMU: {how}); its console ends:\n{}",
                self.console_tail()?
            );
        }
        Ok(())
    }

    fn console_tail(&mut self) -> Result<String> {
        self.devices.console.relay(&mut self.console)?;
        let text = String::from_utf8_lossy(&self.console);
        let lines: Vec<_> = text.lines().collect();
        Ok(lines[lines.len().saturating_sub(CONSOLE_LINES_SHOWN)..].join("\n"))
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
