//! Who the workers are: each holds a key for as long as it renews its lease.

mod lease;

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use warmfork_etcd::{Change, Entry, Lease};
use warmfork_scheduler::Seat;

use super::{Fleet, Settings, name_in, of_etcd};
use crate::guest::random_bytes;
use crate::{Error, ErrorCode};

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
    /// When it last asked for a renewal that it got.
    renewed: Mutex<Instant>,
    /// When it last asked the others for a promise, and got it from all.
    reassured: Mutex<Instant>,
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
            renewed: Instant::now().into(),
            reassured: Instant::now().into(),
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
    path.parent().map(|it| DirBuilder::new().recursive(true).mode(0o700).create(it)).transpose()?;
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

    pub(super) fn known_worker(&self, name: &str) -> Option<Worker> {
        match name == self.name() {
            true => Some(self.own()),
            false => self.0.members.all.borrow().get(name).cloned(),
        }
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
        tokio::spawn(self.clone().seek_reassurance());
        Ok(())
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
