//! The pool of warm parents.

mod capacity;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{ParentHandle, ParentState, WarmSpec, lineage};
use crate::reapers::{Clock, MAX_AGE};
use crate::{Error, lock};

const MAX_IDLE: Duration = Duration::from_secs(1800);

/// Warm parents and start-up artifacts, by key. Clones are handles to one pool.
///
/// An entry goes when it is the least recently used of too many, when it has been idle for 1,800 s,
/// and at the age of 3,600 s. Only its age takes one that is leased, or is another's base.
#[derive(Debug, Clone)]
pub struct ParentRegistry(Arc<Pool>);

#[derive(Debug)]
struct Pool {
    capacity: usize,
    clock: Clock,
    entries: Mutex<BTreeMap<String, Entry>>,
    /// Held by the one caller who warms a key.
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

#[derive(Debug)]
struct Entry {
    parent: ParentHandle,
    created: Duration,
    last_used: Duration,
    borrows: u64,
    /// Each lease holds a clone.
    leases: Arc<()>,
}

/// A parent in use, which the pool keeps until this is dropped.
#[derive(Debug)]
pub struct Lease {
    parent: ParentHandle,
    key: String,
    held: Option<Arc<()>>,
    registry: ParentRegistry,
}

/// What a [`ParentRegistry`] holds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PoolStats {
    /// Its entries.
    pub warm_parents: usize,
    /// The most that it keeps, unless more are leased, beside the parents of `monty` and `wasm`.
    pub max_parents: usize,
    /// The entries of each rung, or kind of artifact.
    pub by_kind: BTreeMap<String, usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Reason {
    Capacity,
    Idle,
    MaxAge,
    Dead,
    /// It has too little life left for a new run, and ends with its last child.
    Retired,
    Drain,
}

struct Artifact<T>(Arc<T>);

impl<T: Send + Sync + 'static> ParentState for Artifact<T> {}

impl ParentRegistry {
    /// A pool sized by the host's cores and memory. `max_parents` can lower that, down to 2.
    pub fn new(max_parents: Option<usize>) -> Self {
        Self::with_clock(capacity::of_host(max_parents), Clock::default())
    }

    pub(crate) fn for_config(config: &crate::Config) -> Self {
        Self::with_clock(capacity::of_host(config.max_parents), config.clock.clone())
    }

    fn with_clock(capacity: usize, clock: Clock) -> Self {
        Self(Arc::new(Pool { capacity, clock, entries: Mutex::default(), turns: Mutex::default() }))
    }

    /// The parent with this key, unless it is dead or has expired.
    pub fn acquire(&self, key: &str) -> Option<Lease> {
        self.acquire_lasting(key, Duration::ZERO)
    }

    /// Adds a parent. If its key is taken, the older parent stays, and the newcomer is closed.
    /// Fails if its base is not in the pool, so no parent can descend from itself.
    pub fn register(&self, parent: ParentHandle) -> Result<Lease, Error> {
        self.insert(parent.spec().key(), parent, self.0.clock.now())
    }

    /// The live parent that holds all of `wanted`'s modules with the fewest others, or else the
    /// one that holds the most of them and no other. It will last for `lasting`.
    pub fn nearest(&self, wanted: &WarmSpec, lasting: Duration) -> Option<Lease> {
        let mut ranked: Vec<_> = lock(&self.0.entries)
            .iter()
            .filter_map(|(key, entry)| {
                Some((lineage::distance(&entry.parent, wanted)?, key.clone()))
            })
            .collect();
        ranked.sort();
        ranked.iter().find_map(|(_, key)| self.acquire_lasting(key, lasting))
    }

    /// Shares a read-only start-up artifact among all who name the same `parts`, in any order. Its
    /// key is `kind`, a colon, and 16 hex digits of SHA-256 over them. With no parts, or if another
    /// type has the key, each caller gets a fresh one.
    pub async fn artifact<T: Send + Sync + 'static, E>(
        &self,
        kind: &str,
        parts: &[impl AsRef<str>],
        build: impl Future<Output = Result<T, E>>,
    ) -> Result<Arc<T>, E> {
        if parts.is_empty() {
            return build.await.map(Arc::new);
        }
        let mut parts: Vec<_> = parts.iter().map(AsRef::as_ref).collect();
        parts.sort_unstable();
        let key = format!("{kind}:{}", hex::encode(&Sha256::digest(parts.join("\0"))[..8]));
        let _turn = self.turn(&key).await;
        if let Some(shared) =
            self.acquire(&key).and_then(|it| Some(it.state::<Artifact<T>>()?.0.clone()))
        {
            return Ok(shared);
        }
        let built = Arc::new(build.await?);
        let parent = ParentHandle::new(WarmSpec::new(kind), Artifact(built.clone()));
        let _ = self.insert(key, parent, self.0.clock.now());
        Ok(built)
    }

    /// Closes what is idle, too old or dead, and returns the keys.
    pub fn reap(&self) -> Vec<String> {
        let now = self.0.clock.now();
        self.evict(|entries| {
            entries
                .iter()
                .find_map(|(key, entry)| Some((key.clone(), expiry(entries, key, entry, now)?)))
        })
    }

    /// Closes everything, and returns the keys.
    pub fn drain(&self) -> Vec<String> {
        self.evict(|entries| Some((entries.keys().next()?.clone(), Reason::Drain)))
    }

    /// Counts its entries.
    pub fn stats(&self) -> PoolStats {
        let (entries, mut by_kind) = (lock(&self.0.entries), BTreeMap::new());
        for entry in entries.values() {
            *by_kind.entry(entry.parent.spec().backend.clone()).or_default() += 1;
        }
        PoolStats { warm_parents: entries.len(), max_parents: self.0.capacity, by_kind }
    }

