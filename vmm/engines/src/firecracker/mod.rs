//! Drives unmodified upstream Firecracker through its API.

mod api;
mod binary;
mod folder;
mod release;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
pub use binary::Binary;
pub use release::{RELEASE_SHA256, RELEASE_URL, unpack};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use warmfork_control::launcher::{DISK_FILE, Program, WORK_DIR};

use self::folder::Folder;
use crate::engine::{DiskFiles, await_acceptance, while_paused};
use crate::error::During;
use crate::jail::{Exit, Jail, JailSpec, Jailer, Launch, Verdict};
use crate::{Boot, Capture, Disk, Engine, Error, Restore, Vm};

const API_SOCKET: &str = "api.sock";
const VSOCK_SOCKET: &str = "vsock.sock";
const LOG_PIPE: &str = "log";
const LISTENING_LINE: &str = "Listening on API socket";
/// How often to try the API socket of a release that words the line above differently.
const LISTENING_FALLBACK: Duration = Duration::from_millis(250);
/// Firecracker catches SIGSYS, and exits with this status.
const EXIT_BAD_SYSCALL: i32 = 148;

pub struct Firecracker {
    jailer: Arc<Jailer>,
    binary: Binary,
}

impl Firecracker {
    pub fn new(jailer: Arc<Jailer>, binary: Binary) -> Self {
        Self { jailer, binary }
    }

    /// Starts a Firecracker that has no guest yet. It sees `files`, each under the name given.
    async fn launch(
        &self,
        spec: &JailSpec,
        mut folder: Folder,
        files: &[(&str, &Path)],
        disk: &Disk,
    ) -> Result<FirecrackerVm, Error> {
        let disk = DiskFiles::open(disk, self.jailer.scratch_file()?)?;
        let served = self.jailer.confinement().fuse.is_none();
        let flat_disk = if served { None } else { Some(flatten(&disk, &folder).await?) };
        let arguments = ["--api-sock", &in_jail(API_SOCKET), "--log-path", &in_jail(LOG_PIPE)];
        let program = Program::Firecracker {
            executable: self.binary.path.clone().into(),
            libraries: self.binary.libraries.iter().map(Into::into).collect(),
            files: files.iter().map(|(name, path)| (name.to_string(), path.into())).collect(),
            arguments: arguments
                .iter()
                .chain(&["--id", &spec.name])
                .map(|word| word.to_string())
                .collect(),
        };
        let (lifeline, servers_end) = lifeline().during("making a channel")?;
        let disk_files = [servers_end.as_fd()].into_iter().chain(disk.0.iter().map(AsFd::as_fd));
        let disk_files: Vec<_> = disk_files.filter(|_| served).collect();
        let log = Some(folder.make_pipe(LOG_PIPE).during("making Firecracker's log")?);
        let jail =
            self.jailer.launch(Launch { spec, program, files: &disk_files, log, judge }).await?;
        folder.leave_to_launcher();
        if served {
            jail.depend_on("disk server", lifeline);
        }
        Ok(FirecrackerVm { jail, folder, disk, flat_disk, jailer: self.jailer.clone() })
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
        let folder = self.new_folder(&jail)?;
        // Copied, because the jail's uid may not be allowed to read the original.
        File::open(&boot.kernel)
            .and_then(|mut kernel| std::io::copy(&mut kernel, &mut folder.create_file("kernel")?))
            .and_then(|_| {
                std::io::copy(&mut &boot.initramfs[..], &mut folder.create_file("initramfs")?)
            })
            .during("copying the kernel into the jail")?;
        let vm = self.launch(&jail, folder, &[], &boot.disk).await?;
        let source = json!({
            "kernel_image_path": in_jail("kernel"),
            "initrd_path": in_jail("initramfs"),
            "boot_args": boot.kernel_args,
        });
        let drive = json!({"drive_id": "disk", "path_on_host": DISK_FILE, "is_root_device": false});
        let steps = [
            ("/machine-config", json!({"vcpu_count": boot.vcpus, "mem_size_mib": boot.memory_mib})),
            ("/boot-source", source),
            ("/drives/disk", drive),
            ("/vsock", json!({"guest_cid": 3, "uds_path": in_jail(VSOCK_SOCKET)})),
            ("/actions", json!({"action_type": "InstanceStart"})),
        ];
        vm.start(&steps).await
    }

