//! The lab's own kernel and initramfs.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::KernelSeries;
use super::qemu::Unnamed;
use crate::process::Run;

pub struct Kernel {
    pub elf: PathBuf,
    /// What the lab sees as `/lib/modules/RELEASE`.
    pub modules_dir: PathBuf,
    root: PathBuf,
}

const UNPACK: &str = r#"
rm -rf "$1"; mkdir -p "$1/initramfs/modules" "$1/initramfs/bin"; cd "$1"
apt-get download -qq "$(apt-cache depends "$2" | awk '/Depends/ {print $2; exit}')" 2>/dev/null
dpkg-deb -x ./*.deb .; rm ./*.deb; release=$(ls lib/modules); depmod -b . "$release"
python3 -c 'import sys, struct; b = open(sys.argv[1], "rb").read(); at, size = struct.unpack_from("<II", b, 0x248); sys.stdout.buffer.write(b[at + (b[0x1f1] + 1) * 512:][:size - 4])' boot/vmlinuz-* >payload
zstd -dc payload >elf || xz -dc payload >elf
modprobe -d . -S "$release" -a --show-depends virtio_pci virtio_console virtio_blk 9p 9pnet_virtio overlay crc32c_generic ext4 xfs fuse tun kvm_amd |
  awk '$1 == "insmod" && !seen[$2]++ && $2 !~ /crc32c-intel/ {print 100 + NR, $2}' | while read -r n file; do xz -dcf "$file" >"initramfs/modules/$n-$(basename "$file" .xz)"; done
cp /bin/busybox initramfs/bin; mkdir initramfs/lab; mv elf vmlinux
"#;

impl Kernel {
    pub fn fetch(series: KernelSeries) -> Result<Self> {
        let package = match series {
            KernelSeries::V6_12 => "linux-image-6.12-amd64",
            KernelSeries::V6_1 => "linux-image-amd64",
        };
        let root = crate::cargo::target_dir().join("lab").join(package);
        if !root.join("vmlinux").exists() {
            Command::new("sh").args(["-ec", UNPACK, "sh"]).arg(&root).arg(package).succeed()?;
        }
        let modules_dir = fs::read_dir(root.join("lib/modules"))?.next().unwrap()?.path();
        Ok(Self { elf: root.join("vmlinux"), modules_dir, root })
    }

    pub fn initramfs(&self, job: &[u8]) -> Result<Unnamed> {
        let tree = self.root.join("initramfs");
        fs::write(tree.join("init"), include_str!("init.sh"))?;
        fs::write(tree.join("lab/supervise.sh"), include_str!("supervise.sh"))?;
        fs::write(tree.join("lab/job.sh"), job)?;
        let archive = Unnamed::new()?;
        let pack = "chmod +x init; find . | cpio -o -H newc --quiet";
        Command::new("sh")
            .args(["-ec", pack])
            .current_dir(tree)
            .stdout(archive.0.try_clone()?)
            .succeed()?;
        Ok(archive)
    }
}
