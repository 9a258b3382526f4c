//! A guest of Firecracker, and its captures.
//!
//! Firecracker writes a diff, at its own offsets, while its guest stands still, and then forgets
//! which pages were dirty. So the file stays until it is committed, and a later diff goes into it.

use std::fs::File;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use warmfork_control::builtin::DiskRates;
use warmfork_control::launcher::SPILL_DIR;
use warmfork_layers::{Runs, Stack, sparse};

use super::disk::Disk;
use super::folder::Folder;
use super::{API_SOCKET, VSOCK_SOCKET, api, rate_limiter};
use crate::engine::{await_acceptance, blocking};
use crate::error::During;
use crate::habits::Watch;
use crate::jail::Jail;
use crate::memory::MemoryFile;
use crate::{Changed, Error, KeptVm, Pager, Parcel, Targets, Throttle, Vm, adoption};

const LISTENING_LINE: &str = "Listening on API socket";
/// How often to try the API socket of a release that words the line above differently.
const LISTENING_FALLBACK: Duration = Duration::from_millis(250);
const SAVED_STATE: &str = "state";
const SAVED_MEMORY: &str = "memory";

pub(crate) struct FirecrackerVm {
    pub jail: Jail,
    pub pager: Option<Pager>,
    pub watch: Option<Watch>,
    pub restored_at: Option<Instant>,
    /// Held for as long as it is mapped.
    pub memory_file: Option<Arc<MemoryFile>>,
    pub(super) folder: Folder,
    pub(super) disk: Disk,
    /// Whether it can take diffs: their pages are known only by the holes between them.
    takes_diffs: OnceLock<bool>,
    /// Locked during a save, which lifts them for a moment.
    disk_rates: Mutex<DiskRates>,
}

impl FirecrackerVm {
    pub(super) fn new(jail: Jail, folder: Folder, disk: Disk) -> Self {
        if let Disk::Served(.., lifeline) = &disk {
            jail.depend_on("disk server", lifeline.clone());
        }
        let (pager, watch, restored_at, memory_file, takes_diffs, disk_rates) = Default::default();
        Self { jail, pager, watch, restored_at, memory_file, folder, disk, takes_diffs, disk_rates }
    }

    pub fn depend_on_memory(&mut self, file: Option<Arc<MemoryFile>>) {
        if let Some(server) = file.as_ref().and_then(|file| file.server()) {
            self.jail.depend_on_jail("memory server", server);
        }
        self.memory_file = file;
    }

    /// Resumes a guest that an earlier controller left paused, after any save that is under way.
    pub async fn recover(&self) -> Result<(), Error> {
        let mut socket = self.api().await?;
        if api::ask(&mut socket, "answer", "GET", "/", &Value::Null).await?["state"] != "Paused" {
            return Ok(());
        }
        // A resume shuts vsock until the guest acknowledges a reset, which only a save sends it.
        api::call(&mut socket, "save the guest", "PUT", "/snapshot/create", &self.save_request()?)
            .await?;
        api::call(&mut socket, "resume the guest", "PATCH", "/vm", &json!({"state": "Resumed"}))
            .await
    }

    /// Makes the first calls.
    pub async fn configure(&self, steps: &[(&str, Value)]) -> Result<(), Error> {
        let mut socket = self.first_connection().await?;
        for (path, body) in steps {
            api::call(&mut socket, "start the guest", "PUT", path, body).await?;
        }
        Ok(())
    }

    pub async fn first_connection(&self) -> Result<UnixStream, Error> {
        loop {
            let listening = self.jail.log.wait_for(&[LISTENING_LINE]);
            let announced = tokio::time::timeout(LISTENING_FALLBACK, listening).await.is_ok();
            match self.folder.connect(API_SOCKET).await {
                Err(_) if !announced => {}
                result => return result.during("connecting to Firecracker"),
            }
        }
    }

    async fn api(&self) -> Result<UnixStream, Error> {
        self.folder.connect(API_SOCKET).await.during("connecting to Firecracker")
    }

    fn spill(&self) -> Result<Folder, Error> {
        self.jail.open_folder(SPILL_DIR).map(Folder::borrow).during("opening the spill folder")
    }

    fn save_request(&self) -> Result<Value, Error> {
        let spill = self.spill()?;
        let kind = if *self.takes_diffs.get_or_init(|| spill.keeps_exact_holes()) {
            "Diff"
        } else {
            "Full"
        };
        Ok(json!({
            "snapshot_type": kind,
            "snapshot_path": format!("{SPILL_DIR}/{SAVED_STATE}"),
            "mem_file_path": format!("{SPILL_DIR}/{SAVED_MEMORY}"),
        }))
    }

