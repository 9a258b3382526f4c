//! A stage in a microVM: booting or restoring its guest, and taking its snapshot.

use std::sync::Arc;
use std::time::Duration;

use warmfork_layers::Stack;
use warmfork_protocol::{READY_LINE, Request, Setting, VSOCK_PORT};
use warmfork_rootfs::Kernel;
use warmfork_snapshots::{Base, Blob, Dependents, Machine, Naming, Snapshot};
use warmfork_vmm::jail::JailSpec;
use warmfork_vmm::{Boot, Vm};

use super::plan::{Plan, Start, Work};
use super::{Build, Outlet, failed};
use crate::controller::Core;
use crate::guest::{AGENT, CallError, Enclosure, Guest, Identity, Waking};
use crate::launch::Launch;
use crate::log::Log;
use crate::microvm::Capture;
use crate::{Error, Eval, Language, Limits};

/// - `reboot=k panic=-1`: a guest that crashes stops at once, and its monitor exits.
/// - `init_on_alloc=0 transparent_hugepage=never`: both would dirty pages that children share.
/// - `psi=0 nowatchdog audit=0`: so would their timers and records, in a guest that is idle.
/// - `irqaffinity=0`: a short call then wakes one vCPU.
/// - `lsm=`: the other security modules have no policy here, and would only touch pages.
/// - `tsc=nowatchdog`: no monitor restores the TSC and kvmclock in one step, and the watchdog would
///   take the gap for a faulty TSC.
/// - The rest spares the boot from probing for hardware that is not there.
const KERNEL_ARGS: &str = "console=ttyS0 quiet reboot=k panic=-1 init_on_alloc=0 \
    transparent_hugepage=never psi=0 nowatchdog audit=0 irqaffinity=0 lsm=landlock,yama \
    pci=off i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd \
    tsc=nowatchdog cryptomgr.notests no_timer_check";
const BOOT_POLL: Duration = Duration::from_secs(2);
/// Linux puts some frees off for 5 s, and each child would write about 75 pages to finish them.
const DELAYED_FREES: Duration = Duration::from_millis(5300);
/// CPython rewrites its bytecode over a function's first calls.
const REHEARSALS: usize = 10;

pub(super) fn kernel_args(build: &Build) -> String {
    format!("{KERNEL_ARGS} {}", build.kernel_args.join(" ")).trim_end().into()
}

impl Core {
    /// Ends the VM either way.
    pub(super) async fn run_in_microvm(
        &self,
        plan: &Plan,
        work: &Work,
        (previous, outlet): (Option<Arc<Snapshot>>, Outlet),
        log: &Log,
    ) -> Result<Snapshot, CallError> {
        let identity = Identity::named(self.new_id("build"));
        let (booted, restored);
        let (guest, base, running) = match (previous, &plan.start) {
            (Some(snapshot), _) => {
                let started =
                    self.start_vm(&snapshot, identity.id.clone(), &identity, Waking::Renewed);
                restored = started.await.map_err(CallError::Host)?;
                let running = Launch::of(&snapshot.summary.machine).map_err(CallError::Host)?;
                (&restored.guest, Base::Snapshot(snapshot), running)
            }
            (None, Start::Image(image, Some(kernel))) => {
                log.say(&format!(
                    "booting {} on the {} engine",
                    plan.build.tag, plan.machine.engine
                ));
                booted = self.boot(plan, (image, kernel), &identity).await?;
                (&booted, Base::Image(image.clone()), Launch::default())
            }
            (None, _) => unreachable!("a microVM's plan has a base or a kernel"),
        };
        let run = async {
            let launch = self.work_in_microvm(plan, work, (guest, &identity), running, log).await?;
            let machine = Machine { launch: launch.stored(), ..plan.machine.clone() };
            if matches!(work, Work::Finish) {
                log.say("taking the snapshot");
                let frees_are_done = tokio::time::sleep(DELAYED_FREES);
                guest.command(Request::Settle, self.config.limit(300)).await?;
                // Or what its threads start meanwhile would keep to one CPU.
                guest.command(Request::Thaw, self.config.limit(30)).await?;
                frees_are_done.await;
            }
            self.settle_and_capture(guest, outlet, base, machine).await
        };
        let captured = run.await;
        guest.end().await;
        captured
    }

