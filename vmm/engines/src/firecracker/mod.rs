//! Drives unmodified upstream Firecracker through its API.

mod api;
mod binary;
mod disk;
mod folder;
mod handshake;
mod kept;
mod prefault;
mod rate_limiter;
mod release;
mod template;
mod unloaded;
mod vm;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use async_trait::async_trait;
pub use binary::Binary;
pub use release::{RELEASE_SHA256, RELEASE_URL, unpack};
use serde_json::json;
use warmfork_control::launcher::{DISK_FILE, Memory, Program, WORK_DIR};
use warmfork_layers::Stack;

use self::disk::Disk;
use self::folder::Folder;
pub(crate) use self::kept::Kept;
use self::unloaded::{Paging, Unloaded};
use self::vm::FirecrackerVm;
use crate::error::During;
use crate::jail::{Exit, JailSpec, Jailer, Launch, Verdict};
use crate::kvm::{Kvm, cpuid_masks};
use crate::{Boot, Engine, Error, Prepared, Restore, Vm};

const API_SOCKET: &str = "api.sock";
const VSOCK_SOCKET: &str = "vsock.sock";
const LOG_PIPE: &str = "log";
const PAGES_SOCKET: &str = "pages.sock";
/// Firecracker catches SIGSYS, and exits with this status.
const EXIT_BAD_SYSCALL: i32 = 148;

pub struct Firecracker {
    jailer: Arc<Jailer>,
    kvm: Arc<Kvm>,
    binary: Binary,
}

impl Firecracker {
    pub fn new(jailer: Arc<Jailer>, kvm: Arc<Kvm>, binary: Binary) -> Self {
        Self { jailer, kvm, binary }
    }

    /// Starts a Firecracker that has no guest yet, but may have the state and memory of one.
    async fn launch(
        &self,
        spec: &JailSpec,
        mut folder: Folder,
        saved: Option<(BorrowedFd<'_>, Memory)>,
        base: &Stack,
    ) -> Result<FirecrackerVm, Error> {
        let (disk, server) = Disk::create(&self.jailer, &folder, base).await?;
        let (state, memory) = saved.unzip();
        let arguments = ["--api-sock", &in_jail(API_SOCKET), "--log-path", &in_jail(LOG_PIPE)];
        let program = Program::Firecracker {
            executable: self.binary.path.clone().into(),
            libraries: self.binary.libraries.iter().map(Into::into).collect(),
            memory,
            arguments: arguments
                .iter()
                .chain(&["--id", &spec.name])
                .map(|word| word.to_string())
                .collect(),
        };
        let disk_files = server.iter().flat_map(|server| server.descriptors(base));
        let files: Vec<_> = state.into_iter().chain(disk_files).collect();
        let log = Some(folder.make_pipe(LOG_PIPE).during("making Firecracker's log")?);
        let jail = self.jailer.launch(Launch { spec, program, files: &files, log, judge }).await?;
        folder.leave_to_launcher();
        Ok(FirecrackerVm::new(jail, folder, disk))
    }

    fn new_folder(&self, spec: &JailSpec) -> Result<Folder, Error> {
        Folder::create(self.jailer.directory_of(&spec.name)).during("making the jail's folder")
    }
}

#[async_trait]
impl Engine for Firecracker {
    fn version(&self) -> String {
        self.binary.version()
    }

    fn check_version(&self, version: &str) -> Result<(), String> {
        self.binary.check_can_restore(version)
    }

    async fn boot(&self, jail: JailSpec, boot: Boot) -> Result<Box<dyn Vm>, Error> {
        let masks =
            boot.cpu_features.map(|features| cpuid_masks(self.kvm.device.as_fd(), &features));
        let masks = masks.transpose().map_err(|error| Error::Unavailable(error.to_string()))?;
        let folder = self.new_folder(&jail)?;
        // Copied, because the jail's uid may not be allowed to read the original.
        File::open(&boot.kernel)
            .and_then(|mut kernel| std::io::copy(&mut kernel, &mut folder.create_file("kernel")?))
            .and_then(|_| {
                std::io::copy(&mut &boot.initramfs[..], &mut folder.create_file("initramfs")?)
            })
            .during("copying the kernel into the jail")?;
        let vm = self.launch(&jail, folder, None, &boot.disk).await?;
        let source = json!({
            "kernel_image_path": in_jail("kernel"),
            "initrd_path": in_jail("initramfs"),
            "boot_args": boot.kernel_args,
        });
        let drive = json!({"drive_id": "disk", "path_on_host": DISK_FILE, "is_root_device": false});
        let machine = json!({
            "vcpu_count": boot.vcpus, "mem_size_mib": boot.memory_mib, "track_dirty_pages": true,
        });
        let balloon =
            json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true});
        let mut steps = vec![
            ("/machine-config", machine),
            ("/boot-source", source),
            ("/drives/disk", drive),
            ("/vsock", json!({"guest_cid": 3, "uds_path": in_jail(VSOCK_SOCKET)})),
            ("/balloon", balloon),
        ];
        steps.extend(masks.map(|masks| ("/cpu-config", template::of(&masks))));
        steps.push(("/actions", json!({"action_type": "InstanceStart"})));
        vm.jail.start(vm.configure(&steps)).await?;
        Ok(Box::new(vm))
    }

    async fn prepare(&self, spec: JailSpec, restore: Restore) -> Result<Box<dyn Prepared>, Error> {
        let (folder, state) = (self.new_folder(&spec)?, restore.state.as_fd());
        let (mut file, mut listener) = (None, None);
        let memory = if restore.memory.is_paged() {
            listener = Some(folder.listen(PAGES_SOCKET).during("listening for the userfaultfd")?);
            Memory::Paged
        } else {
            Memory::File(file.insert(restore.memory.as_file(&self.jailer).await?).path().into())
        };
        let mut vm = self.launch(&spec, folder, Some((state, memory)), &restore.disk).await?;
        vm.depend_on_memory(file);
        let api = vm.jail.start(vm.first_connection()).await?;
        let jailer = self.jailer.clone();
        let habits = restore.habits.clone().filter(|_| listener.is_none());
        let need = restore.need;
        let paging = listener.map(|listener| Paging { listener, jailer, name: spec.name, restore });
        Ok(Box::new(Unloaded { vm, api, paging, habits, need }))
    }
}

/// A snapshot keeps these paths, so they are relative, and the same in every jail.
fn in_jail(name: &str) -> String {
    format!("{WORK_DIR}/{name}")
}

/// Firecracker exits with 0 after a KVM failure too, so its log decides.
pub(crate) fn judge(exit: &Exit) -> Verdict {
    let failures = ["KVM_EXIT_INTERNAL_ERROR", "KVM_EXIT_FAIL_ENTRY", "ENOSYS", "vcpu run"];
    match exit.code {
        EXIT_BAD_SYSCALL => Verdict::Seccomp,
        _ if exit.log.contains("exit reason on vcpu run: Shutdown") => Verdict::GuestCrashed,
        0 if !failures.iter().any(|failure| exit.log.contains(failure)) => Verdict::GuestStopped,
        _ => Verdict::Failed,
    }
}
