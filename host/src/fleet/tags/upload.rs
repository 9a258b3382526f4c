//! Making a snapshot durable. Every step can be done again, so a crash loses only time.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use warmfork_etcd::{Entry, MAX_OPERATIONS, Transaction};
use warmfork_snapshots::{Blob, Store};

use super::SharedTags;
use super::files::{FILES, Registered};
use super::record::Record;
use crate::fleet::{of_etcd, unavailable};
use crate::guest::random_bytes;
use crate::snapshots::files_of;
use crate::{Error, ErrorCode, lock};

type Registration = (Arc<Blob>, Entry<Registered>);

impl SharedTags {
    pub(in crate::fleet) fn uploads(&self) -> usize {
        lock(&self.0.uploading).len()
    }

    /// It tries until the snapshot is durable or gone.
    pub(super) fn start_upload(&self, tag: &str, id: &str) {
        if !lock(&self.0.uploading).insert(id.into()) {
            return;
        }
        let (tags, tag, id) = (self.clone(), tag.to_owned(), id.to_owned());
        tokio::spawn(async move {
            let mut rest = tags.scope().fleet.lease_time() / 15;
            while let Err(error) = tags.upload(&tag, &id).await {
                tracing::warn!("snapshot {tag} is not durable yet: {error}");
                let noted = tags.change(&tag, &id, |it| it.fault = Some(error.to_string())).await;
                if noted.is_ok_and(|is_there| !is_there)
                    || error.code() == ErrorCode::SnapshotNotFound
                {
                    break;
                }
                tokio::time::sleep(rest).await;
                rest = tags.scope().fleet.lease_time().min(2 * rest);
            }
            lock(&tags.0.uploading).remove(&id);
        });
    }

    async fn upload(&self, tag: &str, id: &str) -> Result<(), Error> {
        let snapshot = self.local().with_local_tag(tag, Store::sealed).await?;
        let fleet = &self.scope().fleet;
        let sealed = Record::new(&snapshot, fleet.name());
        let manifest = STANDARD.encode(snapshot.manifest());
        let seal = |record: &mut Record| {
            if !record.is_durable {
                (record.files, record.worker) = (sealed.files.clone(), sealed.worker.clone());
                (record.manifest, record.fault) = (Some(manifest.clone()), None);
            }
        };
        // The record names the files before they are registered: see the collector.
        if snapshot.summary.id != id || !self.change(tag, id, seal).await? {
            return Ok(());
        }
        let mut blobs: Vec<_> =
            files_of(&snapshot.contents).into_iter().map(|it| it.1.clone()).collect();
        blobs.sort_by(|one, other| one.name().cmp(other.name()));
        blobs.dedup_by(|one, other| one.name() == other.name());
        loop {
            let unstored = self.register(&blobs).await?;
            if unstored.is_empty() {
                break;
            }
            self.send(&unstored).await?;
            crate::step("upload.sent");
            // A file of a deleted tag may be collected as fast as it is registered.
            if !self.mark_stored(&unstored).await?
                && self.read(tag).await?.is_none_or(|it| it.value.summary.id != id)
            {
                return Ok(());
            }
        }
        let finish = |record: &mut Record| {
            // Another worker may have taken the upload over, with other files.
            record.is_durable |= record.manifest.as_ref() == Some(&manifest);
            record.fault = None;
            record.replaced.take_if(|_| record.is_durable);
        };
        self.change(tag, id, finish).await.map(drop)
    }

    /// Gives those that are not in the object store yet.
    async fn register(&self, blobs: &[Arc<Blob>]) -> Result<Vec<Registration>, Error> {
        let scope = self.scope();
        let keys: Vec<_> = blobs.iter().map(|blob| scope.key(FILES, blob.name())).collect();
        loop {
            let found = scope.etcd().get_each::<Registered>(&keys).await.map_err(of_etcd)?;
            let (mut changes, mut count) = (Transaction::default(), 0);
            let unsafe_ones = blobs.iter().zip(&keys).zip(&found);
            let unsafe_ones =
                unsafe_ones.filter(|(_, it)| it.as_ref().is_none_or(|it| it.value.is_doomed));
            for ((blob, key), entry) in unsafe_ones.take(MAX_OPERATIONS).collect::<Vec<_>>() {
                let registered = match entry {
                    Some(entry) => Registered { is_doomed: false, ..entry.value.clone() },
                    None => Registered {
                        folder: format!("{key}-{}", hex::encode(random_bytes::<8>())),
                        table_hash: self.table_of(blob).await?.hash(),
                        is_stored: false,
                        is_doomed: false,
                    },
                };
                let revision = entry.as_ref().map_or(0, |entry| entry.revision);
                (changes, count) =
                    (changes.if_unchanged(key, revision).put(key, &registered), count + 1);
            }
            if count == 0 {
                let all = blobs.iter().cloned().zip(found.into_iter().flatten());
                return Ok(all.filter(|(_, entry)| !entry.value.is_stored).collect());
            }
            scope.commit(changes).await?;
        }
    }

    async fn send(&self, files: &[Registration]) -> Result<(), Error> {
        let fleet = &self.scope().fleet.0;
        let count = |bytes| _ = fleet.traffic.to_store.fetch_add(bytes, Ordering::Relaxed);
        for (blob, entry) in files {
            // A child's upload waits for its parent's, and then finds nothing to send.
            let _turns = (self.0.transfers.take(&entry.key).await, fleet.uploads.acquire().await);
            let table = self.table_of(blob).await?;
            let sent =
                fleet.bucket.upload(&entry.value.folder, (blob.file(), &table), &count).await;
            sent.map_err(unavailable)?;
        }
        Ok(())
    }

    /// Returns whether none had changed meanwhile.
    async fn mark_stored(&self, files: &[Registration]) -> Result<bool, Error> {
        let mut is_whole = true;
        for batch in files.chunks(MAX_OPERATIONS) {
            let marks = batch.iter().fold(Transaction::default(), |all, (_, entry)| {
                let stored = Registered { is_stored: true, ..entry.value.clone() };
                all.if_unchanged(&entry.key, entry.revision).put(&entry.key, &stored)
            });
            is_whole &= self.scope().commit(marks).await?;
        }
        Ok(is_whole)
    }
}
