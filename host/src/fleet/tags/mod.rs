//! Tags that hold across the fleet. etcd says what each names, and a data folder's are copies.
//!
//! ```text
//! claimed ──▶ announced ──▶ sealed ──▶ durable
//!             on its worker  peers can   in the object
//!             alone          fetch it    store
//! ```

mod cache;
mod collector;
mod copies;
mod download;
mod early;
mod files;
mod listing;
mod record;
mod sources;
mod transfer;
mod upload;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use warmfork_etcd::{Entry, Revision, Transaction};
use warmfork_snapshots::Dependents;

pub(crate) use self::early::Early;
use self::record::Record;
use super::turns::Turns;
use super::{Scope, name_in, of_etcd};
use crate::{Config, Error, ErrorCode, Snapshots, Update};

const TAGS: &str = "tags";
const CLAIMS: &str = "claims";
const LINKS: &str = "links";
/// The files that a worker is fetching for children that have started.
const HOLDS: &str = "holds";
const POLL: Duration = Duration::from_millis(25);
/// Each worker builds these for itself, on first use.
const DEFAULTS: [&str; 4] =
    ["default-builtin", "default-firecracker", "default-container", "default-forkserver"];

#[derive(Clone)]
pub(crate) struct SharedTags(Arc<Inner>);

struct Inner {
    scope: Scope,
    /// The data folder, as it is without a fleet.
    local: Snapshots,
    /// By tag: held to compare a copy with its record, and to change either.
    turns: Turns,
    /// By tag, and by file: held to fetch or to upload it.
    transfers: Turns,
    /// The ids of snapshots.
    uploading: Mutex<HashSet<String>>,
    /// By tag, the id of a snapshot that a build or a suspension here may replace.
    replacing: Mutex<HashMap<String, String>>,
    last_used: Mutex<HashMap<String, Instant>>,
    tables: files::Tables,
    /// By the file's name.
    coming: Mutex<HashMap<String, Weak<transfer::Transfer>>>,
    /// By the snapshot's id.
    early: Mutex<HashMap<String, Weak<Early>>>,
}

/// Keeps other workers from a tag until it is dropped.
pub(crate) struct TagClaim(Scope, String, Revision);

impl Drop for TagClaim {
    fn drop(&mut self) {
        let (scope, key, revision) = (self.0.clone(), self.1.clone(), self.2);
        // Most often its record has taken its place. What this leaves, the next review frees.
        tokio::spawn(async move {
            if scope.etcd().get::<String>(&key).await.is_ok_and(|claim| claim.is_some()) {
                let _ = scope
                    .commit(Transaction::default().if_unchanged(&key, revision).delete(&key))
                    .await;
            }
        });
    }
}

impl SharedTags {
    pub fn of(config: &Config, local: Snapshots) -> Option<Self> {
        let (turns, transfers, uploading, replacing, last_used, tables, coming, early) =
            Default::default();
        let scope = Scope::of(config)?;
        Some(Self(
            Inner {
                scope,
                local,
                turns,
                transfers,
                uploading,
                replacing,
                last_used,
                tables,
                coming,
                early,
            }
            .into(),
        ))
    }

    pub fn covers(tag: &str) -> bool {
        !tag.starts_with('.') && !DEFAULTS.contains(&tag)
    }

    fn scope(&self) -> &Scope {
        &self.0.scope
    }

    fn local(&self) -> &Snapshots {
        &self.0.local
    }

    async fn read(&self, tag: &str) -> Result<Option<Entry<Record>>, Error> {
        self.scope().etcd().get(&self.scope().key(TAGS, tag)).await.map_err(of_etcd)
    }

    async fn is_claimed(&self, tag: &str) -> Result<bool, Error> {
        let claim = self.scope().etcd().get::<String>(&self.scope().key(CLAIMS, tag)).await;
        Ok(claim.map_err(of_etcd)?.is_some())
    }

