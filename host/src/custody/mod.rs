//! Sandboxes that outlive their controller.
//!
//! Each change to one is told to the [`keeper`], which holds its descriptors, and to the [`roster`],
//! which outlasts the host. The next controller adopts what the keeper has, and reports the rest of
//! the roster as lost. Whatever the keeper was never told of ends with this process.

mod adoption;
mod descriptors;
mod keeper;
mod roster;
mod scribe;

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub(crate) use adoption::Inheritance;
pub(crate) use descriptors::Share;
use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};

use self::scribe::Task;
use crate::controller::Core;
use crate::{Controller, Error, ErrorCode, Rung, Sandbox, SandboxState, blocking, lock};

/// A predecessor that has been signalled takes a moment to notice.
const NOTICE_TIME: Duration = Duration::from_millis(500);

pub(crate) struct Custody {
    /// Locked until it begins to stop. A successor that gets this one waits for the other.
    serving: Mutex<Option<File>>,
    /// Locked until it can no longer change a sandbox.
    owning: File,
    tasks: mpsc::UnboundedSender<Task>,
    _descriptors: Option<Share>,
}

pub(crate) struct Claim {
    serving: File,
    owning: File,
}

/// A change that the keeper has, on its way to the roster.
pub(crate) struct Recorded(Option<oneshot::Receiver<()>>);

impl Recorded {
    pub async fn rostered(self) {
        if let Some(written) = self.0 {
            let _ = written.await;
        }
    }
}

impl Core {
    /// Waits for a controller that is stopping, which may still pause or resume a sandbox. `None` if
    /// this one is to have no custody.
    pub async fn claim_custody(&self) -> Result<Option<Claim>, Error> {
        if self.config.keep_time.is_none() {
            return Ok(None);
        }
        let folder = folder(self);
        let claim = blocking(move || claim(&folder))
            .await
            .map_err(|error| unreachable_keeper(self, error))?;
        if claim.is_none() {
            tracing::warn!(
                "another daemon serves this data folder, so this one's sandboxes end with it"
            );
        }
        Ok(claim)
    }

    /// Adopts what the last controller left. The paused sandboxes must be registered by now.
    pub async fn take_custody(
        self: &Arc<Self>,
        Claim { serving, owning }: Claim,
    ) -> Result<(), Error> {
        let reached = keeper::Keeper::reach(self).await;
        let (keeper, held) = reached.map_err(|error| unreachable_keeper(self, error))?;
        let roster = self.snapshots.with_store(|store| store.records(roster::KIND)).await?;
        let inheritance = Inheritance::read(self, held, roster, keeper.pid)?;

        // Nothing may fail from here on: a sandbox that is dropped is killed.
        let tasks = scribe::start(self, keeper, inheritance.keys());
        let _descriptors = self.config.tenant.as_ref().map(|_| Share::of_tenant());
        let serving = Some(serving).into();
        let _ = self.custody.set(Custody { serving, owning, tasks, _descriptors });
        inheritance.adopt(self).await;
        Ok(())
    }

    /// Fails unless the keeper, and a successor, would have descriptors for `count` more sandboxes.
    pub fn reserve_descriptors(&self, rung: Rung, count: usize) -> Result<Vec<Share>, Error> {
        match self.custody.get() {
            Some(_) => Share::reserve(rung, count),
            None => Ok((0..count).map(|_| Share::of_sandbox(rung)).collect()),
        }
    }

    /// Call this after each change to what a record holds, and before the change is answered.
    pub async fn record(&self, sandboxes: &[Sandbox]) -> Recorded {
        let (Some(custody), (done, told)) = (self.custody.get(), oneshot::channel()) else {
            return Recorded(None);
        };
        let _ = custody.tasks.send(Task::Record(sandboxes.to_vec(), done));
        Recorded(told.await.ok())
    }

    /// The roster's own sync comes a moment after each change, which may be after this process.
    async fn sync_roster(&self) {
        if let Err(error) = self.snapshots.with_store(|store| store.sync_records()).await {
            tracing::warn!("the roster of sandboxes may not survive a power loss: {error}");
        }
    }

    /// Once every sandbox has been recorded as gone.
    pub async fn end_custody(&self) {
        let (Some(custody), (done, ended)) = (self.custody.get(), oneshot::channel()) else {
            return;
        };
        let _ = custody.tasks.send(Task::End(done));
        let _ = ended.await;
        self.sync_roster().await;
        lock(&custody.serving).take();
        let _ = custody.owning.unlock();
    }
}

impl Controller {
    /// Has a controller that starts on its data folder from now on wait to adopt its sandboxes.
    /// One that starts earlier runs beside it, and adopts nothing.
    #[doc(hidden)]
    pub fn expect_successor(&self) {
        self.0.custody.get().map(|custody| lock(&custody.serving).take());
    }

    /// Like [`Self::shut_down`], but its sandboxes run on for [`crate::Config::keep_time`]. The
    /// process must then end by [`std::process::exit`], since what is dropped is ended.
    #[doc(hidden)]
    pub async fn hand_over(&self) {
        let core = &self.0;
        if core.custody.get().is_none() || core.config.keep_time == Some(Duration::ZERO) {
            return self.shut_down().await;
        }
        self.expect_successor();
        core.pools.close_all();
        core.parents.drain();
        let sandboxes = self.sandboxes();
        // One that is cut short is undone, as after a kill.
        let still = join_all(sandboxes.iter().map(Sandbox::hold_still));
        let _ = tokio::time::timeout(core.config.limit(30), still).await;
        core.record(&sandboxes).await.rostered().await;
        if sandboxes.iter().any(|it| it.info().state == SandboxState::Running) {
            core.sync_roster().await;
            core.snapshots.settle().await;
        } else {
            core.end_custody().await;
            self.shut_down().await;
        }
    }
}

fn unreachable_keeper(core: &Core, error: io::Error) -> Error {
    let message = format!("cannot reach the keeper in {}: {error}", folder(core).display());
    Error::new(ErrorCode::Unavailable, message)
}

fn folder(core: &Core) -> PathBuf {
    core.config.data_dir.join("keeper")
}

/// `None` if another controller serves the folder.
fn claim(folder: &Path) -> io::Result<Option<Claim>> {
    // Whoever reaches the keeper has every sandbox.
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let (serving, since) = (File::create(folder.join("serving"))?, Instant::now());
    while serving.try_lock().is_err() {
        if since.elapsed() > NOTICE_TIME {
            return Ok(None);
        }
        std::thread::sleep(NOTICE_TIME / 50);
    }
    let owning = File::create(folder.join("owning"))?;
    if owning.try_lock().is_err() {
        tracing::info!("waiting for the last daemon to finish its requests");
        owning.lock()?;
    }
    Ok(Some(Claim { serving, owning }))
}
