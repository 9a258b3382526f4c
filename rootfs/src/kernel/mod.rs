//! The guest kernel: an ELF file, the modules that it boots with, and those that it may load later.

mod binary;
mod compression;
mod distribution;
mod modules;
mod on_demand;

use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::error::{During, Error};
use crate::{Cache, Initramfs, Progress};
pub use distribution::UnpackedKernel;
pub(crate) use distribution::missing_tools;
pub use modules::Module;
use modules::ModuleFolder;
pub use on_demand::OnDemand;

const DEFAULT_PACKAGE: &str = "linux-image-6.12-cloud-amd64";
const GUEST_MODULES: [&str; 3] = ["virtio_mmio", "virtio_blk", "vmw_vsock_virtio_transport"];
/// A guest without it runs, and keeps the memory that it frees.
const BALLOON_MODULE: &str = "virtio_balloon";

/// Holds `vmlinux`, `release`, `modules/` and the archive below, ready to use, so that a hit reads
/// only a few files. Raise the number when the package or a list of modules changes.
pub(crate) const DEFAULT_ENTRY: &str = "kernels/default-4";
const ON_DEMAND_FILE: &str = "on-demand.cpio";

/// A kernel that a monitor can boot.
#[derive(Debug, Clone)]
pub struct Kernel {
    pub elf: PathBuf,
    /// What `uname -r` prints.
    pub release: String,
    /// The virtio drivers that are not built in, in load order.
    pub modules: Vec<Module>,
    pub on_demand: OnDemand,
}

impl Kernel {
    /// An initramfs of `/init`, `/dev/console` and `/modules`, whose names sort in load order.
    /// The modules for loading on demand follow as a second archive, which Linux unpacks too.
    pub fn initramfs(&self, init: &[u8]) -> Vec<u8> {
        let mut archive = Initramfs::new();
        archive.file("init", 0o755, init).directory("dev").char_device("dev/console", 5, 1);
        archive.directory("modules");
        for (position, module) in self.modules.iter().enumerate() {
            archive.file(&module_path(position, module), 0o644, &module.bytes);
        }
        [&archive.finish()[..], &self.on_demand.0].concat()
    }
}

fn module_path(position: usize, module: &Module) -> String {
    format!("modules/{position:02}-{}.ko", module.name)
}

impl Cache {
    /// Debian's cloud kernel.
    pub fn default_kernel(&self, progress: Progress) -> Result<Kernel, Error> {
        let entry = self.entry(DEFAULT_ENTRY, progress, |work| {
            let unpacked = self.distribution_kernel(DEFAULT_PACKAGE, progress)?;
            progress("Extracting the guest kernel and its drivers");
            write_prepared(&unpacked, &work.join("kernel"))
        })?;
        read_prepared(&entry)
    }

    /// A user's ELF `vmlinux` or bzImage. Never downloads. Modules come from a cached kernel of the
    /// same release, else from the host's `/lib/modules`; with neither, drivers must be built in.
    pub fn kernel_from(&self, path: &Path) -> Result<Kernel, Error> {
        let file = binary::read(path)?;
        let release = binary::release(&file).map_err(|why| binary::refuse(path, why))?;
        let elf = if binary::is_elf(&file) {
            std::path::absolute(path).during("find", path)?
        } else {
            let name = format!("kernels/{}.vmlinux", hex::encode(&Sha256::digest(&file)[..16]));
            self.entry(&name, &|_| {}, |work| {
                let elf = work.join("vmlinux");
                fs::write(&elf, binary::extract_elf(path, &file)?).during("write", &elf)?;
                Ok(elf)
            })?
        };
        let (modules, on_demand) = match &release {
            Some(release) => self.guest_modules(release)?,
            None => Default::default(),
        };
        Ok(Kernel { elf, release: release.unwrap_or_else(|| "unknown".into()), modules, on_demand })
    }

    fn guest_modules(&self, release: &str) -> Result<(Vec<Module>, OnDemand), Error> {
        let default = read_prepared(&self.dir().join(DEFAULT_ENTRY));
        if let Some(default) = default.ok().filter(|default| default.release == release) {
            return Ok((default.modules, default.on_demand));
        }
        if let Some(unpacked) = self.unpacked_release(release) {
            return modules_in(&unpacked.modules_dir);
        }
        let on_host = Path::new("/lib/modules").join(release);
        if on_host.join(modules::BUILT_IN_LIST).exists() {
            return modules_in(&on_host);
        }
        Ok(Default::default())
    }
}

fn modules_in(dir: &Path) -> Result<(Vec<Module>, OnDemand), Error> {
    let folder = ModuleFolder::open(dir)?;
    let balloon = folder.files.contains_key(BALLOON_MODULE).then_some(BALLOON_MODULE);
    let drivers: Vec<_> = GUEST_MODULES.into_iter().chain(balloon).collect();
    Ok((folder.load(&drivers)?, OnDemand::gather(&folder)?))
}

fn write_prepared(unpacked: &UnpackedKernel, dir: &Path) -> Result<PathBuf, Error> {
    let write = |name: &str, bytes: &[u8]| fs::write(dir.join(name), bytes).during("write in", dir);
    fs::create_dir_all(dir.join("modules")).during("create", dir)?;
    let bzimage = binary::read(&unpacked.bzimage)?;
    write("vmlinux", &binary::extract_elf(&unpacked.bzimage, &bzimage)?)?;
    write("release", unpacked.release.as_bytes())?;
    let (modules, on_demand) = modules_in(&unpacked.modules_dir)?;
    write(ON_DEMAND_FILE, &on_demand.0)?;
    for (position, module) in modules.iter().enumerate() {
        write(&module_path(position, module), &module.bytes)?;
    }
    Ok(dir.to_owned())
}

fn read_prepared(dir: &Path) -> Result<Kernel, Error> {
    let release = fs::read_to_string(dir.join("release")).during("read the kernel in", dir)?;
    let mut modules = Vec::new();
    for found in walkdir::WalkDir::new(dir.join("modules")).min_depth(1).sort_by_file_name() {
        let path = found.during("list the modules in", dir)?.into_path();
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let name = stem.split_once('-').map_or(&*stem, |(_position, name)| name).to_owned();
        modules.push(Module { name, bytes: fs::read(&path).during("read", &path)? });
    }
    let on_demand = fs::read(dir.join(ON_DEMAND_FILE)).during("read the modules in", dir)?;
    Ok(Kernel { elf: dir.join("vmlinux"), release, modules, on_demand: OnDemand(on_demand) })
}
