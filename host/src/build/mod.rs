//! Making a snapshot from an image, or from another snapshot.
//!
//! ```text
//! image or base ──▶ steps ──▶ start, ready ──▶ steps after ready ──▶ warm ──▶ tag
//! ```
//!
//! Each stage runs in a sandbox made from the snapshot of the stage before it. Those snapshots have
//! hidden tags, and are the cache.

mod defaults;
mod ignore;
mod lock;
mod microvm;
mod namespaces;
mod plan;
mod recipe;
mod request;
mod settings;
mod stage;
mod step;

use std::sync::Arc;

pub use request::Build;
pub(crate) use request::check_modules;
pub use step::Step;
use warmfork_snapshots::{Naming, Origin, Snapshot};

use self::lock::StageLock;
use self::plan::{Plan, Start};
use self::request::Replaces;
use crate::controller::Core;
use crate::guest::CallError;
use crate::log::Log;
use crate::snapshots::stage_tag;
use crate::tenants::Account;
use crate::{Controller, Error, ErrorCode, EventKind, Rung, SnapshotInfo};

impl Controller {
    /// Runs the stages that no earlier build has run, and stores the snapshot. If the tag already
    /// names what this would build, nothing changes. Equal builds at once run once.
    pub async fn build(&self, build: Build) -> Result<SnapshotInfo, Error> {
        self.build_on(&self.0.account, build).await
    }

    async fn build_on(&self, account: &Account, build: Build) -> Result<SnapshotInfo, Error> {
        let core = &self.0;
        build.check()?;
        core.check_disk()?;
        core.snapshots.check_quota().await?;
        let earlier = core.holder_of_tag(&build, None).await?;
        let log = Log::new(build.progress.clone());
        let plan = core.plan(Arc::new(build)).await?;
        let _charge = account.charge(1, u64::from(plan.machine.memory_mib) << 20)?;
        let snapshot = core.carry_out(&plan, &log).await?;
        if earlier.as_ref() != Some(&snapshot.summary.id) {
            core.journal.note(EventKind::SnapshotCreated, &snapshot.tag);
        }
        core.snapshots.describe(&snapshot).await
    }
}

/// How a stage's snapshot is to be stored.
struct Outlet {
    naming: Naming,
    stages: Vec<String>,
}

impl Outlet {
    fn origin(&self) -> Origin {
        let created_at_unix = crate::unix_now();
        Origin { created_at_unix, stages: self.stages.clone(), ..Origin::default() }
    }
}

impl Core {
    async fn carry_out(&self, plan: &Plan, log: &Log) -> Result<Arc<Snapshot>, Error> {
        let (build, keys, last) = (&plan.build, plan.keys(), plan.stages.len() - 1);
        self.holder_of_tag(build, Some(&keys[last])).await?;
        let mut previous =
            if let Start::Snapshot(base) = &plan.start { Some(base.clone()) } else { None };
        let mut next = 0;
        loop {
            let _turn = StageLock::take(&self.config.data_dir, &keys[next], log).await?;
            let found = self.snapshots.last_built(&keys[next..], &build.tag).await?;
            let (done, snapshot) = match found.filter(|_| build.uses_cache) {
                Some((offset, snapshot)) => {
                    (next..=next + offset)
                        .for_each(|index| log.say(&format!("{} (cached)", plan.title(index))));
                    (next + offset, snapshot)
                }
                None => {
                    log.say(&plan.title(next));
                    (next, self.run_stage(plan, next, previous, log).await?.into())
                }
            };
            if done == last {
                return self.claim_tag(plan, snapshot).await;
            }
            (next, previous) = (done + 1, Some(snapshot));
        }
    }

