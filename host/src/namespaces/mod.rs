//! The machinery of the `forkserver` and `container` rungs: parents and children that share the
//! host's kernel, in namespaces of their own.

mod child;
mod edits;
mod parent;
mod tree;

use std::ffi::OsString;
use std::io;
use std::sync::{Arc, Mutex, Weak};

pub(crate) use child::{Child, KeptChild};
pub(crate) use edits::EditsWriter;
pub(crate) use parent::Parent;
use tokio::sync::{RwLock, Semaphore};
pub(crate) use tree::{Tree, prune_trees};
use warmfork_protocol::parent::{Order, Setup};
use warmfork_snapshots::{Contents, Machine, Snapshot};
use warmfork_vmm::Parcel;
use warmfork_vmm::jail::raise_descriptor_limit;

use self::parent::KeptParent;
use crate::controller::Core;
use crate::guest::{Guest, Identity};
use crate::launch::{Language, Launch};
use crate::reapers::MAX_AGE;
use crate::{Config, Error, ErrorCode, Rung, lock};

const RUNTIMES: [&str; 2] = ["crun", "runc"];
const PROBE_MEMORY_BYTES: u64 = 64 << 20;
const FIX: &str = "use Linux 5.15 or later, and allow this user to make user namespaces and to \
    mount in them: `sudo warmfork setup host` does, unless a container that warmfork runs in forbids it";

pub(crate) struct Host {
    parents: Mutex<Vec<Weak<Parent>>>,
    /// Shared by each parent, until its last process is gone.
    running: Arc<RwLock<()>>,
    /// They queue here, so that a large fork does not time out.
    pub forks: Semaphore,
}

/// Whom a parent's children serve.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// It is killed at the cap, with them.
    Snippets,
    /// They may live for days, and it with them.
    Sandboxes,
    /// They start nothing by themselves, and can tell what they have written.
    Build,
}

impl Host {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            parents: Mutex::default(),
            running: Arc::default(),
            forks: Semaphore::new(4 * cores),
        }
    }

    fn add(&self, parent: &Arc<Parent>) {
        let mut parents = lock(&self.parents);
        parents.retain(|parent| parent.strong_count() > 0);
        parents.push(Arc::downgrade(parent));
    }

    /// Ends every parent and child, and waits for that.
    pub async fn shut_down(&self) {
        let parents = std::mem::take(&mut *lock(&self.parents));
        parents.iter().filter_map(Weak::upgrade).for_each(|parent| parent.kill());
        drop(self.running.write().await);
    }
}

impl Core {
    /// Confines a parent and a child, in an empty image.
    pub async fn probe_namespaces(&self, rung: Rung) -> Result<(), Error> {
        let parent = self
            .launch_parent(rung, None, Purpose::Snippets, (Launch::default(), Vec::new()))
            .await?;
        let identity = Identity::named("probe".into());
        let child = self.start_in_namespaces(&parent, &identity, PROBE_MEMORY_BYTES);
        child.await.map(drop).map_err(|error| cannot_confine(rung, &error))
    }

    /// Starts the interpreter of `snapshot`, with `preload` imported.
    pub async fn start_parent(
        &self,
        snapshot: &Snapshot,
        preload: Vec<String>,
        purpose: Purpose,
    ) -> Result<Arc<Parent>, Error> {
        let rung = Rung::of(&snapshot.summary.machine);
        check_machine(&snapshot.tag, &snapshot.summary.machine)?;
        let launch = Launch::of(&snapshot.summary.machine)?;
        let Contents { disk, edits, .. } = &snapshot.contents;
        let tree = self.tree(
            disk.layers[0].clone(),
            edits.clone(),
            Arc::new(|step| tracing::info!("{step}")),
        );
        self.launch_parent(rung, Some(tree.await?), purpose, (launch, preload)).await
    }

