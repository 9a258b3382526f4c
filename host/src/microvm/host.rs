//! What this host offers to microVMs: KVM, jails and engines.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::{OnceCell, Semaphore};
use warmfork_snapshots::{Cpu, Machine, Snapshot};
use warmfork_vmm::firecracker::Binary;
use warmfork_vmm::jail::Jailer;
use warmfork_vmm::kvm::{CpuProfile, Kvm};
use warmfork_vmm::{Builtin, Firecracker};

use super::MONITOR;
use super::kept::{KEPT_PREFIX, Kept};
use crate::{Config, CpuBaseline, Engine, Error, ErrorCode, Rung, blocking};

type Chosen = (Engine, Arc<dyn warmfork_vmm::Engine>);

pub(crate) struct MicroVmHost {
    config: Config,
    kvm: Arc<Kvm>,
    pub jailer: Arc<Jailer>,
    builtin: Arc<Builtin>,
    /// Looked for on first use, so that it can be installed while a daemon runs.
    firecracker: OnceCell<Arc<Firecracker>>,
    kept: Kept,
    /// Starts queue here, so that a large fork neither starves running guests nor times out.
    pub starts: Semaphore,
}

impl MicroVmHost {
    pub async fn start(config: &Config) -> Result<Self, Error> {
        let kvm = Arc::new(blocking(Kvm::open).await.map_err(Error::of_vmm)?);
        let jailer = Jailer::start(MONITOR, &config.data_dir.join("run"), config.shelter()?).await;
        let jailer = Arc::new(jailer.map_err(Error::of_vmm)?);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            config: config.clone(),
            builtin: Builtin::new(jailer.clone(), kvm.clone()).into(),
            kvm,
            jailer,
            firecracker: OnceCell::new(),
            kept: Kept::default(),
            starts: Semaphore::new(4 * cores),
        })
    }

    /// The engine for a new snapshot.
    pub async fn choose_engine(&self, asked: Option<Engine>) -> Engine {
        if let Some(engine) = asked.or(self.config.engine) {
            return engine;
        }
        if self.jailer.confinement().fuse.is_some() {
            // Each Firecracker fork would copy its disk.
            return Engine::Builtin;
        }
        let config = self.config.clone();
        match blocking(move || find_firecracker(&config)).await {
            Ok(binary) if binary.has_seccomp_policy => Engine::Firecracker,
            _ => Engine::Builtin,
        }
    }

    /// The one for new snapshots.
    pub async fn engine(&self, engine: Engine) -> Result<Arc<dyn warmfork_vmm::Engine>, Error> {
        if engine == Engine::Builtin {
            return Ok(self.builtin.clone());
        }
        let open = || async {
            let config = self.config.clone();
            let binary = blocking(move || find_firecracker(&config)).await?;
            Ok::<_, Error>(self.open_firecracker(binary).into())
        };
        Ok(self.firecracker.get_or_try_init(open).await?.clone())
    }

    fn open_firecracker(&self, binary: Binary) -> Firecracker {
        if !binary.has_seccomp_policy {
            tracing::warn!("{}", no_policy_warning(&binary));
        }
        if let Some(weakness) = &self.jailer.confinement().fuse {
            tracing::warn!("{}. Fix: {}", weakness.detail, weakness.fix);
        }
        Firecracker::new(self.jailer.clone(), self.kvm.clone(), binary)
    }

    /// Whether both its memory and its disk can be read as the guest needs them.
    pub fn can_start_early(&self, machine: &Machine) -> bool {
        let has_fuse = self.jailer.confinement().fuse.is_none();
        machine.engine.parse().is_ok_and(|engine: Engine| engine == Engine::Builtin || has_fuse)
            && warmfork_vmm::userfaultfd_weakness().is_none()
    }

    /// The engine that `snapshot` runs on, once all that it needs is known to be here.
    pub async fn engine_for(&self, snapshot: &Snapshot) -> Result<Chosen, Error> {
        self.check_machine(&snapshot.tag, &snapshot.summary.machine).await
    }

    pub async fn check_machine(&self, tag: &str, machine: &Machine) -> Result<Chosen, Error> {
        let refuse = |reason: String| {
            let message = format!("snapshot {tag} cannot run on this host: {reason}");
            Error::new(ErrorCode::SnapshotIncompatible, message)
        };
        if let rung @ (Rung::ForkServer | Rung::Container) = Rung::of(machine) {
            let message =
                format!("snapshot {tag} is of the {rung} rung, and this needs one of a microVM");
            return Err(Error::needing(Rung::MicroVm.as_str(), message));
        }
        let kind: Engine =
            machine.engine.parse().map_err(|error: Error| refuse(error.to_string()))?;
        let (mut engine, version) = (self.engine(kind).await?, &machine.engine_version);
        if let Err(reason) = engine.check_version(version) {
            let (folder, open) = (self.config.programs(), |binary| self.open_firecracker(binary));
            engine = match kind {
                Engine::Builtin => return Err(refuse(reason)),
                Engine::Firecracker => {
                    self.kept.find(&folder, version, open).await.ok_or_else(|| {
                        refuse(format!(
                            "{reason}. Fix: keep that release as {}/{KEPT_PREFIX}{version}",
                            folder.display()
                        ))
                    })?
                }
            };
        }
        if machine.agent_protocol != warmfork_protocol::VERSION {
            return Err(refuse(format!("its agent speaks protocol {}", machine.agent_protocol)));
        }
        let Cpu { vendor, features, tsc_khz } = machine.cpu.clone();
        let needed = CpuProfile { vendor, features, tsc_khz, can_scale_tsc: false };
        self.kvm.cpu.can_run(&needed).map_err(refuse)?;
        Ok((kind, engine))
    }

    /// The record of a guest that this host boots.
    pub async fn machine(
        &self,
        engine: Engine,
        (vcpus, memory_mib): (u8, u32),
        baseline: Option<CpuBaseline>,
    ) -> Result<Machine, Error> {
        let CpuProfile { vendor, mut features, tsc_khz, .. } = self.kvm.cpu.clone();
        if let Some(level) = baseline {
            let refuse = |reason| Error::invalid(format!("this host is below {level}: {reason}"));
            features = self.kvm.cpu.baseline(level as u8).map_err(refuse)?;
        }
        Ok(Machine {
            engine: engine.to_string(),
            engine_version: self.engine(engine).await?.version(),
            agent_protocol: warmfork_protocol::VERSION,
            host_kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            cpu: Cpu { vendor, features, tsc_khz },
            vcpus,
            memory_mib,
            preload: Vec::new(),
            launch: Default::default(),
        })
    }
}

pub(crate) fn find_firecracker(config: &Config) -> Result<Binary, Error> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&search_path).map(|folder| folder.join("firecracker"));
    let mut candidates = [config.installed_firecracker()].into_iter().chain(on_path);
    let path: Option<PathBuf> =
        config.firecracker.clone().or_else(|| candidates.find(|path| path.is_file()));
    let path = path.ok_or_else(|| {
        let message = "Firecracker is not installed. Fix: `warmfork setup firecracker`, or use `--engine builtin`";
        Error::new(ErrorCode::Unavailable, message)
    })?;
    Binary::inspect(&path).map_err(Error::of_vmm)
}

pub(crate) fn no_policy_warning(binary: &Binary) -> String {
    format!(
        "{} was built without a seccomp policy, as gnu and debug builds are, so only its jail \
         confines it. Fix: `warmfork setup firecracker`",
        binary.path.display()
    )
}
