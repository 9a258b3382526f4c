//! Making sandboxes from a snapshot.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use warmfork_vmm::jail::{Cause, JailSpec};
use warmfork_vmm::{Disk, Restore};

use crate::controller::Core;
use crate::error::check_range;
use crate::microvm::{CallError, Guest, Identity, random_bytes};
use crate::snapshots::Lease;
use crate::{Controller, Engine, Error, ErrorCode, Sandbox, lock};

/// Below this a monitor and a guest kernel leave nothing for code.
const MIN_MEMORY_LIMIT_MIB: u64 = 64;

/// Sandboxes to make.
#[derive(Debug, Clone)]
pub struct Fork {
    tag: String,
    count: usize,
    memory_limit_mib: Option<u64>,
    keep_seeds: bool,
}

impl Fork {
    /// One sandbox from the snapshot `tag`.
    pub fn new(tag: impl Into<String>) -> Self {
        Self { tag: tag.into(), count: 1, memory_limit_mib: None, keep_seeds: false }
    }

    /// How many to make, from 1 to 1,000.
    pub fn count(self, count: usize) -> Self {
        Self { count, ..self }
    }

    /// The most memory that each may take from the host, at least 64 MiB. It may be less than the
    /// guest's size, since pages shared with the snapshot are free.
    pub fn memory_limit_mib(self, limit: u64) -> Self {
        Self { memory_limit_mib: Some(limit), ..self }
    }

    /// Leaves Python's and numpy's global generators as the snapshot had them, to repeat a run.
    pub fn keep_seeds(self, keep_seeds: bool) -> Self {
        Self { keep_seeds, ..self }
    }
}

impl Controller {
    /// Makes all the sandboxes or none. It returns once each has been renewed and has answered.
    pub async fn fork(&self, fork: Fork) -> Result<Vec<Sandbox>, Error> {
        check_range("n", fork.count, 1..=1000)?;
        if let Some(limit) = fork.memory_limit_mib {
            check_range("memory_limit_mib", limit, MIN_MEMORY_LIMIT_MIB..=u32::MAX.into())?;
        }
        let snapshot = Arc::new(self.0.snapshots.lease(&fork.tag).await?);
        let engine = self.0.microvm()?.engine_for(&snapshot).await?;

        let failed = AtomicBool::new(false);
        let children = (0..fork.count).map(|_| async {
            let _turn = self.0.microvm()?.starts.acquire().await;
            if failed.load(Ordering::Relaxed) {
                return Ok(None);
            }
            let child = self.0.start_child(&snapshot, engine, &fork).await;
            failed.fetch_or(child.is_err(), Ordering::Relaxed);
            child.map(Some)
        });
        let results: Vec<Result<_, Error>> = join_all(children).await;
        if let Some(error) = results.iter().find_map(|result| result.as_ref().err()) {
            join_all(results.iter().flatten().flatten().map(Sandbox::end)).await;
            return Err(error.clone());
        }
        let sandboxes: Vec<Sandbox> = results.into_iter().flatten().flatten().collect();
        let entries = sandboxes.iter().map(|sandbox| (sandbox.id().to_owned(), sandbox.clone()));
        lock(&self.0.sandboxes).extend(entries);
        Ok(sandboxes)
    }
}

impl Core {
    async fn start_child(
        self: &Arc<Self>,
        snapshot: &Arc<Lease>,
        engine: Engine,
        fork: &Fork,
    ) -> Result<Sandbox, Error> {
        let identity = Identity {
            id: self.new_id("sb"),
            machine_id: hex::encode(random_bytes::<16>()),
            keep_seeds: fork.keep_seeds,
            memory_limit_bytes: fork.memory_limit_mib.map(|mib| mib << 20),
        };
        let jail =
            JailSpec { name: identity.id.clone(), memory_limit_bytes: identity.memory_limit_bytes };
        let restore = Restore {
            state: snapshot.state.path().into(),
            memory: snapshot.memory.path().into(),
            disk: Disk {
                image: snapshot.image.path().into(),
                layers: vec![snapshot.disk.path().into()],
            },
        };
        let failure =
            |code, reason: String| Error::new(code, format!("cannot fork {}: {reason}", fork.tag));
        let started = std::time::Instant::now();
        let restored = self.microvm()?.engine(engine).await?.restore(jail, restore);
        let vm = match tokio::time::timeout(self.config.limit(30), restored).await {
            Ok(restored) => {
                restored.map_err(|error| failure(ErrorCode::Internal, error.to_string()))?
            }
            Err(_) => {
                return Err(failure(
                    ErrorCode::Internal,
                    "the monitor did not start in time".into(),
                ));
            }
        };
        let restored_after = started.elapsed();
        let guest = Guest::adopt(vm, &identity, &self.config).await.map_err(|error| {
            let code = match &error {
                CallError::Stopped(stop)
                    if matches!(stop.cause, Cause::Lost(_) | Cause::Killed) =>
                {
                    ErrorCode::SandboxLost
                }
                CallError::Silent(_) => ErrorCode::GuestUnresponsive,
                CallError::Stopped(_) | CallError::Failed(_) => ErrorCode::RenewalFailed,
            };
            failure(code, format!("renewing the child failed: {error}"))
        })?;
        tracing::debug!(
            "{}: restored after {restored_after:?}, renewed after {:?}",
            identity.id,
            started.elapsed()
        );
        Ok(Sandbox::new(self, guest, identity, snapshot.clone(), engine))
    }
}