    /// Its record, with any copy here made to agree.
    async fn record(&self, tag: &str) -> Result<Record, Error> {
        if let Some(record) = self.reconcile(tag).await? {
            return Ok(record);
        }
        match self.is_claimed(tag).await? {
            true => Err(still_writing(tag)),
            // A claim gives way to a record in one step.
            false => self.reconcile(tag).await?.ok_or_else(|| not_found(tag)),
        }
    }

    /// `None` for a tag that is not shared.
    pub(super) async fn record_to_fork(&self, tag: &str) -> Result<Option<Record>, Error> {
        if !Self::covers(&crate::snapshots::checked_name("tag", tag)?) {
            return Ok(None);
        }
        let record = self.record(tag).await.map_err(|error| self.local().explain(tag, error));
        record.map(Some)
    }

    pub async fn summary(&self, tag: &str) -> Result<warmfork_snapshots::Summary, Error> {
        Ok(self.record(tag).await?.summary)
    }

    /// Tells the fleet of a snapshot that has been made here.
    pub async fn announce(&self, tag: &str) -> Result<(), Error> {
        if Self::covers(tag) { self.reconcile(tag).await.map(drop) } else { Ok(()) }
    }

    pub async fn check_free(&self, tag: &str) -> Result<(), Error> {
        match self.record(tag).await {
            Ok(_) => Err(exists(tag)),
            Err(error) if error.code() == ErrorCode::SnapshotNotFound => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub async fn claim(&self, tag: &str) -> Result<TagClaim, Error> {
        let (scope, fleet) = (self.scope(), &self.scope().fleet);
        let (key, lease) = (scope.key(CLAIMS, tag), fleet.lease());
        // A copy of a deleted snapshot may still have the tag here.
        if self.reconcile(tag).await?.is_some() {
            return Err(exists(tag));
        }
        let free = fleet.fenced(lease).if_missing(&key).if_missing(&scope.key(TAGS, tag));
        match scope
            .etcd()
            .commit(free.put_leased(&key, &fleet.name(), lease))
            .await
            .map_err(of_etcd)?
        {
            Some(revision) => Ok(TagClaim(scope.clone(), key, revision)),
            None => self.check_free(tag).await.and(Err(fleet.fenced_out())),
        }
    }

    /// Frees this worker's claims that nothing here is writing.
    async fn free_stale_claims(&self) -> Result<(), Error> {
        let claims = self.scope().etcd().list::<String>(&self.scope().key(CLAIMS, "")).await;
        for Entry { key, value, revision, .. } in claims.map_err(of_etcd)?.entries {
            if value == self.scope().fleet.name() && !self.local().is_writing(name_in(&key)) {
                self.scope()
                    .commit(Transaction::default().if_unchanged(&key, revision).delete(&key))
                    .await?;
            }
        }
        Ok(())
    }

    pub async fn update(&self, tag: &str, update: &Update) -> Result<(), Error> {
        let id = self.record(tag).await?.summary.id;
        let was_there = self.change(tag, &id, |record| record.marks.apply(update)).await?;
        was_there.then_some(()).ok_or_else(|| not_found(tag))
    }

    /// Returns whether the tag still named the snapshot `id`.
    async fn change(
        &self,
        tag: &str,
        id: &str,
        change: impl Fn(&mut Record),
    ) -> Result<bool, Error> {
        while let Some(mut entry) = self.read(tag).await?.filter(|it| it.value.summary.id == id) {
            change(&mut entry.value);
            let unchanged = Transaction::default().if_unchanged(&entry.key, entry.revision);
            if self.scope().commit(unchanged.put(&entry.key, &entry.value)).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns the tags that it deleted.
    pub async fn delete(&self, tag: &str, dependents: Dependents) -> Result<Vec<String>, Error> {
        self.record(tag).await?;
        let (mut waiting, mut deleted) = (vec![tag.to_owned()], Vec::new());
        while let Some(next) = waiting.last().cloned() {
            let Some(entry) = self.read(&next).await? else {
                waiting.pop();
                continue;
            };
            let linked = self.linked_to(&entry.value).await?;
            match dependents {
                Dependents::Refuse if !linked.is_empty() => {
                    let refusal =
                        warmfork_snapshots::Error::HasDependents { tag: next, dependents: linked };
                    return Err(Error::of_store(refusal));
                }
                Dependents::Delete if !linked.is_empty() => waiting.extend(linked),
                _ => {
                    let mut removal = self.removal_of(&entry);
                    if dependents != Dependents::Unlink {
                        removal = removal.if_none_under(&self.links_of(&entry.value.summary.id));
                    }
                    if self.scope().commit(removal).await? {
                        deleted.extend(waiting.pop());
                        // If this fails, the next review removes the copy.
                        let _ = self.reconcile(&next).await;
                    }
                }
            }
        }
        deleted.reverse();
        Some(deleted).filter(|it| !it.is_empty()).ok_or_else(|| not_found(tag))
    }

    async fn linked_to(&self, record: &Record) -> Result<Vec<String>, Error> {
        let links = self.scope().etcd().list::<()>(&self.links_of(&record.summary.id)).await;
        Ok(links.map_err(of_etcd)?.entries.iter().map(|link| name_in(&link.key).into()).collect())
    }

    fn links_of(&self, id: &str) -> String {
        self.scope().key(LINKS, &format!("{id}/"))
    }

    /// Deletes a record with its links, if it has not changed.
    fn removal_of(&self, entry: &Entry<Record>) -> Transaction {
        self.unlinking(entry).delete(&entry.key)
    }

    fn unlinking(&self, Entry { key, value, revision, .. }: &Entry<Record>) -> Transaction {
        let unlink = Transaction::default().if_unchanged(key, *revision);
        let unlink = unlink.delete_under(&self.links_of(&value.summary.id));
        let to_parent = value.linked_parent().map(|id| self.links_of(id) + name_in(key));
        to_parent.iter().fold(unlink, |all, link| all.delete(link))
    }

    /// Waits until it is in the object store, or fails with the reason why it is not.
    pub async fn wait_durable(&self, tag: &str) -> Result<(), Error> {
        loop {
            match self.record(tag).await {
                Ok(record) if record.is_durable => return Ok(()),
                Ok(Record { fault: Some(fault), .. }) => {
                    return Err(super::unavailable(format!(
                        "snapshot {tag} is not durable yet: {fault}"
                    )));
                }
                Ok(record) => self.check_has_worker(tag, &record).await?,
                Err(error) if error.code() == ErrorCode::SnapshotWriting => {}
                Err(error) => return Err(error),
            }
            tokio::time::sleep(2 * POLL).await;
        }
    }

    /// Fails if only a worker that is gone has all of it.
    pub(super) async fn check_can_be_fetched(&self, tag: &str) -> Result<(), Error> {
        let record = self.record(tag).await?;
        if record.is_durable { Ok(()) } else { self.check_has_worker(tag, &record).await }
    }

    async fn check_has_worker(&self, tag: &str, record: &Record) -> Result<(), Error> {
        let worker = self.scope().fleet.worker(&record.worker).await?;
        worker.map(drop).ok_or_else(|| {
            Error::new(
                ErrorCode::SnapshotDamaged,
                format!("snapshot {tag} failed: {}", record.stranded()),
            )
        })
    }
}

fn not_found(tag: &str) -> Error {
    Error::of_store(warmfork_snapshots::Error::NotFound(tag.into()))
}

fn exists(tag: &str) -> Error {
    Error::of_store(warmfork_snapshots::Error::Exists(tag.into()))
}

fn still_writing(tag: &str) -> Error {
    Error::new(ErrorCode::SnapshotWriting, format!("snapshot {tag} is still being written"))
}
