//! Where each sandbox runs.
//!
//! Only its worker writes a sandbox's record, and only under its lease. Once that has ended, any
//! other may mark the record as lost, and the worker then ends that sandbox if it comes back.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use warmfork_etcd::{Entry, Lease, MAX_OPERATIONS, Transaction};

use super::{Member, Worker, members, name_in, of_etcd};
use crate::labels::Marks;
use crate::{Error, Events, Rung, Sandbox, SandboxInfo, SandboxState, lock};

const KIND: &str = "sandboxes";
/// How long a lost sandbox that was deleted is remembered, for its worker's return.
const BURIAL_TIME: Duration = Duration::from_secs(7 * 86_400);
/// Under etcd's limit on a request.
const BATCH_BYTES: usize = 1 << 20;
const MAX_KNOWN_OWNERS: usize = 200_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    worker: String,
    fate: Fate,
    snapshot_tag: String,
    machine_id: String,
    rung: String,
    engine: Option<String>,
    created_at: SystemTime,
    marks: Marks,
    receipt: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Fate {
    Live,
    /// It is whole on its worker's disk, and so is not lost with the lease.
    Paused,
    Lost,
    Buried,
}

#[derive(Default)]
pub(super) struct Published {
    records: HashMap<String, Record>,
    /// Those whose records may be out of date.
    changed: HashSet<String>,
    /// Whether a write may or may not have been made.
    is_doubtful: bool,
    events: Option<(Events, Option<u64>)>,
}

/// The worker that each sandbox was last found on, so that its calls need no etcd.
#[derive(Default)]
pub(super) struct Owners(Mutex<HashMap<String, String>>);

pub enum Whereabouts {
    On(Worker),
    /// Its worker is gone.
    Stranded(Far),
    Nowhere,
}

/// What etcd knows of a sandbox of another worker's, or of one that is lost.
pub struct Far {
    pub info: Box<SandboxInfo>,
    /// Whether its worker's lease has ended.
    pub is_stranded: bool,
}

impl Record {
    fn of(sandbox: &Sandbox, worker: &str) -> Self {
        let info = sandbox.info();
        Self {
            worker: worker.into(),
            fate: if info.state == SandboxState::Paused { Fate::Paused } else { Fate::Live },
            snapshot_tag: info.snapshot_tag,
            machine_id: info.machine_id,
            rung: info.rung.into(),
            engine: info.engine.map(|engine| engine.to_string()),
            created_at: info.created_at,
            marks: Marks { labels: info.labels, expires_at: info.expires_at },
            receipt: info.receipt,
        }
    }

    fn describe(self, id: &str, is_stranded: bool) -> Far {
        let info = SandboxInfo {
            id: id.into(),
            machine_id: self.machine_id,
            snapshot_tag: self.snapshot_tag,
            rung: self.rung.parse().unwrap_or(Rung::MicroVm).as_str(),
            engine: self.engine.and_then(|engine| engine.parse().ok()),
            pid: None,
            created_at: self.created_at,
            memory_limit_mib: None,
            branch_count: 0,
            state: match self.fate {
                Fate::Live => SandboxState::Running,
                Fate::Paused => SandboxState::Paused,
                _ => SandboxState::Lost(format!("its worker, {}, left the fleet", self.worker)),
            },
            console: None,
            labels: self.marks.labels,
            expires_at: self.marks.expires_at,
            idle_pause: None,
            resources: Default::default(),
            network: None,
            namespace: None,
            ports: BTreeMap::new(),
            has_secrets: false,
            was_pooled: false,
            receipt: self.receipt,
            warning: (self.fate != Fate::Lost)
                .then(|| format!("its worker, {}, does not answer", self.worker)),
            worker: Some(self.worker),
        };
        Far { info: info.into(), is_stranded }
    }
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
        changes.retain(|(id, record)| published.records.get(id) != record.as_ref());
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
                    Some(record) => published.records.insert(id, record),
                    None => published.records.remove(&id),
                };
            }
        }
        published.changed.clear();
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
        let published =
            published.unwrap_or_else(|_| Err(super::unavailable("etcd does not keep up")));
        if published.is_err() {
            join_all(sandboxes.iter().map(Sandbox::delete)).await;
        }
        published
    }

    /// Waits, after a lease has ended, until the sandboxes that were given up have been ended.
    pub async fn catch_up(&self) {
        if *lock(&self.publisher.caught_up) != self.fleet().lease() {
            self.try_to_publish("").await;
        }
    }

    async fn read_own_records(&self, published: &mut Published, lease: Lease) -> Result<(), Error> {
        let mut own = self.records().await?;
        own.retain(|entry| entry.value.worker == self.fleet().name());
        let given_up = own.extract_if(.., |it| matches!(it.value.fate, Fate::Lost | Fate::Buried));
        let given_up =
            given_up.filter_map(|entry| self.controller.sandbox(name_in(&entry.key)).ok());
        let end = async |sandbox: Sandbox| {
            tracing::warn!("sandbox {} was reported as lost, and is ended", sandbox.id());
            sandbox.delete().await
        };
        join_all(given_up.map(end).collect::<Vec<_>>()).await;
        published.records = own.into_iter().map(|it| (name_in(&it.key).into(), it.value)).collect();
        (*lock(&self.publisher.caught_up), published.is_doubtful) = (lease, false);
        Ok(())
    }

    async fn records(&self) -> Result<Vec<Entry<Record>>, Error> {
        Ok(self.scope().etcd().list(&self.scope().key(KIND, "")).await.map_err(of_etcd)?.entries)
    }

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

    /// Marks it as lost if its worker is gone, and has had its [grace](super::Fleet::grace).
    async fn judge(&self, mut entry: Entry<Record>) -> Result<Whereabouts, Error> {
        loop {
            let (key, record) = (&entry.key, &mut entry.value);
            if let (Fate::Live | Fate::Paused, Some(worker)) =
                (record.fate, self.fleet().worker(&record.worker).await?)
            {
                return Ok(Whereabouts::On(worker));
            }
            if record.fate != Fate::Live {
                let far = (record.fate != Fate::Buried)
                    .then(|| record.clone().describe(name_in(key), true));
                return Ok(far.map_or(Whereabouts::Nowhere, Whereabouts::Stranded));
            }
            let (fleet, lost) = (self.fleet(), Record { fate: Fate::Lost, ..record.clone() });
            let unchanged = fleet.fenced(fleet.lease()).if_unchanged(key, entry.revision);
            let give_up = unchanged.if_missing(&members::key_of(&record.worker)).put(key, &lost);
            if fleet.grace().is_zero() && self.scope().commit(give_up).await? {
                *record = lost;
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
            true => Ok(()),
            false => Err(super::unavailable(format!("sandbox {id} has just changed: try again"))),
        }
    }

    /// Buries the stranded sandboxes whose time is up.
    pub(super) async fn expire_stranded(&self) -> Result<(), Error> {
        for entry in self.records().await?.into_iter().filter(|it| it.value.marks.has_expired()) {
            if let Whereabouts::Stranded(far) = self.judge(entry).await? {
                self.bury(&far.info.id).await?;
            }
        }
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
