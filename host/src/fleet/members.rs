//! Who the workers are: each holds a key for as long as it renews its lease.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use warmfork_etcd::{Change, Entry, Lease, Transaction};
use warmfork_scheduler::Seat;

use super::{Fleet, Settings, name_in, of_etcd, unavailable};
use crate::guest::random_bytes;
use crate::{Error, ErrorCode, lock};

const PREFIX: &str = "workers/";
/// As long as a daemon may take over its last requests, and a little more.
const HANDOVER_TIME: Duration = Duration::from_secs(40);

#[derive(Serialize, Deserialize)]
struct Record {
    address: SocketAddr,
    folder_id: String,
}

/// One run of a worker: a restart, or a lease that ended, makes another.
#[derive(Debug, Clone, PartialEq)]
pub struct Worker {
    pub name: String,
    pub address: SocketAddr,
    pub(super) lease: Lease,
    pub(super) seat: Seat,
}

impl From<Entry<Record>> for Worker {
    fn from(Entry { key, value, lease, .. }: Entry<Record>) -> Self {
        let name = name_in(&key);
        Self { name: name.into(), address: value.address, lease, seat: Seat::of(name) }
    }
}

pub(super) struct Members {
    name: String,
    own: Record,
    pub lease_time: Duration,
    /// `None` once it has left.
    lease: watch::Sender<Option<Lease>>,
    all: watch::Sender<BTreeMap<String, Worker>>,
    /// Until then, whatever kept this worker from etcd may still be keeping others.
    grace_ends: Mutex<Instant>,
    _folder_lock: File,
}

impl Members {
    pub async fn new(
        settings: &Settings,
        data_dir: &Path,
        address: SocketAddr,
    ) -> Result<Self, Error> {
        let path = data_dir.join("worker");
        let (folder_lock, folder_id) = own_folder(&path).await.map_err(|error| {
            Error::new(ErrorCode::Unavailable, format!("cannot use {}: {error}", path.display()))
        })?;
        let made_up = || {
            let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
            let host = host.split(|it: char| !it.is_ascii_alphanumeric() && it != '-').next();
            format!("{:.40}-{folder_id:.6}", host.unwrap_or_default())
        };
        Ok(Self {
            name: checked(settings.name.clone().unwrap_or_else(made_up))?,
            own: Record { address, folder_id },
            lease_time: settings.lease,
            lease: watch::Sender::default(),
            all: watch::Sender::default(),
            grace_ends: (Instant::now() + settings.lease).into(),
            _folder_lock: folder_lock,
        })
    }
}

/// Any host's name will do.
fn checked(name: String) -> Result<String, Error> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    match (1..=253).contains(&name.len()) && name.bytes().all(is_allowed) {
        true => Ok(name),
        false => Err(Error::invalid(format!(
            "{name:.80?} is not a worker's name: use 1 to 253 letters, digits, '.', '_' or '-'"
        ))),
    }
}