    /// `running` is what the guest has been configured with and has started. Returns the same.
    async fn work_in_microvm(
        &self,
        plan: &Plan,
        work: &Work,
        (guest, identity): (&Guest, &Identity),
        running: Launch,
        log: &Log,
    ) -> Result<Launch, CallError> {
        let config = &self.config;
        if let Work::Step(step, digest) | Work::AfterReady(step, digest) = work {
            return step
                .carry_out(guest, (&plan.launch, digest), self, log)
                .await
                .map(|()| running);
        }
        let (setting, is_afresh) = (plan.launch.setting(), plan.reloads());
        guest.command(Request::Configure { setting, is_afresh }, config.limit(30)).await?;
        let is_started = plan.is_started(&running, work);
        if !is_started {
            guest.stop_service(config, log).await?;
        }
        plan.get_ready(guest, is_started, config, log).await?;
        if matches!(work, Work::Start) {
            return Ok(plan.launch.clone());
        }
        log.say("warming the interpreter");
        let launch = plan.start_evaluator(guest, config).await?;
        let has_interpreter = match launch.language {
            Some(Language::Node) => true,
            Some(Language::None) => false,
            _ => {
                let warm = Request::Warm { preload: plan.machine.preload.clone() };
                guest.status(warm, config.limit(300)).await?.python_version.is_some()
            }
        };
        if has_interpreter {
            rehearse(guest, identity, launch.language != Some(Language::Node)).await?;
        }
        Ok(launch)
    }

    async fn boot(
        &self,
        plan: &Plan,
        (image, kernel): (&Blob, &Kernel),
        identity: &Identity,
    ) -> Result<Guest, CallError> {
        let boot = Boot {
            initramfs: kernel.initramfs(AGENT),
            kernel: kernel.elf.clone(),
            kernel_args: kernel_args(&plan.build),
            vcpus: plan.machine.vcpus,
            memory_mib: plan.machine.memory_mib,
            cpu_features: plan.build.cpu_baseline.map(|_| plan.machine.cpu.features.clone()),
            disk: Stack::flat(image.file().clone())
                .map_err(|error| CallError::Failed(format!("cannot open the image: {error}")))?,
        };
        let jail = JailSpec { name: identity.id.clone(), memory_limit_bytes: None };
        let start = async {
            let engine = self.microvm()?.engine(plan.machine.engine.parse()?).await?;
            engine.boot(jail, boot).await.map_err(Error::of_vmm)
        };
        let vm = start.await.map_err(CallError::Host)?;
        self.await_boot(&*vm).await?;
        Guest::greet(Enclosure::Vm(vm.into()), identity, Waking::Renewed, &self.config).await
    }

    async fn settle_and_capture(
        &self,
        guest: &Guest,
        Outlet { naming, stages }: Outlet,
        base: Base,
        machine: Machine,
    ) -> Result<Snapshot, CallError> {
        // It writes back all that a step has left in the page cache.
        guest.command(Request::Settle, self.config.limit(300)).await?;
        let capture = Capture {
            naming,
            base,
            machine,
            source: None,
            is_measured: false,
            note: None,
            heritage: None,
            stages,
            is_last: true,
            early: None,
        };
        guest.capture(&self.snapshots, capture, |_| {}).await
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
            let naming = Naming { tag: tag.clone(), ..Naming::default() };
            let outlet = Outlet { naming, stages: Vec::new() };
            self.settle_and_capture(guest, outlet, Base::Snapshot(base.clone()), machine).await
        };
        let captured = work.await;
        guest.end().await;
        let layer = captured.map_err(|error| failed(&format!("on {}", base.tag), error))?;
        self.snapshots.remove(tag, Dependents::Unlink).await.map(|_| layer)
    }

    async fn await_boot(&self, vm: &dyn Vm) -> Result<(), CallError> {
        let (jail, limit) = (vm.jail(), self.config.limit(30));
        // The line is quicker, but a kernel's message can split it, and the console can be elsewhere.
        let answers = async {
            loop {
                tokio::time::sleep(BOOT_POLL).await;
                let attempt = tokio::time::timeout(self.config.limit(2), vm.connect(VSOCK_PORT));
                if let Ok(Ok(_)) = attempt.await {
                    break;
                }
            }
        };
        tokio::select! {
            () = jail.console_shows(READY_LINE) => Ok(()),
            () = answers => Ok(()),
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
async fn rehearse(guest: &Guest, identity: &Identity, is_python: bool) -> Result<(), CallError> {
    let limits = Limits::default().timeout(guest.patience).for_agent(guest.patience);
    let limits = limits.map_err(|error| CallError::Failed(error.to_string()))?;
    for argv in [vec!["true"], vec!["sh", "-c", ":"]] {
        let argv = argv.into_iter().map(Into::into).collect();
        guest
            .run(
                Request::Exec { argv, limits, setting: Setting::default(), stdin: Vec::new() },
                limits.timeout,
                None,
                None,
            )
            .await?;
    }
    let sources =
        if is_python { ["[0.0] * 2", "pass"].repeat(REHEARSALS) } else { vec!["return 0"] };
    for source in sources {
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
