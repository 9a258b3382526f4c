//! The catalog's list of the sandboxes that are not paused. No fork waits for it.

use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::Snapshots;

pub(super) const KIND: &str = "sandbox";
/// How long after its change a record is put on the disk.
const SYNC_DELAY: Duration = Duration::from_secs(1);

/// By id. `None` removes a record.
pub(super) type Changes = Vec<(String, Option<String>)>;
type Request = (Changes, oneshot::Sender<()>);

pub(super) struct Roster(mpsc::UnboundedSender<Request>);

impl Roster {
    pub fn start(snapshots: Snapshots) -> Self {
        let (sender, queue) = mpsc::unbounded_channel();
        tokio::spawn(write_all(snapshots, queue));
        Self(sender)
    }

    /// The receiver says when these and all earlier changes would survive a kill.
    pub fn write(&self, changes: Changes) -> oneshot::Receiver<()> {
        let (done, written) = oneshot::channel();
        let _ = self.0.send((changes, done));
        written
    }
}

async fn write_all(snapshots: Snapshots, mut queue: mpsc::UnboundedReceiver<Request>) {
    // What a full disk has refused is tried again with the next.
    let (mut unwritten, mut sync_at) = (std::collections::BTreeMap::new(), None);
    loop {
        let mut requests = Vec::new();
        let next = queue.recv_many(&mut requests, usize::MAX);
        let is_closed = match sync_at {
            Some(at) => timeout_at(at, next).await == Ok(0),
            None => next.await == 0,
        };
        if is_closed {
            return;
        }
        let (changes, _waiting): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
        unwritten.extend(changes.into_iter().flatten());
        if !unwritten.is_empty() {
            let changes = Vec::from_iter(unwritten.clone());
            match snapshots.with_store(move |store| store.note_records(KIND, &changes)).await {
                Ok(()) => unwritten.clear(),
                Err(error) => tracing::warn!("the roster of sandboxes is out of date: {error}"),
            }
            sync_at.get_or_insert(Instant::now() + SYNC_DELAY);
        }
        if sync_at.take_if(|at| *at <= Instant::now()).is_some() {
            let snapshots = snapshots.clone();
            tokio::spawn(async move { snapshots.with_store(|store| store.sync_records()).await });
        }
    }
}
