//! Snapshots that are forked again and again. Each has as many monitors standing by as its largest
//! recent request asked for, which have done all of a restore that runs no guest instruction.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use warmfork_snapshots::{Snapshot, Store};
use warmfork_vmm::jail::JailSpec;
use warmfork_vmm::{Engine, Error, Habits, Need, Prepared, Restore, Spares, Vm};

use crate::admission::NEWBORN_BYTES;
use crate::{blocking, lock};

/// How long a fork, and the size of its request, are remembered.
const LINGER: Duration = Duration::from_secs(300);
/// Another process can delete, replace or compact a snapshot, whose space must then come back.
const CHECK_PERIOD: Duration = Duration::from_secs(10);
const MAX_REMEMBERED: usize = 64;
const MAX_WITH_MONITORS: usize = 4;
const MAX_MONITORS: usize = 128;
const DESCRIPTORS_EACH: u64 = 16;
/// Beyond each snapshot's first, all take at most this part of the host's memory and of our descriptors.
const SHARE: u64 = 16;

static ROOM: LazyLock<Arc<Semaphore>> = LazyLock::new(|| {
    let system = rustix::system::sysinfo();
    let by_memory = system.totalram * u64::from(system.mem_unit) / NEWBORN_BYTES;
    let by_descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DESCRIPTORS_EACH;
    Semaphore::new(MAX_MONITORS.min((by_memory.min(by_descriptors) / SHARE) as usize)).into()
});

#[derive(Clone)]
pub(crate) struct Standbys(Arc<Shared>);

struct Shared {
    store: Store,
    /// The one that was forked last is last.
    entries: Mutex<Vec<Entry>>,
    /// Changed under that lock.
    is_checked: AtomicBool,
}

struct Entry {
    id: String,
    tag: String,
    habits: Arc<Habits>,
    last_forked: Instant,
    children: usize,
    largest_request: (usize, Instant),
    /// For one monitor, so that one large request cannot leave other snapshots with none.
    own_room: Arc<Semaphore>,
    /// With the snapshot whose files they have.
    monitors: Option<(Arc<Snapshot>, Spares<Standby>)>,
}

struct Standby {
    monitor: Box<dyn Prepared>,
    _room: OwnedSemaphorePermit,
}

/// A request under way. If it fails or is given up, its size is forgotten.
pub(crate) struct Expected<'a>(Option<(&'a Standbys, &'a Snapshot)>);

impl Standbys {
    pub fn new(store: Store) -> Self {
        Self(Shared { store, entries: Mutex::default(), is_checked: false.into() }.into())
    }

    /// Notes that one request is about to restore so many.
    pub fn expect<'a>(&'a self, snapshot: &'a Snapshot, count: usize) -> Expected<'a> {
        let is_largest = self.with_entry(snapshot, |entry| {
            let is_largest = count > entry.largest_request.0;
            if count >= entry.largest_request.0 {
                entry.largest_request = (count, Instant::now());
            }
            is_largest
        });
        Expected(is_largest.then_some((self, snapshot)))
    }

    /// By a monitor that stands by if there is one that works, and else by a new one.
    pub async fn restore(
        &self,
        engine: &Arc<dyn Engine>,
        snapshot: &Arc<Snapshot>,
        jail: JailSpec,
        mut restore: Restore,
    ) -> Result<Box<dyn Vm>, Error> {
        let standby = self.with_entry(snapshot, |entry| {
            restore.habits = Some(entry.habits.clone());
            let wanted = entry.count_child()?;
            entry.monitors.take_if(|(theirs, _)| !has_the_same_files(theirs, snapshot));
            let (_, monitors) =
                entry.monitors.get_or_insert_with(|| (snapshot.clone(), Spares::default()));
            let (engine, name, restore) = (engine.clone(), jail.name.clone(), restore.clone());
            let own_room = entry.own_room.clone();
            monitors.take(wanted, move |left| {
                let need = if left == 0 { Need::Next } else { Need::Later };
                let (name, room) =
                    (format!("ready-{name}-{left}"), room_for(need, &own_room, &ROOM));
                Standby::prepare(engine.clone(), name, Restore { need, ..restore.clone() }, room)
            })
        });
        // Its room is given back at once, as the refill may have begun.
        let monitor = standby.map(|standby| standby.monitor);
        if let Some(mut monitor) = monitor
            && jail.memory_limit_bytes.is_none_or(|it| monitor.jail().limit_memory(it).is_ok())
            && let Ok(vm) = monitor.start().await
        {
            return Ok(vm);
        }
        engine.prepare(jail, restore).await?.start().await
    }

    /// Forgets the tags that `is_gone` picks.
    pub fn let_go(&self, is_gone: impl Fn(&String) -> bool) {
        lock(&self.0.entries).retain(|entry| !is_gone(&entry.tag));
    }