    /// The parent for `spec`. One caller's `warm` makes it, while the others wait.
    pub(crate) async fn get_or_warm(
        &self,
        spec: &WarmSpec,
        lasting: Duration,
        warm: impl Future<Output = Result<ParentHandle, Error>>,
    ) -> Result<Lease, Error> {
        let key = spec.key();
        let _turn = self.turn(&key).await;
        if let Some(lease) = self.acquire_lasting(&key, lasting) {
            return Ok(lease);
        }
        // Its own timer starts while it warms.
        let created = self.0.clock.now();
        self.insert(key, warm.await?, created)
    }

    async fn turn(&self, key: &str) -> impl Drop + use<> {
        let turn = {
            let mut turns = lock(&self.0.turns);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(key).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(key.into(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }

    fn acquire_lasting(&self, key: &str, lasting: Duration) -> Option<Lease> {
        let now = self.0.clock.now();
        self.evict(|entries| {
            let entry = entries.get(key)?;
            let is_too_old = (now + lasting).saturating_sub(entry.created) > MAX_AGE;
            Some((
                key.into(),
                expiry(entries, key, entry, now).or(is_too_old.then_some(Reason::Retired))?,
            ))
        });
        lock(&self.0.entries).get_mut(key).map(|entry| self.lease(key, entry))
    }

    fn insert(
        &self,
        key: String,
        mut parent: ParentHandle,
        mut created: Duration,
    ) -> Result<Lease, Error> {
        drop(self.acquire(&key));
        let mut entries = lock(&self.0.entries);
        let refusal = match (entries.get_mut(&key), &parent.spec().base_key) {
            (Some(older), _) => Some(Ok(self.lease(&key, older))),
            (None, None) => None,
            (None, Some(base_key)) => match entries.get(base_key) {
                None => {
                    Some(Err(Error::invalid(format!("the base {base_key} is not in the pool"))))
                }
                Some(base) => {
                    // A layer holds its base's memory, and so is as old.
                    (created, parent.base) = (base.created, Some(base.parent.clone().into()));
                    None
                }
            },
        };
        if let Some(outcome) = refusal {
            drop(entries);
            close(&key, parent);
            return outcome;
        }
        let entry =
            Entry { parent, created, last_used: created, borrows: 0, leases: Arc::default() };
        let lease = self.lease(&key, entries.entry(key.clone()).or_insert(entry));
        drop(entries);
        self.trim();
        Ok(lease)
    }

    fn lease(&self, key: &str, entry: &mut Entry) -> Lease {
        (entry.last_used, entry.borrows) = (self.0.clock.now(), entry.borrows + 1);
        let (parent, held) = (entry.parent.clone(), Some(entry.leases.clone()));
        Lease { parent, key: key.into(), held, registry: self.clone() }
    }

    fn trim(&self) {
        self.evict(|entries| {
            let placed = || entries.iter().filter(|(_, entry)| entry.parent.takes_a_place());
            (placed().count() > self.0.capacity).then_some(())?;
            let spare = placed().filter(|(key, entry)| !is_needed(entries, key, entry));
            let (key, _) = spare.min_by_key(|(_, entry)| entry.last_used)?;
            Some((key.clone(), Reason::Capacity))
        });
    }

    /// Removes entries for as long as `pick` names one, and closes them outside the lock.
    fn evict(
        &self,
        pick: impl Fn(&BTreeMap<String, Entry>) -> Option<(String, Reason)>,
    ) -> Vec<String> {
        let (mut entries, mut removed) = (lock(&self.0.entries), Vec::new());
        while let Some((key, reason)) = pick(&entries) {
            removed.extend(entries.remove(&key).map(|entry| (key, entry, reason)));
        }
        drop(entries);
        let finish = |(key, Entry { parent, borrows, .. }, reason): (String, Entry, Reason)| {
            tracing::debug!("parent {key} leaves the pool after {borrows} borrows: {reason:?}");
            // A parent that seems dead may only have stopped forking, with children that still run.
            if !matches!(reason, Reason::Retired | Reason::Dead) {
                close(&key, parent);
            }
            key
        };
        removed.into_iter().map(finish).collect()
    }
}

fn is_needed(entries: &BTreeMap<String, Entry>, key: &str, entry: &Entry) -> bool {
    Arc::strong_count(&entry.leases) > 1
        || entries.values().any(|other| other.parent.spec().base_key.as_deref() == Some(key))
}

fn expiry(
    entries: &BTreeMap<String, Entry>,
    key: &str,
    entry: &Entry,
    now: Duration,
) -> Option<Reason> {
    if now.saturating_sub(entry.created) > MAX_AGE {
        Some(Reason::MaxAge)
    } else if !entry.parent.is_alive() {
        Some(Reason::Dead)
    } else {
        let is_idle = now.saturating_sub(entry.last_used) > MAX_IDLE;
        (is_idle && !is_needed(entries, key, entry)).then_some(Reason::Idle)
    }
}

fn close(key: &str, parent: ParentHandle) {
    if catch_unwind(AssertUnwindSafe(move || parent.close())).is_err() {
        tracing::warn!("parent {key} failed to close");
    }
}

impl Lease {
    /// How many leases its parent has had, with this one.
    pub fn borrows(&self) -> u64 {
        lock(&self.registry.0.entries).get(&self.key).map_or(0, |entry| entry.borrows)
    }
}

impl Deref for Lease {
    type Target = ParentHandle;

    fn deref(&self) -> &ParentHandle {
        &self.parent
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.held = None;
        if let Some(entry) = lock(&self.registry.0.entries).get_mut(&self.key) {
            entry.last_used = self.registry.0.clock.now();
        }
        self.registry.trim();
    }
}
