//! Making sandboxes from a snapshot.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use warmfork_snapshots::Snapshot;

use crate::controller::Core;
use crate::error::check_range;
use crate::guest::{Identity, Waking};
use crate::launch::check_env;
use crate::namespaces::{Parent, Purpose};
use crate::sandbox::Live;
use crate::{Controller, Error, Isolation, ParentHandle, ParentState, Rung, Sandbox, WarmSpec};

/// Below this a monitor and a guest kernel leave nothing for code.
const MIN_MEMORY_LIMIT_MIB: u64 = 64;

/// Sandboxes to make.
#[derive(Debug, Clone)]
pub struct Fork {
    pub(crate) tag: String,
    count: usize,
    pub(crate) memory_limit_mib: Option<u64>,
    keep_seeds: bool,
    env: BTreeMap<String, String>,
    min_isolation: Option<Isolation>,
    /// It continues a workspace whose own snapshot is approved.
    pub(crate) is_approved: bool,
}

impl Fork {
    /// One sandbox from the snapshot `tag`.
    pub fn new(tag: impl Into<String>) -> Self {
        Self {
            tag: tag.into(),
            count: 1,
            memory_limit_mib: None,
            keep_seeds: false,
            env: BTreeMap::new(),
            min_isolation: None,
            is_approved: false,
        }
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

    /// Sets a variable for all that each runs from now on, over the image's. Branches keep it.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Raises the floor, so that a snapshot of a weaker rung is refused.
    pub fn min_isolation(self, floor: Isolation) -> Self {
        Self { min_isolation: Some(floor), ..self }
    }
}

impl Controller {
    /// Makes all the sandboxes or none. It returns once each has been renewed and has answered.
    pub async fn fork(&self, fork: Fork) -> Result<Vec<Sandbox>, Error> {
        check_range("n", fork.count, 1..=1000)?;
        check_env(&fork.env)?;
        if let Some(limit) = fork.memory_limit_mib {
            check_range("memory_limit_mib", limit, MIN_MEMORY_LIMIT_MIB..=u32::MAX.into())?;
        }
        let snapshot = self.0.snapshots.load(&fork.tag).await?;
        if !fork.is_approved {
            self.0.approvals.check(&fork.tag, &snapshot.summary)?;
        }
        let rung = Rung::of(&snapshot.summary.machine);
        self.0.check_floor(rung, fork.min_isolation)?;
        self.0.check_rung(rung).await?;
        let nursery = match rung {
            Rung::MicroVm => None,
            _ => Some(self.0.nursery(&snapshot).await?),
        };

        let failed = AtomicBool::new(false);
        let children = (0..fork.count).map(|_| async {
            let starts = if nursery.is_some() {
                &self.0.namespaces.forks
            } else {
                &self.0.microvm()?.starts
            };
            let _turn = starts.acquire().await;
            if failed.load(Ordering::Relaxed) {
                return Ok(None);
            }
            let child = self.0.start_child(&snapshot, nursery.as_ref(), &fork).await;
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
        nursery: Option<&Arc<Parent>>,
        fork: &Fork,
    ) -> Result<Sandbox, Error> {
        let identity = Identity {
            keep_seeds: fork.keep_seeds,
            env: fork.env.clone(),
            memory_limit_bytes: fork.memory_limit_mib.map(|mib| mib << 20),
            ..Identity::named(self.new_id("sb"))
        };
        let live = match nursery {
            None => {
                self.start_vm(snapshot, identity.id.clone(), &identity, Waking::Renewed).await?
            }
            Some(parent) => {
                let size = u64::from(snapshot.summary.machine.memory_mib) << 20;
                let memory_bytes = identity.memory_limit_bytes.into_iter().fold(size, u64::min);
                Live::in_namespaces(
                    parent.start_child(&identity, memory_bytes, &self.config).await?,
                    snapshot,
                )
            }
        };
        Ok(Sandbox::new(self, identity, live, snapshot))
    }

    /// The parent that a snapshot's sandboxes are forked from. They live inside it, so when the
    /// pool lets it go, it ends with the last of them.
    async fn nursery(&self, snapshot: &Snapshot) -> Result<Arc<Parent>, Error> {
        let machine = &snapshot.summary.machine;
        let mut spec = WarmSpec::new(Rung::of(machine).as_str());
        spec.extra.insert("sandboxes_of".into(), snapshot.summary.id.clone());
        let warm = async {
            let parent =
                self.start_parent(snapshot, machine.preload.clone(), Purpose::Sandboxes).await?;
            Ok(ParentHandle::new(spec.clone(), Nursery(parent)))
        };
        let lease = self.parents.get_or_warm(&spec, Duration::ZERO, warm).await?;
        let parent = lease.state::<Nursery>().map(|nursery| nursery.0.clone());
        parent.ok_or_else(|| Error::invalid(format!("another parent has the key {}", spec.key())))
    }
}

struct Nursery(Arc<Parent>);

impl ParentState for Nursery {
    fn is_alive(&self) -> bool {
        self.0.is_alive()
    }
}
