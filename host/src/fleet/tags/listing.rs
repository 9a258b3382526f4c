//! Describing the fleet's snapshots from their records, so that nothing is downloaded.

use std::collections::{BTreeMap, HashMap};

use warmfork_snapshots::{Lineage, Node};

use super::record::{File, Record};
use super::{CLAIMS, SharedTags, TAGS};
use crate::fleet::{name_in, of_etcd};
use crate::{Error, SnapshotDetail, SnapshotFile, SnapshotInfo, SnapshotStatus, blocking};

const ROLES: [&str; 8] =
    ["state", "memory_map", "memory", "disk_map", "image", "disk", "edits", "working_set"];

impl SharedTags {
    /// By tag, and then those that are being written.
    pub async fn list(&self) -> Result<Vec<SnapshotInfo>, Error> {
        // First, since a claim gives way to a record.
        let claims = self.scope().etcd().list::<String>(&self.scope().key(CLAIMS, "")).await;
        let (claims, records) = (claims.map_err(of_etcd)?.entries, self.records().await?);
        let lineage = lineage_of(&records);
        let stored = records.iter().map(|(tag, record)| self.info_of(tag, record, &lineage.0[tag]));
        let claimed =
            claims.iter().map(|claim| name_in(&claim.key)).filter(|it| !records.contains_key(*it));
        let writing = |tag| SnapshotInfo {
            status: SnapshotStatus::Writing,
            ..SnapshotInfo::new(tag, None, None, self.local().blob_directory())
        };
        Ok(stored.chain(claimed.map(writing)).collect())
    }

    pub async fn detail(&self, tag: &str) -> Result<SnapshotDetail, Error> {
        let (record, folder) = (self.record(tag).await?, self.local().blob_directory());
        let mut lineage = self.ancestry(tag, &record, usize::MAX).await?;
        for dependent in self.linked_to(&record).await? {
            let node = Node { id: String::new(), parent: Some(tag.into()), is_linked: true };
            lineage.0.insert(dependent, node);
        }
        let file = |file: &File| SnapshotFile {
            role: ROLES.into_iter().find(|role| *role == file.role).unwrap_or("unknown"),
            path: folder.join(&file.name),
            bytes: file.bytes,
            stored_bytes: file.stored_bytes,
        };
        let (info, files) =
            (self.info_of(tag, &record, &lineage.0[tag]), record.files.iter().map(file));
        Ok(SnapshotDetail::new(
            info,
            &record.summary,
            &lineage,
            (files.collect(), record.is_compressed),
        ))
    }

    /// Fails unless the tag names any `id`. It announces one that is new, and waits for one that
    /// replaces another to be durable.
    pub async fn describe(&self, tag: &str, id: Option<&str>) -> Result<SnapshotInfo, Error> {
        let mut record = self.record(tag).await?;
        if id == Some(&record.summary.id) && record.replaced.is_some() {
            // Until then, the loss of this worker would bring the earlier one back.
            self.wait_durable(tag).await?;
            record = self.record(tag).await?;
        }
        if id.is_some_and(|id| id != record.summary.id) {
            return Err(super::exists(tag));
        }
        Ok(self.info_of(tag, &record, &self.ancestry(tag, &record, 1).await?.0[tag]))
    }

    /// It and its near ancestors, and those of up to `links` above it, without reading every record.
    async fn ancestry(&self, tag: &str, record: &Record, links: usize) -> Result<Lineage, Error> {
        let (mut found, mut next) =
            (BTreeMap::from([(tag.to_owned(), record.clone())]), record.clone());
        for _ in 0..links {
            let keys: Vec<_> =
                next.ancestors.iter().map(|it| self.scope().key(TAGS, &it.tag)).collect();
            let entries = self.scope().etcd().get_each::<Record>(&keys).await.map_err(of_etcd)?;
            for (ancestor, entry) in next.ancestors.iter().zip(entries) {
                let same =
                    entry.filter(|it| it.value.summary.id == ancestor.id && ancestor.tag != tag);
                found.extend(same.map(|it| (ancestor.tag.clone(), it.value)));
            }
            match found.values().find(|it| Some(&*it.summary.id) == next.linked_parent()) {
                Some(parent) => next = parent.clone(),
                None => break,
            }
        }
        Ok(lineage_of(&found))
    }

    /// What its files take, each counted once, with this worker's that have no shared tag, and
    /// its volumes' sizes.
    pub async fn stored_bytes(&self) -> Result<u64, Error> {
        let (records, local) = (self.records().await?, self.local().clone());
        let mut sizes = blocking(move || local.stored_files()).await;
        sizes.extend(
            records.values().flat_map(Record::sizes).map(|(name, bytes)| (name.into(), bytes)),
        );
        Ok(sizes.values().sum::<u64>() + self.scope().volume_bytes().await?)
    }

    async fn records(&self) -> Result<BTreeMap<String, Record>, Error> {
        let all = self.scope().etcd().list::<Record>(&self.scope().key(TAGS, "")).await;
        let all =
            all.map_err(of_etcd)?.entries.into_iter().filter(|it| !it.value.marks.has_expired());
        Ok(all.map(|entry| (name_in(&entry.key).into(), entry.value)).collect())
    }

    fn info_of(&self, tag: &str, record: &Record, node: &Node) -> SnapshotInfo {
        let has_worker = self.scope().fleet.known_worker(&record.worker).is_some();
        SnapshotInfo {
            status: match record.is_durable || has_worker {
                true => SnapshotStatus::Ready,
                false => SnapshotStatus::Failed(record.stranded()),
            },
            is_durable: record.is_durable,
            upload_fault: record.fault.clone(),
            labels: record.marks.labels.clone(),
            expires_at: record.marks.expires_at,
            ..SnapshotInfo::new(
                tag,
                Some(&record.summary),
                Some(node),
                self.local().blob_directory(),
            )
        }
    }
}

fn lineage_of(records: &BTreeMap<String, Record>) -> Lineage {
    let tags: HashMap<_, _> = records.iter().map(|(tag, it)| (&*it.summary.id, tag)).collect();
    let node = |record: &Record| Node {
        id: record.summary.id.clone(),
        parent: record.ancestors.iter().find_map(|it| tags.get(&*it.id)).map(ToString::to_string),
        is_linked: record.linked_parent().is_some_and(|id| tags.contains_key(id)),
    };
    Lineage(records.iter().map(|(tag, record)| (tag.clone(), node(record))).collect())
}