    fn with_entry<T>(&self, snapshot: &Snapshot, change: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entries = lock(&self.0.entries);
        if !self.0.is_checked.swap(true, Ordering::Relaxed) {
            self.start_forgetting();
        }
        let known = entries.iter().position(|entry| entry.id == snapshot.summary.id);
        let mut entry = known.map_or_else(|| Entry::new(snapshot), |index| entries.remove(index));
        entry.last_forked = Instant::now();
        let result = change(&mut entry);
        entries.push(entry);
        let surplus = entries.len().saturating_sub(MAX_REMEMBERED);
        entries.drain(..surplus);
        let monitors = entries.iter_mut().rev().map(|entry| &mut entry.monitors);
        monitors.filter(|it| it.is_some()).skip(MAX_WITH_MONITORS).for_each(|it| *it = None);
        result
    }

    /// Goes on until none is left.
    fn start_forgetting(&self) {
        let all = Arc::downgrade(&self.0);
        let has_any_left = move || all.upgrade().is_some_and(|all| Self(all).forget_some());
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(CHECK_PERIOD).await;
                if !blocking(has_any_left.clone()).await {
                    return;
                }
            }
        });
    }

    /// Returns whether any is left.
    fn forget_some(&self) -> bool {
        let held = |entry: &Entry| entry.monitors.as_ref().map(|(snapshot, _)| snapshot.clone());
        let mut stale: Vec<_> = lock(&self.0.entries).iter().filter_map(held).collect();
        stale.retain(|old| {
            !self.0.store.snapshot(&old.tag).is_ok_and(|now| has_the_same_files(old, &now))
        });
        let mut entries = lock(&self.0.entries);
        entries.retain(|entry| entry.last_forked.elapsed() < LINGER);
        for entry in entries.iter_mut() {
            entry.monitors.take_if(|(held, _)| stale.iter().any(|old| Arc::ptr_eq(old, held)));
        }
        self.0.is_checked.store(!entries.is_empty(), Ordering::Relaxed);
        !entries.is_empty()
    }
}

impl Standby {
    async fn prepare(
        engine: Arc<dyn Engine>,
        name: String,
        restore: Restore,
        room: Option<OwnedSemaphorePermit>,
    ) -> Option<Self> {
        let (_room, jail) = (room?, JailSpec { name, memory_limit_bytes: None });
        Some(Self { monitor: engine.prepare(jail, restore).await.ok()?, _room })
    }
}

impl Expected<'_> {
    pub fn succeed(mut self) {
        self.0 = None;
    }
}

impl Drop for Expected<'_> {
    fn drop(&mut self) {
        if let Some((standbys, snapshot)) = self.0 {
            standbys.let_go(|tag| *tag == snapshot.tag);
        }
    }
}

impl Entry {
    fn new(snapshot: &Snapshot) -> Self {
        let (id, tag, now) = (snapshot.summary.id.clone(), snapshot.tag.clone(), Instant::now());
        let (habits, children, monitors) = Default::default();
        let (largest_request, own_room) = ((1, now), Semaphore::new(1).into());
        Self { id, tag, habits, last_forked: now, children, largest_request, own_room, monitors }
    }

    /// Returns how many should stand by. None do before a second request, which most branches never get.
    fn count_child(&mut self) -> Option<usize> {
        if self.largest_request.1.elapsed() > LINGER {
            self.largest_request = (1, Instant::now());
        }
        self.children += 1;
        let (wanted, _) = self.largest_request;
        (self.monitors.is_some() || self.children > wanted).then_some(wanted.min(MAX_MONITORS))
    }
}

/// A snapshot's own room is kept for the monitor that is made last, and so is taken first.
fn room_for(
    need: Need,
    own: &Arc<Semaphore>,
    shared: &Arc<Semaphore>,
) -> Option<OwnedSemaphorePermit> {
    let rooms = (need == Need::Next).then_some(own).into_iter().chain([shared]);
    rooms.cloned().find_map(|room| room.try_acquire_owned().ok())
}

/// Sealing, compaction and repair each give a snapshot other files.
fn has_the_same_files(one: &Snapshot, other: &Snapshot) -> bool {
    let identity = std::ptr::from_ref;
    one.contents.files().map(identity).eq(other.contents.files().map(identity))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_monitor_of_a_snapshot_is_beyond_the_shared_room() {
        let [own, shared] = [1, 1].map(|room| Arc::new(Semaphore::new(room)));
        let needs = [Need::Later, Need::Later, Need::Next, Need::Next];
        let rooms = needs.map(|need| room_for(need, &own, &shared));
        assert_eq!(rooms.each_ref().map(Option::is_some), [true, false, true, false]);
        drop(rooms);
        let rooms = [Need::Next; 3].map(|need| room_for(need, &own, &shared));
        assert_eq!(rooms.each_ref().map(Option::is_some), [true, true, false]);
    }
}
