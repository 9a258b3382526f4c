//! Layered snapshots that were forked lately. Their files stay open, and memory that had to be
//! served or unpacked stays so, for all their children to share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use warmfork_snapshots::{Snapshot, Store};
use warmfork_vmm::Memory;

use crate::{Engine, lock};

/// How long a snapshot is kept after its last fork, and how many are.
const LINGER: Duration = Duration::from_secs(30);
const MAX_LINGERING: usize = 16;

/// By the snapshot's id.
#[derive(Clone, Default)]
pub(super) struct Memories(Arc<Mutex<HashMap<String, Entry>>>);

struct Entry {
    memory: Weak<Memory>,
    forks: u64,
    lingering: Option<Lingering>,
}

struct Lingering {
    since: Instant,
    snapshot: Arc<Snapshot>,
    _memory: Arc<Memory>,
}

impl Memories {
    /// For one more child.
    pub fn of(&self, store: &Store, snapshot: &Arc<Snapshot>, engine: Engine) -> Arc<Memory> {
        let layered = &snapshot.contents.memory;
        if let [only] = &layered.layers[..]
            && layered.map.is_plain()
            && only.is_sealed()
        {
            return Memory::new(layered.stack(), Some(only.path().into())).into();
        }
        let mut entries = lock(&self.0);
        let entry = entries.get(&snapshot.summary.id);
        let (known, forks) = entry.map_or((None, 1), |it| (it.memory.upgrade(), it.forks + 1));
        // Layers that are mapped are shared as they are, and may have been compacted since.
        let is_mapped = engine == Engine::Builtin && layered.map.is_plain();
        if is_mapped && forks > 1 && forks.is_power_of_two() {
            store.note_forks(&snapshot.summary.id, forks);
        }
        let memory = known.filter(|_| !is_mapped);
        let memory = memory.unwrap_or_else(|| Memory::new(layered.stack(), None).into());
        let lingering = Some(Lingering {
            since: Instant::now(),
            snapshot: snapshot.clone(),
            _memory: memory.clone(),
        });
        entries.insert(
            snapshot.summary.id.clone(),
            Entry { memory: Arc::downgrade(&memory), forks, lingering },
        );

        let mut kept: Vec<_> = entries.values_mut().filter(|it| it.lingering.is_some()).collect();
        kept.sort_by_key(|entry| entry.lingering.as_ref().map(|kept| kept.since));
        kept.iter_mut().rev().skip(MAX_LINGERING).for_each(|entry| entry.lingering = None);
        let all = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            tokio::time::sleep(LINGER).await;
            if let Some(all) = all.upgrade() {
                Self(all).let_go(|_| false);
            }
        });
        memory
    }

    /// Lets go of what has lingered long enough, and of the tags that `is_gone` picks.
    pub fn let_go(&self, is_gone: impl Fn(&String) -> bool) {
        lock(&self.0).retain(|_, entry| {
            entry
                .lingering
                .take_if(|kept| kept.since.elapsed() >= LINGER || is_gone(&kept.snapshot.tag));
            entry.memory.strong_count() > 0
        });
    }
}