    async fn run_stage(
        &self,
        plan: &Plan,
        index: usize,
        previous: Option<Arc<Snapshot>>,
        log: &Log,
    ) -> Result<Snapshot, Error> {
        self.snapshots.check_quota().await?;
        let replaced = self.snapshots.summary(&plan.build.tag).await.ok();
        let outlet = self.outlet(plan, index).await?;
        let work = &plan.stages[index].work;
        let ran = match plan.rung {
            Rung::MicroVm => self.run_in_microvm(plan, work, (previous, outlet), log).await,
            _ => self.run_in_namespaces(plan, work, (previous, outlet), log).await,
        };
        let snapshot = ran.map_err(|error| failed(&plan.failure_title(index), error))?;
        if snapshot.tag == plan.build.tag {
            self.snapshots.release_stages(replaced).await;
        }
        Ok(snapshot)
    }

    async fn outlet(&self, plan: &Plan, index: usize) -> Result<Outlet, Error> {
        let (mut stages, build) = (plan.keys(), &plan.build);
        if index + 1 == stages.len() {
            let replaces = self.holder_of_tag(build, Some(&stages[index])).await?;
            let parents = match &plan.start {
                Start::Snapshot(base) => vec![base.summary.id.clone()],
                Start::Image(..) => Vec::new(),
            };
            return Ok(Outlet {
                naming: Naming { replaces, parents, ..Naming::durable(&build.tag) },
                stages,
            });
        }
        stages.truncate(index + 1);
        let tag = stage_tag(&stages[index]);
        // One that is there is damaged, or not to be used.
        let hidden = tag.clone();
        let replaces =
            self.snapshots.with_store(move |store| store.node(&hidden)).await?.map(|node| node.id);
        // A folder in the cache is named by the digests of its edits.
        let is_durable = plan.rung != Rung::MicroVm;
        Ok(Outlet { naming: Naming { tag, replaces, is_durable, ..Naming::default() }, stages })
    }

    /// Gives the build's tag to a finished snapshot, which may have another.
    async fn claim_tag(
        &self,
        plan: &Plan,
        snapshot: Arc<Snapshot>,
    ) -> Result<Arc<Snapshot>, Error> {
        let tag = &plan.build.tag;
        if snapshot.tag == *tag {
            return Ok(snapshot);
        }
        let replaced = self.snapshots.summary(tag).await.ok();
        let outlet = self.outlet(plan, plan.stages.len() - 1).await?;
        let claimed = self.snapshots.with_store(move |store| {
            let described = (outlet.origin(), snapshot.summary.machine.clone());
            store.derive(&outlet.naming, &snapshot, described, None)
        });
        let claimed = claimed.await?;
        self.snapshots.release_stages(replaced).await;
        Ok(claimed.into())
    }

    /// The id of the snapshot that has the build's tag, if it may lose it. Until the build's `key`
    /// is known, any built snapshot may turn out to be the same.
    async fn holder_of_tag(
        &self,
        build: &Build,
        key: Option<&String>,
    ) -> Result<Option<String>, Error> {
        let taken = match self.snapshots.check_free(&build.tag).await {
            Err(error) if error.code() == ErrorCode::SnapshotExists => error,
            other => return other.map(|()| None),
        };
        let stages = self.snapshots.summary(&build.tag).await.map(|summary| summary.origin.stages);
        let stages = stages.unwrap_or_default();
        let may_replace = match (build.replaces, stages.last()) {
            (Replaces::Any, _) | (Replaces::Built, Some(_)) => true,
            (Replaces::Nothing, Some(own)) => key.is_none_or(|key| key == own),
            (_, None) => false,
        };
        if !may_replace {
            return Err(Error::new(
                taken.code(),
                format!("{taken}: use another tag, or ask to replace it"),
            ));
        }
        if key.is_some() && key == stages.last() && build.uses_cache {
            // In a fleet this fetches it, and the build then finds that it is done.
            let _ = self.snapshots.with_tag(&build.tag, |_, _| Ok(())).await;
        }
        self.snapshots.to_replace(&build.tag).await
    }
}

fn failed(what: &str, error: CallError) -> Error {
    match error {
        CallError::Host(error) if error.code() != ErrorCode::BuildFailed => error,
        _ => Error::new(ErrorCode::BuildFailed, format!("cannot build {what}: {error}")),
    }
}
