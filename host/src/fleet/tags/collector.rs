//! Removing the files that no tag needs from the object store, beside uploads.
//!
//! ```text
//! an upload      names its files in its tag ──▶ reads their registrations, and lifts any doom
//! the collector  dooms a file ──▶ reads the tags again ──▶ strikes it, if it is still doomed
//! ```
//!
//! Each writes before it reads what the other writes, so at least one of them sees the other.

use std::collections::HashSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use warmfork_etcd::{Entry, MAX_OPERATIONS, Transaction};

use super::files::{FILES, Registered};
use super::record::Record;
use super::{HOLDS, SharedTags, TAGS};
use crate::Error;
use crate::fleet::{name_in, of_etcd, unavailable};

const REMOVALS_AT_ONCE: usize = 32;

impl SharedTags {
    /// With `sweeps`, it also removes the folders that are not registered. Returns the number of tags.
    pub(in crate::fleet) async fn collect(&self, sweeps: bool) -> Result<usize, Error> {
        let (scope, etcd, bucket) =
            (self.scope(), self.scope().etcd(), &self.scope().fleet.0.bucket);
        let (tags_key, files_key) = (scope.key(TAGS, ""), scope.key(FILES, ""));
        // Before the register is read, since a folder is registered before it is made.
        let folders = if sweeps {
            bucket.folders(&files_key).await.map_err(unavailable)?
        } else {
            Vec::new()
        };
        let files = etcd.list::<Registered>(&files_key).await.map_err(of_etcd)?.entries;
        let registered: HashSet<_> = files.iter().map(|file| &file.value.folder).collect();
        for stray in folders.iter().filter(|folder| !registered.contains(folder)) {
            bucket.remove(stray).await.map_err(unavailable)?;
        }

        let tags = etcd.list::<Record>(&tags_key).await.map_err(of_etcd)?;
        for expired in tags.entries.iter().filter(|tag| tag.value.marks.has_expired()) {
            scope.commit(self.removal_of(expired)).await?;
        }
        let (needed, mut doomed) = (names_in(&tags.entries), Vec::new());
        let unneeded: Vec<_> =
            files.iter().filter(|file| !needed.contains(name_in(&file.key))).collect();
        if unneeded.is_empty() {
            return Ok(tags.entries.len());
        }
        crate::step("collect.chosen");
        // A batch of which one has changed waits for the next round.
        for batch in unneeded.chunks(MAX_OPERATIONS) {
            let doom = batch.iter().fold(Transaction::default(), |all, file| {
                let marked = Registered { is_doomed: true, ..file.value.clone() };
                all.if_unchanged(&file.key, file.revision).put(&file.key, &marked)
            });
            doomed.extend(
                etcd.commit(doom).await.map_err(of_etcd)?.map(|revision| (batch, revision)),
            );
        }
        let newer = etcd.list_changed::<Record>(&tags_key, tags.revision).await.map_err(of_etcd)?;
        // After the tags, since a hold is taken only while its tag is there.
        let holds = etcd.list::<Vec<String>>(&scope.key(HOLDS, "")).await.map_err(of_etcd)?;
        let mut needed = names_in(&newer.entries);
        needed.extend(holds.entries.iter().flat_map(|hold| &hold.value).map(String::as_str));
        crate::step("collect.confirmed");
        for (batch, revision) in doomed {
            let batch: Vec<_> =
                batch.iter().filter(|file| !needed.contains(name_in(&file.key))).collect();
            let strike = batch.iter().fold(Transaction::default(), |all, file| {
                all.if_unchanged(&file.key, revision).delete(&file.key)
            });
            if scope.commit(strike).await? {
                let removals: Vec<_> =
                    batch.iter().map(|file| bucket.remove(&file.value.folder)).collect();
                let removed =
                    stream::iter(removals).buffer_unordered(REMOVALS_AT_ONCE).try_collect::<()>();
                removed.await.map_err(unavailable)?;
            }
        }
        crate::step("collect.struck");
        Ok(tags.entries.len())
    }
}

fn names_in(tags: &[Entry<Record>]) -> HashSet<&str> {
    let records =
        tags.iter().flat_map(|tag| tag.value.replaced.as_deref().into_iter().chain([&tag.value]));
    records.flat_map(|record| &record.files).map(|file| &*file.name).collect()
}
