//! The default image and kernel, which `warmfork build` finds in the lab without a network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use warmfork_rootfs::Cache;

use super::job::Script;
use super::{prepared, show_progress};
use crate::machine;
use crate::process::Run;

/// Where `init.sh` mounts [`GuestFiles::image_disk`]. Each image's name there is its index.
const IMAGE_DISK: &str = "/lab/image-disk";
const IMAGE_IN_MEMORY: &str = "/lab/image";

pub struct GuestFiles {
    /// The default image is the first.
    images: Vec<PathBuf>,
    kernel_dir: PathBuf,
}

impl GuestFiles {
    pub fn fetch(cache: &Cache) -> Result<Self> {
        let image = cache.default_image(&[], &show_progress)?;
        let kernel = cache.default_kernel(&show_progress)?;
        let kernel_dir = kernel.elf.parent().context("the guest kernel is in no folder")?.into();
        Ok(Self { images: vec![image], kernel_dir })
    }

    pub fn mount(&self, job: &mut Script, in_memory: bool) {
        let on_disk = format!("{IMAGE_DISK}/0");
        if in_memory {
            job.step(["/bin/cp", "-p", "--sparse=always", &on_disk, IMAGE_IN_MEMORY]);
            job.keep_in_memory(&self.kernel_dir);
        }
        bind(if in_memory { IMAGE_IN_MEMORY } else { &on_disk }, &self.images[0], job);
    }

    /// Puts a further cached image on the disk, where it costs nothing until it is read.
    pub fn mount_extra(&mut self, image: &Path, job: &mut Script) {
        bind(&format!("{IMAGE_DISK}/{}", self.images.len()), image, job);
        self.images.push(image.into());
    }

    /// 9p hides a file's holes, so a sparse image would be gigabytes of zeros to read there.
    /// The lab gets copies on this disk, and mounts them over the originals.
    pub fn image_disk(&self) -> Result<PathBuf> {
        let times = self.images.iter().map(|image| fs::metadata(image)?.modified());
        let inputs = (&self.images, times.collect::<Result<Vec<_>, _>>()?);
        let folder = prepared::folder("images", inputs, |folder| write_disk(&self.images, folder))?;
        Ok(folder.join("disk"))
    }
}

fn bind(copy: &str, original: &Path, job: &mut Script) {
    job.step(["mount".as_ref(), "--bind".as_ref(), copy.as_ref(), original.as_os_str()]);
}

fn write_disk(images: &[PathBuf], folder: &Path) -> Result<()> {
    let content = tempfile::tempdir_in(folder)?;
    let mut bytes = 1 << 30;
    for (index, image) in images.iter().enumerate() {
        let copy = content.path().join(index.to_string());
        Command::new("cp").args(["-p", "--sparse=always"]).arg(image).arg(copy).succeed()?;
        bytes += fs::metadata(image)?.len();
    }
    let disk = folder.join("disk");
    fs::File::create(&disk)?.set_len(bytes)?;
    let options = ["-q", "-N", "16", "-O", "^has_journal", "-d"];
    machine::program("mkfs.ext4")?.args(options).arg(content.path()).arg(disk).succeed()
}