    pub async fn launch_parent(
        &self,
        rung: Rung,
        tree: Option<Tree>,
        purpose: Purpose,
        (launch, preload): (Launch, Vec<String>),
    ) -> Result<Arc<Parent>, Error> {
        raise_descriptor_limit();
        let is_probe = tree.is_none();
        let max_age = (purpose == Purpose::Snippets).then_some(MAX_AGE);
        let setup = Setup {
            tree: tree.as_ref().map(|tree| tree.path.clone().into()),
            runtime: (rung == Rung::Container).then(|| find_runtime(&self.config)).transpose()?,
            expires_at: max_age.map(|_| self.config.clock.expiry()),
        };
        let running = self.namespaces.running.clone().read_owned().await;
        let label = |pid| (self.labels().add(rung, pid, max_age), running);
        let (setting, is_for_build) = (launch.setting(), purpose == Purpose::Build);
        let has_python = launch.language.is_none_or(|language| language == Language::Python);
        let waking = (!is_for_build).then_some(launch);
        let parent = Parent::launch(rung, (&setup, tree), waking, self.shelter.as_ref(), label)
            .await
            .map_err(|error| {
                Error::new(ErrorCode::Unavailable, format!("cannot start a {rung} parent: {error}"))
            })?;
        self.namespaces.add(&parent);
        let limit = self.config.limit(if is_probe { 10 } else { 300 });
        let mut prepared = parent.prepare(Order::Configure { setting, is_for_build }, limit).await;
        if prepared.is_ok() && has_python {
            prepared = parent.prepare(Order::Warm { preload }, limit).await;
        }
        prepared.map_err(|error| if is_probe { cannot_confine(rung, &error) } else { error })?;
        Ok(parent)
    }

    fn adopt_parent(
        &self,
        kept: KeptParent,
        rung: Rung,
        files: &Parcel,
    ) -> io::Result<Arc<Parent>> {
        let label = (
            self.labels().add(rung, kept.pid, None),
            self.namespaces.running.clone().try_read_owned(),
        );
        kept.adopt(rung, files, label).inspect(|parent| self.namespaces.add(parent))
    }

    /// Returns once the child has been renewed and has answered.
    pub async fn start_in_namespaces(
        &self,
        parent: &Arc<Parent>,
        identity: &Identity,
        memory_bytes: u64,
    ) -> Result<Guest, Error> {
        let _turn = self.namespaces.forks.acquire().await;
        parent.start_child(identity, memory_bytes, &self.config).await
    }
}

/// Fails unless the programs of the snapshot `tag` are for this kind of CPU.
pub(crate) fn check_machine(tag: &str, machine: &Machine) -> Result<(), Error> {
    let (needed, own) = (&machine.cpu.vendor, std::env::consts::ARCH);
    if needed == own {
        return Ok(());
    }
    let message =
        format!("snapshot {tag} cannot run on this host: it is for {needed}, and this is {own}");
    Err(Error::new(ErrorCode::SnapshotIncompatible, message))
}

fn cannot_confine(rung: Rung, error: &Error) -> Error {
    let message = format!("the {rung} rung cannot confine code here: {error}. Fix: {FIX}");
    Error::new(ErrorCode::Unavailable, message)
}

fn find_runtime(config: &Config) -> Result<OsString, Error> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let folders: Vec<_> =
        std::env::split_paths(&search_path).filter(|folder| folder.is_absolute()).collect();
    let mut candidates =
        RUNTIMES.iter().flat_map(|name| folders.iter().map(move |it| it.join(name)));
    let found = match &config.oci_runtime {
        Some(named) => Some(named.clone()).filter(|path| path.is_file()),
        None => candidates.find(|path| path.is_file()),
    };
    found.map(Into::into).ok_or_else(|| {
        let lack = match &config.oci_runtime {
            Some(named) => format!("there is no OCI runtime at {}", named.display()),
            None => "neither crun nor runc is on PATH".into(),
        };
        let message = format!(
            "{lack}. Fix: `sudo apt-get install crun`, or name one in WARMFORK_OCI_RUNTIME"
        );
        Error::new(ErrorCode::Unavailable, message)
    })
}
