//! Making a data folder's tag agree with the fleet's.
//!
//! A *receipt* in the catalog says which snapshot of a tag the fleet is known to have had. So a
//! local snapshot that etcd does not name is either deleted, if it has a receipt, or new.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};
use warmfork_etcd::{Entry, Transaction};
use warmfork_snapshots::{Dependents, Naming, Node, Store};

use super::record::{Ancestor, MAX_ANCESTORS, Record};
use super::{CLAIMS, SharedTags, TAGS};
use crate::fleet::of_etcd;
use crate::sandbox::CHECKPOINT_PREFIX;
use crate::{Error, ErrorCode, lock};

const RECEIPTS: &str = "fleet_receipt";

#[derive(Serialize, Deserialize)]
struct Receipt {
    fleet: String,
    id: String,
}

impl SharedTags {
    /// Gives the tag's record. Afterwards the data folder has that snapshot under it, or none.
    pub(super) async fn reconcile(&self, tag: &str) -> Result<Option<Record>, Error> {
        // Most often they agree, and many forks of one tag then need not take turns.
        let ((node, receipt), entry) = (self.copy_of(tag).await?, self.read(tag).await?);
        if let Some(Entry { value, .. }) = entry
            && value.is_durable
            && !value.marks.has_expired()
            && node.as_ref().map(|node| &node.id) == receipt.as_ref()
            && receipt.is_none_or(|id| id == value.summary.id)
        {
            return Ok(Some(value));
        }
        let _turn = self.0.turns.take(tag).await;
        loop {
            if let Some(agreed) = self.take_a_step(tag).await? {
                return Ok(agreed);
            }
        }
    }

    /// `None` if something was changed, and another look is needed.
    async fn take_a_step(&self, tag: &str) -> Result<Option<Option<Record>>, Error> {
        let ((node, receipt), entry) = (self.copy_of(tag).await?, self.read(tag).await?);
        let (fleet, shared_id) =
            (&self.scope().fleet, entry.as_ref().map(|it| &it.value.summary.id));
        let replaces = lock(&self.0.replacing).get(tag).cloned();
        match (&node, &entry) {
            (_, Some(entry)) if entry.value.marks.has_expired() => {
                self.scope().commit(self.removal_of(entry)).await?;
            }
            (None, Some(entry)) if self.is_beyond_hope(&entry.value).await? => {
                let undo = match &entry.value.replaced {
                    Some(earlier) => self.unlinking(entry).put(&entry.key, earlier),
                    None => self.removal_of(entry),
                };
                self.scope().commit(undo).await?;
            }
            (None, _) => {
                self.set_receipt(tag, None).await?;
                return Ok(Some(entry.map(|entry| entry.value)));
            }
            (Some(node), Some(Entry { value, .. })) if shared_id == Some(&node.id) => {
                self.set_receipt(tag, Some(&node.id)).await?;
                let has_uploader =
                    value.worker != fleet.name() && fleet.known_worker(&value.worker).is_some();
                if !value.is_durable && !has_uploader {
                    self.start_upload(tag, &node.id);
                }
                return Ok(Some(Some(value.clone())));
            }
            (Some(node), _) if receipt.as_ref() == Some(&node.id) => self.drop_copy(tag).await?,
            (Some(node), _) => {
                let may_take = shared_id
                    .is_none_or(|id| [receipt, replaces].iter().flatten().any(|it| it == id));
                match self.announce_new(tag, node, may_take.then_some(entry.as_ref())).await {
                    Err(error) if error.code() == ErrorCode::SnapshotDamaged => {
                        tracing::error!("{error}; it cannot be shared, and is deleted");
                        self.drop_copy(tag).await?;
                    }
                    announced => announced?,
                }
            }
        }
        Ok(None)
    }

    /// Of a snapshot that this worker lacks. One that replaced another is given up sooner, since its
    /// maker has not been told that it is safe.
    async fn is_beyond_hope(&self, record: &Record) -> Result<bool, Error> {
        let fleet = &self.scope().fleet;
        if record.is_durable || record.worker == fleet.name() {
            return Ok(!record.is_durable);
        }
        Ok(record.replaced.is_some()
            && fleet.grace().is_zero()
            && fleet.worker(&record.worker).await?.is_none())
    }

