//! Making sandboxes from a snapshot.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use warmfork_snapshots::Snapshot;

use crate::controller::Core;
use crate::error::check_range;
use crate::microvm::{Identity, Waking, random_bytes};
use crate::{Controller, Error, Sandbox};

/// Below this a monitor and a guest kernel leave nothing for code.
const MIN_MEMORY_LIMIT_MIB: u64 = 64;

/// Sandboxes to make.
#[derive(Debug, Clone)]
pub struct Fork {
    pub(crate) tag: String,
    count: usize,
    pub(crate) memory_limit_mib: Option<u64>,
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
        let snapshot = self.0.snapshots.load(&fork.tag).await?;

        let failed = AtomicBool::new(false);
        let children = (0..fork.count).map(|_| async {
            let _turn = self.0.microvm()?.starts.acquire().await;
            if failed.load(Ordering::Relaxed) {
                return Ok(None);
            }
            let child = self.0.start_child(&snapshot, &fork).await;
            failed.fetch_or(child.is_err(), Ordering::Relaxed);
            child.map(Some)
        });
        let results: Vec<Result<_, Error>> = join_all(children).await;
        if let Some(error) = results.iter().find_map(|result| result.as_ref().err()) {
            join_all(results.iter().flatten().flatten().map(Sandbox::discard)).await;
            return Err(error.clone());
        }
        let sandboxes: Vec<Sandbox> = results.into_iter().flatten().flatten().collect();
        self.0.register(&sandboxes);
        Ok(sandboxes)
    }
}

impl Core {
    async fn start_child(
        self: &Arc<Self>,
        snapshot: &Arc<Snapshot>,
        fork: &Fork,
    ) -> Result<Sandbox, Error> {
        let identity = Identity {
            id: self.new_id("sb"),
            machine_id: hex::encode(random_bytes::<16>()),
            keep_seeds: fork.keep_seeds,
            memory_limit_bytes: fork.memory_limit_mib.map(|mib| mib << 20),
        };
        let live = self.start_vm(snapshot, identity.id.clone(), &identity, Waking::Renewed).await?;
        Ok(Sandbox::new(self, identity, live, snapshot))
    }
}
