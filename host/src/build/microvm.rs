//! Booting a guest, warming it and taking its snapshot.

use std::sync::Arc;

use warmfork_layers::Stack;
use warmfork_protocol::{READY_LINE, Request};
use warmfork_rootfs::{Cache, Kernel};
use warmfork_snapshots::{Base, Dependents, Naming, Snapshot};
use warmfork_vmm::jail::JailSpec;
use warmfork_vmm::{Boot, Vm};

use super::Build;
use crate::controller::Core;
use crate::guest::{AGENT, CallError, Enclosure, Guest, Identity, Waking};
use crate::microvm::Capture;
use crate::{Error, ErrorCode, Eval, Limits, blocking};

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
/// CPython rewrites its bytecode over a function's first calls.
const REHEARSALS: usize = 10;

impl Core {
    pub(super) async fn build_microvm(
        &self,
        build: Arc<Build>,
        own_kernel: Option<Kernel>,
    ) -> Result<Snapshot, Error> {
        let host = self.microvm()?;
        let kind = host.choose_engine(build.engine).await;
        let machine =
            host.machine(kind, (build.vcpus, build.memory_mib), build.preload.clone()).await?;
        let (cache, progress) = (Cache::at(self.config.cache_dir.clone()), build.progress.clone());
        let image = self.import_image(build.clone()).await?;
        let kernel =
            blocking(move || own_kernel.map_or_else(|| cache.default_kernel(&*progress), Ok));
        let kernel = kernel.await.map_err(Error::of_rootfs)?;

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
        self.warm_and_capture(vm, id, &build, capture)
            .await
            .map_err(|error| failed(&build.tag, error))
    }

    /// A snapshot like `base`, with `modules` imported too. It has no tag, and lasts while held.
    pub async fn import_into_layer(
        &self,
        base: &Arc<Snapshot>,
        modules: Vec<String>,
    ) -> Result<Snapshot, Error> {
        let (identity, mut machine) =
            (Identity::named(self.new_id("layer")), base.summary.machine.clone());
        machine.preload.extend(modules);
        let guest =
            &self.start_vm(base, identity.id.clone(), &identity, Waking::Renewed).await?.guest;
        let tag = format!(".{}", identity.id);
        let work = async {
            guest
                .status(Request::Warm { preload: machine.preload.clone() }, self.config.limit(300))
                .await?;
            guest.command(Request::Settle, self.config.limit(60)).await?;
            let capture = Capture {
                naming: Naming { tag: tag.clone(), ..Naming::default() },
                base: Base::Snapshot(base.clone()),
                machine,
                source: None,
                is_measured: false,
                note: None,
                is_last: true,
            };
            guest.capture(&self.snapshots, capture, |_| {}).await
        };
        let captured = work.await;
        guest.end().await;
        let layer = captured.map_err(|error| failed(&format!("on {}", base.tag), error))?;
        self.snapshots.remove(tag, Dependents::Unlink).await.map(|_| layer)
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
        let (identity, enclosure) = (Identity::named(id), Enclosure::Vm(vm.into()));
        let guest = Guest::adopt(enclosure, &identity, Waking::Renewed, &self.config).await?;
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

fn failed(what: &str, error: CallError) -> Error {
    match error {
        CallError::Host(error) => error,
        _ => Error::new(ErrorCode::BuildFailed, format!("cannot build {what}: {error}")),
    }
}

/// Takes the path that each child will take, so that no child has to load or prepare it.
async fn rehearse(guest: &Guest, identity: &Identity) -> Result<(), CallError> {
    let limits = Limits::default().timeout(guest.patience).for_agent(guest.patience);
    let limits = limits.map_err(|error| CallError::Failed(error.to_string()))?;
    for argv in [vec!["true"], vec!["sh", "-c", ":"]] {
        let argv = argv.into_iter().map(Into::into).collect();
        guest.run(Request::Exec { argv, limits }, limits.timeout, None, None).await?;
    }
    for source in ["[0.0] * 2", "pass"].repeat(REHEARSALS) {
        guest.renew(identity, guest.patience).await?;
        guest
            .run(
                Request::Eval { program: Eval::cell(source).program, limits },
                limits.timeout,
                None,
                None,
            )
            .await?;
    }
    Ok(())
}