    /// Lets the next snapshot that is made here take the tag from the snapshot `id`.
    pub fn allow_replacing(&self, tag: &str, id: &str) {
        lock(&self.0.replacing).insert(tag.into(), id.into());
    }

    /// `old` is `None` if it may not have the tag, and else holds any record that it takes it from.
    async fn announce_new(
        &self,
        tag: &str,
        node: &Node,
        old: Option<Option<&Entry<Record>>>,
    ) -> Result<(), Error> {
        let (scope, key) = (self.scope(), self.scope().key(CLAIMS, tag));
        let claim = scope.etcd().get::<String>(&key).await.map_err(of_etcd)?;
        let mut owner = None;
        // A worker that was cut off may have one of a sandbox that has since been restored, or deleted.
        if let Some(id) = tag.strip_prefix(CHECKPOINT_PREFIX)
            && self.local().with_local_tag(tag, Store::summary).await?.origin.note.is_some()
        {
            let Some(record) = scope.own_record(id).await? else {
                return self.drop_copy(tag).await;
            };
            owner = Some(record);
        }
        let Some(old) =
            old.filter(|_| claim.as_ref().is_none_or(|it| it.value == scope.fleet.name()))
        else {
            return self.set_aside(tag, node).await;
        };
        let record_key = scope.key(TAGS, tag);
        let record = self.new_record(tag, node, old.map(|it| &it.value)).await?;
        let mut put = old.map_or_else(
            || Transaction::default().if_missing(&record_key),
            |it| self.unlinking(it),
        );
        if let Some(parent) = record.linked_parent() {
            put = put.put(&(self.links_of(parent) + tag), &());
        }
        let put = owner.iter().fold(put, |put, it| put.if_unchanged(&it.key, it.revision));
        let put = put.if_unchanged(&key, claim.map_or(0, |it| it.revision)).delete(&key);
        if scope.commit(put.put(&record_key, &record)).await? {
            lock(&self.0.replacing).remove(tag);
            self.set_receipt(tag, Some(&node.id)).await?;
            // From now on the record has them.
            self.local().unmark(&[tag.into()]).await;
        }
        Ok(())
    }

    /// Reconciles the data folder's tags: those that have no receipt, and up to `sample` others.
    pub(in crate::fleet) async fn review(&self, sample: usize) -> Result<(), Error> {
        self.free_stale_claims().await?;
        let (mut own, order) = (self.copies().await?, RandomState::new());
        own.sort_by_cached_key(|(tag, _, has_receipt)| (*has_receipt, order.hash_one(tag)));
        own.truncate(own.partition_point(|(.., has_receipt)| !has_receipt).saturating_add(sample));
        let keys: Vec<_> = own.iter().map(|(tag, ..)| self.scope().key(TAGS, tag)).collect();
        let records = self.scope().etcd().get_each::<Record>(&keys).await.map_err(of_etcd)?;
        for ((tag, id, has_receipt), entry) in own.into_iter().zip(records) {
            if has_receipt
                && entry.is_some_and(|it| it.value.is_durable && Some(it.value.summary.id) == id)
            {
                continue;
            }
            match self.reconcile(&tag).await {
                Err(error) if error.code() == ErrorCode::Unavailable => return Err(error),
                Err(error) => {
                    tracing::warn!("snapshot {tag} is not shared with the fleet: {error}")
                }
                Ok(_) => {}
            }
        }
        Ok(())
    }

    /// Each tag that has a snapshot or a receipt here: that snapshot's id, and whether they agree.
    pub(super) async fn copies(&self) -> Result<Vec<(String, Option<String>, bool)>, Error> {
        let read = |store: &Store| Ok((store.lineage()?, store.records(RECEIPTS)?));
        let (lineage, receipts) = self.local().with_store(read).await?;
        let mut receipts: HashMap<_, _> =
            receipts.into_iter().map(|(tag, body)| (tag, self.id_in(&body))).collect();
        let copy = |(tag, node): (String, Node)| {
            let has_receipt = receipts.remove(&tag).flatten().as_ref() == Some(&node.id);
            (tag, Some(node.id), has_receipt)
        };
        let mut all: Vec<_> =
            lineage.0.into_iter().filter(|it| Self::covers(&it.0)).map(copy).collect();
        all.extend(receipts.into_keys().map(|tag| (tag, None, false)));
        Ok(all)
    }

