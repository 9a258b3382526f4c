//! Drives our own monitor.

mod kept;
mod vm;

use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use async_trait::async_trait;
use warmfork_control::builtin::{
    Command, EXIT_GUEST_FAULT, EXIT_GUEST_POWER_OFF, EXIT_GUEST_RESET, Prefault, Reply,
    STATE_VERSION,
};
use warmfork_control::launcher::Program;
use warmfork_layers::Stack;

pub(crate) use self::kept::Kept;
use self::vm::{BuiltinVm, wrong_answer};
use crate::error::During;
use crate::habits::Watch;
use crate::jail::{AsyncChannel, Exit, Jail, JailSpec, Jailer, Launch, Verdict};
use crate::kvm::Kvm;
use crate::overlays::Overlays;
use crate::pager::open_userfaultfd_device;
use crate::spare::Spares;
use crate::{Boot, Engine, Error, Need, Pager, Prepared, Restore, Vm};

const START: &str = "start the guest";

pub struct Builtin {
    jailer: Arc<Jailer>,
    kvm: Arc<Kvm>,
    spare: Spares<IdleMonitor>,
}

/// A jailed monitor that has no guest, and has been given no file.
struct IdleMonitor {
    jail: Jail,
    channel: AsyncChannel,
}

impl IdleMonitor {
    async fn launch(jailer: Arc<Jailer>, spec: &JailSpec) -> Result<Self, Error> {
        let (channel, far) = AsyncChannel::pair().during("making a channel")?;
        let launch =
            Launch { spec, program: Program::Builtin, files: &[far.as_fd()], log: None, judge };
        Ok(Self { jail: jailer.launch(launch).await?, channel })
    }
}

impl Builtin {
    pub fn new(jailer: Arc<Jailer>, kvm: Arc<Kvm>) -> Self {
        Self { jailer, kvm, spare: Spares::default() }
    }

    /// A jail built ahead if there is one.
    async fn monitor_for_fork(&self, spec: &JailSpec) -> Result<IdleMonitor, Error> {
        let (jailer, name) = (self.jailer.clone(), format!("after-{}", spec.name));
        let next = move |_| {
            let (jailer, spec) =
                (jailer.clone(), JailSpec { name: name.clone(), memory_limit_bytes: None });
            async move { IdleMonitor::launch(jailer, &spec).await.ok() }
        };
        let if_usable = |mut spare: IdleMonitor| {
            let limited = spec.memory_limit_bytes.map(|bytes| spare.jail.limit_memory(bytes));
            (spare.jail.stop().is_none() && limited.transpose().is_ok()).then_some(spare)
        };
        match self.spare.take(1, next).and_then(if_usable) {
            Some(spare) => Ok(spare),
            None => IdleMonitor::launch(self.jailer.clone(), spec).await,
        }
    }

    /// Has the monitor make its memory, and starts the process that fills it.
    async fn page_in(&self, vm: &BuiltinVm, name: &str, restore: &Restore) -> Result<Pager, Error> {
        let (action, device) = ("make memory for userfaultfd", open_userfaultfd_device());
        let device: Vec<_> = device.iter().map(AsFd::as_fd).collect();
        let command =
            Command::PageMemory { memory_mib: (restore.memory.stack.size() >> 20) as u32 };
        match vm.monitor.call(action, &command, &device).await? {
            (Reply::Regions(regions), faults) if faults.len() == 1 => {
                Pager::start(&self.jailer, name, regions, faults[0].as_fd(), restore).await
            }
            _ => Err(wrong_answer(action)),
        }
    }
}

#[async_trait]
impl Engine for Builtin {
    fn version(&self) -> String {
        STATE_VERSION.to_string()
    }

    fn check_version(&self, version: &str) -> Result<(), String> {
        if version == self.version() {
            return Ok(());
        }
        Err(format!(
            "it needs version {version} of the built-in engine, and this is {STATE_VERSION}"
        ))
    }

