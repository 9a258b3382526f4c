//! Making a snapshot of a sandbox, which runs on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use warmfork_snapshots::{Naming, Origin, Store};

use super::Sandbox;
use crate::controller::Core;
use crate::guest::random_bytes;
use crate::snapshots::Reservation;
use crate::{
    Error, ErrorCode, EventKind, SnapshotInfo, SnapshotStatus, Update, joined, lock, spawn,
};

/// How many of its own branches a sandbox remembers, as parents of its next.
const MAX_ANCESTRY: usize = 64;

/// A snapshot to make of a sandbox.
#[derive(Debug, Clone, Default)]
pub struct Branch {
    tag: Option<String>,
    mode: BranchMode,
    measure_diff: bool,
    parent_tag: Option<String>,
    durable: bool,
    marks: Update,
    allows_secrets: bool,
}

/// forkd's kinds of branch. Each stores only what changed, outlives its source, and pauses it as
/// briefly as its engine can.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BranchMode {
    /// Does not report the time that its changes took.
    #[default]
    Full,
    /// Does, and can be linked to a parent.
    Diff,
    /// Memory is copied while the guest runs. An engine that cannot do that takes a diff.
    Live,
}

crate::config::named!(BranchMode, "a mode", Full = "full", Diff = "diff", Live = "live");

impl Branch {
    /// A full branch with this tag. The default has a tag made up for it.
    pub fn new(tag: impl Into<String>) -> Self {
        Self { tag: Some(tag.into()), ..Self::default() }
    }

    /// How it is taken.
    pub fn mode(self, mode: BranchMode) -> Self {
        Self { mode, ..self }
    }

    /// Reports [`SnapshotInfo::diff_time`] for a full branch too.
    #[doc(hidden)]
    pub fn measure_diff(self, measure_diff: bool) -> Self {
        Self { measure_diff, ..self }
    }

    /// Links a diff to the snapshot that its sandbox was forked from or rolled back to, which this
    /// must name. That one is then deleted only with its dependents, or by force.
    pub fn parent_tag(self, tag: impl Into<String>) -> Self {
        Self { parent_tag: Some(tag.into()), ..self }
    }

    /// Returns only when the snapshot would survive a power loss, and not as soon as it can be
    /// forked.
    pub fn durable(self, durable: bool) -> Self {
        Self { durable, ..self }
    }

    /// Gives the snapshot a label: see [`Update::labels`].
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.marks.labels.get_or_insert_default().insert(key.into(), value.into());
        self
    }

    /// Has the snapshot deleted after this long.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { marks: self.marks.ttl(Some(ttl)), ..self }
    }

    /// Lets it hold the sandbox's [secrets](crate::Fork::secret), which all its children then have.
    pub fn allow_secrets(self, allows_secrets: bool) -> Self {
        Self { allows_secrets, ..self }
    }
}

impl From<&str> for Branch {
    fn from(tag: &str) -> Self {
        Self::new(tag)
    }
}

/// A branch whose instant has passed, and which is being written. It goes on if this is dropped.
#[derive(Debug)]
pub struct PendingBranch {
    info: SnapshotInfo,
    task: JoinHandle<Result<SnapshotInfo, Error>>,
}

impl PendingBranch {
    /// What was known at its instant.
    pub fn info(&self) -> &SnapshotInfo {
        &self.info
    }

    /// Waits until it can be forked.
    pub async fn finished(self) -> Result<SnapshotInfo, Error> {
        joined(self.task).await
    }
}