    /// The snapshot that has the tag here, and the id on its receipt.
    pub(super) async fn copy_of(&self, tag: &str) -> Result<(Option<Node>, Option<String>), Error> {
        let tag = tag.to_owned();
        let read = move |store: &Store| Ok((store.node(&tag)?, store.record(RECEIPTS, &tag)?));
        let (node, receipt) = self.local().with_store(read).await?;
        Ok((node, receipt.and_then(|body| self.id_in(&body))))
    }

    fn id_in(&self, receipt: &str) -> Option<String> {
        let Receipt { fleet, id } = serde_json::from_str(receipt).ok()?;
        (fleet == self.scope().fleet.0.charter.id).then_some(id)
    }

    pub(super) async fn set_receipt(&self, tag: &str, id: Option<&str>) -> Result<(), Error> {
        let fleet = self.scope().fleet.0.charter.id.clone();
        self.local().keep(RECEIPTS, tag, id.map(|id| Receipt { fleet, id: id.into() })).await
    }

    pub(super) async fn drop_copy(&self, tag: &str) -> Result<(), Error> {
        lock(&self.0.last_used).remove(tag);
        match self.local().remove_files(tag.into(), Dependents::Unlink).await {
            Err(error) if error.code() != ErrorCode::SnapshotNotFound => Err(error),
            _ => self.set_receipt(tag, None).await,
        }
    }

    async fn new_record(
        &self,
        tag: &str,
        node: &Node,
        old: Option<&Record>,
    ) -> Result<Record, Error> {
        let scope = self.scope();
        let snapshot = self.local().with_local_tag(tag, Store::snapshot).await?;
        let mut record = Record::new(&snapshot, scope.fleet.name());
        record.marks = self.local().marks_of(tag, &node.id).await?;
        record.replaced =
            old.and_then(
                |it| if it.is_durable { Some(it.clone().into()) } else { it.replaced.clone() },
            );
        if let Some((parent, id)) = self.parent_of(node).await? {
            let shared = self.read(&parent).await?.filter(|it| it.value.summary.id == id);
            let worker = shared.as_ref().map_or(scope.fleet.name(), |it| &it.value.worker).into();
            let older = shared.iter().flat_map(|it| it.value.ancestors.iter().cloned());
            record.ancestors = [Ancestor { tag: parent, id, worker }]
                .into_iter()
                .chain(older)
                .take(MAX_ANCESTORS)
                .collect();
            record.is_linked = node.is_linked;
        }
        Ok(record)
    }

    /// Its tag and its id.
    async fn parent_of(&self, node: &Node) -> Result<Option<(String, String)>, Error> {
        let Some(parent) = node.parent.clone() else { return Ok(None) };
        Ok(self.copy_of(&parent).await?.0.map(|node| (parent, node.id)))
    }

    /// Keeps a local snapshot whose tag the fleet has given to another.
    async fn set_aside(&self, tag: &str, node: &Node) -> Result<(), Error> {
        let aside = format!("{tag:.55}-{:.8}", node.id);
        tracing::warn!(
            "the fleet has another snapshot named {tag}, so this worker's is now {aside}"
        );
        let naming = Naming::durable(&aside);
        let copy = move |store: &Store, tag: &str| {
            let own = store.snapshot(tag)?;
            store.derive(
                &naming,
                &own,
                (own.summary.origin.clone(), own.summary.machine.clone()),
                None,
            )
        };
        match self.local().with_local_tag(tag, copy).await {
            Err(error) if error.code() != ErrorCode::SnapshotExists => return Err(error),
            _ => self.local().journal.note(crate::EventKind::SnapshotCreated, &aside),
        }
        self.drop_copy(tag).await
    }
}
