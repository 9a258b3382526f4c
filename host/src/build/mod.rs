//! Making a snapshot from an image.

mod defaults;
mod microvm;
mod namespaces;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use warmfork_rootfs::{Cache, Kernel, check_ext4};
use warmfork_snapshots::Blob;

use crate::controller::Core;
use crate::error::check_range;
use crate::{Controller, Engine, Error, Rung, SnapshotInfo, blocking};

const MAX_EXTRA_KERNEL_ARGS_BYTES: usize = 1024;
const MAX_MODULES: usize = 200;

/// A snapshot to build.
#[derive(Clone)]
pub struct Build {
    tag: String,
    rung: Option<Rung>,
    engine: Option<Engine>,
    kernel: Option<PathBuf>,
    rootfs: Option<PathBuf>,
    packages: Vec<String>,
    preload: Vec<String>,
    kernel_args: Vec<String>,
    memory_mib: u32,
    vcpus: u8,
    progress: Arc<dyn Fn(&str) + Send + Sync>,
}

impl fmt::Debug for Build {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Build").field("tag", &self.tag).finish_non_exhaustive()
    }
}

impl Build {
    /// The default Python image, with numpy imported, 2 vCPUs and 512 MiB.
    pub fn new(tag: impl Into<String>) -> Self {
        Self {
            tag: tag.into(),
            rung: None,
            engine: None,
            kernel: None,
            rootfs: None,
            packages: Vec::new(),
            preload: Vec::new(),
            kernel_args: Vec::new(),
            memory_mib: 512,
            vcpus: 2,
            progress: Arc::new(|_| {}),
        }
    }

    /// `microvm`, `container` or `forkserver`. The default is `microvm` if that can run, and else
    /// the cheapest of the others at or above the floor. They boot no kernel, and have no vCPUs.
    pub fn rung(self, rung: Rung) -> Self {
        Self { rung: Some(rung), ..self }
    }

    /// Makes a microVM's snapshot, and overrides [`crate::Config::engine`].
    pub fn engine(self, engine: Engine) -> Self {
        Self { engine: Some(engine), ..self }
    }

    /// Boots this ELF `vmlinux` or bzImage in place of the default kernel.
    pub fn kernel(self, path: impl Into<PathBuf>) -> Self {
        Self { kernel: Some(path.into()), ..self }
    }

    /// Uses a copy of this ext4 file in place of the default image.
    pub fn rootfs(self, path: impl Into<PathBuf>) -> Self {
        Self { rootfs: Some(path.into()), ..self }
    }

    /// Adds a Debian package to the default image.
    pub fn package(mut self, name: impl Into<String>) -> Self {
        self.packages.push(name.into());
        self
    }

    /// Imports a Python module before the snapshot is taken.
    pub fn preload(mut self, module: impl Into<String>) -> Self {
        self.preload.push(module.into());
        self
    }

    /// Adds to the guest kernel's command line.
    pub fn kernel_arg(mut self, argument: impl Into<String>) -> Self {
        self.kernel_args.push(argument.into());
        self
    }

    /// The guest's memory, from 128 MiB to 256 GiB.
    pub fn memory_mib(self, memory_mib: u32) -> Self {
        Self { memory_mib, ..self }
    }

    /// The guest's CPUs, from 1 to 32.
    pub fn vcpus(self, vcpus: u8) -> Self {
        Self { vcpus, ..self }
    }

    /// Is given a short line, meant for a person, at each step.
    pub fn on_progress(self, progress: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(progress), ..self }
    }

    /// Checks what was asked for, and reads the caller's own kernel if there is one.
    fn check(&self, cache: &Cache) -> Result<Option<Kernel>, Error> {
        check_range("the memory in MiB", self.memory_mib, 128..=262_144)?;
        check_range("the number of vCPUs", self.vcpus, 1..=32)?;
        check_modules(&self.preload)?;
        let extra = self.kernel_args.join(" ");
        if extra.len() > MAX_EXTRA_KERNEL_ARGS_BYTES
            || !extra.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        {
            return Err(Error::invalid(
                "kernel arguments must be at most 1,024 printable ASCII characters",
            ));
        }
        if self.rootfs.is_some() && !self.packages.is_empty() {
            return Err(Error::invalid("packages can be added only to the default image"));
        }
        let kernel = self.kernel.as_ref().map(|path| cache.kernel_from(path)).transpose();
        let kernel = kernel.map_err(Error::of_rootfs)?;
        self.rootfs.as_deref().map(check_ext4).transpose().map_err(Error::of_rootfs)?;
        Ok(kernel)
    }
}

impl Controller {
    /// Warms Python in an image, if it has one, and stores the snapshot.
    pub async fn build(&self, build: Build) -> Result<SnapshotInfo, Error> {
        let (core, build) = (&self.0, Arc::new(build));
        core.snapshots.check_free(&build.tag).await?;
        let (asked, cache) = (build.clone(), Cache::at(core.config.cache_dir.clone()));
        let own_kernel = blocking(move || asked.check(&cache)).await?;
        let rung = match (build.rung, build.engine) {
            (None, None) => core.rung_for_snapshots().await?,
            (None | Some(Rung::MicroVm), _) => Rung::MicroVm,
            (Some(rung), None) if rung.has_snapshots() => rung,
            (Some(rung), None) => {
                return Err(Error::invalid(format!("the {rung} rung has no snapshots")));
            }
            (Some(rung), Some(_)) => {
                return Err(Error::invalid(format!("the {rung} rung has no engine")));
            }
        };
        core.check_rung(rung).await?;
        let snapshot = match rung {
            Rung::MicroVm => core.build_microvm(build, own_kernel).await?,
            _ => core.build_in_namespaces(build, rung).await?,
        };
        core.snapshots.describe(&snapshot).await
    }
}

impl Core {
    /// Only a microVM can be branched, so it comes first.
    async fn rung_for_snapshots(&self) -> Result<Rung, Error> {
        let mut lacks = Vec::new();
        for rung in [Rung::MicroVm, Rung::ForkServer, Rung::Container] {
            match self.check_rung(rung).await {
                Ok(()) => return Ok(rung),
                Err(error) => lacks.push(format!("{rung}: {error}")),
            }
        }
        let message = format!("no rung here can run a sandbox; {}", lacks.join("; "));
        Err(Error::needing(self.floor.as_str(), message))
    }

    async fn import_image(&self, build: Arc<Build>) -> Result<Arc<Blob>, Error> {
        let (cache, progress) = (Cache::at(self.config.cache_dir.clone()), build.progress.clone());
        let fetch = move || match &build.rootfs {
            Some(path) => Ok(path.clone()),
            None => cache.default_image(&build.packages, &*build.progress),
        };
        let image = blocking(fetch).await.map_err(Error::of_rootfs)?;
        progress("adding the image to the data folder");
        self.snapshots.with_store(move |store| store.import_image(&image)).await
    }
}

pub(crate) fn check_modules<'a>(names: impl IntoIterator<Item = &'a String>) -> Result<(), Error> {
    let is_module = |name: &str| {
        name.len() <= 256 && name.split('.').all(ruff_python_stdlib::identifiers::is_identifier)
    };
    names.into_iter().zip(1..).try_for_each(|(name, count)| {
        if !is_module(name) {
            let name: String = name.chars().take(80).collect();
            return Err(Error::invalid(format!("{name:?} is not the name of a Python module")));
        }
        check_range("the number of modules to preload", count, 0..=MAX_MODULES)
    })
}
