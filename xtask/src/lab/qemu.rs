//! The emulator: its devices, its output and its end.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::Hardware;
use crate::machine::program;
use crate::process::Run;

const DISK_BYTES: u64 = 32 << 30;
const CONSOLE_LINES_SHOWN: usize = 40;

const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check \
    cryptomgr.notests";

/// A file with no name, so that nothing is left however xtask ends.
struct Unnamed(File);

impl Unnamed {
    fn new() -> Result<Self> {
        // Not /tmp, which may be in memory: the scratch disks grow to gigabytes.
        let folder = crate::cargo::target_dir();
        let file = tempfile::tempfile_in(&folder);
        Ok(Self(file.with_context(|| format!("cannot make a file in {}", folder.display()))?))
    }

    /// How another process opens it.
    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Passes on what was written since the last call.
    fn relay(&mut self, mut to: impl Write) -> io::Result<()> {
        io::copy(&mut self.0, &mut to)?;
        to.flush()
    }
}

/// A sparse disk, formatted out here, where it costs milliseconds.
fn scratch_disk(mkfs: &str, options: &[&str]) -> Result<Unnamed> {
    let disk = Unnamed::new()?;
    disk.0.set_len(DISK_BYTES)?;
    program(mkfs)?.arg("-q").args(options).arg(disk.path()).succeed()?;
    Ok(disk)
}

struct Emulator(Child);

impl Drop for Emulator {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// What the lab boots from, and what it is shown beside this machine's files.
pub struct Media<'a> {
    pub kernel: &'a Path,
    pub initramfs: &'a [u8],
    pub image_disk: &'a Path,
    pub results: &'a Path,
}

/// Boots the lab, passes on its job's output, and gives the job's exit status.
pub fn run(hardware: &Hardware, media: &Media) -> Result<u8> {
    let mut initramfs = Unnamed::new()?;
    initramfs.0.write_all(media.initramfs)?;
    let ext4 =
        scratch_disk("mkfs.ext4", &["-m0", "-E", "lazy_itable_init,lazy_journal_init,nodiscard"])?;
    let xfs = scratch_disk("mkfs.xfs", &["-K", "-m", "reflink=1"])?;
    // Files, because a write to one never waits: QEMU drops output that a slow pipe holds up.
    let (mut stdout, mut stderr) = (Unnamed::new()?, Unnamed::new()?);
    let (mut status, mut console) = (Unnamed::new()?, Unnamed::new()?);

    let mut qemu = program("qemu-system-x86_64")?;
    // One CPU: with two, the lab's kernel panics under load.
    qemu.args(["-machine", "q35,sata=off,smbus=off,smm=off", "-accel", "tcg", "-smp", "1"]);
    qemu.args(["-cpu", &cpu_argument(&hardware.cpu), "-m", &hardware.memory.to_string()]);
    qemu.args(["-nodefaults", "-display", "none", "-nic", "none", "-no-reboot"]);
    if hardware.virtual_clock {
        qemu.args(["-icount", "shift=0,sleep=off", "-rtc", "clock=vm"]);
    }
    qemu.arg("-kernel").arg(media.kernel);
    qemu.args(["-initrd", &initramfs.path(), "-append", KERNEL_ARGUMENTS]);
    qemu.args(["-serial", &format!("file:{}", console.path())]);
    // Without ioeventfd a write has reached its file when it returns, so the status comes last.
    qemu.args(["-device", "virtio-serial-pci,max_ports=4,ioeventfd=off"]);
    for (name, file) in [("stdout", &stdout), ("stderr", &stderr), ("status", &status)] {
        qemu.args(["-chardev", &format!("file,id={name},path={}", file.path())]);
        qemu.args(["-device", &format!("virtserialport,chardev={name},name={name}")]);
    }
    for disk in [&ext4, &xfs] {
        qemu.args([
            "-drive",
            &format!("if=virtio,format=raw,cache=unsafe,discard=unmap,file={}", disk.path()),
        ]);
    }
    let image_disk = option_value(media.image_disk)?;
    qemu.args(["-drive", &format!("if=virtio,format=raw,readonly=on,file={image_disk}")]);
    for share in [
        "mount_tag=outer,path=/,readonly=on,multidevs=remap".to_owned(),
        format!("mount_tag=results,path={}", option_value(media.results)?),
    ] {
        qemu.args(["-virtfs", &format!("local,security_model=none,{share}")]);
    }
    qemu.stdin(Stdio::null()).stdout(io::stderr()).die_with_us();
    let mut emulator = Emulator(qemu.spawn().context("cannot start QEMU")?);

    let mut reported = String::new();
    loop {
        // In this order, no output that came before the end is missed.
        let ended = emulator.0.try_wait()?;
        status.0.read_to_string(&mut reported)?;
        stdout.relay(io::stdout()).context("cannot pass on the lab's output")?;
        stderr.relay(io::stderr()).context("cannot pass on the lab's output")?;
        if let Some(code) = reported.strip_suffix('\n') {
            return code.parse().with_context(|| format!("the lab reported the status {code:?}"));
        }
        if let Some(how) = ended {
            bail!(
                "the lab stopped early (QEMU: {how}); its console ends:\n{}",
                tail(&mut console)?
            );
        }
        sleep(Duration::from_millis(20));
    }
}

fn option_value(path: &Path) -> Result<String> {
    let text = path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?;
    Ok(text.replace(',', ",,"))
}

/// `check=off` silences a warning for each feature of the model that QEMU does not emulate.
/// `rep movsb` is emulated a byte at a time, so it is not advertised as fast.
fn cpu_argument(model: &str) -> String {
    format!("{model},svm=on,npt=on,erms=off,fsrm=off,check=off")
}

fn tail(console: &mut Unnamed) -> Result<String> {
    let mut bytes = Vec::new();
    console.relay(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().collect();
    Ok(lines[lines.len().saturating_sub(CONSOLE_LINES_SHOWN)..].join("\n"))
}
