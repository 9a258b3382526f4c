//! Where each sandbox runs.
//!
//! Only its worker writes a sandbox's record, and only under its lease. Once that has ended, any
//! other may mark the record as lost, and the worker then ends that sandbox if it comes back.

mod locating;
mod publishing;

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use warmfork_etcd::Entry;

pub(super) use self::locating::Owners;
pub use self::locating::Whereabouts;
pub(super) use self::publishing::Published;
use super::{Member, Scope, of_etcd};
use crate::labels::Marks;
use crate::sandbox::{Luggage, checkpoint_tag};
use crate::{Error, Rung, Sandbox, SandboxInfo, SandboxState};

const KIND: &str = "sandboxes";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    pub worker: String,
    fate: Fate,
    snapshot_tag: String,
    machine_id: String,
    rung: String,
    engine: Option<String>,
    created_at: SystemTime,
    marks: Marks,
    receipt: Option<String>,
    /// If it has checkpoints.
    pub luggage: Option<Luggage>,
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
            luggage: info.checkpoint_period.map(|_| sandbox.luggage()),
        }
    }

    pub fn is_paused(&self) -> bool {
        self.fate == Fate::Paused
    }

    fn is_restorable(&self) -> bool {
        self.luggage.is_some() && matches!(self.fate, Fate::Live | Fate::Paused)
    }

    fn is_held_by(&self, worker: &str) -> bool {
        self.worker == worker && matches!(self.fate, Fate::Live | Fate::Paused)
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
            checkpoint_period: None,
            restoration: None,
            volumes: Vec::new(),
        };
        Far { info: info.into(), is_stranded }
    }
}

impl Scope {
    /// A sandbox's record, if it says that this worker has it.
    pub(super) async fn own_record(&self, id: &str) -> Result<Option<Entry<Record>>, Error> {
        let entry = self.etcd().get::<Record>(&self.key(KIND, id)).await.map_err(of_etcd)?;
        Ok(entry.filter(|it| it.value.is_held_by(self.fleet.name())))
    }

    /// Whether it has been reported as lost, or is another worker's now.
    pub(super) async fn is_given_up(&self, id: &str) -> Result<bool, Error> {
        let entry = self.etcd().get::<Record>(&self.key(KIND, id)).await.map_err(of_etcd)?;
        Ok(entry.is_some_and(|it| !it.value.is_held_by(self.fleet.name())))
    }
}

impl Member {
    async fn records(&self) -> Result<Vec<Entry<Record>>, Error> {
        Ok(self.scope().etcd().list(&self.scope().key(KIND, "")).await.map_err(of_etcd)?.entries)
    }

    fn delete_checkpoint(&self, id: &str) {
        let (snapshots, tag) = (self.controller.snapshots().clone(), checkpoint_tag(id));
        tokio::spawn(async move { snapshots.delete_force(&tag).await });
    }
}
