//! Describing a sandbox.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use warmfork_vmm::jail::Cause;

use super::{Mount, Phase, Restoration, Sandbox, can_name_namespace};
use crate::{Engine, NetworkInfo, Resources, lock};

/// What is known of a sandbox without asking it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Also its hostname, and `$WARMFORK_SANDBOX_ID` in it.
    pub id: String,
    /// What its `/etc/machine-id` holds.
    pub machine_id: String,
    /// The snapshot that it was forked from, or last rolled back to.
    pub snapshot_tag: String,
    /// The rung that runs it.
    pub rung: &'static str,
    /// The monitor under it, if it is a microVM.
    pub engine: Option<Engine>,
    /// The monitor's process, or else the agent's, unless it is paused.
    pub pid: Option<u32>,
    /// When it was forked.
    pub created_at: SystemTime,
    /// The limit that it was forked with.
    pub memory_limit_mib: Option<u64>,
    /// How many snapshots have been made of it.
    pub branch_count: u64,
    /// Whether it runs.
    pub state: SandboxState,
    /// The last lines of its console, once it has stopped or is lost. Its code may have written them.
    pub console: Option<String>,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// When it is deleted.
    pub expires_at: Option<SystemTime>,
    /// How long it may be idle before it is paused.
    pub idle_pause: Option<Duration>,
    /// Its limits, beside that on memory.
    pub resources: Resources,
    /// What it may reach, if it has a network.
    pub network: Option<NetworkInfo>,
    /// The name of its network's namespace on the host: see [`crate::Fork::name_namespace`].
    pub namespace: Option<String>,
    /// The host's address for each port that it exposes.
    pub ports: BTreeMap<u16, SocketAddr>,
    /// Whether it, or an ancestor, was given a secret.
    pub has_secrets: bool,
    /// Whether it came from a pool.
    pub was_pooled: bool,
    /// What its fork was [marked with](crate::Fork::receipt).
    #[doc(hidden)]
    pub receipt: Option<String>,
    /// In a fleet, the worker that has it.
    #[doc(hidden)]
    pub worker: Option<String>,
    /// How often it is [checkpointed](crate::Fork::checkpoint_every).
    #[doc(hidden)]
    pub checkpoint_period: Option<Duration>,
    /// The last time that it went back to its checkpoint.
    #[doc(hidden)]
    pub restoration: Option<Restoration>,
    /// Its [volumes](crate::Fork::volume).
    #[doc(hidden)]
    pub volumes: Vec<Mount>,
    /// Something that was asked for and holds only in part.
    pub warning: Option<String>,
}

/// Whether a sandbox runs, and if not, whose doing that was.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum SandboxState {
    /// It takes calls.
    Running,
    /// It is stored, and has no VM until it is resumed.
    Paused,
    /// Its own code ended it, in this way.
    Stopped(String),
    /// It died for this reason, and not by its code's doing.
    Lost(String),
}

impl Sandbox {
    /// Describes it.
    pub fn info(&self) -> SandboxInfo {
        let ports = lock(&self.0.ports).iter().map(|(port, it)| (*port, it.address)).collect();
        let network = self.granted().map(crate::Network::info);
        let (identity, state) = (&self.0.identity, lock(&self.0.state));
        let (terms, namespace) = (&state.terms, state.uplink.namespace.clone());
        let unnamed = match terms.names_namespace && !can_name_namespace(self.0.rung) {
            true => Some("that takes root and a microVM".into()),
            false => namespace.clone().and_then(Result::err),
        };
        let enclosure =
            if let Phase::Live(live) = &state.phase { Some(&live.guest.enclosure) } else { None };
        let stop = match &state.phase {
            Phase::Ended(stop) => Some(stop.clone()),
            _ => enclosure.and_then(|enclosure| enclosure.stop()),
        };
        let memory_limit_mib = identity.memory_limit_bytes.map(|bytes| bytes >> 20);
        let unenforced = memory_limit_mib.is_some() && !self.0.limit_is_enforced;
        SandboxInfo {
            id: identity.id.clone(),
            machine_id: identity.machine_id.clone(),
            snapshot_tag: state.history.snapshot_tag.clone(),
            rung: self.0.rung.as_str(),
            engine: state.engine,
            pid: enclosure.and_then(|enclosure| enclosure.pid()),
            created_at: UNIX_EPOCH + Duration::from_secs(state.history.created_at_unix),
            memory_limit_mib,
            branch_count: state.history.branch_count,
            console: stop.as_ref().map(|stop| stop.console.clone()),
            state: match (&state.phase, stop) {
                (Phase::Paused, _) => SandboxState::Paused,
                (Phase::Deleted, _) => SandboxState::Stopped("it was deleted".into()),
                (_, None) => SandboxState::Running,
                (_, Some(stop)) if matches!(stop.cause, Cause::Lost(_)) => {
                    SandboxState::Lost(stop.to_string())
                }
                (_, Some(stop)) => SandboxState::Stopped(stop.to_string()),
            },
            labels: terms.marks.labels.clone(),
            expires_at: terms.marks.expires_at,
            idle_pause: terms.idle_pause,
            resources: terms.heritage.resources,
            network,
            namespace: namespace.and_then(Result::ok),
            ports,
            has_secrets: terms.heritage.has_secrets,
            was_pooled: state.history.was_pooled,
            receipt: state.history.receipt.clone(),
            worker: self
                .core()
                .ok()
                .and_then(|core| Some(core.config.fleet.as_ref()?.name().into())),
            checkpoint_period: terms.checkpoint_period,
            restoration: terms.restoration.clone(),
            volumes: terms.volumes.clone(),
            warning: unenforced
                .then(|| {
                    "the memory limit holds only inside the guest: see `warmfork doctor`".into()
                })
                .into_iter()
                .chain(unnamed.map(|reason| format!("its namespace has no name: {reason}")))
                .reduce(|all: String, next| format!("{all}; {next}")),
        }
    }
}
