//! Sandboxes that are forked before anyone asks for them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::Notify;
use warmfork_protocol::Request;
use warmfork_snapshots::Snapshot;

use crate::controller::Core;
use crate::error::check_range;
use crate::fork::Newborn;
use crate::guest::Identity;
use crate::{Controller, Error, ErrorCode, Eval, Fork, Limits, lock};

const DEMAND_WINDOW: Duration = Duration::from_secs(5);
const DEMAND_WINDOWS: usize = 12;
const TICK: Duration = Duration::from_secs(1);
/// A refill waits this long, so that it does not compete with the first call of what was taken.
const COURTESY: Duration = Duration::from_millis(100);
const FORKS_AT_ONCE: usize = 4;

/// How a snapshot's pool stands.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolInfo {
    /// Its snapshot.
    pub tag: String,
    /// Its size with no demand.
    pub min: usize,
    /// The size that it grows to at most.
    pub max: usize,
    /// The size that it is making for.
    pub target: usize,
    /// How many sandboxes it has.
    pub ready: usize,
    /// How many sandboxes it has given.
    pub hits: u64,
    /// How many it was asked for and did not have.
    pub misses: u64,
    /// Why it is not being filled.
    pub warning: Option<String>,
}

#[derive(Default)]
pub(crate) struct Pools(Mutex<BTreeMap<String, Arc<Pool>>>);

struct Pool {
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    info: PoolInfo,
    /// Each with its snapshot's id, since the tag may pass to another.
    ready: VecDeque<(String, Newborn)>,
    /// When each window began, and how many were asked for in it.
    demand: VecDeque<(Instant, usize)>,
    is_closed: bool,
}

impl Controller {
    /// Keeps from `min` to `max` sandboxes of a snapshot ready, as demand goes, for forks to take.
    /// It fills in the background. A pool that is there already changes its size.
    pub async fn set_pool(&self, tag: &str, min: usize, max: usize) -> Result<PoolInfo, Error> {
        check_range("min", min, 0..=1000)?;
        check_range("max", max, min..=1000)?;
        self.0.snapshot_to_fork(&Fork::new(tag)).await?;
        let mut pools = lock(&self.0.pools.0);
        let pool = pools.entry(tag.into()).or_insert_with(|| {
            let (tag, warning) = (tag.to_owned(), None);
            let info = PoolInfo { tag, min, max, target: 0, ready: 0, hits: 0, misses: 0, warning };
            let (ready, demand) = Default::default();
            let state = Mutex::new(State { info, ready, demand, is_closed: false });
            let pool = Arc::new(Pool { state, changed: Notify::new() });
            tokio::spawn(pool.clone().keep(Arc::downgrade(&self.0)));
            pool
        });
        let mut state = lock(&pool.state);
        (state.info.min, state.info.max) = (min, max);
        pool.changed.notify_one();
        Ok(state.describe())
    }

    /// Every pool, by tag.
    pub fn pools(&self) -> Vec<PoolInfo> {
        lock(&self.0.pools.0).values().map(|pool| lock(&pool.state).describe()).collect()
    }

    /// Ends a pool, and the sandboxes that it still has.
    pub async fn delete_pool(&self, tag: &str) -> Result<(), Error> {
        let pool = lock(&self.0.pools.0).remove(tag);
        let missing = || Error::new(ErrorCode::PoolNotFound, format!("{tag:.80} has no pool"));
        end(pool.ok_or_else(missing)?.close()).await;
        Ok(())
    }
}

impl Pools {
    /// Up to `count` children of `snapshot`.
    pub fn take(&self, snapshot: &Snapshot, count: usize) -> Vec<Newborn> {
        let Some(pool) = lock(&self.0).get(&snapshot.tag).cloned() else { return Vec::new() };
        let (mut state, mut taken) = (lock(&pool.state), Vec::new());
        while taken.len() < count
            && let Some((id, newborn)) = state.ready.pop_front()
        {
            if id == snapshot.summary.id && newborn.is_alive() {
                taken.push(newborn);
            }
        }
        match state.demand.back_mut() {
            Some((began, asked)) if began.elapsed() < DEMAND_WINDOW => *asked += count,
            _ => state.demand.push_back((Instant::now(), count)),
        }
        state.info.hits += taken.len() as u64;
        state.info.misses += (count - taken.len()) as u64;
        pool.changed.notify_one();
        taken
    }

