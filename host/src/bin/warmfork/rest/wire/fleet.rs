use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use warmfork::Restoration;
use warmfork::fleet::{self, Plan, Share, Status, Unanswered};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Worker {
    pub name: String,
    /// Where the other workers reach it.
    pub address: String,
    /// `ready`; `draining`; or `unreachable`, with a `warning` and no figures, until its lease ends.
    pub status: String,
    pub version: String,
    /// Of all tenants.
    pub sandboxes: usize,
    /// The share of its memory budget that is taken, or else of its memory.
    pub load: f64,
    pub cpus: usize,
    /// Its load average.
    pub busy_cpus: f64,
    /// What snapshots and volumes take of its disk.
    pub stored_bytes: u64,
    /// The snapshots that it has yet to make durable.
    pub uploads: usize,
    /// Compressed, since its daemon started.
    pub bytes_from_peers: u64,
    pub bytes_from_store: u64,
    pub bytes_to_store: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

impl From<(fleet::Worker, Result<Status, Unanswered>)> for Worker {
    fn from((worker, status): (fleet::Worker, Result<Status, Unanswered>)) -> Self {
        let warning = status.as_ref().err().map(ToString::to_string);
        let status = status.unwrap_or_default();
        Self {
            name: worker.name,
            address: worker.address.to_string(),
            status: match (&warning, status.is_draining) {
                (Some(_), _) => "unreachable".into(),
                (None, true) => "draining".into(),
                (None, false) => "ready".into(),
            },
            version: status.version,
            sandboxes: status.sandboxes,
            load: status.load,
            cpus: status.cpus,
            busy_cpus: status.busy_cpus,
            stored_bytes: status.stored_bytes,
            uploads: status.uploads,
            bytes_from_peers: status.bytes_from_peers,
            bytes_from_store: status.bytes_from_store,
            bytes_to_store: status.bytes_to_store,
            warning,
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Drained {
    /// The ids of the sandboxes that other workers have taken.
    pub moved: Vec<String>,
    /// Why each of the others is still there, by id.
    pub left: BTreeMap<String, String>,
    /// The snapshots that it has yet to make durable.
    pub uploads: usize,
}

impl From<fleet::Drained> for Drained {
    fn from(fleet::Drained { moved, left, uploads }: fleet::Drained) -> Self {
        Self { moved, left: left.into_iter().collect(), uploads }
    }
}

/// That a sandbox went back to its checkpoint, because its worker was lost.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Restored {
    pub lost_worker: String,
    /// All that it did after this is undone.
    pub checkpoint_at_unix: u64,
    /// How often this has happened to it.
    pub count: u64,
}

impl From<Restoration> for Restored {
    fn from(Restoration { lost_worker, checkpoint_at, count, .. }: Restoration) -> Self {
        Self { lost_worker, checkpoint_at_unix: super::unix_seconds(checkpoint_at), count }
    }
}

#[derive(Deserialize, ToSchema)]
pub struct AskPlacement {
    pub snapshot_tag: String,
    /// From 1, the default, to 1,000.
    pub n: Option<usize>,
    pub memory_limit_mib: Option<u64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Placement {
    /// The space that the snapshot's files take.
    pub snapshot_bytes: u64,
    /// How many would have to wait for room.
    pub unplaced: usize,
    /// Those that were considered, the best first.
    pub workers: Vec<Candidate>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Candidate {
    pub name: String,
    /// How many it would take.
    pub n: usize,
    /// Of a first sandbox there, if it can take one. The lowest wins.
    pub cost: Option<f64>,
    /// Why it cannot run the snapshot.
    pub refusal: Option<String>,
    /// What it would have to download.
    pub missing_bytes: u64,
    /// How many it could take.
    pub room: usize,
    pub load: f64,
    pub cpus: usize,
    pub busy_cpus: f64,
    pub starts_in_flight: usize,
}

impl From<Plan> for Placement {
    fn from(plan: Plan) -> Self {
        let candidate = |Share { worker, offer, verdict, .. }| Candidate {
            name: worker.name,
            n: verdict.children,
            cost: verdict.cost,
            refusal: offer.refusal,
            missing_bytes: offer.missing_bytes,
            room: offer.room,
            load: offer.load,
            cpus: offer.cpus,
            busy_cpus: offer.busy_cpus,
            starts_in_flight: offer.starts_in_flight,
        };
        let workers = plan.shares.into_iter().map(candidate).collect();
        Self { snapshot_bytes: plan.snapshot_bytes, unplaced: plan.unplaced, workers }
    }
}
