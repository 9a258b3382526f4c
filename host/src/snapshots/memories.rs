//! Memory that had to be served or unpacked, kept so that all of a snapshot's children share it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use warmfork_snapshots::Snapshot;
use warmfork_vmm::Memory;

use crate::{Engine, lock};

/// How long memory outlasts its last fork, if it has no children left, and how many may.
const LINGER: Duration = Duration::from_secs(30);
const MAX_LINGERING: usize = 16;

/// By the snapshot's id.
#[derive(Clone, Default)]
pub(super) struct Memories(Arc<Mutex<HashMap<String, Entry>>>);

struct Entry {
    tag: String,
    memory: Weak<Memory>,
    lingering: Option<(Arc<Memory>, Instant)>,
}

impl Memories {
    pub fn of(&self, snapshot: &Snapshot, engine: Engine) -> Arc<Memory> {
        let layered = &snapshot.contents.memory;
        let path = match &layered.layers[..] {
            [only] if layered.map.is_plain() && only.is_sealed() => Some(only.path().to_owned()),
            _ => None,
        };
        if path.is_some() || engine == Engine::Builtin && layered.map.is_plain() {
            return Memory::new(layered.stack(), path).into();
        }
        let mut entries = lock(&self.0);
        let known = entries.get(&snapshot.summary.id).and_then(|entry| entry.memory.upgrade());
        let memory = known.unwrap_or_else(|| Memory::new(layered.stack(), None).into());
        let lingering = Some((memory.clone(), Instant::now()));
        let entry = Entry { tag: snapshot.tag.clone(), memory: Arc::downgrade(&memory), lingering };
        entries.insert(snapshot.summary.id.clone(), entry);

        let mut idle: Vec<_> = entries.values_mut().filter(|it| it.lingering.is_some()).collect();
        idle.sort_by_key(|entry| entry.lingering.as_ref().map(|(_, since)| *since));
        idle.iter_mut().rev().skip(MAX_LINGERING).for_each(|entry| entry.lingering = None);
        let all = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            tokio::time::sleep(LINGER).await;
            all.upgrade().inspect(|all| Self(all.clone()).let_go(&[]));
        });
        memory
    }

    /// Lets go of what has lingered long enough, and of what belongs to these deleted tags.
    pub fn let_go(&self, tags: &[String]) {
        lock(&self.0).retain(|_, entry| {
            entry
                .lingering
                .take_if(|(_, since)| since.elapsed() >= LINGER || tags.contains(&entry.tag));
            entry.memory.strong_count() > 0
        });
    }
}
