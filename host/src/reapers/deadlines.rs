//! The two tasks that end times to live, and pause idle sandboxes. They sleep while none is set.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::controller::Core;
use crate::{ErrorCode, lock};

/// The wall clock may be set, and another process may change a snapshot.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
const SHORTEST_SLEEP: Duration = Duration::from_millis(50);
/// A pause writes a guest's memory, so a crowd that falls idle at once takes turns.
const MOST_AT_ONCE: usize = 8;

pub(crate) async fn watch_sandboxes(core: Weak<Core>, changed: Arc<Notify>) {
    let (mut work, mut busy) = (JoinSet::new(), HashSet::new());
    loop {
        let Some(core) = core.upgrade() else { return };
        let (now, mut sleep) = (core.config.clock.now(), LONGEST_SLEEP);
        let sandboxes: Vec<_> = lock(&core.sandboxes).values().cloned().collect();
        drop(core);
        for sandbox in
            sandboxes.into_iter().filter(|it| !busy.contains(it.id())).collect::<Vec<_>>()
        {
            match sandbox.time_to_deadline(now) {
                Some(Duration::ZERO) if work.len() < MOST_AT_ONCE => {
                    busy.insert(sandbox.id().to_owned());
                    work.spawn(async move {
                        match sandbox.meet_deadline().await {
                            Err(error) if error.code() != ErrorCode::SandboxNotFound => {
                                tracing::warn!(
                                    "sandbox {} is past a deadline: {error}",
                                    sandbox.id()
                                );
                                tokio::time::sleep(Duration::from_secs(1)).await;
                            }
                            _ => {}
                        }
                        sandbox.id().to_owned()
                    });
                }
                left => sleep = sleep.min(left.unwrap_or(sleep)),
            }
        }
        tokio::select! {
            () = tokio::time::sleep(sleep.max(SHORTEST_SLEEP)) => {}
            () = changed.notified() => {}
            Some(Ok(id)) = work.join_next() => drop(busy.take(&id)),
        }
    }
}

pub(crate) async fn watch_snapshots(core: Weak<Core>) {
    while let Some(snapshots) = core.upgrade().map(|core| core.snapshots.clone()) {
        let next = snapshots.expire().await.unwrap_or_else(|error| {
            tracing::warn!("a snapshot is past its time to live: {error}");
            None
        });
        let (sleep, marked) = (next.unwrap_or(LONGEST_SLEEP), snapshots.marked.clone());
        drop(snapshots);
        let _ = tokio::time::timeout(sleep.min(LONGEST_SLEEP), marked.notified()).await;
    }
}