    async fn restore(&self, jail: JailSpec, restore: Restore) -> Result<Box<dyn Vm>, Error> {
        let files = [("state", restore.state.as_path()), ("memory", &restore.memory)];
        let vm = self.launch(&jail, self.new_folder(&jail)?, &files, &restore.disk).await?;
        let load = json!({
            "snapshot_path": "state",
            "mem_backend": {"backend_type": "File", "backend_path": "memory"},
            "resume_vm": true,
        });
        vm.start(&[("/snapshot/load", load)]).await
    }
}

/// A snapshot keeps these paths, so they are relative, and the same in every jail.
fn in_jail(name: &str) -> String {
    format!("{WORK_DIR}/{name}")
}

/// Our end, and a blocking end for the disk server.
fn lifeline() -> std::io::Result<(UnixStream, std::os::unix::net::UnixStream)> {
    let (near, far) = std::os::unix::net::UnixStream::pair()?;
    near.set_nonblocking(true)?;
    Ok((UnixStream::from_std(near)?, far))
}

async fn flatten(disk: &DiskFiles, folder: &Folder) -> Result<File, Error> {
    let flat = folder.create_file(DISK_FILE).during("copying the disk")?;
    disk.with_disk(move |mut disk| disk.flatten_into(&flat).map(|()| flat))
        .await
        .during("copying the disk")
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

struct FirecrackerVm {
    jail: Jail,
    folder: Folder,
    disk: DiskFiles,
    /// Where FUSE is missing, the plain copy that the guest writes to in place of the overlay.
    flat_disk: Option<File>,
    jailer: Arc<Jailer>,
}

impl FirecrackerVm {
    async fn start(self, steps: &[(&str, Value)]) -> Result<Box<dyn Vm>, Error> {
        let work = async {
            let mut socket = self.first_connection().await?;
            for (path, body) in steps {
                api::call(&mut socket, "start the guest", "PUT", path, body).await?;
            }
            Ok(())
        };
        self.jail.start(work).await?;
        Ok(Box::new(self))
    }

    async fn first_connection(&self) -> Result<UnixStream, Error> {
        loop {
            let listening = self.jail.log.wait_for(&[LISTENING_LINE]);
            let announced = tokio::time::timeout(LISTENING_FALLBACK, listening).await.is_ok();
            match self.folder.connect(API_SOCKET).await {
                Err(_) if !announced => {}
                result => return result.during("connecting to Firecracker"),
            }
        }
    }

    async fn call(
        &self,
        action: &'static str,
        method: &str,
        path: &str,
        body: Value,
    ) -> Result<(), Error> {
        let mut socket = self.folder.connect(API_SOCKET).await.during(action)?;
        api::call(&mut socket, action, method, path, &body).await
    }

    async fn save(&self) -> Result<[File; 3], Error> {
        let paths = json!({"snapshot_path": in_jail("saved-state"), "mem_file_path": in_jail("saved-memory")});
        let saved = self.call("save the guest", "PUT", "/snapshot/create", paths).await;
        // Taken even after a failure, so that a half-written file gives its space back.
        let [state, memory] =
            ["saved-state", "saved-memory"].map(|name| self.folder.take_file(name));
        saved?;
        let layer = self.jailer.scratch_file()?;
        let flat = self.flat_disk.as_ref().map(File::try_clone);
        let merge = self.disk.with_disk(move |mut disk| {
            flat.map(|flat| disk.copy_changes_from(&flat?)).transpose()?;
            disk.merge_layers_into(layer.try_clone()?).map(|()| layer)
        });
        let layer = merge.await.during("saving the disk")?;
        Ok([
            state.during("reading the saved state")?,
            memory.during("reading the saved memory")?,
            layer,
        ])
    }
}

#[async_trait]
impl Vm for FirecrackerVm {
    fn jail(&self) -> &Jail {
        &self.jail
    }

    async fn connect(&self, port: u32) -> Result<UnixStream, Error> {
        let connect = async {
            let mut stream = self.folder.connect(VSOCK_SOCKET).await?;
            stream.write_all(format!("CONNECT {port}\n").as_bytes()).await?;
            await_acceptance(stream).await
        };
        connect.await.during("connect to the guest")
    }

    async fn check_monitor(&self) -> Result<(), Error> {
        self.call("answer", "GET", "/", Value::Null).await
    }

    async fn capture(&self) -> Result<Capture, Error> {
        let pause = self.call("pause the guest", "PATCH", "/vm", json!({"state": "Paused"}));
        let resume = self.call("resume the guest", "PATCH", "/vm", json!({"state": "Resumed"}));
        self.jail.unless_stopped(while_paused(pause, self.save(), resume)).await
    }
}
