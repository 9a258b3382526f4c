//! The tags that this controller is writing, or failed to write after it had answered.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use crate::fleet::TagClaim;
use crate::{Error, ErrorCode, SnapshotInfo, SnapshotStatus, lock};

#[derive(Debug, Clone, Default)]
pub(super) struct Reservations(Arc<Mutex<BTreeMap<String, watch::Receiver<SnapshotInfo>>>>);

/// Keeps others from a tag until it is dropped.
pub(crate) struct Reservation {
    all: Reservations,
    info: watch::Sender<SnapshotInfo>,
    pub(super) in_fleet: Option<TagClaim>,
}

impl Reservations {
    /// Takes the place of a failure.
    pub fn reserve(&self, info: SnapshotInfo) -> Result<Reservation, Error> {
        let (tag, mut all) = (info.tag.clone(), lock(&self.0));
        if all.get(&tag).is_some_and(|held| held.borrow().status == SnapshotStatus::Writing) {
            return Err(still_writing(&tag));
        }
        let (info, watched) =
            watch::channel(SnapshotInfo { status: SnapshotStatus::Writing, ..info });
        all.insert(tag, watched);
        Ok(Reservation { all: self.clone(), info, in_fleet: None })
    }

    pub fn list(&self) -> Vec<SnapshotInfo> {
        lock(&self.0).values().map(|info| info.borrow().clone()).collect()
    }

    pub fn status(&self, tag: &str) -> Option<SnapshotStatus> {
        lock(&self.0).get(tag).map(|info| info.borrow().status.clone())
    }

    /// Why a tag that the store lacks cannot be used, if more is known than that.
    pub fn explain(&self, tag: &str) -> Option<Error> {
        self.status(tag).map(|status| match status {
            SnapshotStatus::Failed(reason) => {
                Error::new(ErrorCode::SnapshotDamaged, format!("snapshot {tag} failed: {reason}"))
            }
            _ => still_writing(tag),
        })
    }

    pub async fn await_writing(&self, tag: &str) {
        let Some(mut info) = lock(&self.0).get(tag).cloned() else { return };
        while info.changed().await.is_ok() {}
    }

    /// Returns whether there was one.
    pub fn forget_failure(&self, tag: &str) -> bool {
        let mut all = lock(&self.0);
        let has_failed =
            all.get(tag).is_some_and(|it| it.borrow().status != SnapshotStatus::Writing);
        has_failed && all.remove(tag).is_some()
    }
}

impl Reservation {
    /// Changes what a listing shows. A failure stays listed.
    pub fn describe(&self, change: impl FnOnce(&mut SnapshotInfo)) -> SnapshotInfo {
        self.info.send_modify(change);
        self.info.borrow().clone()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let info = self.info.borrow().clone();
        if info.status == SnapshotStatus::Writing {
            lock(&self.all.0).remove(&info.tag);
        }
    }
}

fn still_writing(tag: &str) -> Error {
    Error::new(ErrorCode::SnapshotWriting, format!("snapshot {tag} is still being written"))
}
