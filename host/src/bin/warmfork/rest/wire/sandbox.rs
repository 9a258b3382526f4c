use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use warmfork::{GuestStatus, Language, SandboxState};

use super::unix_seconds;

/// What forkd gives for every sandbox. Its clients require the field; nothing listens there.
const FORKD_GUEST_ADDRESS: &str = "10.42.0.2:8888";

/// forkd's `per_child_netns`, `prewarm`, `live_fork` and `hugepages` are accepted, and not needed.
#[derive(Deserialize, ToSchema)]
pub struct CreateSandboxes {
    pub snapshot_tag: String,
    /// From 1 to 1,000.
    #[serde(default = "one")]
    pub n: usize,
    /// The most memory that each may take from the host, at least 64. It may be below the guest's.
    pub memory_limit_mib: Option<u64>,
    /// Leaves Python's and numpy's global generators as the snapshot had them.
    #[serde(default)]
    pub keep_seeds: bool,
    /// Raises the daemon's floor, so that a snapshot of a weaker rung is refused.
    pub min_isolation: Option<String>,
    /// Variables for all that they run from now on, over the image's. Branches keep them.
    pub env: Option<BTreeMap<String, String>>,
}

fn one() -> usize {
    1
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub id: String,
    pub snapshot_tag: String,
    /// A constant, for forkd's clients. A guest is reached through this API alone.
    pub guest_addr: String,
    pub created_at_unix: u64,
    pub has_branched: bool,
    pub branch_count: u64,
    pub netns: Option<String>,
    /// The monitor's process on the host, or else the agent's, unless it is paused.
    pub pid: Option<u32>,
    pub memory_limit_mib: Option<u64>,
    /// Always null: a branch's memory is not one file.
    pub last_branch_memory_path: Option<String>,
    pub rung: String,
    /// Null unless it is a microVM.
    pub engine: Option<String>,
    pub hostname: String,
    pub machine_id: String,
    /// `running`; `paused`; `stopped`, by its own code; or `lost`, by no doing of its code.
    pub status: String,
    /// Why it is not running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

impl From<&warmfork::Sandbox> for Sandbox {
    fn from(sandbox: &warmfork::Sandbox) -> Self {
        let info = sandbox.info();
        let (status, reason) = match info.state {
            SandboxState::Stopped(reason) => ("stopped", Some(reason)),
            SandboxState::Lost(reason) => ("lost", Some(reason)),
            SandboxState::Paused => ("paused", None),
            _ => ("running", None),
        };
        Self {
            hostname: info.id.clone(),
            id: info.id,
            snapshot_tag: info.snapshot_tag,
            guest_addr: FORKD_GUEST_ADDRESS.into(),
            created_at_unix: unix_seconds(info.created_at),
            has_branched: info.branch_count > 0,
            branch_count: info.branch_count,
            netns: None,
            pid: info.pid,
            memory_limit_mib: info.memory_limit_mib,
            last_branch_memory_path: None,
            rung: info.rung.into(),
            engine: info.engine.map(|engine| engine.to_string()),
            machine_id: info.machine_id,
            status: status.into(),
            reason,
            warning: info.warning,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Pong {
    pong: bool,
    /// Or `not-installed`.
    numpy_version: String,
    python_version: Option<String>,
    /// The agent's, in the guest.
    pid: u32,
    agent_lang: String,
    /// Whether a recipe's own warm-up process is running.
    warmup_ready: bool,
    rung: String,
}

impl From<GuestStatus> for Pong {
    fn from(status: GuestStatus) -> Self {
        Self {
            pong: true,
            numpy_version: status.numpy_version.unwrap_or("not-installed".into()),
            python_version: status.python_version,
            pid: 1,
            agent_lang: status.language.to_string(),
            warmup_ready: status.language == Language::Node,
            rung: status.rung.into(),
        }
    }
}
