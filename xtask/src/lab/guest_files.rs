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

/// Where `init.sh` mounts [`GuestFiles::image_disk`], and the one file on it.
const IMAGE_ON_DISK: &str = "/lab/image-disk/image";
const IMAGE_IN_MEMORY: &str = "/lab/image";

pub struct GuestFiles {
    image: PathBuf,
    kernel_dir: PathBuf,
    /// 9p hides a file's holes, so the sparse image would be gigabytes of zeros to read there.
    /// The lab gets a copy on this disk, and mounts it over the original.
    pub image_disk: PathBuf,
}

impl GuestFiles {
    pub fn fetch(cache: &Cache) -> Result<Self> {
        let image = cache.default_image(&[], &show_progress)?;
        let kernel = cache.default_kernel(&show_progress)?;
        let kernel_dir = kernel.elf.parent().context("the guest kernel is in no folder")?.into();
        let inputs = (&image, fs::metadata(&image)?.modified()?);
        let folder = prepared::folder("image", inputs, |folder| write_disk(&image, folder))?;
        Ok(Self { image, kernel_dir, image_disk: folder.join("disk") })
    }

    pub fn mount(&self, job: &mut Script, in_memory: bool) {
        if in_memory {
            job.step(["/bin/cp", "-p", "--sparse=always", IMAGE_ON_DISK, IMAGE_IN_MEMORY]);
            job.keep_in_memory(&self.kernel_dir);
        }
        let copy = if in_memory { IMAGE_IN_MEMORY } else { IMAGE_ON_DISK };
        job.step(["mount".as_ref(), "--bind".as_ref(), copy.as_ref(), self.image.as_os_str()]);
    }
}

/// Shows a further cached image in the lab with its holes, which an archive keeps across 9p.
pub fn mount_extra(image: &Path, job: &mut Script) -> Result<()> {
    let name = image.file_name().context("the image has no name")?;
    let pack = |folder: &Path| {
        let mut tar = Command::new("tar");
        tar.arg("-cSf")
            .arg(folder.join("image.tar"))
            .arg("-C")
            .arg(image.parent().unwrap_or(image));
        tar.arg(name).succeed()
    };
    let folder = prepared::folder("extra-image", (image, fs::metadata(image)?.modified()?), pack)?;
    job.step([
        "/bin/tar".into(),
        "-C".into(),
        "/lab".into(),
        "-xmf".into(),
        folder.join("image.tar"),
    ]);
    job.step(["mount".into(), "--bind".into(), Path::new("/lab").join(name), image.into()]);
    Ok(())
}

fn write_disk(image: &Path, folder: &Path) -> Result<()> {
    let content = tempfile::tempdir_in(folder)?;
    Command::new("cp")
        .args(["-p", "--sparse=always"])
        .arg(image)
        .arg(content.path().join("image"))
        .succeed()?;
    let disk = folder.join("disk");
    fs::File::create(&disk)?.set_len(fs::metadata(image)?.len() + (1 << 30))?;
    let options = ["-q", "-N", "16", "-O", "^has_journal", "-d"];
    machine::program("mkfs.ext4")?.args(options).arg(content.path()).arg(disk).succeed()
}