    async fn boot(&self, jail: JailSpec, boot: Boot) -> Result<Box<dyn Vm>, Error> {
        let kernel = File::open(&boot.kernel).during("opening the kernel")?;
        let mut initramfs = self.jailer.scratch_file()?;
        initramfs
            .write_all(&boot.initramfs)
            .and_then(|()| initramfs.rewind())
            .during("writing the initramfs")?;
        let Boot { vcpus, memory_mib, kernel_args, cpu_features, disk, .. } = boot;
        let (overlays, overlay) = Overlays::create(&self.jailer, disk.size())?;
        let IdleMonitor { jail, channel } = IdleMonitor::launch(self.jailer.clone(), &jail).await?;
        let vm = BuiltinVm::new(jail, channel, overlays);
        let files = [&self.kvm.device, &kernel, &initramfs, &overlay].map(AsFd::as_fd);
        let files: Vec<_> = files.into_iter().chain(disk.descriptors()).collect();
        let command = Command::Boot { vcpus, memory_mib, kernel_args, cpu_features };
        vm.jail.start(vm.monitor.call::<Reply>(START, &command, &files)).await?;
        Ok(Box::new(vm))
    }

    async fn prepare(&self, spec: JailSpec, restore: Restore) -> Result<Box<dyn Prepared>, Error> {
        let (overlays, overlay) = Overlays::create(&self.jailer, restore.disk.size())?;
        let is_paged = restore.memory.is_paged();
        let mapped = if is_paged { None } else { Some(restore.memory.plain(&self.jailer).await?) };
        let IdleMonitor { jail, channel } = match restore.need {
            Need::Now => self.monitor_for_fork(&spec).await?,
            Need::Next | Need::Later => IdleMonitor::launch(self.jailer.clone(), &spec).await?,
        };
        let mut vm = BuiltinVm::new(jail, channel, overlays);
        if is_paged {
            let pager = vm.jail.start(self.page_in(&vm, &spec.name, &restore)).await?;
            pager.attach(&mut vm.jail);
            vm.pager = Some(pager);
        }
        let files = [&self.kvm.device, &restore.state, &overlay].map(AsFd::as_fd);
        let stacks = [&restore.disk].into_iter().chain(mapped).flat_map(Stack::descriptors);
        let files: Vec<_> = files.into_iter().chain(stacks).collect();
        let habits = restore.habits.as_ref().filter(|_| !is_paged);
        let prefault = habits.map(|habits| habits.next(restore.need)).unwrap_or_default();
        let pupil = habits.filter(|_| matches!(prefault, Prefault::Watched));
        let command = Command::Restore(prefault);
        let (reply, _) = vm.jail.start(vm.monitor.call(START, &command, &files)).await?;
        if let (Some(habits), Reply::Regions(regions)) = (pupil, reply) {
            vm.watch = Some(Watch::new(habits.clone(), vm.jail.pid(), regions));
        }
        // A trim would hide pages from a watch, and would wait for a vCPU that waits for its disk.
        vm.wants_trim = vm.watch.is_none() && !restore.disk.is_supplied();
        Ok(Box::new(Restored(vm)))
    }
}

struct Restored(BuiltinVm);

#[async_trait]
impl Prepared for Restored {
    fn jail(&mut self) -> &mut Jail {
        &mut self.0.jail
    }

    async fn start(self: Box<Self>) -> Result<Box<dyn Vm>, Error> {
        let vm = self.0;
        vm.jail.start(vm.monitor.call::<Reply>(START, &Command::Start, &[])).await?;
        Ok(Box::new(vm))
    }
}

pub(crate) fn judge(exit: &Exit) -> Verdict {
    match exit.code {
        EXIT_GUEST_RESET | EXIT_GUEST_POWER_OFF => Verdict::GuestStopped,
        EXIT_GUEST_FAULT => Verdict::GuestCrashed,
        _ => Verdict::Failed,
    }
}
