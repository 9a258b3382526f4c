//! What has happened to sandboxes and snapshots, for callers who follow it.

use std::collections::VecDeque;
use std::time::{SystemTime, UNIX_EPOCH};

use tokio::sync::watch;
use warmfork_vmm::jail::{Cause, Stop};

use crate::{Controller, Error};

const KEPT: usize = 4096;

/// One change to a sandbox or a snapshot.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Event {
    /// One more than the last event's, so a gap shows that some were missed. A later controller's
    /// numbers are greater.
    pub sequence: u64,
    /// When it happened.
    pub at: SystemTime,
    /// What happened.
    pub kind: EventKind,
    /// The sandbox's id, or the snapshot's tag.
    pub subject: String,
    /// Why a sandbox stopped or was lost.
    pub reason: Option<String>,
    /// The last lines of its console, which its code may have written.
    pub console: Option<String>,
}

/// What an [`Event`] tells of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// A sandbox was forked.
    SandboxCreated,
    /// It was paused, on request or for being idle.
    SandboxPaused,
    /// It runs again.
    SandboxResumed,
    /// It was given a snapshot's state.
    SandboxRolledBack,
    /// It ran on from an earlier controller.
    SandboxAdopted,
    /// Its worker was lost, and this one has taken it up from its checkpoint.
    SandboxRestored,
    /// Its own code ended it.
    SandboxStopped,
    /// It died, and not by its code's doing.
    SandboxLost,
    /// It is gone.
    SandboxDeleted,
    /// A tag names a new snapshot.
    SnapshotCreated,
    /// A tag is gone.
    SnapshotDeleted,
}

crate::config::named!(
    EventKind,
    "a kind of event",
    SandboxCreated = "sandbox_created",
    SandboxPaused = "sandbox_paused",
    SandboxResumed = "sandbox_resumed",
    SandboxRolledBack = "sandbox_rolled_back",
    SandboxAdopted = "sandbox_adopted",
    SandboxRestored = "sandbox_restored",
    SandboxStopped = "sandbox_stopped",
    SandboxLost = "sandbox_lost",
    SandboxDeleted = "sandbox_deleted",
    SnapshotCreated = "snapshot_created",
    SnapshotDeleted = "snapshot_deleted"
);

/// A place among a controller's last 4,096 events. A slow reader misses some, and delays nobody.
#[derive(Debug)]
pub struct Events {
    kept: watch::Receiver<VecDeque<Event>>,
    after: u64,
}

impl Events {
    /// The next event, if it has happened.
    #[doc(hidden)]
    pub fn try_next(&mut self) -> Option<Event> {
        let kept = self.kept.borrow_and_update();
        let event = kept.get(kept.partition_point(|event| event.sequence <= self.after))?;
        self.after = event.sequence;
        Some(event.clone())
    }

    /// Waits for the next event. There is none once the controller is gone.
    pub async fn next(&mut self) -> Option<Event> {
        loop {
            match self.try_next() {
                None => self.kept.changed().await.ok()?,
                event => return event,
            }
        }
    }
}

impl Controller {
    /// Its events whose [`Event::sequence`] is greater than `after`.
    pub fn events(&self, after: u64) -> Events {
        Events { kept: self.0.journal.0.subscribe(), after }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Journal(watch::Sender<VecDeque<Event>>);

impl Journal {
    pub fn note(&self, kind: EventKind, subject: &str) {
        self.add(kind, subject, None, None);
    }

    /// Notes a guest's end, unless we ended it.
    pub fn note_stop(&self, id: &str, stop: Stop) {
        let kind = match stop.cause {
            Cause::Killed => return,
            Cause::Lost(_) => {
                tracing::warn!("sandbox {id} was lost: {stop}");
                EventKind::SandboxLost
            }
            _ => EventKind::SandboxStopped,
        };
        self.add(kind, id, Some(stop.to_string()), Some(stop.console));
    }

    fn add(&self, kind: EventKind, subject: &str, reason: Option<String>, console: Option<String>) {
        tracing::debug!(subject, "{kind}");
        self.0.send_modify(|kept| {
            let at = SystemTime::now();
            let first = at.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
            let sequence = kept.back().map_or(first, |last| last.sequence + 1);
            if kept.len() == KEPT {
                kept.pop_front();
            }
            kept.push_back(Event { sequence, at, kind, subject: subject.into(), reason, console });
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_reader_sees_a_gap_and_then_the_newest() {
        let journal = Journal::default();
        let mut events = Events { kept: journal.0.subscribe(), after: 0 };
        journal.note(EventKind::SandboxCreated, "first");
        let first = events.try_next().unwrap().sequence;
        (0..KEPT + 5).for_each(|n| journal.note(EventKind::SandboxCreated, &n.to_string()));
        let rest: Vec<_> = std::iter::from_fn(|| events.try_next()).collect();
        assert_eq!((rest.len(), rest[0].sequence - first, &*rest[0].subject), (KEPT, 6, "5"));
    }
}
