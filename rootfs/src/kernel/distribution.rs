//! Debian's kernel packages, downloaded and unpacked.

use std::fs;
use std::path::{Path, PathBuf};

use super::Module;
use super::modules::ModuleFolder;
use crate::debian::{Index, Mirrors, PackageName};
use crate::tool::{self, APT_CACHE, APT_GET, DPKG_DEB};
use crate::{Cache, Error, MissingTool, Progress};

const SHELF: &str = "kernel-packages";

/// A kernel package in the cache.
#[derive(Debug, Clone)]
pub struct UnpackedKernel {
    pub release: String,
    pub bzimage: PathBuf,
    /// The package's `/lib/modules/<release>`.
    pub modules_dir: PathBuf,
}

impl UnpackedKernel {
    /// The modules `names` and their dependencies, in load order, without those that are built in.
    /// What a module only requests at run time, such as a cipher, must be named too.
    pub fn modules(&self, names: &[&str]) -> Result<Vec<Module>, Error> {
        ModuleFolder::open(&self.modules_dir)?.load(names)
    }

    fn find_in(root: &Path) -> Option<Self> {
        fs::read_dir(root.join("boot")).ok()?.flatten().find_map(|file| {
            let release = file.file_name().to_str()?.strip_prefix("vmlinuz-")?.to_owned();
            let places =
                ["lib/modules", "usr/lib/modules"].map(|dir| root.join(dir).join(&release));
            let modules_dir = places.into_iter().find(|dir| dir.is_dir())?;
            Some(Self { release, bzimage: file.path(), modules_dir })
        })
    }
}

impl Cache {
    /// The kernel of a bookworm package or metapackage, such as `linux-image-amd64`.
    pub fn distribution_kernel(
        &self,
        package: &str,
        progress: Progress,
    ) -> Result<UnpackedKernel, Error> {
        let name = PackageName::parse(package)?;
        let build = |work: &Path| unpack(&name, work, progress);
        let root = self.entry(&format!("{SHELF}/{package}"), progress, build)?;
        UnpackedKernel::find_in(&root).ok_or_else(|| {
            super::binary::refuse(&root, "files are missing; delete it to have it fetched again")
        })
    }

    pub(super) fn unpacked_release(&self, release: &str) -> Option<UnpackedKernel> {
        let packages = fs::read_dir(self.dir().join(SHELF)).ok()?.flatten();
        packages
            .filter_map(|package| UnpackedKernel::find_in(&package.path()))
            .find(|kernel| kernel.release == release)
    }
}

pub(crate) fn missing_tools() -> Vec<MissingTool> {
    [APT_GET, APT_CACHE, DPKG_DEB].iter().filter_map(|tool| tool.missing()).collect()
}

fn unpack(package: &PackageName, work: &Path, progress: Progress) -> Result<PathBuf, Error> {
    let is_kernel = |name: &PackageName| name.as_str().starts_with("linux-image-");
    let not_a_kernel = || Error::NotAKernelPackage(package.as_str().to_owned());
    if !is_kernel(package) {
        return Err(not_a_kernel());
    }
    tool::require(missing_tools())?;
    let index = Index::fetch(&Mirrors::from_env()?, work, progress)?;
    // A metapackage depends directly on the package of the current release.
    let concrete = index.dependencies(package)?.into_iter().find(is_kernel);
    let concrete = concrete.as_ref().unwrap_or(package);

    progress(&format!("Downloading {}", concrete.as_str()));
    let deb = index.download(concrete)?;
    let root = work.join("package");
    DPKG_DEB.run(DPKG_DEB.command()?.arg("--extract").args([&deb, &root]))?;
    UnpackedKernel::find_in(&root).ok_or_else(not_a_kernel)?;
    Ok(root)
}
