//! Booting a guest, warming it and taking its snapshot.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use warmfork_layers::Stack;
use warmfork_protocol::{READY_LINE, Request};
use warmfork_rootfs::{Cache, Kernel, check_ext4};
use warmfork_snapshots::{Base, Blob, Naming, Snapshot};
use warmfork_vmm::jail::JailSpec;
use warmfork_vmm::{Boot, Vm};

use crate::controller::Core;
use crate::error::check_range;
use crate::microvm::{AGENT, CallError, Capture, Guest, Identity, Waking, random_bytes};
use crate::{Controller, Engine, Error, ErrorCode, Eval, Limits, SnapshotInfo, blocking};

/// - `reboot=k panic=-1`: a guest that crashes stops at once, and its monitor exits.
/// - `init_on_alloc=0 transparent_hugepage=never`: both would dirty pages that children share.
/// - `psi=0 nowatchdog audit=0`: so would their timers and records, in a guest that is idle.
/// - `irqaffinity=0`: a short call then wakes one vCPU.
/// - `tsc=nowatchdog`: no monitor restores the TSC and kvmclock in one step, and the watchdog would
///   take the gap for a faulty TSC.
/// - The rest spares the boot from probing for hardware that is not there.
const KERNEL_ARGS: &str = "console=ttyS0 quiet reboot=k panic=-1 init_on_alloc=0 \
    transparent_hugepage=never psi=0 nowatchdog audit=0 irqaffinity=0 \
    pci=off i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd \
    tsc=nowatchdog cryptomgr.notests no_timer_check";
const MAX_EXTRA_KERNEL_ARGS_BYTES: usize = 1024;
/// CPython rewrites its bytecode over a function's first calls.
const REHEARSALS: usize = 10;

/// A snapshot to build.
#[derive(Clone)]
pub struct Build {
    tag: String,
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

    /// Overrides [`crate::Config::engine`].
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
        let is_identifier = |name: &str| {
            name.starts_with(|first: char| !first.is_numeric())
                && name.chars().all(|character| character.is_alphanumeric() || character == '_')
        };
        if let Some(module) = self.preload.iter().find(|name| !name.split('.').all(is_identifier)) {
            return Err(Error::invalid(format!("{module:?} is not the name of a Python module")));
        }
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
    /// Boots a guest, warms Python in it if it has one, and stores its snapshot.
    pub async fn build(&self, build: Build) -> Result<SnapshotInfo, Error> {
        self.0.build(Arc::new(build)).await
    }

    /// The tag of the default Python snapshot, which is built on first use, and again if it no
    /// longer runs here.
    pub async fn default_snapshot(
        &self,
        progress: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<String, Error> {
        let (tag, engine) = self.0.default_tag().await?;
        let snapshots = self.snapshots();
        let runs_here = async { self.0.microvm()?.engine_for(&*snapshots.load(&tag).await?).await };
        match runs_here.await {
            Ok(_) => return Ok(tag),
            Err(error)
                if matches!(
                    error.code(),
                    ErrorCode::SnapshotDamaged | ErrorCode::SnapshotIncompatible
                ) =>
            {
                progress(&format!("{error}; building it again"));
                // Another process may have done so first.
                let _ = snapshots.delete_force(&tag).await;
            }
            Err(_) => {}
        }
        match self.build(Build::new(&tag).engine(engine).on_progress(progress)).await {
            Err(error) if error.code() != ErrorCode::SnapshotExists => Err(error),
            _ => Ok(tag),
        }
    }
}

impl Core {
    pub async fn default_tag(&self) -> Result<(String, Engine), Error> {
        let engine = self.microvm()?.choose_engine(None).await;
        Ok((format!("default-{engine}"), engine))
    }

