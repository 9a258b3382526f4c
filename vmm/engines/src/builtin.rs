//! Drives our own monitor.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use warmfork_control::builtin::{
    Answer, Command, EXIT_GUEST_FAULT, EXIT_GUEST_POWER_OFF, EXIT_GUEST_RESET, STATE_VERSION,
};
use warmfork_control::launcher::Program;

use crate::engine::{DiskFiles, await_acceptance, while_paused};
use crate::error::During;
use crate::jail::{AsyncChannel, Exit, Jail, JailSpec, Jailer, Launch, Verdict};
use crate::kvm::Kvm;
use crate::spare::Spare;
use crate::{Boot, Capture, Disk, Engine, Error, Restore, Vm};

pub struct Builtin {
    jailer: Arc<Jailer>,
    kvm: Arc<Kvm>,
    spare: Spare<IdleMonitor>,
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
        Self { jailer, kvm, spare: Spare::new() }
    }

    /// A jail built ahead if there is one.
    async fn monitor_for_fork(&self, spec: &JailSpec) -> Result<IdleMonitor, Error> {
        let (jailer, name) = (self.jailer.clone(), format!("after-{}", spec.name));
        let next = async move {
            IdleMonitor::launch(jailer, &JailSpec { name, memory_limit_bytes: None }).await.ok()
        };
        let is_usable = |spare: &IdleMonitor| {
            spare.jail.stop().is_none()
                && spec
                    .memory_limit_bytes
                    .is_none_or(|bytes| spare.jail.limit_memory(bytes).is_ok())
        };
        match self.spare.take(next).filter(is_usable) {
            Some(spare) => Ok(spare),
            None => IdleMonitor::launch(self.jailer.clone(), spec).await,
        }
    }

    async fn start(
        &self,
        monitor: impl Future<Output = Result<IdleMonitor, Error>>,
        command: Command,
        inputs: [File; 2],
        disk: &Disk,
    ) -> Result<Box<dyn Vm>, Error> {
        let disk = DiskFiles::open(disk, self.jailer.scratch_file()?)?;
        let IdleMonitor { jail, channel } = monitor.await?;
        let control = Mutex::new(Control { channel, unanswered: 0 });
        let vm = BuiltinVm { jail, control, disk, jailer: self.jailer.clone() };
        let files = [&self.kvm.device].into_iter().chain(&inputs).chain(&vm.disk.0);
        let files: Vec<_> = files.map(AsFd::as_fd).collect();
        vm.jail.start(vm.command("start the guest", command, &files)).await?;
        Ok(Box::new(vm))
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
        let Boot { vcpus, memory_mib, kernel_args, .. } = boot;
        let command = Command::Boot { vcpus, memory_mib, kernel_args };
        self.start(
            IdleMonitor::launch(self.jailer.clone(), &jail),
            command,
            [kernel, initramfs],
            &boot.disk,
        )
        .await
    }

    async fn restore(&self, jail: JailSpec, restore: Restore) -> Result<Box<dyn Vm>, Error> {
        let state = File::open(&restore.state).during("opening the saved state")?;
        let memory = File::open(&restore.memory).during("opening the saved memory")?;
        self.start(self.monitor_for_fork(&jail), Command::Restore, [state, memory], &restore.disk)
            .await
    }
}

pub(crate) fn judge(exit: &Exit) -> Verdict {
    match exit.code {
        EXIT_GUEST_RESET | EXIT_GUEST_POWER_OFF => Verdict::GuestStopped,
        EXIT_GUEST_FAULT => Verdict::GuestCrashed,
        _ => Verdict::Failed,
    }
}

struct BuiltinVm {
    jail: Jail,
    control: Mutex<Control>,
    disk: DiskFiles,
    jailer: Arc<Jailer>,
}

struct Control {
    channel: AsyncChannel,
    /// More than one after a caller gave up waiting.
    unanswered: usize,
}

impl BuiltinVm {
    async fn command(
        &self,
        action: &'static str,
        command: Command,
        files: &[BorrowedFd<'_>],
    ) -> Result<(), Error> {
        let mut control = self.control.lock().await;
        control.channel.send(&command, files).await.during(action)?;
        control.unanswered += 1;
        loop {
            let received = control.channel.receive::<Answer>().await.during(action)?;
            let (answer, _) = received.ok_or(io::ErrorKind::UnexpectedEof).during(action)?;
            control.unanswered -= 1;
            if control.unanswered == 0 {
                return answer.map_err(|reason| Error::Refused { action, reason });
            }
        }
    }

    async fn save(&self) -> Result<[File; 3], Error> {
        let scratch = || self.jailer.scratch_file();
        let (state, memory, layer) = (scratch()?, scratch()?, scratch()?);
        self.command("save the guest", Command::Save, &[state.as_fd(), memory.as_fd()]).await?;
        let merge = self
            .disk
            .with_disk(move |mut disk| disk.merge_layers_into(layer.try_clone()?).map(|()| layer));
        Ok([state, memory, merge.await.during("saving the disk")?])
    }
}

#[async_trait]
impl Vm for BuiltinVm {
    fn jail(&self) -> &Jail {
        &self.jail
    }

    async fn connect(&self, port: u32) -> Result<UnixStream, Error> {
        let action = "connect to the guest";
        let (near, far) = UnixStream::pair().during(action)?;
        self.command(action, Command::Connect { port }, &[far.as_fd()]).await?;
        drop(far);
        await_acceptance(near).await.during(action)
    }

    async fn check_monitor(&self) -> Result<(), Error> {
        // This changes nothing in a guest that runs.
        self.command("answer", Command::Resume, &[]).await
    }

    async fn capture(&self) -> Result<Capture, Error> {
        let pause = self.command("pause the guest", Command::Pause, &[]);
        let resume = self.command("resume the guest", Command::Resume, &[]);
        self.jail.unless_stopped(while_paused(pause, self.save(), resume)).await
    }
}
