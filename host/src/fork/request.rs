//! What a fork asks for.

use std::collections::BTreeMap;
use std::time::Duration;

use warmfork_snapshots::Snapshot;

use crate::error::check_range;
use crate::execution::MAX_TIMEOUT;
use crate::launch::check_env;
use crate::sandbox::{Heritage, MAX_PORTS, Mount, Terms, can_name_namespace};
use crate::{Error, ErrorCode, Isolation, Network, Resources, Rung, Update};

/// Below this a monitor and a guest kernel leave nothing for code.
const MIN_MEMORY_LIMIT_MIB: u64 = 64;

/// Sandboxes to make.
#[derive(Clone)]
pub struct Fork {
    pub(crate) tag: String,
    pub(super) count: usize,
    pub(crate) memory_limit_mib: Option<u64>,
    pub(super) keep_seeds: bool,
    pub(super) env: BTreeMap<String, String>,
    has_secrets: bool,
    pub(super) min_isolation: Option<Isolation>,
    pub(super) marks: Update,
    pub(super) network: Option<Network>,
    names_namespace: bool,
    pub(super) ports: Vec<u16>,
    resources: Resources,
    memory_mib: Option<u64>,
    vcpus: Option<u32>,
    pub(crate) receipt: Option<String>,
    pub(super) queue_time: Option<Duration>,
    pub(super) checkpoint_period: Option<Duration>,
    pub(super) volumes: Vec<Mount>,
    /// It continues a workspace whose own snapshot is approved.
    pub(crate) is_approved: bool,
}

impl Fork {
    /// One sandbox from the snapshot `tag`.
    pub fn new(tag: impl Into<String>) -> Self {
        Self {
            tag: tag.into(),
            count: 1,
            memory_limit_mib: None,
            keep_seeds: false,
            env: BTreeMap::new(),
            min_isolation: None,
            is_approved: false,
            has_secrets: false,
            marks: Update::default(),
            network: None,
            names_namespace: false,
            ports: Vec::new(),
            resources: Resources::default(),
            memory_mib: None,
            vcpus: None,
            receipt: None,
            queue_time: None,
            checkpoint_period: None,
            volumes: Vec::new(),
        }
    }

    /// How many to make, from 1 to 1,000.
    pub fn count(self, count: usize) -> Self {
        Self { count, ..self }
    }

    /// The most memory that each may take from the host, at least 64 MiB. It may be less than the
    /// guest's size, since pages shared with the snapshot are free.
    pub fn memory_limit_mib(self, limit: u64) -> Self {
        Self { memory_limit_mib: Some(limit), ..self }
    }

    /// Marks them as [made by this request](crate::SandboxInfo::receipt), so that a caller who
    /// never heard the answer can find them, also under a later controller.
    #[doc(hidden)]
    pub fn receipt(self, receipt: impl Into<String>) -> Self {
        Self { receipt: Some(receipt.into()), ..self }
    }

    /// How long it waits for memory, in place of [`crate::Config::queue_time`].
    pub fn queue_time(self, time: Duration) -> Self {
        Self { queue_time: Some(time), ..self }
    }

    /// In a fleet, has each stored this often, so that another worker can take it up if its own is lost.
    #[doc(hidden)]
    pub fn checkpoint_every(self, period: Duration) -> Self {
        Self { checkpoint_period: Some(period), ..self }
    }

    /// In a fleet, mounts that volume at `path` in the one microVM that this makes.
    #[doc(hidden)]
    pub fn volume(mut self, name: impl Into<String>, path: impl Into<String>) -> Self {
        self.volumes.push(Mount { name: name.into(), path: path.into() });
        self
    }

    /// Leaves Python's and numpy's global generators as the snapshot had them, to repeat a run.
    pub fn keep_seeds(self, keep_seeds: bool) -> Self {
        Self { keep_seeds, ..self }
    }

    /// Sets a variable for all that each runs from now on, over the image's. Branches keep it.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Raises the floor, so that a snapshot of a weaker rung is refused.
    pub fn min_isolation(self, floor: Isolation) -> Self {
        Self { min_isolation: Some(floor), ..self }
    }

    /// Like [`Self::env`], but a branch then needs [`crate::Branch::allow_secrets`].
    pub fn secret(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { has_secrets: true, ..self.env(name, value) }
    }