    /// Returns whether there was one to end.
    pub async fn give_one_up(&self) -> bool {
        let spare = lock(&self.0).values().find_map(|pool| lock(&pool.state).ready.pop_back());
        let Some(spare) = spare else { return false };
        end([spare]).await;
        // Its place is freed by a task that the same end has woken.
        tokio::time::sleep(Duration::from_millis(1)).await;
        true
    }

    pub fn close_all(&self) {
        std::mem::take(&mut *lock(&self.0)).into_values().for_each(|pool| drop(pool.close()));
    }
}

impl Pool {
    fn close(&self) -> VecDeque<(String, Newborn)> {
        let mut state = lock(&self.state);
        state.is_closed = true;
        self.changed.notify_one();
        std::mem::take(&mut state.ready)
    }

    async fn keep(self: Arc<Self>, core: Weak<Core>) {
        while let Some(core) = core.upgrade().filter(|_| !lock(&self.state).is_closed) {
            let adjusted = self.adjust(&core).await;
            drop(core);
            lock(&self.state).info.warning = adjusted.as_ref().err().map(Error::to_string);
            if !adjusted.unwrap_or(false)
                && tokio::time::timeout(TICK, self.changed.notified()).await.is_ok()
            {
                tokio::time::sleep(COURTESY).await;
            }
        }
        self.close();
    }

    /// Takes a step toward its target. Returns whether it made any.
    async fn adjust(&self, core: &Arc<Core>) -> Result<bool, Error> {
        let tag = lock(&self.state).info.tag.clone();
        let current = core.snapshots.summary(&tag).await.map(|summary| summary.id);
        let (surplus, wanted) = {
            let mut state = lock(&self.state);
            let is_good = |(id, newborn): &(String, Newborn)| {
                current.as_ref().is_ok_and(|current| current == id) && newborn.is_alive()
            };
            state.ready.retain(is_good);
            let PoolInfo { target, ready, .. } = state.describe();
            (state.ready.split_off(target.min(ready)), target.saturating_sub(ready))
        };
        end(surplus).await;
        if current.map(|_| wanted)? == 0 {
            return Ok(false);
        }
        let snapshot = core.snapshot_to_fork(&Fork::new(tag)).await?;
        let fill = |_| async {
            let newborn = core.start_spare(&snapshot).await?;
            let mut state = lock(&self.state);
            if !state.is_closed {
                state.ready.push_back((snapshot.summary.id.clone(), newborn));
            }
            Ok(true)
        };
        let filled = join_all((0..wanted.min(FORKS_AT_ONCE)).map(fill)).await;
        filled.into_iter().try_fold(true, |_, filled| filled)
    }
}

impl State {
    fn describe(&mut self) -> PoolInfo {
        self.demand.retain(|(began, _)| began.elapsed() < DEMAND_WINDOW * DEMAND_WINDOWS as u32);
        let peak = self.demand.iter().map(|(_, asked)| *asked).max().unwrap_or(0);
        let target = peak.clamp(self.info.min, self.info.max);
        PoolInfo { target, ready: self.ready.len(), ..self.info.clone() }
    }
}

impl Core {
    async fn start_spare(&self, snapshot: &Arc<Snapshot>) -> Result<Newborn, Error> {
        self.check_disk()?;
        let identity = Identity::named(self.new_id("sb"));
        let ticket = self.admit_spare(identity.most_memory(snapshot))?;
        let parent = self.parent_for(snapshot).await?;
        let newborn = self.start_child(snapshot, parent.as_ref(), identity, ticket).await?;
        // So that the pages of a first eval are in place. A guest with no interpreter says so.
        let guest = &newborn.live.guest;
        let limits = Limits::default().timeout(guest.patience).for_agent(guest.patience)?;
        let program = Eval::cell("[0.0] * 2").program;
        let status = guest.status(Request::Ping, guest.patience).await;
        if status.is_ok_and(|status| status.python_version.is_some()) {
            let _ = guest
                .run_unnoted(Request::Eval { program, limits }, limits.timeout, None, None)
                .await;
        }
        Ok(newborn)
    }
}

async fn end(spares: impl IntoIterator<Item = (String, Newborn)>) {
    join_all(spares.into_iter().map(async |(_, newborn)| newborn.live.guest.end().await)).await;
}
