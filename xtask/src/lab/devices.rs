//! The emulated machine: its disks, ports and shares, as QEMU's arguments.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Hardware;
use crate::machine::program;
use crate::process::Run;

const SCRATCH_BYTES: u64 = 32 << 30;
const JOB_BYTES: usize = 4 << 20;

/// A file with no name, so that nothing is left however xtask ends.
pub struct Unnamed(File);

impl Unnamed {
    pub fn holding(content: &[u8]) -> Result<Self> {
        // Not /tmp, which may be in memory: the scratch disks grow to gigabytes.
        let folder = crate::cargo::target_dir();
        let file = tempfile::tempfile_in(&folder);
        let mut file =
            file.with_context(|| format!("cannot make a file in {}", folder.display()))?;
        file.write_all(content)?;
        Ok(Self(file))
    }

    /// How another process opens it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Passes on what another process has written since the last call.
    pub fn relay(&mut self, mut to: impl Write) -> io::Result<()> {
        io::copy(&mut self.0, &mut to)?;
        to.flush()
    }
}

/// The files behind the devices. Output goes to files because a write to one never waits, and
/// what waits behind a slow pipe is lost when the lab ends.
pub struct Devices {
    pub stdout: Unnamed,
    pub stderr: Unnamed,
    pub status: Unnamed,
    pub console: Unnamed,
    job: Unnamed,
}

/// These outlast a cut of the power.
pub struct Disks {
    ext4: Unnamed,
    xfs: Unnamed,
}

impl Disks {
    pub fn new() -> Result<Self> {
        let lazily = "lazy_itable_init,lazy_journal_init,nodiscard";
        Ok(Self {
            ext4: scratch_disk("mkfs.ext4", &["-m0", "-E", lazily])?,
            xfs: scratch_disk("mkfs.xfs", &["-K", "-m", "reflink=1"])?,
        })
    }
}

impl Devices {
    /// With an empty `job`, the lab boots and waits.
    pub fn new(job: &[u8]) -> Result<Self> {
        let job = [format!("{}\n", job.len()).as_bytes(), job].concat();
        ensure!(job.len() <= JOB_BYTES, "the command is too long for the lab");
        let job = Unnamed::holding(&job)?;
        job.0.set_len(JOB_BYTES as u64)?;
        Ok(Self {
            stdout: Unnamed::holding(&[])?,
            stderr: Unnamed::holding(&[])?,
            status: Unnamed::holding(&[])?,
            console: Unnamed::holding(&[])?,
            job,
        })
    }

    /// `init.sh` knows the disks by their order.
    pub fn attach(
        &self,
        qemu: &mut Command,
        disks: &Disks,
        image_disk: &Path,
        results: &Path,
    ) -> Result<()> {
        qemu.args(["-serial", &format!("file:{}", self.console.path())]);
        // Without ioeventfd a write has reached its file when it returns, so the status comes last.
        qemu.args(["-device", "virtio-serial-pci,max_ports=4,ioeventfd=off"]);
        for (name, file) in
            [("stdout", &self.stdout), ("stderr", &self.stderr), ("status", &self.status)]
        {
            qemu.args(["-chardev", &format!("file,id={name},path={}", file.path())]);
            qemu.args(["-device", &format!("virtserialport,chardev={name},name={name}")]);
        }
        for disk in [
            format!("discard=unmap,file={}", disks.ext4.path()),
            format!("discard=unmap,file={}", disks.xfs.path()),
            format!("readonly=on,file={}", option_value(image_disk)?),
            format!("readonly=on,file={}", self.job.path()),
        ] {
            qemu.args(["-drive", &format!("if=virtio,format=raw,cache=unsafe,{disk}")]);
        }
        for share in [
            "mount_tag=outer,path=/,readonly=on,multidevs=remap".to_owned(),
            format!("mount_tag=results,path={}", option_value(results)?),
        ] {
            qemu.args(["-virtfs", &format!("local,security_model=none,{share}")]);
        }
        Ok(())
    }
}

/// The machine without its [`Devices`].
pub fn board(hardware: &Hardware) -> Vec<String> {
    // `rep movsb` is emulated a byte at a time, so it is not advertised as fast. `check=off`
    // silences a warning for each feature of the model that QEMU does not emulate.
    let cpu = format!("{},svm=on,npt=on,erms=off,fsrm=off,check=off", hardware.cpu);
    let memory = hardware.memory.to_string();
    // One CPU: with two, the lab's kernel panics under load.
    let mut arguments = vec!["-accel", "tcg", "-smp", "1", "-cpu", &cpu, "-m", &memory];
    arguments.extend(["-machine", "q35,sata=off,smbus=off,smm=off", "-nodefaults", "-no-reboot"]);
    // VMGenID makes a resumed lab reseed its random numbers.
    arguments.extend(["-display", "none", "-nic", "none", "-device", "vmgenid"]);
    if hardware.virtual_clock {
        arguments.extend(["-icount", "shift=0,sleep=off", "-rtc", "clock=vm"]);
    }
    arguments.into_iter().map(String::from).collect()
}

/// A sparse disk, formatted out here, where it costs milliseconds.
fn scratch_disk(mkfs: &str, options: &[&str]) -> Result<Unnamed> {
    let disk = Unnamed::holding(&[])?;
    disk.0.set_len(SCRATCH_BYTES)?;
    program(mkfs)?.arg("-q").args(options).arg(disk.path()).succeed()?;
    Ok(disk)
}

fn option_value(path: &Path) -> Result<String> {
    let text = path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?;
    Ok(text.replace(',', ",,"))
}
