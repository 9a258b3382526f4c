//! Taking a running guest's snapshot.
//!
//! ```text
//! copy ahead ──▶ freeze user code ──▶ pause, resume ──▶ thaw ──▶ copy the rest ──▶ tag
//! ```

use std::sync::Arc;
use std::time::{Duration, Instant};

use warmfork_protocol::Request;
use warmfork_snapshots::{Base, Captured, Change, Machine, Naming, Origin, Snapshot};
use warmfork_vmm::{Targets, Vm};

use crate::fleet::Early;
use crate::guest::{CallError, Guest};
use crate::{BranchMode, Sandbox, Snapshots, step};

/// A snapshot to take.
pub(crate) struct Capture {
    pub naming: Naming,
    pub base: Base,
    pub machine: Machine,
    /// The sandbox, and how it is to be branched. `None` for a build.
    pub source: Option<(Sandbox, BranchMode)>,
    pub is_measured: bool,
    pub note: Option<serde_json::Value>,
    pub heritage: Option<serde_json::Value>,
    /// See [`Origin::stages`].
    pub stages: Vec<String>,
    /// Unless the capture fails, no user code runs after its instant.
    pub is_last: bool,
    /// The download that must end before anything is laid over the base.
    pub early: Option<Arc<Early>>,
}

impl Guest {
    /// The guest runs on, whatever fails. Await this to its end, and let no two overlap.
    /// `on_instant` is called once the snapshot's contents are settled.
    pub async fn capture(
        &self,
        snapshots: &Snapshots,
        capture: Capture,
        on_instant: impl FnOnce(&Origin),
    ) -> Result<Snapshot, CallError> {
        if let Some(early) = &capture.early {
            early.await_whole().await.map_err(CallError::Host)?;
        }
        let is_last = capture.is_last;
        let stored = self.store(snapshots, capture, on_instant).await;
        if stored.is_err() && is_last {
            let _ = self.thaw().await;
        }
        stored
    }

    /// Forgets what `snapshot` holds, which must by now be on record as its base. If this fails,
    /// the next capture is only larger.
    pub async fn commit(&self, snapshot: &Snapshot) {
        if let Ok(vm) = self.vm() {
            let _ = self.monitor_step(vm.commit(snapshot.contents.disk.stack())).await;
        }
    }

    async fn store(
        &self,
        snapshots: &Snapshots,
        Capture {
            naming, base, machine, source, is_measured, note, heritage, stages, is_last, ..
        }: Capture,
        on_instant: impl FnOnce(&Origin),
    ) -> Result<Snapshot, CallError> {
        let (started, memory_bytes) = (Instant::now(), u64::from(machine.memory_mib) << 20);
        let disk_bytes = match &base {
            Base::Image(image) => image.bytes(),
            Base::Snapshot(snapshot) => snapshot.contents.disk.map.size(),
        };
        let drafts = snapshots.with_store(move |store| {
            Ok([store.draft(0)?, store.draft(memory_bytes)?, store.draft(disk_bytes)?])
        });
        let [state, memory, disk] = drafts.await.map_err(CallError::Host)?;
        let targets = Targets {
            state: state.file().clone(),
            memory: memory.file().clone(),
            disk: disk.file().clone(),
        };

        let precopied = self.monitor_step(self.vm()?.precopy(&targets)).await?;
        step("capture.precopied");
        if let Some((sandbox, _)) = &source {
            // It has a new overlay, which is about to be written to.
            sandbox.record().await;
        }
        let paused_for = self.keep_instant(is_last).await?;
        let (branched_from, mode) = source.map(|(it, mode)| (it.id().to_owned(), mode)).unzip();
        let is_too_slow = |mode| mode == BranchMode::Live && precopied.is_none();
        let mut origin = Origin {
            created_at_unix: crate::unix_now(),
            pause_micros: branched_from.as_ref().map(|_| paused_for.as_micros() as u64),
            mode: mode
                .map(|mode| if is_too_slow(mode) { BranchMode::Diff } else { mode }.to_string()),
            branched_from,
            diff_micros: None,
            note,
            heritage,
            stages,
        };
        on_instant(&origin);

        let changed = self.monitor_step(self.vm()?.export(&targets)).await?;
        step("capture.exported");
        origin.diff_micros = is_measured.then(|| started.elapsed().as_micros() as u64);
        let memory =
            Change { draft: memory, runs: changed.memory.union(&precopied.unwrap_or_default()) };
        let disk = Change { draft: disk, runs: changed.disk };
        let captured = Captured { origin, machine, base, state, memory, disk };
        // These share the drafts' locks.
        drop(targets);
        snapshots
            .with_store(move |store| store.publish(&naming, captured))
            .await
            .map_err(CallError::Host)
    }

    fn vm(&self) -> Result<&dyn Vm, CallError> {
        self.enclosure.vm().ok_or_else(|| CallError::Failed("only a microVM has snapshots".into()))
    }

    /// User code is frozen for it, so that none runs in a child before its renewal.
    async fn keep_instant(&self, stays_frozen: bool) -> Result<Duration, CallError> {
        let (mut time_in_captures, started) = (self.capturing.lock().await, Instant::now());
        let save = async {
            self.command(Request::Freeze, self.patience).await?;
            step("capture.frozen");
            self.volumes_are_open.send_replace(false);
            let _suspended = self.agent.suspend().await;
            self.monitor_step(self.vm()?.save()).await
        };
        let saved = save.await;
        step("capture.saved");
        let thawed = if stays_frozen { Ok(()) } else { self.thaw().await };
        *time_in_captures += started.elapsed();
        saved.and_then(|paused_for| thawed.map(|()| paused_for))
    }

    async fn monitor_step<T>(
        &self,
        work: impl Future<Output = Result<T, warmfork_vmm::Error>>,
    ) -> Result<T, CallError> {
        let done = self.within(120 * self.patience, async { Ok(work.await?) }).await;
        if let Err(CallError::Silent(_)) = done {
            self.vm()?.jail().kill_as_lost("the monitor hung while it took a snapshot");
        }
        done
    }
}