impl Sandbox {
    /// Stores the sandbox's memory, disk and processes, from one instant, as a snapshot. The
    /// sandbox runs on, with its calls, also if this fails. Branches of one sandbox take turns.
    ///
    /// ```no_run
    /// use warmfork::{Branch, Controller, Eval, Fork, Sandbox};
    ///
    /// # async fn example(controller: Controller, sandbox: Sandbox) -> Result<(), warmfork::Error> {
    /// sandbox.eval(Eval::cell("x = 6")).await?;
    /// sandbox.branch(Branch::new("six")).await?;
    /// for child in controller.fork(Fork::new("six").count(2)).await? {
    ///     assert_eq!(child.eval(Eval::cell("x * 7")).await?.value.as_deref(), Some("42"));
    /// }
    /// sandbox.eval(Eval::cell("del x")).await?;
    /// sandbox.rollback("six").await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn branch(&self, branch: impl Into<Branch>) -> Result<SnapshotInfo, Error> {
        joined(self.spawn_branch(branch.into(), None).await?).await
    }

    /// Like [`Self::branch`], but returns as soon as the instant has passed. Should the rest fail,
    /// the tag is listed as failed.
    pub async fn begin_branch(&self, branch: impl Into<Branch>) -> Result<PendingBranch, Error> {
        let (announce, instant) = oneshot::channel();
        let task = self.spawn_branch(branch.into(), Some(announce)).await?;
        match instant.await {
            Ok(info) => Ok(PendingBranch { info, task }),
            Err(_) => Err(joined(task).await.expect_err("only a failure has no instant")),
        }
    }

    /// A task of its own, so that a caller who leaves cannot leave the guest frozen.
    async fn spawn_branch(
        &self,
        branch: Branch,
        mut announce: Option<oneshot::Sender<SnapshotInfo>>,
    ) -> Result<JoinHandle<Result<SnapshotInfo, Error>>, Error> {
        self.check_microvm("a branch")?;
        let tag = branch.tag.clone().unwrap_or_else(|| {
            let now = crate::unix_now();
            format!("branch-{}-{now}-{}", self.id(), hex::encode(random_bytes::<2>()))
        });
        let (sandbox, core) = (self.clone(), self.core()?);
        branch.marks.check()?;
        core.check_disk()?;
        let reservation = core.snapshots.reserve(&tag).await?;
        Ok(spawn(async move {
            let mut has_answered = false;
            let on_instant = |origin: &Origin| {
                let info = reservation.describe(|info| {
                    info.mode = origin.mode.as_ref().and_then(|mode| mode.parse().ok());
                    info.pause = origin.pause_micros.map(Duration::from_micros);
                });
                has_answered = announce.take().is_some_and(|caller| caller.send(info).is_ok());
            };
            let branched = sandbox.take_branch(&core, tag, branch, &reservation, on_instant).await;
            if let (Err(error), true) = (&branched, has_answered) {
                reservation
                    .describe(|info| info.status = SnapshotStatus::Failed(error.to_string()));
            }
            branched
        }))
    }

    async fn take_branch(
        &self,
        core: &Core,
        tag: String,
        branch: Branch,
        reservation: &Reservation,
        on_instant: impl FnOnce(&Origin),
    ) -> Result<SnapshotInfo, Error> {
        let started = Instant::now();
        let mut stopwatch = core.timings.branch(started);
        // It wakes a sandbox that has paused for being idle.
        let _presence = self.visit(None).await?.leave_guest();
        let turn = self.0.turn.lock().await;
        stopwatch.lap("queue");
        let parents = self.parents_of(core, &branch).await?;
        let live = self.live()?;
        self.check_secrets(&tag, &branch)?;
        let is_linked = branch.parent_tag.is_some();
        let mut capture = live.capture(
            Naming { tag, parents, is_linked, ..Naming::default() },
            self,
            branch.mode,
        );
        capture.is_measured |= branch.measure_diff;
        reservation.describe(|info| {
            info.rung = Some(crate::Rung::MicroVm);
            (info.vcpus, info.memory_mib) =
                (capture.machine.vcpus.into(), capture.machine.memory_mib.into());
            (info.engine, info.branched_from) =
                (capture.machine.engine.parse().ok(), Some(self.id().into()));
        });
        let on_instant = |origin: &Origin| {
            stopwatch.lap("capture");
            stopwatch.record("pause", Duration::from_micros(origin.pause_micros.unwrap_or(0)));
            on_instant(origin);
        };
        let captured = live.guest.capture(&core.snapshots, capture, on_instant).await;
        let snapshot = Arc::new(captured.map_err(|error| self.explain(&live, error))?);
        let old_base = std::mem::replace(&mut *lock(&live.base), snapshot.clone());
        {
            let history = &mut lock(&self.0.state).history;
            history.branch_count += 1;
            history.branches.insert(0, snapshot.summary.id.clone());
            history.branches.truncate(MAX_ANCESTRY);
        }
        self.record().await;
        crate::step("branch.recorded");
        live.guest.commit(&snapshot).await;
        crate::step("branch.committed");
        stopwatch.lap("store");
        core.journal.note(EventKind::SnapshotCreated, &snapshot.tag);
        drop((old_base, turn));
        let finish = async {
            if branch.marks.labels.is_some() || branch.marks.ttl.is_some() {
                core.snapshots.update(&snapshot.tag, branch.marks).await?;
            }
            match branch.durable {
                true => core.snapshots.make_durable(&snapshot.tag).await.map(Some),
                false => Ok(None),
            }
        };
        match finish.await {
            Ok(durable) => {
                stopwatch.lap("finish");
                stopwatch.record("total", started.elapsed());
                core.snapshots.describe(durable.as_ref().unwrap_or(&snapshot)).await
            }
            Err(error) => {
                let _ = core.snapshots.delete_force(&snapshot.tag).await;
                Err(error)
            }
        }
    }

    fn check_secrets(&self, tag: &str, branch: &Branch) -> Result<(), Error> {
        let id = self.id();
        match (lock(&self.0.state).terms.heritage.has_secrets, branch.allows_secrets) {
            (true, false) => {
                let message = format!(
                    "sandbox {id} has secrets, which every child of the branch would get: \
                     give `allow_secrets` if that is meant"
                );
                return Err(Error::new(ErrorCode::SecretsInSandbox, message));
            }
            (true, true) => tracing::warn!("allow_secrets: {tag} gets the secrets of sandbox {id}"),
            (false, _) => {}
        }
        Ok(())
    }

    /// The ids of the snapshots that a branch may be listed under, nearest first.
    async fn parents_of(&self, core: &Core, branch: &Branch) -> Result<Vec<String>, Error> {
        let history = lock(&self.0.state).history.clone();
        let Some(asked) = &branch.parent_tag else { return Ok(history.ancestry()) };
        if branch.mode != BranchMode::Diff {
            return Err(Error::invalid("parent_tag needs the mode `diff`"));
        }
        if *asked != history.snapshot_tag {
            let (id, own) = (self.id(), history.snapshot_tag);
            return Err(Error::invalid(format!("parent_tag must be {own}, which {id} came from")));
        }
        match core.snapshots.with_tag(asked, Store::node).await? {
            Some(node) if node.id == history.snapshot_id => Ok(vec![node.id]),
            _ => Err(Error::invalid(format!("parent_tag {asked} has been deleted since the fork"))),
        }
    }
}
