//! The one core under the library, the command line and REST.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use warmfork_vmm::kvm::cpu_can_virtualise;

use crate::microvm::{MicroVmHost, random_bytes};
use crate::{Config, Error, ErrorCode, Isolation, ParentRegistry, Sandbox, Snapshots, lock};

/// In the data folder, a file whose presence says that it has served microVMs.
const MICROVM_MARK: &str = "served-microvms";

/// Builds snapshots, forks them, and owns the sandboxes. Clones are handles to one controller.
///
/// Its sandboxes end with it, even if its process is killed.
#[derive(Clone)]
pub struct Controller(pub(crate) Arc<Core>);

pub(crate) struct Core {
    pub config: Config,
    pub snapshots: Snapshots,
    pub sandboxes: Mutex<BTreeMap<String, Sandbox>>,
    pub parents: ParentRegistry,
    microvm: Result<MicroVmHost, Error>,
    floor: Isolation,
    /// Starts at random, so that two controllers never give out one id.
    next_serial: AtomicU64,
}

impl Controller {
    /// Opens the data folder and readies the host.
    ///
    /// Fails if the isolation floor is [`Isolation::MicroVm`] and no microVM can run here.
    pub async fn start(config: Config) -> Result<Self, Error> {
        let snapshots = Snapshots::open(&config).await?;
        let floor = floor(&config);
        let microvm = MicroVmHost::start(&config).await;
        match &microvm {
            Ok(host) => {
                let _ = std::fs::File::create(config.data_dir.join(MICROVM_MARK));
                let jail = host.jailer.confinement();
                for weakness in [&jail.namespaces, &jail.cgroup].into_iter().flatten() {
                    tracing::warn!("{}. Fix: {}", weakness.detail, weakness.fix);
                }
            }
            Err(error) if floor == Isolation::MicroVm => {
                let message =
                    format!("{error}. The isolation floor is microvm; --min-isolation sets it");
                return Err(Error::new(ErrorCode::Unavailable, message));
            }
            Err(_) => {}
        }
        snapshots.collect().await;
        let next_serial = AtomicU64::new(u64::from_le_bytes(random_bytes()) >> 17);
        let (sandboxes, parents) = Default::default();
        Ok(Self(Arc::new(Core {
            config,
            snapshots,
            sandboxes,
            parents,
            microvm,
            floor,
            next_serial,
        })))
    }

    /// The weakest isolation that this controller will ever use.
    pub fn floor(&self) -> Isolation {
        self.0.floor
    }

    /// Fails, with the reason and the fix, if this host cannot run microVMs.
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

    /// Ends every sandbox and build, and waits until no process, file or cgroup of theirs is left.
    pub async fn shut_down(&self) {
        let sandboxes = std::mem::take(&mut *lock(&self.0.sandboxes));
        sandboxes.values().for_each(Sandbox::kill);
        drop(sandboxes);
        if let Ok(host) = &self.0.microvm {
            host.jailer.shut_down().await;
        }
        self.0.snapshots.settle().await;
        self.0.snapshots.collect().await;
    }
}

impl Core {
    pub fn microvm(&self) -> Result<&MicroVmHost, Error> {
        self.microvm.as_ref().map_err(Clone::clone)
    }

    pub fn new_id(&self, prefix: &str) -> String {
        let seconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        format!("{prefix}-{seconds:x}-{:012x}", self.next_serial.fetch_add(1, Ordering::Relaxed))
    }
}

pub(crate) fn floor(config: &Config) -> Isolation {
    let expects_kvm = || cpu_can_virtualise() || config.data_dir.join(MICROVM_MARK).exists();
    config
        .min_isolation
        .unwrap_or_else(|| if expects_kvm() { Isolation::MicroVm } else { Isolation::Process })
}
