//! The lab's QEMU: Debian 12's source, with the patches beside this file and only the lab's devices.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Result, ensure};

use super::prepared;
use crate::debian::{Packages, Source};
use crate::process::Run;
use crate::{machine, say};

const PROGRAM: &str = "qemu-system-x86_64";
const PATCHES: [&str; 2] = [include_str!("vmrun.patch"), include_str!("flushes.patch")];
const DEVICES: [&str; 6] =
    ["Q35", "HPET", "VIRTIO_PCI", "VIRTIO_BLK", "VIRTIO_SERIAL", "VIRTIO_9P"];
const CONFIGURATION: &str = "--target-list=x86_64-softmmu --with-git-submodules=ignore \
    --without-default-features --enable-tcg --enable-virtfs --enable-attr --enable-cap-ng \
    --without-default-devices --with-devices-x86_64=lab --disable-install-blobs --disable-werror \
    --disable-debug-info --disable-qom-cast-debug --disable-stack-protector";

const TOOLS: [(&str, &str); 5] = [
    ("dpkg-source", "dpkg-dev"),
    ("make", "make"),
    ("meson", "meson"),
    ("ninja", "ninja-build"),
    ("pkg-config", "pkg-config"),
];
/// A header of each library, with its package.
const LIBRARIES: [(&str, &str); 6] = [
    ("attr/attributes.h", "libattr1-dev"),
    ("cap-ng.h", "libcap-ng-dev"),
    ("glib-2.0/glib.h", "libglib2.0-dev"),
    ("libfdt.h", "libfdt-dev"),
    ("pixman-1/pixman.h", "libpixman-1-dev"),
    ("zlib.h", "zlib1g-dev"),
];
const FIRMWARE_PACKAGES: [&str; 2] = ["qemu-system-data", "seabios"];
const FIRMWARE: [&str; 4] =
    ["qemu/kvmvapic.bin", "qemu/linuxboot_dma.bin", "qemu/pvh.bin", "seabios/bios-256k.bin"];

/// The QEMU that `WARMFORK_LAB_QEMU` names, or else ours, which is built once.
pub fn program() -> Result<PathBuf> {
    if let Some(named) = env::var_os("WARMFORK_LAB_QEMU").filter(|it| !it.is_empty()) {
        let file = std::path::absolute(named)?;
        ensure!(file.is_file(), "WARMFORK_LAB_QEMU names {}, which is no file", file.display());
        return Ok(file);
    }
    let folder = prepared::folder("qemu", (PATCHES, DEVICES, CONFIGURATION, FIRMWARE), |folder| {
        say!("building the lab's QEMU, which takes a few minutes; later runs keep it");
        install_prerequisites()?;
        build(&folder.join("bin"))?;
        // Where QEMU looks, from beside itself.
        copy_firmware(&folder.join("share/qemu"))
    })?;
    Ok(folder.join("bin").join(PROGRAM))
}

fn install_prerequisites() -> Result<()> {
    machine::ensure_programs(&TOOLS)?;
    let is_missing = |header: &str| !Path::new("/usr/include").join(header).exists();
    let missing = LIBRARIES.iter().filter(|(header, _)| is_missing(header));
    machine::install(&missing.map(|&(_, package)| package).collect::<Vec<_>>())
}

fn build(destination: &Path) -> Result<()> {
    let source = Source::fetch("qemu")?;
    let root = source.root();
    let devices = DEVICES.map(|device| format!("CONFIG_{device}=y\n")).concat();
    fs::write(root.join("configs/devices/x86_64-softmmu/lab.mak"), devices)?;
    let step = |program: &Path, arguments: &str| {
        Command::new(program).args(arguments.split(' ')).current_dir(&root).quietly()
    };
    for patch in PATCHES {
        fs::write(root.join("lab.patch"), patch)?;
        step("patch".as_ref(), "--forward --fuzz=0 -p1 -i lab.patch")?;
    }
    step(&root.join("configure"), CONFIGURATION)?;
    let jobs = thread::available_parallelism()?;
    step("ninja".as_ref(), &format!("-C build -j{jobs} {PROGRAM}"))?;
    fs::create_dir_all(destination)?;
    fs::copy(root.join("build").join(PROGRAM), destination.join(PROGRAM))?;
    Ok(())
}

fn copy_firmware(destination: &Path) -> Result<()> {
    let packages = Packages::fetch(&FIRMWARE_PACKAGES)?;
    fs::create_dir_all(destination)?;
    for file in FIRMWARE {
        let name = file.rsplit('/').next().unwrap_or(file);
        fs::copy(packages.root().join("usr/share").join(file), destination.join(name))?;
    }
    Ok(())
}
