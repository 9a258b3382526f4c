//! Keeping the records of this worker's own sandboxes true.

use std::collections::{HashMap, HashSet};

use futures_util::future::join_all;
use warmfork_etcd::{Entry, Lease, MAX_OPERATIONS, Revision, Transaction};

use super::{KIND, Record};
use crate::fleet::{Member, name_in, unavailable};
use crate::{Error, Events, Sandbox, lock};

/// Under etcd's limit on a request.
const BATCH_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(in crate::fleet) struct Published {
    records: HashMap<String, Record>,
    /// Those whose records may be out of date.
    changed: HashSet<String>,
    /// Those whose records another worker may be taking, and that are not written meanwhile.
    on_offer: HashSet<String>,
    /// Whether a write may or may not have been made.
    is_doubtful: bool,
    events: Option<(Events, Option<u64>)>,
}

impl Published {
    /// Returns false if some were missed.
    fn read_events(&mut self) -> bool {
        let Some((events, last)) = &mut self.events else { return false };
        let mut is_whole = true;
        while let Some(event) = events.try_next() {
            is_whole &= last.replace(event.sequence).is_some_and(|last| last + 1 == event.sequence);
            self.changed.insert(event.subject);
        }
        is_whole
    }
}

impl Member {
    /// Tells etcd of every change to its sandboxes so far. A change that makes no event is named
    /// in `changed`.
    pub async fn publish(&self, changed: &[&str]) -> Result<(), Error> {
        // Before the wait, so that whoever is ahead does this too.
        lock(&self.publisher.named).extend(changed.iter().map(|&id| id.to_owned()));
        let published = &mut *self.publisher.published.lock().await;
        let (lease, name) = (self.fleet().lease(), self.fleet().name());
        published.changed.extend(std::mem::take(&mut *lock(&self.publisher.named)));
        published.events.get_or_insert_with(|| (self.controller.events(0), None));
        let is_behind = *lock(&self.publisher.caught_up) != lease || published.is_doubtful;
        if is_behind {
            self.read_own_records(published, lease).await?;
        }
        if !published.read_events() || is_behind {
            let running: Vec<_> = lock(&self.core().sandboxes).keys().cloned().collect();
            published.changed.extend(published.records.keys().cloned().chain(running));
        }
        let now = |id: &String| self.controller.sandbox(id).ok().map(|it| Record::of(&it, name));
        let mut changes: Vec<_> =
            published.changed.iter().map(|id| (id.clone(), now(id))).collect();
        changes.retain(|(id, record)| {
            published.records.get(id) != record.as_ref() && !published.on_offer.contains(id)
        });
        while !changes.is_empty() {
            let batch = changes.split_off(changes.len() - batch_length(&changes));
            let write = batch.iter().fold(self.fleet().fenced(lease), |all, (id, record)| {
                let key = self.scope().key(KIND, id);
                match record {
                    Some(record) => all.put(&key, record),
                    None => all.delete(&key),
                }
            });
            published.is_doubtful = true;
            let is_written = self.scope().commit(write).await?;
            published.is_doubtful = false;
            if !is_written {
                return Err(self.fleet().fenced_out());
            }
            for (id, record) in batch {
                match record {
                    Some(record) => drop(published.records.insert(id, record)),
                    None if published
                        .records
                        .remove(&id)
                        .is_some_and(|it| it.luggage.is_some()) =>
                    {
                        self.delete_checkpoint(&id)
                    }
                    None => {}
                }
            }
        }
        published.changed.retain(|id| published.on_offer.contains(id));
        self.publish_usage().await
    }

    /// Like [`Self::publish`], but if etcd is away it is left to the background.
    pub async fn try_to_publish(&self, id: &str) {
        let _ = tokio::time::timeout(self.fleet().0.patience, self.publish(&[id])).await;
    }

    /// Sandboxes that no other worker could find are deleted.
    pub(crate) async fn publish_new(&self, sandboxes: &[Sandbox]) -> Result<(), Error> {
        let ids: Vec<_> = sandboxes.iter().map(Sandbox::id).collect();
        let published = tokio::time::timeout(3 * self.fleet().0.patience, self.publish(&ids)).await;
        let published = published.unwrap_or_else(|_| Err(unavailable("etcd does not keep up")));
        if published.is_err() {
            join_all(sandboxes.iter().map(Sandbox::delete)).await;
        }
        published
    }

    /// Waits, after a lease has ended, until the sandboxes that were given up have been ended.
    pub async fn catch_up(&self) {
        if !self.is_caught_up() {
            self.try_to_publish("").await;
        }
    }

