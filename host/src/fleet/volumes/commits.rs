//! Making an attachment's changes durable, for as long as it is the volume's owner.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use warmfork_etcd::{Entry, Lease};

use super::owners::Owner;
use super::{Attachment, Head, Record};
use crate::fleet::of_etcd;
use crate::{Error, ErrorCode, joined, lock};

/// For writes that no fsync follows, in a volume that states no bound.
const PERIOD: Duration = Duration::from_secs(2);
/// Bounds what one guest can ask of etcd.
const LEAST_GAP: Duration = Duration::from_millis(20);

/// The record, the lease under which it was found to be this attachment's, and when the next commit may begin.
pub(super) struct Known(Entry<Record>, Lease, tokio::time::Instant);

impl Attachment {
    /// Waits until every change so far is committed, however long that takes. It fails if that can never be.
    pub async fn flush(self: &Arc<Self>) -> Result<(), Error> {
        let version = lock(&self.state).version;
        loop {
            match self.commit_up_to(version).await {
                Err(error) if error.code() == ErrorCode::Unavailable => self.rest().await,
                outcome => return outcome,
            }
        }
    }

    pub(super) async fn commit_often(attachment: Weak<Self>) -> Option<()> {
        let period = attachment.upgrade()?.max_loss.map_or(PERIOD, |most| most / 4);
        let mut is_failing = false;
        loop {
            tokio::time::sleep(period).await;
            let attachment = attachment.upgrade().filter(|it| !it.is_fenced())?;
            let version = lock(&attachment.state).version;
            let failure = attachment.commit_up_to(version).await.err();
            if let (Some(error), false) =
                (&failure, std::mem::replace(&mut is_failing, failure.is_some()))
            {
                tracing::warn!("volume {} is not committed: {error}", attachment.name);
            }
        }
    }

    pub(super) async fn rest(&self) {
        tokio::time::sleep(self.shelf.scope.fleet.lease_time() / 30).await;
    }

    /// In a task of its own, so that a guest's connection may end meanwhile.
    async fn commit_up_to(self: &Arc<Self>, version: u64) -> Result<(), Error> {
        let own = self.clone();
        joined(tokio::spawn(async move {
            let known = &mut *own.known.lock().await;
            if lock(&own.state).committed_version < version {
                // After any failure etcd is asked again, since the commit may have been made.
                let lease = own.shelf.scope.fleet.lease();
                let entry = match known.take().filter(|known| known.1 == lease) {
                    Some(Known(entry, _, next)) => {
                        tokio::time::sleep_until(next).await;
                        entry
                    }
                    None => own.read_own_record().await?,
                };
                let next = tokio::time::Instant::now() + LEAST_GAP;
                *known = Some(Known(own.commit(entry, lease).await?, lease, next));
            }
            Ok(())
        }))
        .await
    }

    async fn read_own_record(&self) -> Result<Entry<Record>, Error> {
        let scope = &self.shelf.scope;
        let entry = match scope.volume(&self.name).await {
            Err(error) if error.code() == ErrorCode::VolumeNotFound => None,
            read => Some(read?),
        };
        let is_own = |owner: &Owner| owner.claim == self.owner.claim;
        let entry = entry.filter(|entry| entry.value.owner.as_ref().is_some_and(is_own));
        // It is given up only while its worker has no lease, and so not before this lease ends.
        let is_given_up = scope.is_given_up(&self.owner.sandbox).await?;
        let state = &mut *lock(&self.state);
        let Some(entry) = entry.filter(|_| !is_given_up && !state.is_fenced) else {
            state.is_fenced = true;
            state.dirty.clear();
            return Err(self.fenced_out());
        };
        state.root = entry.value.head.root()?;
        Ok(entry)
    }

    async fn commit(&self, entry: Entry<Record>, lease: Lease) -> Result<Entry<Record>, Error> {
        let (scope, started, taken) =
            (&self.shelf.scope, Instant::now(), lock(&self.state).clone());
        let commit = entry.value.head.commit + 1;
        let root = self.shelf.store((entry.value.id, commit), taken.root, &taken.dirty).await?;
        crate::step("volume.stored");
        let record = Record {
            head: Head {
                commit,
                root: root.map(|name| name.to_string()),
                writer: taken.writer,
                committed_at: Some(SystemTime::now()),
            },
            owner: Some(Owner { lease, ..self.owner.clone() }),
            ..entry.value
        };
        let put = scope.fleet.fenced(lease).if_unchanged(&entry.key, entry.revision);
        let revision = scope.etcd().commit(put.put(&entry.key, &record)).await.map_err(of_etcd)?;
        let revision = revision.ok_or_else(|| scope.fleet.fenced_out())?;
        let state = &mut *lock(&self.state);
        state.dirty.retain(|number, block| {
            taken.dirty.get(number).is_none_or(|it| !Arc::ptr_eq(it, block))
        });
        (state.root, state.committed_version) = (root, taken.version);
        state.dirty_since = (state.version > taken.version).then_some(started);
        Ok(Entry { value: record, revision, ..entry })
    }
}