    /// Gives each a label: see [`Update::labels`].
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.marks.labels.get_or_insert_default().insert(key.into(), value.into());
        self
    }

    /// Has each deleted after this long.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { marks: self.marks.ttl(Some(ttl)), ..self }
    }

    /// See [`Update::idle_pause`].
    pub fn idle_pause(self, limit: Duration) -> Self {
        Self { marks: self.marks.idle_pause(Some(limit)), ..self }
    }

    /// Gives each a network, in place of any that it would inherit from a branch.
    pub fn network(self, network: Network) -> Self {
        Self { network: Some(network), ..self }
    }

    /// Gives each a network, if only one that allows nothing, whose namespace `ip netns` lists.
    /// There the guest is at 10.42.0.2. It takes root and a microVM: without, [`crate::SandboxInfo::warning`] says so.
    #[doc(hidden)]
    pub fn name_namespace(self, names_namespace: bool) -> Self {
        Self { names_namespace, ..self }
    }

    /// [Exposes](crate::Sandbox::expose) this port of each.
    pub fn expose(mut self, port: u16) -> Self {
        self.ports.push(port);
        self
    }

    /// Limits each one's CPU, disk and processes.
    pub fn resources(self, resources: Resources) -> Self {
        Self { resources, ..self }
    }

    /// The memory that each needs. Less than the snapshot has becomes a limit, and more is refused.
    pub fn memory_mib(self, memory_mib: u64) -> Self {
        Self { memory_mib: Some(memory_mib), ..self }
    }

    /// The CPUs that each needs. Fewer than the snapshot has become a limit, and more are refused.
    pub fn vcpus(self, vcpus: u32) -> Self {
        Self { vcpus: Some(vcpus), ..self }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        check_range("n", self.count, 1..=1000)?;
        check_range("the number of ports", self.ports.len(), 0..=MAX_PORTS)?;
        self.vcpus.map_or(Ok(()), |vcpus| check_range("vcpus", vcpus, 1..=u32::MAX))?;
        let period = self.checkpoint_period.map_or(1, |period| period.as_secs());
        check_range("checkpoint_secs", period, 1..=MAX_TIMEOUT.as_secs())?;
        check_env(&self.env)?;
        Mount::check_all(&self.volumes)?;
        if self.count > 1 && !self.volumes.is_empty() {
            return Err(Error::invalid(
                "a volume has one sandbox at a time: fork it for each of the others",
            ));
        }
        for (name, mib) in
            [("memory_limit_mib", self.memory_limit_mib), ("memory_mib", self.memory_mib)]
        {
            let range = MIN_MEMORY_LIMIT_MIB..=u32::MAX.into();
            mib.map_or(Ok(()), |mib| check_range(name, mib, range))?;
        }
        self.network.iter().try_for_each(|network| network.policy().map(drop))?;
        self.marks.check()
    }

    /// What each child of `snapshot` is granted. It turns a smaller size into a limit.
    pub(super) fn terms_for(&mut self, snapshot: &Snapshot) -> Result<Terms, Error> {
        let (machine, tag) = (&snapshot.summary.machine, &self.tag);
        let rung = Rung::of(machine);
        for (is_asked, what) in [
            (self.vcpus.is_some(), "vcpus"),
            (self.marks.idle_pause.is_some(), "pausing when idle"),
            (self.checkpoint_period.is_some(), "a checkpoint"),
            (!self.volumes.is_empty(), "a volume"),
        ] {
            if is_asked && rung != Rung::MicroVm {
                let message = format!("{what} needs a microVM, and {tag} is of the {rung} rung");
                return Err(Error::needing(Rung::MicroVm.as_str(), message));
            }
        }
        let is_smaller = |name, asked: u64, has: u64| match asked <= has {
            true => Ok(asked < has),
            false => Err(Error::invalid(format!(
                "{name} is {asked}, and the snapshot {tag} has {has}: a guest cannot grow, so \
                 build a larger snapshot"
            ))),
        };
        if let Some(mib) = self.memory_mib
            && is_smaller("memory_mib", mib, machine.memory_mib.into())?
        {
            self.memory_limit_mib = Some(self.memory_limit_mib.into_iter().fold(mib, u64::min));
        }
        if let Some(vcpus) = self.vcpus
            && is_smaller("vcpus", vcpus.into(), machine.vcpus.into())?
        {
            let limit = &mut self.resources.cpu_millicores;
            *limit = Some(limit.iter().copied().fold(1000 * vcpus, u32::min));
        }
        let inherited = Heritage::of(snapshot)?;
        self.resources.check(rung)?;
        // forkd's clients ask by habit, so where it cannot be had they get a warning and no error.
        let gets_namespace = self.names_namespace && can_name_namespace(rung);
        let heritage = Heritage {
            egress: inherited.egress.or(gets_namespace.then(Default::default)),
            resources: self.resources.or(inherited.resources),
            has_secrets: self.has_secrets || inherited.has_secrets,
            ..inherited
        };
        if heritage.has_secrets && self.checkpoint_period.is_some() {
            let message = "these would have secrets, which a checkpoint would store";
            return Err(Error::new(ErrorCode::SecretsInSandbox, message));
        }
        let Self { names_namespace, checkpoint_period, .. } = *self;
        let mut terms = Terms { heritage, names_namespace, checkpoint_period, ..Terms::default() };
        terms.volumes = self.volumes.clone();
        terms.marks.labels = self.marks.labels.clone().unwrap_or_default();
        Ok(terms)
    }
}

/// It leaves out the variables, which may be secret.
impl std::fmt::Debug for Fork {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Fork");
        fields.field("tag", &self.tag).field("count", &self.count).finish_non_exhaustive()
    }
}