    async fn build(&self, build: Arc<Build>) -> Result<SnapshotInfo, Error> {
        self.snapshots.check_free(&build.tag).await?;
        let (asked, cache) = (build.clone(), Cache::at(self.config.cache_dir.clone()));
        let (own_kernel, cache) =
            blocking(move || asked.check(&cache).map(|kernel| (kernel, cache))).await?;
        let host = self.microvm()?;
        let kind = host.choose_engine(build.engine).await;
        let machine =
            host.machine(kind, (build.vcpus, build.memory_mib), build.preload.clone()).await?;
        let (kernel, image) = self.gather(build.clone(), own_kernel, cache).await?;

        (build.progress)(&format!("booting {} on the {kind} engine", build.tag));
        let id = self.new_id("build");
        let boot = Boot {
            initramfs: kernel.initramfs(AGENT),
            kernel: kernel.elf,
            kernel_args: format!("{KERNEL_ARGS} {}", build.kernel_args.join(" ")).trim_end().into(),
            vcpus: build.vcpus,
            memory_mib: build.memory_mib,
            disk: Stack::flat(image.file().clone()).map_err(|error| {
                Error::new(ErrorCode::Internal, format!("cannot open the image: {error}"))
            })?,
        };
        let jail = JailSpec { name: id.clone(), memory_limit_bytes: None };
        let vm = host.engine(kind).await?.boot(jail, boot).await.map_err(Error::of_vmm)?;
        let capture = Capture {
            naming: Naming::durable(&build.tag),
            base: Base::Image(image),
            machine,
            source: None,
            is_measured: false,
            note: None,
            is_last: true,
        };
        let snapshot =
            self.warm_and_capture(vm, id, &build, capture).await.map_err(|error| match error {
                CallError::Host(error) => error,
                _ => Error::new(
                    ErrorCode::BuildFailed,
                    format!("cannot build {}: {error}", build.tag),
                ),
            })?;
        self.snapshots.describe(&snapshot).await
    }

    async fn gather(
        &self,
        build: Arc<Build>,
        own_kernel: Option<Kernel>,
        cache: Cache,
    ) -> Result<(Kernel, Arc<Blob>), Error> {
        let progress = build.progress.clone();
        let fetch = move || {
            let image = match &build.rootfs {
                Some(path) => path.clone(),
                None => cache.default_image(&build.packages, &*build.progress)?,
            };
            Ok((own_kernel.map_or_else(|| cache.default_kernel(&*build.progress), Ok)?, image))
        };
        let (kernel, image) = blocking(fetch).await.map_err(Error::of_rootfs)?;
        progress("adding the image to the data folder");
        Ok((kernel, self.snapshots.with_store(move |store| store.import_image(&image)).await?))
    }

    /// Ends the VM either way.
    async fn warm_and_capture(
        &self,
        vm: Box<dyn Vm>,
        id: String,
        build: &Build,
        capture: Capture,
    ) -> Result<Snapshot, CallError> {
        self.await_boot(&*vm).await?;
        let machine_id = hex::encode(random_bytes::<16>());
        let identity = Identity { id, machine_id, keep_seeds: false, memory_limit_bytes: None };
        let guest = Guest::adopt(vm, &identity, Waking::Renewed, &self.config).await?;
        let work = async {
            (build.progress)("warming the interpreter");
            let warm = Request::Warm { preload: build.preload.clone() };
            if guest.status(warm, self.config.limit(300)).await?.python_version.is_some() {
                rehearse(&guest, &identity).await?;
            }
            (build.progress)("taking the snapshot");
            guest.command(Request::Settle, self.config.limit(60)).await?;
            guest
                .capture(&self.snapshots, capture, |_| (build.progress)("storing the snapshot"))
                .await
        };
        let captured = work.await;
        guest.end().await;
        captured
    }

    async fn await_boot(&self, vm: &dyn Vm) -> Result<(), CallError> {
        let (jail, limit) = (vm.jail(), self.config.limit(30));
        tokio::select! {
            () = jail.console_shows(READY_LINE) => Ok(()),
            stop = jail.stopped() => Err(CallError::Stopped(stop)),
            () = tokio::time::sleep(limit) => {
                jail.kill();
                let (seconds, console) = (limit.as_secs(), jail.stopped().await.console);
                Err(CallError::Failed(format!("the guest did not boot in {seconds} s. Its console ends:\n{console}")))
            }
        }
    }
}

/// Takes the path that each child will take, so that no child has to load or prepare it.
async fn rehearse(guest: &Guest, identity: &Identity) -> Result<(), CallError> {
    let limits = Limits::default().timeout(guest.patience).for_agent(guest.patience);
    let limits = limits.map_err(|error| CallError::Failed(error.to_string()))?;
    for argv in [vec!["true"], vec!["sh", "-c", ":"]] {
        let argv = argv.into_iter().map(Into::into).collect();
        guest.run(Request::Exec { argv, limits }, limits.timeout, None).await?;
    }
    for source in ["[0.0] * 2", "pass"].repeat(REHEARSALS) {
        guest.renew(identity, guest.patience).await?;
        guest
            .run(
                Request::Eval { program: Eval::cell(source).program, limits },
                limits.timeout,
                None,
            )
            .await?;
    }
    Ok(())
}
