//! The one core under the library, the command line and REST.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use futures_util::future::join_all;
use tokio::sync::Notify;
use warmfork_vmm::jail::Shelter;
use warmfork_vmm::kvm::cpu_can_virtualise;

use crate::admission::Admission;
use crate::approvals::Approvals;
use crate::custody::Custody;
use crate::events::Journal;
use crate::fleet::Publisher;
use crate::guest::random_bytes;
use crate::metrics::Timings;
use crate::microvm::MicroVmHost;
use crate::pools::Pools;
use crate::router::Rewards;
use crate::rung::Findings;
use crate::tenants::Account;
use crate::{
    Config, Error, Isolation, KvStore, ParentRegistry, Rung, Sandbox, Snapshots, blocking, lock,
    namespaces, network, reapers,
};

/// In the data folder, a file whose presence says that it has served microVMs.
const MICROVM_MARK: &str = "served-microvms";

/// Builds snapshots, forks them, and owns the sandboxes. Clones are handles to one controller.
///
/// Its sandboxes end with it, even if its process is killed, unless they are paused or
/// [`Config::keep_time`] is set.
#[derive(Clone)]
pub struct Controller(pub(crate) Arc<Core>);

pub(crate) struct Core {
    pub config: Config,
    pub snapshots: Snapshots,
    pub sandboxes: Mutex<BTreeMap<String, Sandbox>>,
    pub shelter: Option<Shelter>,
    pub custody: OnceLock<Custody>,
    pub parents: ParentRegistry,
    /// The names of those that a request is changing.
    pub busy_workspaces: Mutex<HashSet<String>>,
    pub approvals: Approvals,
    pub findings: Findings,
    pub rewards: Arc<Rewards>,
    pub kv: KvStore,
    pub sharing_attempts: Mutex<BTreeMap<&'static str, u64>>,
    /// Held to build a default snapshot.
    pub default_turn: tokio::sync::Mutex<()>,
    pub namespaces: namespaces::Host,
    pub networks: network::Host,
    pub pools: Pools,
    pub admission: Arc<Admission>,
    pub account: Account,
    pub journal: Journal,
    pub publisher: Option<Arc<Publisher>>,
    pub timings: Timings,
    /// Told when a sandbox may have a deadline that is earlier than any before.
    pub deadlines: Arc<Notify>,
    microvm: Result<MicroVmHost, Error>,
    pub floor: Isolation,
    next_serial: AtomicU16,
    /// Random, so that two controllers never give out one id.
    id_suffix: String,
}

impl Controller {
    /// Opens the data folder and readies the host.
    ///
    /// Fails if the isolation floor is [`Isolation::MicroVm`] and no microVM can run here.
    pub async fn start(config: Config) -> Result<Self, Error> {
        let core = Self::open(config).await?.0;
        match &core.microvm {
            Ok(host) => {
                let _ = std::fs::File::create(core.config.data_dir.join(MICROVM_MARK));
                let jail = host.jailer.confinement();
                for weakness in [&jail.namespaces, &jail.cgroup].into_iter().flatten() {
                    tracing::warn!("{}. Fix: {}", weakness.detail, weakness.fix);
                }
            }
            Err(error) if core.floor == Isolation::MicroVm => {
                let message =
                    format!("{error}. The isolation floor is microvm; --min-isolation sets it");
                return Err(Error::needing(Rung::MicroVm.as_str(), message));
            }
            Err(_) => {}
        }
        let labels = core.labels();
        blocking(move || labels.sweep()).await;
        let claim = core.claim_custody().await?;
        blocking(crate::sandbox::sweep_namespace_names).await;
        core.register(&Sandbox::find_paused(&core).await?);
        if let Some(claim) = claim {
            core.take_custody(claim).await?;
        }
        core.snapshots.tidy().await;
        if let Some(member) = core.member() {
            member.start().await;
        }
        tokio::spawn(reapers::maintain(Arc::downgrade(&core)));
        tokio::spawn(reapers::watch_sandboxes(Arc::downgrade(&core), core.deadlines.clone()));
        tokio::spawn(reapers::watch_snapshots(Arc::downgrade(&core)));
        Ok(Self(core))
    }

