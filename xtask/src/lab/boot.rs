//! The lab's own kernel and initramfs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use warmfork_rootfs::{Cache, Initramfs, UnpackedKernel};

use super::{KernelSeries, prepared, show_progress};
use crate::machine;
use crate::process::Run;

/// Loaded at boot. ext4 and XFS ask for crc32c only when they run, so it is named before them.
const MODULES: [&str; 12] = [
    "virtio_pci",
    "virtio_console",
    "virtio_blk",
    "9pnet_virtio",
    "9p",
    "overlay",
    "crc32c_generic",
    "ext4",
    "xfs",
    "fuse",
    "tun",
    "kvm_amd",
];

pub struct Kernel {
    folder: PathBuf,
    release: String,
}

impl Kernel {
    pub fn fetch(cache: &Cache, series: KernelSeries) -> Result<Self> {
        let package = match series {
            KernelSeries::V6_12 => "linux-image-6.12-amd64",
            KernelSeries::V6_1 => "linux-image-amd64",
        };
        let unpacked = cache.distribution_kernel(package, &show_progress)?;
        let inputs = (&unpacked.modules_dir, MODULES);
        let folder =
            prepared::folder("kernel", inputs, |folder| prepare(cache, &unpacked, folder))?;
        Ok(Self { folder, release: unpacked.release })
    }

    /// Uncompressed, which saves the emulator seconds at each boot.
    pub fn elf(&self) -> PathBuf {
        self.folder.join("vmlinux")
    }

    /// What the lab sees as `/lib/modules/RELEASE`.
    pub fn modules_dir(&self) -> PathBuf {
        self.folder.join("lib/modules").join(&self.release)
    }

    pub fn initramfs(&self) -> Result<Vec<u8>> {
        let busybox = machine::find_program("busybox").context("busybox is not installed")?;
        let mut archive = Initramfs::new();
        archive.directory("dev").char_device("dev/console", 5, 1);
        archive.directory("bin").file("bin/busybox", 0o755, &fs::read(busybox)?);
        archive.file("init", 0o755, include_bytes!("init.sh"));
        archive.directory("lab").file("lab/supervise.sh", 0o644, include_bytes!("supervise.sh"));
        // Linux unpacks archives that follow one another into one tree.
        Ok([archive.finish(), fs::read(self.folder.join("modules.cpio"))?].concat())
    }
}

fn prepare(cache: &Cache, unpacked: &UnpackedKernel, folder: &Path) -> Result<()> {
    show_progress(&format!("Preparing Linux {} for the lab", unpacked.release));
    fs::copy(cache.kernel_from(&unpacked.bzimage)?.elf, folder.join("vmlinux"))?;

    let mut archive = Initramfs::new();
    archive.directory("modules");
    for (position, module) in unpacked.modules(&MODULES)?.iter().enumerate() {
        archive.file(&format!("modules/{position:02}-{}.ko", module.name), 0o644, &module.bytes);
    }
    fs::write(folder.join("modules.cpio"), archive.finish())?;

    // With modprobe's index, any other module loads when it is first needed.
    let indexed = folder.join("lib/modules").join(&unpacked.release);
    fs::create_dir_all(&indexed)?;
    for entry in fs::read_dir(&unpacked.modules_dir)? {
        let entry = entry?;
        symlink(entry.path(), indexed.join(entry.file_name()))?;
    }
    machine::program("depmod")?.arg("-b").arg(folder).arg(&unpacked.release).succeed()
}