    pub(in crate::fleet) fn is_caught_up(&self) -> bool {
        *lock(&self.publisher.caught_up) == self.fleet().lease()
    }

    /// Takes the record of a sandbox that has been unpacked, and registers that. With `gone`, only
    /// while that key is missing.
    pub(in crate::fleet) async fn take_record(
        &self,
        sandbox: &Sandbox,
        revision: Revision,
        gone: Option<&str>,
    ) -> bool {
        let (fleet, key) = (self.fleet(), self.scope().key(KIND, sandbox.id()));
        let record = Record::of(sandbox, fleet.name());
        let take = gone.into_iter().fold(fleet.fenced(fleet.lease()), Transaction::if_missing);
        let take = take.if_unchanged(&key, revision).put(&key, &record);
        let published = &mut *self.publisher.published.lock().await;
        // Only one try can succeed, and after an error that may have been any.
        let is_taken = loop {
            let tried = self.scope().commit(take.clone()).await;
            match (tried, self.scope().own_record(sandbox.id()).await) {
                (Ok(true), _) => break true,
                (Ok(false), Ok(own)) => break own.is_some(),
                _ => tokio::time::sleep(fleet.lease_time() / 15).await,
            }
        };
        if is_taken {
            published.records.insert(sandbox.id().into(), record);
            self.core().register(std::slice::from_ref(sandbox));
        }
        is_taken
    }

    /// The revision at which another worker may take its record, until it is withdrawn.
    pub(in crate::fleet) async fn offer_record(
        &self,
        sandbox: &Sandbox,
    ) -> Result<Revision, Error> {
        self.publish(&[sandbox.id()]).await?;
        self.publisher.published.lock().await.on_offer.insert(sandbox.id().into());
        let own = self.scope().own_record(sandbox.id()).await?;
        own.map(|entry| entry.revision).ok_or_else(|| Error::sandbox_not_found(sandbox.id()))
    }

    /// Returns whether another worker took it first. It waits for etcd, which alone can tell.
    pub(in crate::fleet) async fn withdraw_record(&self, id: &str) -> bool {
        let withdraw = async || loop {
            let Some(own) = self.scope().own_record(id).await? else { return Ok::<_, Error>(true) };
            let touch = Transaction::default()
                .if_unchanged(&own.key, own.revision)
                .put(&own.key, &own.value);
            if self.scope().commit(touch).await? {
                return Ok(false);
            }
        };
        if !self.publisher.published.lock().await.on_offer.contains(id) {
            return false;
        }
        let has_left = loop {
            match withdraw().await {
                Ok(has_left) => break has_left,
                Err(_) => tokio::time::sleep(self.fleet().lease_time() / 15).await,
            }
        };
        let published = &mut *self.publisher.published.lock().await;
        if has_left {
            // So that its deletion here leaves the record alone.
            published.records.remove(id);
            if let Ok(sandbox) = self.controller.sandbox(id) {
                let _ = sandbox.delete().await;
            }
        }
        published.on_offer.remove(id);
        has_left
    }

    async fn read_own_records(&self, published: &mut Published, lease: Lease) -> Result<(), Error> {
        let is_own = |entry: &Entry<Record>| entry.value.is_held_by(self.fleet().name());
        let (own, given_up): (Vec<_>, Vec<_>) = self.records().await?.into_iter().partition(is_own);
        let given_up =
            given_up.iter().filter_map(|entry| self.controller.sandbox(name_in(&entry.key)).ok());
        let end = async |sandbox: Sandbox| {
            tracing::warn!(
                "sandbox {} was reported as lost or is elsewhere, and is ended here",
                sandbox.id()
            );
            sandbox.delete().await
        };
        join_all(given_up.map(end).collect::<Vec<_>>()).await;
        published.records = own.into_iter().map(|it| (name_in(&it.key).into(), it.value)).collect();
        (*lock(&self.publisher.caught_up), published.is_doubtful) = (lease, false);
        Ok(())
    }
}

/// How many of the last changes go in one transaction.
fn batch_length(changes: &[(String, Option<Record>)]) -> usize {
    let labels =
        |record: &Record| record.marks.labels.iter().map(|it| it.0.len() + it.1.len()).sum();
    let mut bytes = 0;
    let fits = |(_, record): &&(String, Option<Record>)| {
        // JSON may spell a byte with six.
        bytes += 1024 + 6 * record.as_ref().map_or(0, labels);
        bytes <= BATCH_BYTES
    };
    changes.iter().rev().take(MAX_OPERATIONS).take_while(fits).count().max(1)
}
