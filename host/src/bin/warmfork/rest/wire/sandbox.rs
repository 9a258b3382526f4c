use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use warmfork::{Fork, GuestStatus, Language, SandboxInfo, SandboxState};

use super::{Mount, Network, NetworkInfo, Port, ResourceLimits, Restored, unix_seconds};

/// What forkd gives for every sandbox. Its host part is the guest's address, if it has a network.
const FORKD_GUEST_ADDRESS: &str = "10.42.0.2:8888";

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
    env: Option<BTreeMap<String, Variable>>,
    /// At most 64, with keys of 1 to 256 bytes and no `=`, and values of up to 1,024.
    labels: Option<BTreeMap<String, String>>,
    /// Has each deleted after this long.
    ttl_secs: Option<u64>,
    /// Has each paused when it has been idle this long, and woken by its next call.
    idle_pause_secs: Option<u64>,
    /// The default is none, or what a branch's source was allowed.
    network: Option<Network>,
    /// Ports of each to expose on the host.
    #[serde(default)]
    ports: Vec<u16>,
    limits: Option<ResourceLimits>,
    /// Less than the snapshot has becomes a limit, and more is refused.
    pub memory_mib: Option<u64>,
    /// Likewise.
    vcpus: Option<u32>,
    /// Gives each a network, if only one that allows nothing, whose namespace is named in `netns`.
    #[serde(default)]
    per_child_netns: bool,
    /// In a fleet, has each microVM stored this often, to be restored if its worker is lost.
    checkpoint_secs: Option<u64>,
    /// In a fleet, up to 4 to mount in one microVM.
    #[serde(default)]
    volumes: Vec<Mount>,
    /// In a fleet, has each say in `placement` why its worker was chosen.
    #[serde(default)]
    pub explain: bool,
    /// forkd's, and not needed.
    #[serde(default, rename = "prewarm")]
    _prewarm: bool,
    /// Likewise.
    #[serde(default, rename = "live_fork")]
    _live_fork: bool,
    /// Likewise.
    #[serde(default, rename = "hugepages")]
    _hugepages: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a variable is a text, or an object with `value` and `secret`")]
enum Variable {
    Plain(String),
    /// With `secret`, a branch needs `allow_secrets`.
    Marked {
        value: String,
        secret: bool,
    },
}

impl TryFrom<CreateSandboxes> for Fork {
    type Error = warmfork::Error;

    fn try_from(request: CreateSandboxes) -> Result<Self, Self::Error> {
        let seconds = |span: Option<u64>| span.map(Duration::from_secs).into_iter();
        let mut fork = Self::new(request.snapshot_tag).count(request.n);
        fork = fork.keep_seeds(request.keep_seeds).name_namespace(request.per_child_netns);
        fork = request.memory_limit_mib.into_iter().fold(fork, Self::memory_limit_mib);
        fork = request.memory_mib.into_iter().fold(fork, Self::memory_mib);
        fork = request.vcpus.into_iter().fold(fork, Self::vcpus);
        let floor = request.min_isolation.map(|class| class.parse()).transpose()?;
        fork = floor.into_iter().fold(fork, Self::min_isolation);
        fork =
            request.labels.into_iter().flatten().fold(fork, |it, (key, text)| it.label(key, text));
        fork = seconds(request.ttl_secs).fold(fork, Self::ttl);
        fork = seconds(request.checkpoint_secs).fold(fork, Self::checkpoint_every);
        fork = seconds(request.idle_pause_secs).fold(fork, Self::idle_pause);
        fork = request.network.map(Into::into).into_iter().fold(fork, Self::network);
        fork =
            request.volumes.into_iter().fold(fork, |it, mount| it.volume(mount.name, mount.path));
        fork = request.ports.into_iter().fold(fork, Self::expose);
        fork = fork.resources(request.limits.unwrap_or_default().into());
        Ok(request.env.into_iter().flatten().fold(fork, |fork, (name, variable)| match variable {
            Variable::Marked { value, secret: true } => fork.secret(name, value),
            Variable::Marked { value, .. } | Variable::Plain(value) => fork.env(name, value),
        }))
    }
}

fn one() -> usize {
    1
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub id: String,
    pub snapshot_tag: String,
    /// For forkd's clients: the guest's address in `netns`, or else any `agent_addr`.
    pub guest_addr: String,
    /// Where forkd's agent protocol is served for it, under `serve --agent-listener`.
    pub agent_addr: Option<String>,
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
    pub labels: BTreeMap<String, String>,
    /// When it is deleted.
    pub expires_at_unix: Option<u64>,
    pub idle_pause_secs: Option<u64>,
    pub limits: ResourceLimits,
    pub network: Option<NetworkInfo>,
    pub ports: Vec<Port>,
    /// Whether a branch needs `allow_secrets`.
    pub has_secrets: bool,
    /// Whether it came from a pool.
    pub pooled: bool,
    /// In a fleet, the worker that has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<String>,
    /// Why that one, if its create had `explain`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placement: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint_secs: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restored: Option<Restored>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Mount>,
    /// Why it is not running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The last lines of its console, once it has stopped or is lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub console: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

impl Sandbox {
    pub fn new(info: SandboxInfo, agent_addr: Option<String>) -> Self {
        let guest_addr = agent_addr.clone().filter(|_| info.namespace.is_none());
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
            guest_addr: guest_addr.unwrap_or(FORKD_GUEST_ADDRESS.into()),
            agent_addr,
            created_at_unix: unix_seconds(info.created_at),
            has_branched: info.branch_count > 0,
            branch_count: info.branch_count,
            netns: info.namespace,
            labels: info.labels,
            expires_at_unix: info.expires_at.map(unix_seconds),
            idle_pause_secs: info.idle_pause.map(|limit| limit.as_secs()),
            limits: info.resources.into(),
            network: info.network.map(Into::into),
            ports: info.ports.into_iter().map(Into::into).collect(),
            has_secrets: info.has_secrets,
            pooled: info.was_pooled,
            pid: info.pid,
            memory_limit_mib: info.memory_limit_mib,
            last_branch_memory_path: None,
            rung: info.rung.into(),
            engine: info.engine.map(|engine| engine.to_string()),
            machine_id: info.machine_id,
            status: status.into(),
            worker: info.worker,
            placement: None,
            checkpoint_secs: info.checkpoint_period.map(|period| period.as_secs()),
            restored: info.restoration.map(Into::into),
            volumes: info.volumes.into_iter().map(Into::into).collect(),
            reason,
            console: info.console,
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