    async fn save_while_paused(&self) -> Result<Duration, Error> {
        let request = self.save_request()?;
        let (mut socket, disk_file) = (self.api().await?, self.disk.prepare()?);
        self.jail.make_room_for_capture(true);
        let (paused, resumed) = (json!({"state": "Paused"}), json!({"state": "Resumed"}));
        let rates = self.disk_rates.lock().await;

        let stopped = Instant::now();
        api::call(&mut socket, "pause the guest", "PATCH", "/vm", &paused).await?;
        tracing::trace!(target: "step", step = "capture.paused");
        let saved = self.save_unlimited(&mut socket, &request, *rates).await;
        let held = if saved.is_ok() { self.disk.hold(disk_file).await } else { Ok(()) };
        let resume = api::call(&mut socket, "resume the guest", "PATCH", "/vm", &resumed).await;
        let paused_for = stopped.elapsed();

        // A guest that cannot be resumed must not pass for one that has hung itself.
        resume.inspect_err(|error| self.jail.kill_as_lost(&error.to_string()))?;
        saved.and(held).map(|()| paused_for)
    }

    /// Firecracker would save the disk's limits too, and every child would inherit them.
    async fn save_unlimited(
        &self,
        socket: &mut UnixStream,
        request: &Value,
        rates: DiskRates,
    ) -> Result<(), Error> {
        let is_limited = rates != DiskRates::default();
        if is_limited {
            rate_limiter::set(socket, DiskRates::default()).await?;
        }
        let saved = api::call(socket, "save the guest", "PUT", "/snapshot/create", request).await;
        if is_limited {
            // It must not run on without them.
            let limited = rate_limiter::set(socket, rates).await;
            limited.inspect_err(|error| self.jail.kill_as_lost(&error.to_string()))?;
        }
        saved
    }

    async fn export_memory(&self, target: &Arc<File>) -> Result<Runs, Error> {
        let (spill, is_diff) = (self.spill()?, self.takes_diffs.get() == Some(&true));
        let target = target.clone();
        let export = move || {
            let (memory, size) = (spill.read_file(SAVED_MEMORY)?, sparse::length(&target)?);
            let written: Runs = sparse::extents(&memory)?.within(0..size).collect();
            sparse::copy_runs(&memory, 0, &target, &written)?;
            Ok(if is_diff { written } else { (0..size).into() })
        };
        blocking(export).await.during("saving the memory")
    }
}

#[async_trait]
impl Vm for FirecrackerVm {
    fn jail(&self) -> &Jail {
        &self.jail
    }

    fn pager(&self) -> Option<&Pager> {
        self.pager.as_ref()
    }

    async fn note_progress(&self) {
        if let Some(watch) = &self.watch {
            watch.look().await;
        }
    }

    fn restored_at(&self) -> Option<Instant> {
        self.restored_at
    }

    fn keep(&self, files: &mut Parcel) -> io::Result<KeptVm> {
        super::Kept::of(self, files).map(adoption::Kept::Firecracker).map(KeptVm)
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
        api::call(&mut self.api().await?, "answer", "GET", "/", &Value::Null).await
    }

    async fn throttle(&self, throttle: Throttle) -> Result<(), Error> {
        let (millicores, rates) = throttle.checked()?;
        let limit = async {
            self.jail.limit_cpu(millicores).await?;
            let mut current = self.disk_rates.lock().await;
            // Noted first, so that a save lifts them even if this call is given up.
            if rates != DiskRates::default() {
                *current = rates;
            }
            rate_limiter::set(&mut self.api().await?, rates).await.map(|()| *current = rates)
        };
        self.jail.unless_stopped(limit).await
    }

    async fn precopy(&self, targets: &Targets) -> Result<Option<Runs>, Error> {
        // If there is still no room for what a failed capture left, the guest is spared a pause.
        if let Disk::Served(overlays, ..) = &self.disk {
            overlays.export_leftovers(&targets.disk).await?;
            overlays.prepare()?;
        }
        if self.spill().is_ok_and(|spill| spill.read_file(SAVED_MEMORY).is_ok()) {
            self.export_memory(&targets.memory).await?;
        }
        Ok(None)
    }

    async fn save(&self) -> Result<Duration, Error> {
        self.jail.unless_stopped(self.save_while_paused()).await
    }

    async fn export(&self, targets: &Targets) -> Result<Changed, Error> {
        let export = async {
            let (spill, files) = (self.spill()?, targets.clone());
            let state = blocking(move || files.copy_state(&spill.read_file(SAVED_STATE)?));
            state.await.during("saving the state")?;
            self.export_memory(&targets.memory).await
        };
        let memory = self.jail.unless_stopped(export).await?;
        Ok(Changed { memory, disk: self.disk.export(&targets.disk).await? })
    }

    async fn commit(&self, disk: Stack) -> Result<(), Error> {
        self.disk.commit(disk).await?;
        let spill = self.spill()?;
        blocking(move || spill.remove_file(SAVED_MEMORY)).await.during("removing a diff")?;
        self.jail.make_room_for_capture(false);
        Ok(())
    }
}