/// Locks the file that tells this data folder from any other, once any earlier daemon has let go.
async fn own_folder(path: &Path) -> io::Result<(File, String)> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    let (started, mut id) = (Instant::now(), String::new());
    while let Err(error) = file.try_lock() {
        match error {
            TryLockError::Error(error) => return Err(error),
            _ if started.elapsed() > HANDOVER_TIME => {
                return Err(io::Error::other("another worker runs on this data folder"));
            }
            _ => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
    if file.read_to_string(&mut id)? == 0 {
        id = hex::encode(random_bytes::<16>());
        file.write_all(id.as_bytes()).and_then(|()| file.sync_all())?;
    }
    Ok((file, id))
}

pub(super) fn key_of(name: &str) -> String {
    format!("{PREFIX}{name}")
}

impl Fleet {
    pub fn name(&self) -> &str {
        &self.0.members.name
    }

    /// By name, as they were last heard of. This one is always among them.
    pub fn workers(&self) -> Vec<Worker> {
        let mut all = self.0.members.all.borrow().clone();
        all.insert(self.name().into(), self.own());
        all.into_values().collect()
    }

    pub fn others(&self) -> Vec<Worker> {
        self.0.members.all.borrow().values().filter(|it| it.name != self.name()).cloned().collect()
    }

    /// It asks etcd before it says that there is none.
    pub async fn worker(&self, name: &str) -> Result<Option<Worker>, Error> {
        if let Some(known) = self.known_worker(name) {
            return Ok(Some(known));
        }
        Ok(self.etcd().get::<Record>(&key_of(name)).await.map_err(of_etcd)?.map(Into::into))
    }

    /// Waits until that run of a worker is over.
    pub async fn departure(&self, worker: &Worker) {
        let mut all = self.0.members.all.subscribe();
        let is_there = |all: &BTreeMap<_, _>| all.get(&worker.name) == Some(worker);
        // It may be newer than what has been heard.
        let _ = tokio::time::timeout(self.0.patience, all.wait_for(is_there)).await;
        let _ = all.wait_for(|all| !is_there(all)).await;
    }

    /// How long this worker must yet wait before it takes another for lost.
    pub(super) fn grace(&self) -> Duration {
        lock(&self.0.members.grace_ends).saturating_duration_since(Instant::now())
    }

    /// Gives uploads a moment, and then has the others take this worker for gone.
    pub async fn leave(&self) {
        let started = Instant::now();
        while self.members().iter().any(|it| it.tags.uploads() > 0)
            && started.elapsed() < self.lease_time()
        {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        if let Some(lease) = self.0.members.lease.send_replace(None) {
            let _ = self.etcd().revoke(lease).await;
        }
    }

    pub fn lease_time(&self) -> Duration {
        self.0.members.lease_time
    }

    pub(super) fn known_worker(&self, name: &str) -> Option<Worker> {
        match name == self.name() {
            true => Some(self.own()),
            false => self.0.members.all.borrow().get(name).cloned(),
        }
    }

    pub(super) fn lease(&self) -> Lease {
        self.0.members.lease.borrow().unwrap_or_default()
    }

    pub(super) fn lease_changes(&self) -> watch::Receiver<Option<Lease>> {
        self.0.members.lease.subscribe()
    }

    /// Changes that count only while the others still take this worker for one of them.
    pub(super) fn fenced(&self, lease: Lease) -> Transaction {
        let own = Transaction::default().if_leased(&key_of(self.name()), lease);
        // A missing key has no lease too, but the charter is never missing.
        if lease == Lease::default() { own.if_missing(super::CHARTER) } else { own }
    }

    pub(super) fn fenced_out(&self) -> Error {
        unavailable(format!(
            "the lease of worker {} has ended, and it has yet to rejoin",
            self.name()
        ))
    }

    fn own(&self) -> Worker {
        let (name, address) = (self.name(), self.0.members.own.address);
        Worker { name: name.into(), address, lease: self.lease(), seat: Seat::of(name) }
    }

    pub(super) async fn take_part(&self) -> Result<(), Error> {
        self.0.members.lease.send_replace(Some(self.enrol().await?));
        self.read_workers().await?;
        tokio::spawn(self.clone().keep_lease());
        tokio::spawn(self.clone().follow_workers());
        Ok(())
    }

    async fn enrol(&self) -> Result<Lease, Error> {
        let (Members { name, own, lease_time, .. }, etcd) = (&self.0.members, self.etcd());
        let (key, lease) = (key_of(name), etcd.grant(*lease_time).await.map_err(of_etcd)?);
        loop {
            let holder = etcd.get::<Record>(&key).await.map_err(of_etcd)?;
            if let Some(other) = holder.as_ref().filter(|it| it.value.folder_id != own.folder_id) {
                return Err(Error::invalid(format!(
                    "the worker at {} is already named {name}: give another --worker-name",
                    other.value.address
                )));
            }
            let take =
                Transaction::default().if_unchanged(&key, holder.map_or(0, |it| it.revision));
            if etcd.commit(take.put_leased(&key, own, lease)).await.map_err(of_etcd)?.is_some() {
                return Ok(lease);
            }
        }
    }

    async fn keep_lease(self) {
        let mut is_failing = false;
        loop {
            tokio::time::sleep(self.lease_time() / if is_failing { 15 } else { 5 }).await;
            let Some(lease) = *self.0.members.lease.borrow() else { return };
            let keep = async {
                if !self.etcd().renew(lease).await.map_err(of_etcd)? {
                    let again = self.enrol().await?;
                    let grace = self.lease_time() + 2 * self.0.patience;
                    *lock(&self.0.members.grace_ends) = Instant::now() + grace;
                    tracing::warn!("this worker's lease had ended, and it has rejoined");
                    self.0.members.lease.send_modify(|lease| *lease = lease.and(Some(again)));
                }
                Ok::<_, Error>(())
            };
            match (keep.await, is_failing) {
                (Err(error), false) => {
                    tracing::warn!("this worker's lease is not renewed: {error}")
                }
                (Ok(()), true) => tracing::info!("this worker's lease is renewed again"),
                _ => continue,
            }
            is_failing = !is_failing;
        }
    }

    async fn read_workers(&self) -> Result<warmfork_etcd::Revision, Error> {
        let listing = self.etcd().list::<Record>(PREFIX).await.map_err(of_etcd)?;
        let workers = listing.entries.into_iter().map(Worker::from);
        self.0.members.all.send_replace(workers.map(|it| (it.name.clone(), it)).collect());
        Ok(listing.revision)
    }

    async fn follow_workers(self) {
        let mut leases = self.lease_changes();
        loop {
            let follow = async {
                let after = self.read_workers().await.ok()?;
                let mut watch = self.etcd().watch(PREFIX, after).await.ok()?;
                while let Ok(changes) = watch.next().await {
                    self.0
                        .members
                        .all
                        .send_modify(|all| changes.into_iter().for_each(|it| apply(all, it)));
                }
                Some(())
            };
            tokio::select! {
                _ = follow => tokio::time::sleep(self.lease_time() / 15).await,
                // After a cut, the old connection may stay silent for long.
                _ = leases.changed() => {}
            }
        }
    }
}

fn apply(all: &mut BTreeMap<String, Worker>, change: Change<Record>) {
    match change {
        Change::Put(entry) => all.insert(name_in(&entry.key).into(), entry.into()),
        Change::Deleted(key) => all.remove(name_in(&key)),
    };
}
