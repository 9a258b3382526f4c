//! A store of pages in memory, with snapshots that fork without copying.

mod pages;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde::Serialize;

use self::pages::{Block, Blocks, KEY_OVERHEAD, Pages};
use crate::error::check_range;
use crate::{Error, ErrorCode, lock};

const MAX_KEY_BYTES: usize = 1024;
const MAX_PAGE_BYTES: usize = 16 << 20;
/// For the pages by key, and as much again for snapshots and branches.
const BUDGET_BYTES: usize = 512 << 20;
/// So that one branch cannot take all the others' room.
const MAX_OVERLAY_BYTES: usize = 64 << 20;

/// Pages of bytes under opaque keys. Clones are handles to one store.
///
/// A snapshot pins some pages as they are. Each of its branches reads those, and writes to an
/// overlay of its own. Pages that no snapshot pins are a cache, of 512 MiB.
#[derive(Clone, Default)]
pub struct KvStore(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    pages: Pages,
    get_hits: u64,
    get_misses: u64,
    last_id: u64,
    snapshots: HashMap<u64, Snapshot>,
    branches: HashMap<u64, Branch>,
    pinned: Blocks,
    /// The sum of the snapshots' and the branches' costs.
    cost: usize,
}

struct Snapshot {
    pages: HashMap<String, Block>,
    branches: usize,
    cost: usize,
}

struct Branch {
    snapshot: u64,
    overlay: HashMap<String, Arc<[u8]>>,
    cost: usize,
}

/// What the pages by key take.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KvStats {
    /// Distinct contents.
    pub unique_blocks: usize,
    /// Keys.
    pub total_refs: usize,
    /// The size of the distinct contents.
    pub resident_bytes: usize,
    /// The size of every key's page.
    pub logical_bytes: usize,
    /// The difference of those two.
    pub dedup_savings_bytes: usize,
    /// Writes of a content that was held already.
    pub dedup_hits: u64,
    /// Reads that found a page.
    pub get_hits: u64,
    /// Reads that did not.
    pub get_misses: u64,
}

/// What snapshots and branches take.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KvForkStats {
    /// Snapshots.
    pub snapshots: usize,
    /// Their branches.
    pub branches: usize,
    /// The distinct pages that they pin.
    pub shared_pages: usize,
    /// The size of those.
    pub shared_bytes: usize,
    /// The pages that branches have written.
    pub overlay_pages: usize,
    /// The size of those.
    pub overlay_bytes: usize,
    /// Both sizes together.
    pub resident_fork_bytes: usize,
}

impl KvStore {
    /// Stores a page of up to 16 MiB, in place of any other. Returns whether the key is new.
    pub fn put(&self, key: &str, page: &[u8]) -> Result<bool, Error> {
        check_page(key, page)?;
        let block = Block::new(page);
        Ok(lock(&self.0).pages.put(key, block, BUDGET_BYTES))
    }

    /// The page under `key`.
    pub fn get(&self, key: &str) -> Option<Arc<[u8]>> {
        let mut state = lock(&self.0);
        let page = state.pages.get(key);
        *if page.is_some() { &mut state.get_hits } else { &mut state.get_misses } += 1;
        page
    }

    /// Whether there is one. This counts as no read.
    pub fn contains(&self, key: &str) -> bool {
        lock(&self.0).pages.peek(key).is_some()
    }

    /// Pins the pages of the keys that it knows. Returns the snapshot's id, and how many those are.
    pub fn snapshot(&self, keys: &[impl AsRef<str>]) -> Result<(u64, usize), Error> {
        let state = &mut *lock(&self.0);
        let known = keys.iter().filter_map(|key| {
            Some((key.as_ref().to_owned(), state.pages.peek(key.as_ref())?.clone()))
        });
        let mut pages: HashMap<_, _> = known.collect();
        let cost = KEY_OVERHEAD + pages.keys().map(|key| KEY_OVERHEAD + key.len()).sum::<usize>();
        for block in pages.values_mut() {
            state.pinned.hold(block);
        }
        state
            .charge(cost)
            .inspect_err(|_| pages.values().for_each(|block| state.pinned.release(block)))?;
        let (id, count) = (state.new_id(), pages.len());
        state.snapshots.insert(id, Snapshot { pages, branches: 0, cost });
        Ok((id, count))
    }

    /// Makes a branch of a snapshot, copying nothing, and returns its id.
    pub fn fork(&self, snapshot: u64) -> Result<u64, Error> {
        let state = &mut *lock(&self.0);
        state.snapshot(snapshot)?;
        state.charge(KEY_OVERHEAD)?;
        state.snapshot(snapshot)?.branches += 1;
        let id = state.new_id();
        state.branches.insert(id, Branch { snapshot, overlay: HashMap::new(), cost: KEY_OVERHEAD });
        Ok(id)
    }

    /// What a branch wrote under `key`, or else what its snapshot has there.
    pub fn branch_get(&self, branch: u64, key: &str) -> Result<Option<Arc<[u8]>>, Error> {
        let state = &mut *lock(&self.0);
        let Branch { snapshot, overlay, .. } = state.branch(branch)?;
        let (snapshot, own) = (*snapshot, overlay.get(key).cloned());
        Ok(own.or(state.snapshot(snapshot)?.pages.get(key).map(|block| block.bytes.clone())))
    }

