//! How a worker stands, for its operator.

use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::member::upgrade;
use super::{Fleet, Member, Unanswered, Worker};
use crate::{blocking, lock};

/// Since this daemon started.
#[derive(Default)]
pub(super) struct Traffic {
    pub from_peers: AtomicU64,
    pub from_store: AtomicU64,
    pub to_store: AtomicU64,
}

/// Over all its tenants.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub is_draining: bool,
    pub sandboxes: usize,
    pub load: f64,
    pub cpus: usize,
    pub busy_cpus: f64,
    pub stored_bytes: u64,
    pub uploads: usize,
    pub bytes_from_peers: u64,
    pub bytes_from_store: u64,
    pub bytes_to_store: u64,
}

/// The load average of the last minute.
pub(super) fn busy_cpus() -> f64 {
    rustix::system::sysinfo().loads[0] as f64 / 65_536.0
}

impl Fleet {
    pub(super) fn members(&self) -> Vec<Member> {
        lock(&self.0.cores).iter().filter_map(upgrade).collect()
    }

    /// What the snapshots and volumes of all its tenants take of this worker's disk.
    pub(super) async fn stored_bytes(&self) -> u64 {
        let members = self.members();
        let snapshots = move || members.iter().map(|it| it.core().snapshots.stored_bytes()).sum();
        blocking::<u64>(snapshots).await + self.0.blocks.bytes()
    }
}

impl Member {
    pub async fn status(&self) -> Status {
        let (members, traffic) = (self.fleet().members(), &self.fleet().0.traffic);
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            is_draining: self.fleet().0.is_draining.load(Ordering::Relaxed),
            sandboxes: members.iter().map(|it| lock(&it.core().sandboxes).len()).sum(),
            load: self.core().room(1).load,
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            busy_cpus: busy_cpus(),
            stored_bytes: self.fleet().stored_bytes().await,
            uploads: members.iter().map(|it| it.tags.uploads()).sum(),
            bytes_from_peers: traffic.from_peers.load(Ordering::Relaxed),
            bytes_from_store: traffic.from_store.load(Ordering::Relaxed),
            bytes_to_store: traffic.to_store.load(Ordering::Relaxed),
        }
    }

    /// Every worker's, by name.
    pub async fn statuses(&self) -> Vec<(Worker, Result<Status, Unanswered>)> {
        let ask = async |worker: Worker| {
            let status = match worker.name == self.fleet().name() {
                true => Ok(self.status().await),
                false => self.scope().ask(&worker, "/peer/status", &()).await,
            };
            (worker, status)
        };
        join_all(self.fleet().workers().into_iter().map(ask)).await
    }
}