    /// One that has changed nothing, and may be able to run nothing.
    pub(crate) async fn open(config: Config) -> Result<Self, Error> {
        let snapshots = Snapshots::open(&config).await?;
        let microvm = MicroVmHost::start(&config).await;
        Ok(Self(Arc::new(Core {
            approvals: Approvals::new(&config.approved_snapshots, &snapshots).await?,
            account: snapshots.account.clone(),
            journal: snapshots.journal.clone(),
            publisher: Publisher::of(&config),
            timings: Timings::new(config.tenant.as_deref().unwrap_or_default()),
            snapshots,
            sandboxes: Mutex::default(),
            shelter: config.shelter()?,
            custody: OnceLock::new(),
            parents: ParentRegistry::for_config(&config),
            busy_workspaces: Mutex::default(),
            findings: Findings::default(),
            rewards: Rewards::new(config.clock.clone()).into(),
            kv: KvStore::default(),
            sharing_attempts: Mutex::default(),
            default_turn: Default::default(),
            namespaces: namespaces::Host::new(),
            networks: network::Host::default(),
            pools: Pools::default(),
            admission: config.admission.clone().unwrap_or_default(),
            deadlines: Arc::default(),
            microvm: microvm
                .map_err(|error| Error::needing(Rung::MicroVm.as_str(), error.to_string())),
            floor: floor(&config),
            next_serial: AtomicU16::default(),
            id_suffix: hex::encode(random_bytes::<4>()),
            config,
        })))
    }

    /// The weakest isolation that this controller will ever use.
    pub fn floor(&self) -> Isolation {
        self.0.floor
    }

    /// Fails, with the reason and the fix, if this host cannot run microVMs.
    #[doc(hidden)]
    pub fn check_microvm(&self) -> Result<(), Error> {
        self.0.microvm().map(drop)
    }

    /// The snapshots of its data folder.
    pub fn snapshots(&self) -> &Snapshots {
        &self.0.snapshots
    }

    /// Every sandbox that has not been deleted, by id. One that has died stays listed.
    pub fn sandboxes(&self) -> Vec<Sandbox> {
        lock(&self.0.sandboxes).values().cloned().collect()
    }

    /// The sandbox with this id.
    pub fn sandbox(&self, id: &str) -> Result<Sandbox, Error> {
        lock(&self.0.sandboxes).get(id).cloned().ok_or_else(|| Error::sandbox_not_found(id))
    }

    /// Ends every build, every parent and every sandbox that is not paused. It waits until no process, file or
    /// cgroup of theirs is left, and until every snapshot is durable.
    pub async fn shut_down(&self) {
        let sandboxes = Vec::from_iter(std::mem::take(&mut *lock(&self.0.sandboxes)).into_values());
        for error in join_all(sandboxes.iter().map(Sandbox::sync_volumes))
            .await
            .into_iter()
            .filter_map(Result::err)
        {
            tracing::warn!("some writes to a volume may be lost: {error}");
        }
        let jails_ended = join_all(sandboxes.iter().filter_map(Sandbox::kill));
        self.0.record(&sandboxes).await.rostered().await;
        drop(sandboxes);
        self.0.end_custody().await;
        self.0.pools.close_all();
        self.0.parents.drain();
        self.0.snapshots.standbys.let_go(|_| true);
        self.0.namespaces.shut_down().await;
        if let Ok(host) = &self.0.microvm {
            host.jailer.shut_down().await;
        }
        // Adopted jails belong to an earlier launcher, which that did not wait for.
        if tokio::time::timeout(self.0.config.limit(30), jails_ended).await.is_err() {
            tracing::warn!("some adopted monitors were killed, but their jails may be left");
        }
        self.0.snapshots.settle().await;
    }
}

impl Core {
    pub fn microvm(&self) -> Result<&MicroVmHost, Error> {
        self.microvm.as_ref().map_err(Clone::clone)
    }

    pub fn new_id(&self, prefix: &str) -> String {
        let seconds = crate::unix_now();
        let serial = self.next_serial.fetch_add(1, Ordering::Relaxed);
        format!("{prefix}-{seconds:x}-{serial:04x}{}", self.id_suffix)
    }

    pub fn register(&self, sandboxes: &[Sandbox]) {
        let entries = sandboxes.iter().map(|sandbox| (sandbox.id().to_owned(), sandbox.clone()));
        lock(&self.sandboxes).extend(entries);
    }
}

pub(crate) fn floor(config: &Config) -> Isolation {
    let expects_kvm = || cpu_can_virtualise() || config.data_dir.join(MICROVM_MARK).exists();
    config
        .min_isolation
        .unwrap_or_else(|| if expects_kvm() { Isolation::MicroVm } else { Isolation::Process })
}