    /// Writes to a branch's overlay, of up to 64 MiB. Returns whether the key is new there.
    pub fn branch_put(&self, branch: u64, key: &str, page: &[u8]) -> Result<bool, Error> {
        check_page(key, page)?;
        let cost_of = |page: &[u8]| KEY_OVERHEAD + key.len() + page.len();
        let state = &mut *lock(&self.0);
        let Branch { overlay, cost, .. } = state.branch(branch)?;
        let (added, freed) = (cost_of(page), overlay.get(key).map_or(0, |old| cost_of(old)));
        if *cost + added - freed > MAX_OVERLAY_BYTES {
            return Err(Error::new(
                ErrorCode::StorageFull,
                "a branch's overlay is limited to 64 MiB",
            ));
        }
        state.charge(added.saturating_sub(freed))?;
        state.cost -= freed.saturating_sub(added);
        let Branch { overlay, cost, .. } = state.branch(branch)?;
        *cost = *cost + added - freed;
        Ok(overlay.insert(key.into(), page.into()).is_none())
    }

    /// Drops a branch, with its overlay.
    pub fn release_branch(&self, branch: u64) -> Result<(), Error> {
        let state = &mut *lock(&self.0);
        let released = state.branches.remove(&branch).ok_or_else(|| not_found("branch", branch))?;
        state.cost -= released.cost;
        state.snapshot(released.snapshot).map(|snapshot| snapshot.branches -= 1)
    }

    /// Drops a snapshot, unless it has branches.
    pub fn release_snapshot(&self, snapshot: u64) -> Result<(), Error> {
        let state = &mut *lock(&self.0);
        if let count @ 1.. = state.snapshot(snapshot)?.branches {
            let message = format!("KV snapshot {snapshot} still has {count} branches");
            return Err(Error::new(ErrorCode::SnapshotHasDependents, message));
        }
        if let Some(released) = state.snapshots.remove(&snapshot) {
            released.pages.values().for_each(|block| state.pinned.release(block));
            state.cost -= released.cost;
        }
        Ok(())
    }

    /// Counts the pages by key.
    pub fn stats(&self) -> KvStats {
        let State { pages, get_hits, get_misses, .. } = &*lock(&self.0);
        KvStats {
            unique_blocks: pages.blocks.len(),
            total_refs: pages.len(),
            resident_bytes: pages.blocks.bytes,
            logical_bytes: pages.logical_bytes,
            dedup_savings_bytes: pages.logical_bytes - pages.blocks.bytes,
            dedup_hits: pages.dedup_hits,
            get_hits: *get_hits,
            get_misses: *get_misses,
        }
    }

    /// Counts one snapshot and its branches, or with `None` all of them.
    pub fn fork_stats(&self, only: Option<u64>) -> KvForkStats {
        let state = lock(&self.0);
        let is_counted = |id: u64| only.is_none_or(|only| only == id);
        let snapshots = || state.snapshots.iter().filter(|(id, _)| is_counted(**id));
        let branches = || state.branches.values().filter(|branch| is_counted(branch.snapshot));
        let blocks = snapshots().flat_map(|(_, snapshot)| snapshot.pages.values());
        let shared: HashMap<_, _> = blocks.map(|block| (block.hash, block.bytes.len())).collect();
        let written = || branches().flat_map(|branch| branch.overlay.values());
        let (shared_bytes, overlay_bytes) =
            (shared.values().sum(), written().map(|page| page.len()).sum());
        KvForkStats {
            snapshots: snapshots().count(),
            branches: branches().count(),
            shared_pages: shared.len(),
            shared_bytes,
            overlay_pages: written().count(),
            overlay_bytes,
            resident_fork_bytes: shared_bytes + overlay_bytes,
        }
    }
}

impl State {
    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn snapshot(&mut self, id: u64) -> Result<&mut Snapshot, Error> {
        self.snapshots.get_mut(&id).ok_or_else(|| not_found("snapshot", id))
    }

    fn branch(&mut self, id: u64) -> Result<&mut Branch, Error> {
        self.branches.get_mut(&id).ok_or_else(|| not_found("branch", id))
    }

    fn charge(&mut self, bytes: usize) -> Result<(), Error> {
        if self.pinned.bytes + self.cost + bytes > BUDGET_BYTES {
            let message = "KV snapshots and branches are limited to 512 MiB: release some";
            return Err(Error::new(ErrorCode::StorageFull, message));
        }
        self.cost += bytes;
        Ok(())
    }
}

fn check_page(key: &str, page: &[u8]) -> Result<(), Error> {
    check_range("a key's size in bytes", key.len(), 1..=MAX_KEY_BYTES)?;
    check_range("a page's size in bytes", page.len(), 0..=MAX_PAGE_BYTES)
}

fn not_found(what: &str, id: u64) -> Error {
    Error::new(ErrorCode::KvNotFound, format!("KV {what} {id} not found"))
}
