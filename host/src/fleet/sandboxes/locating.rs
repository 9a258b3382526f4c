//! Finding another worker's sandbox, and what becomes of one whose worker is gone.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use warmfork_etcd::{Entry, Transaction};

use super::{Far, Fate, KIND, Record};
use crate::fleet::{Member, Worker, members, name_in, of_etcd, unavailable};
use crate::labels::Marks;
use crate::{Error, lock};

/// How long a lost sandbox that was deleted is remembered, for its worker's return.
const BURIAL_TIME: Duration = Duration::from_secs(7 * 86_400);
const RESTORES_AT_ONCE: usize = 16;
const MAX_KNOWN_OWNERS: usize = 200_000;

/// The worker that each sandbox was last found on, so that its calls need no etcd.
#[derive(Default)]
pub(in crate::fleet) struct Owners(Mutex<HashMap<String, String>>);

pub enum Whereabouts {
    On(Worker),
    /// Its worker is gone.
    Stranded(Far),
    Nowhere,
}

impl Member {
    /// For one that this worker does not have.
    pub async fn locate(&self, id: &str) -> Result<Whereabouts, Error> {
        let known = lock(&self.publisher.owners.0).get(id).cloned();
        if let Some(worker) = known.and_then(|name| self.fleet().known_worker(&name)) {
            return Ok(Whereabouts::On(worker));
        }
        let entry = self.scope().etcd().get(&self.scope().key(KIND, id)).await.map_err(of_etcd)?;
        let found = match entry {
            Some(entry) => self.judge(entry).await?,
            None => Whereabouts::Nowhere,
        };
        match &found {
            Whereabouts::On(worker) if worker.name == self.fleet().name() => {
                self.await_move(id).await;
                return Ok(Whereabouts::Nowhere);
            }
            Whereabouts::On(worker) => self.note_owner(id, worker),
            _ => {}
        }
        Ok(found)
    }

    pub fn note_owner(&self, id: &str, worker: &Worker) {
        let owners = &mut lock(&self.publisher.owners.0);
        if owners.len() >= MAX_KNOWN_OWNERS {
            owners.clear();
        }
        owners.insert(id.into(), worker.name.clone());
    }

    /// Has the next [`Self::locate`] ask etcd.
    pub fn forget_owner(&self, id: &str) {
        lock(&self.publisher.owners.0).remove(id);
    }

    /// If its worker is gone, and has had its [grace](crate::fleet::Fleet::grace), it is restored or lost.
    async fn judge(&self, mut entry: Entry<Record>) -> Result<Whereabouts, Error> {
        loop {
            let (key, record) = (&entry.key, &entry.value);
            if let (Fate::Live | Fate::Paused, Some(worker)) =
                (record.fate, self.fleet().worker(&record.worker).await?)
            {
                return Ok(Whereabouts::On(worker));
            }
            if record.fate != Fate::Live && !record.is_restorable() {
                let far = (record.fate != Fate::Buried)
                    .then(|| record.clone().describe(name_in(key), true));
                return Ok(far.map_or(Whereabouts::Nowhere, Whereabouts::Stranded));
            }
            let (fleet, record) = (self.fleet(), record.clone());
            let is_over = fleet.grace().is_zero();
            let is_restored = is_over && self.restore(name_in(key), &entry).await?;
            if is_over && !is_restored && record.is_paused() {
                return Ok(Whereabouts::Stranded(record.describe(name_in(key), true)));
            }
            let lost = Record { fate: Fate::Lost, ..record };
            let unchanged = fleet.fenced(fleet.lease()).if_unchanged(key, entry.revision);
            let give_up = unchanged.if_missing(&members::key_of(&lost.worker)).put(key, &lost);
            if is_over && !is_restored && self.scope().commit(give_up).await? {
                entry.value = lost;
            } else {
                tokio::time::sleep(fleet.lease_time() / 30).await;
                let Some(now) = self.scope().etcd().get(key).await.map_err(of_etcd)? else {
                    return Ok(Whereabouts::Nowhere);
                };
                entry = now;
            }
        }
    }

    /// All the sandboxes that no worker of `answered` has told of, and that `is_wanted` picks.
    pub async fn others(
        &self,
        answered: &[String],
        is_wanted: impl Fn(&BTreeMap<String, String>) -> bool,
    ) -> Result<Vec<Far>, Error> {
        let mut found = Vec::new();
        for entry in self.records().await? {
            let (id, record) = (name_in(&entry.key).to_owned(), entry.value.clone());
            let is_told = record.fate != Fate::Lost && answered.contains(&record.worker);
            if is_told || !is_wanted(&record.marks.labels) {
                continue;
            }
            // A list does not wait for a restoration.
            if record.is_restorable() {
                found.push(record.describe(&id, false));
                continue;
            }
            match self.judge(entry).await? {
                Whereabouts::On(_) => found.push(record.describe(&id, false)),
                Whereabouts::Stranded(far) => found.push(far),
                Whereabouts::Nowhere => {}
            }
        }
        Ok(found)
    }

    /// The sandboxes that bear a receipt, each with its worker, but for those that are stranded.
    pub async fn made_by(&self, receipt: &str) -> Result<Vec<(String, Worker)>, Error> {
        let mut found = Vec::new();
        for entry in self
            .records()
            .await?
            .into_iter()
            .filter(|it| it.value.receipt.as_deref() == Some(receipt))
        {
            let id = name_in(&entry.key).to_owned();
            if let Whereabouts::On(worker) = self.judge(entry).await? {
                found.push((id, worker));
            }
        }
        Ok(found)
    }

    /// Deletes a stranded sandbox. Its worker ends it, if it comes back within a week.
    pub async fn bury(&self, id: &str) -> Result<(), Error> {
        let (key, lease) = (self.scope().key(KIND, id), self.fleet().lease_for(BURIAL_TIME).await?);
        let entry = self.scope().etcd().get::<Record>(&key).await.map_err(of_etcd)?;
        let Some(Entry { value, revision, .. }) = entry else { return Ok(()) };
        let mut bury = Transaction::default().if_unchanged(&key, revision);
        if value.fate == Fate::Paused {
            bury = bury.if_missing(&members::key_of(&value.worker));
        }
        let buried = Record { fate: Fate::Buried, marks: Marks::default(), ..value };
        match value.fate != Fate::Live
            && self.scope().commit(bury.put_leased(&key, &buried, lease)).await?
        {
            true => {
                self.delete_checkpoint(id);
                Ok(())
            }
            false => Err(unavailable(format!("sandbox {id} has just changed: try again"))),
        }
    }

    /// Restores the stranded sandboxes that have checkpoints, and buries those whose time is up.
    pub(in crate::fleet) async fn tend_stranded(&self) -> Result<(), Error> {
        let mut due = self.records().await?;
        due.retain(|Entry { value, .. }| value.marks.has_expired() || value.luggage.is_some());
        let tend = async |entry: Entry<Record>| {
            let (id, has_expired) =
                (name_in(&entry.key).to_owned(), entry.value.marks.has_expired());
            let tended = match self.judge(entry).await {
                Ok(Whereabouts::Stranded(_)) if has_expired => self.bury(&id).await,
                other => other.map(drop),
            };
            if let Err(error) = tended {
                tracing::warn!("sandbox {id} still has no worker: {error}");
            }
        };
        let tending: Vec<_> = due.into_iter().map(tend).collect();
        stream::iter(tending).buffer_unordered(RESTORES_AT_ONCE).collect::<()>().await;
        Ok(())
    }
}
