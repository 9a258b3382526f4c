//! Work that no caller waits for, on threads that give way to guests.

use std::collections::HashSet;
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::thread;

use crate::lock;

/// Beyond this, branches wait for the disk to catch up.
const MAX_SEALS: usize = 16;
const NICENESS: i32 = 10;

#[derive(Debug, Default)]
pub(crate) struct Background {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    chores: usize,
    seals: usize,
    /// The ids of snapshots.
    compacting: HashSet<String>,
}

/// Counts as unfinished work until it is dropped.
#[derive(Debug)]
pub(crate) struct Ticket(Arc<Background>, Work);

#[derive(Debug)]
enum Work {
    Chore,
    Seal,
    Compaction(String),
}

impl Background {
    /// Waits for a turn.
    pub fn begin_seal(self: &Arc<Self>) -> Ticket {
        self.when(|state| state.seals < MAX_SEALS).seals += 1;
        Ticket(self.clone(), Work::Seal)
    }

    pub fn begin_compaction(self: &Arc<Self>, id: &str) -> Ticket {
        lock(&self.state).compacting.insert(id.into());
        Ticket(self.clone(), Work::Compaction(id.into()))
    }

    pub fn await_compaction(&self, id: &str) {
        drop(self.when(|state| !state.compacting.contains(id)));
    }

    pub fn await_all(&self) {
        drop(self.when(|state| state.chores + state.seals == 0));
    }

    fn when(&self, holds: impl Fn(&State) -> bool) -> std::sync::MutexGuard<'_, State> {
        let waited = self.changed.wait_while(lock(&self.state), |state| !holds(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        match &self.1 {
            Work::Chore => state.chores -= 1,
            Work::Seal => state.seals -= 1,
            Work::Compaction(id) => drop(state.compacting.remove(id)),
        }
        self.0.changed.notify_all();
    }
}

#[derive(Debug)]
pub(crate) enum Chore {
    /// This process has let go of the blob with this name.
    Released(String),
    /// The snapshot with this id has become the only user of some layer.
    Trim(String),
    /// The snapshot with this id has been forked this many times.
    Compact(String, u64),
}

/// A queue, whose one thread ends with the last sender.
#[derive(Debug, Clone)]
pub(crate) struct Chores(mpsc::Sender<(Chore, Ticket)>, Arc<Background>);

impl Chores {
    pub fn start(background: Arc<Background>, work: impl Fn(Chore) + Send + 'static) -> Self {
        let (sender, queue) = mpsc::channel::<(Chore, Ticket)>();
        spawn(move || queue.into_iter().for_each(|(chore, _ticket)| work(chore)));
        Self(sender, background)
    }

    pub fn add(&self, chore: Chore) {
        lock(&self.1.state).chores += 1;
        let _ = self.0.send((chore, Ticket(self.1.clone(), Work::Chore)));
    }
}

pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) {
    let spawned = thread::Builder::new().name("warmfork-store".into()).spawn(|| {
        // On Linux this is the calling thread's alone.
        let _ = rustix::process::nice(NICENESS);
        work();
    });
    if let Err(error) = spawned {
        tracing::warn!("the store cannot start a thread: {error}");
    }
}
