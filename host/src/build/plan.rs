//! What a build starts from, and its stages. Each stage's key stands for all that leads to it.

use std::sync::Arc;

use serde_json::{Value, json};
use warmfork_rootfs::{Cache, Image, ImageConfig, ImageOptions, Kernel, Source};
use warmfork_snapshots::{Blob, Machine, Snapshot, Store};

use super::request::Root;
use super::settings::{overridden, within};
use super::{Build, Step, check_modules, microvm, namespaces};
use crate::controller::Core;
use crate::guest::AGENT;
use crate::launch::Launch;
use crate::{Error, Language, Rung, blocking};

pub(super) struct Plan {
    pub build: Arc<Build>,
    pub rung: Rung,
    pub start: Start,
    /// The finished snapshot's, but for its launch.
    pub machine: Machine,
    pub launch: Launch,
    pub stages: Vec<Stage>,
}

pub(super) enum Start {
    /// Only a microVM has a kernel.
    Image(Arc<Blob>, Option<Kernel>),
    Snapshot(Arc<Snapshot>),
}

pub(super) struct Stage {
    pub key: String,
    pub work: Work,
}

pub(super) enum Work {
    /// With its digest.
    Step(Step, String),
    /// Gets the start command ready, for the steps after it.
    Start,
    AfterReady(Step, String),
    /// Gets that ready too, and warms the interpreter.
    Finish,
}

impl Core {
    pub(super) async fn plan(&self, build: Arc<Build>) -> Result<Plan, Error> {
        let (rung, start, mut machine, inherited) = match &build.root {
            Root::Snapshot(tag) => self.start_from_snapshot(&build, tag).await?,
            _ => self.start_from_image(&build).await?,
        };
        let mut launch = overridden(inherited, &build)?;
        let modules = match launch.language {
            Some(Language::Node) => &mut launch.node_modules,
            Some(Language::None) if !build.preload.is_empty() => {
                return Err(Error::invalid("with the language `none`, nothing can be preloaded"));
            }
            _ => check_modules(&build.preload).map(|()| &mut machine.preload)?,
        };
        modules.extend(
            build
                .preload
                .iter()
                .filter(|name| !modules.contains(name))
                .cloned()
                .collect::<Vec<_>>(),
        );
        let mut plan = Plan { build, rung, start, machine, launch, stages: Vec::new() };
        blocking(move || plan.add_stages().map(|()| plan)).await
    }

    async fn start_from_image(
        &self,
        build: &Arc<Build>,
    ) -> Result<(Rung, Start, Machine, Launch), Error> {
        let (asked, cache) = (build.clone(), Cache::at(self.config.cache_dir.clone()));
        let kernel =
            blocking(move || asked.kernel.as_ref().map(|path| cache.kernel_from(path)).transpose());
        let mut kernel = kernel.await.map_err(Error::of_rootfs)?;
        let cache = Cache::at(self.config.cache_dir.clone());
        let rung = self.choose_rung(build).await?;
        let size = (narrowed(build.vcpus, 2), narrowed(build.memory_mib, 512));
        let machine = if rung == Rung::MicroVm {
            let host = self.microvm()?;
            host.machine(host.choose_engine(build.engine).await, size, build.cpu_baseline).await?
        } else if build.cpu_baseline.is_some() {
            let message = format!("a CPU baseline needs a microVM, and this is of the {rung} rung");
            return Err(Error::needing(Rung::MicroVm.as_str(), message));
        } else {
            namespaces::machine(rung, size.1)
        };
        if rung != Rung::MicroVm && (kernel.is_some() || !build.kernel_args.is_empty()) {
            (build.progress)(&format!(
                "warning: the {rung} rung runs on the host's kernel, as it is"
            ));
        }
        let asked = build.clone();
        let fetch = move || {
            let image = fetch_image(&cache, &asked)?;
            if rung == Rung::MicroVm && kernel.is_none() {
                kernel = Some(cache.default_kernel(&*asked.progress).map_err(Error::of_rootfs)?);
            }
            Ok::<_, Error>((image, kernel.filter(|_| rung == Rung::MicroVm)))
        };
        let (fetched, kernel) = blocking(fetch).await?;
        let ImageConfig { env, workdir, user, entrypoint, cmd } = fetched.config.clone();
        (build.progress)("adding the image to the data folder");
        // The whole of it is moved, as it keeps the file from being pruned.
        let import = move |store: &Store| store.import_image(&{ fetched }.path);
        let image = self.snapshots.with_store(import).await?;
        let launch = Launch {
            env: env.into_iter().collect(),
            workdir: workdir.filter(|path| !path.is_empty()).map(|path| within(None, &path)),
            user: user.filter(|user| !user.is_empty()),
            entrypoint,
            cmd,
            ..Launch::default()
        };
        Ok((rung, Start::Image(image, kernel), machine, launch))
    }

    async fn start_from_snapshot(
        &self,
        build: &Build,
        tag: &str,
    ) -> Result<(Rung, Start, Machine, Launch), Error> {
        let base = self.snapshots.load(tag).await?;
        self.approvals.check(tag, &base.summary)?;
        let mut machine = base.summary.machine.clone();
        let (rung, launch) = (Rung::of(&machine), Launch::of(&machine)?);
        let is_vm = rung == Rung::MicroVm;
        let language = launch.language.unwrap_or(Language::Python);
        let changes = [
            ("rung", build.rung.is_some_and(|asked| asked != rung)),
            ("engine", build.engine.is_some_and(|asked| asked.as_str() != machine.engine)),
            (
                "memory",
                is_vm && build.memory_mib.is_some_and(|mib| mib != u64::from(machine.memory_mib)),
            ),
            ("vCPUs", is_vm && build.vcpus.is_some_and(|count| count != u32::from(machine.vcpus))),
            (
                "disk size",
                is_vm
                    && build.disk_mib.is_some_and(|mib| mib << 20 != base.contents.disk.map.size()),
            ),
            ("CPU", build.cpu_baseline.is_some()),
            ("kernel", build.kernel.is_some() || !build.kernel_args.is_empty()),
            (
                "language",
                language != Language::None && build.language.is_some_and(|asked| asked != language),
            ),
        ];
        if let Some((what, _)) = changes.iter().find(|(_, differs)| *differs) {
            return Err(Error::invalid(format!(
                "a snapshot on the base {tag} keeps its {what}: leave that setting out, or build from an image"
            )));
        }
        self.check_rung(rung).await?;
        machine.memory_mib = narrowed(build.memory_mib, machine.memory_mib);
        Ok((rung, Start::Snapshot(base), machine, launch))
    }

    async fn choose_rung(&self, build: &Build) -> Result<Rung, Error> {
        let rung = match (build.rung, build.engine) {
            (None, None) => self.rung_for_snapshots().await?,
            (None | Some(Rung::MicroVm), _) => Rung::MicroVm,
            (Some(rung), None) if rung.has_snapshots() => rung,
            (Some(rung), None) => {
                return Err(Error::invalid(format!("the {rung} rung has no snapshots")));
            }
            (Some(rung), Some(_)) => {
                return Err(Error::invalid(format!("the {rung} rung has no engine")));
            }
        };
        self.check_rung(rung).await.map(|()| rung)
    }

    /// Only a microVM can be branched, so it comes first.
    pub(super) async fn rung_for_snapshots(&self) -> Result<Rung, Error> {
        let mut lacks = Vec::new();
        for rung in [Rung::MicroVm, Rung::ForkServer, Rung::Container] {
            match self.check_rung(rung).await {
                Ok(()) => return Ok(rung),
                Err(error) => lacks.push(format!("{rung}: {error}")),
            }
        }
        let message = format!("no rung here can run a sandbox; {}", lacks.join("; "));
        Err(Error::needing(self.floor.as_str(), message))
    }
}

impl Plan {
    pub fn keys(&self) -> Vec<String> {
        self.stages.iter().map(|stage| stage.key.clone()).collect()
    }

    /// Whether the start command is the caller's own choice, and not what it inherits.
    pub fn names_its_start(&self) -> bool {
        self.build.start.is_some() || self.build.cmd.is_some()
    }

    /// Whether a guest that has `earlier` needs no new start for `work`. A build that names its
    /// start command runs it once, even if its base did: its steps may have changed the code.
    pub fn is_started(&self, earlier: &Launch, work: &Work) -> bool {
        let is_first = matches!(work, Work::Start) || self.build.after_ready.is_empty();
        earlier.starts_like(&self.launch) && !(is_first && self.names_its_start())
    }

    /// Whether it names a module that its base has loaded, for the same reason.
    pub fn reloads(&self) -> bool {
        let Start::Snapshot(base) = &self.start else { return false };
        let machine = &base.summary.machine;
        let node_modules = Launch::of(machine).unwrap_or_default().node_modules;
        machine.preload.iter().chain(&node_modules).any(|name| self.build.preload.contains(name))
    }

    fn add_stages(&mut self) -> Result<(), Error> {
        let (build, launch) = (&self.build, &self.launch);
        let (names_its_start, reloads) = (self.names_its_start(), self.reloads());
        let mut key = self.first_key()?;
        let mut add = |work, what: Value| {
            key = blake3::hash(format!("{key}{what}").as_bytes()).to_hex()[..40].into();
            self.stages.push(Stage { key: key.clone(), work });
        };
        for step in &build.steps {
            let digest = step.digest(launch)?;
            add(Work::Step(step.clone(), digest.clone()), json!(["step", digest]));
        }
        let starting =
            json!([launch.setting(), launch.start_command(), launch.ready, names_its_start]);
        if self.rung == Rung::MicroVm && !build.after_ready.is_empty() {
            add(Work::Start, json!(["start", starting]));
        }
        for step in &build.after_ready {
            let digest = step.digest(launch)?;
            add(Work::AfterReady(step.clone(), digest.clone()), json!(["after", starting, digest]));
        }
        let Machine { preload, memory_mib, .. } = &self.machine;
        add(Work::Finish, json!(["finish", launch, preload, memory_mib, names_its_start, reloads]));
        Ok(())
    }

    fn first_key(&self) -> Result<String, Error> {
        let Machine { engine, engine_version, cpu, vcpus, memory_mib, .. } = &self.machine;
        let start = match &self.start {
            Start::Snapshot(base) => json!(base.summary.id),
            Start::Image(image, None) => json!([image.path().file_name(), engine]),
            Start::Image(image, Some(kernel)) => {
                let mut hasher = blake3::Hasher::new();
                std::fs::File::open(&kernel.elf)
                    .and_then(|elf| hasher.update_reader(elf).map(drop))
                    .map_err(|error| {
                        Error::invalid(format!("cannot read {}: {error}", kernel.elf.display()))
                    })?;
                let booted = hasher.update(&kernel.initramfs(AGENT)).finalize().to_hex();
                let arguments = microvm::kernel_args(&self.build);
                json!([
                    image.path().file_name(),
                    booted.as_str(),
                    arguments,
                    engine,
                    engine_version,
                    cpu,
                    vcpus,
                    memory_mib
                ])
            }
        };
        Ok(json!([env!("CARGO_PKG_VERSION"), start]).to_string())
    }
}

fn narrowed<Narrow>(asked: Option<impl TryInto<Narrow>>, default: Narrow) -> Narrow {
    asked.map_or(default, |size| size.try_into().ok().expect("`Build::check` has bounded it"))
}

fn fetch_image(cache: &Cache, build: &Build) -> Result<Image, Error> {
    let bytes = |mib: Option<u64>| mib.map(|mib| mib.saturating_mul(1 << 20));
    let (disk_bytes, progress) = (bytes(build.disk_mib), &*build.progress);
    let source = match &build.root {
        Root::Image(source) => source.clone()?,
        _ => {
            Source::path(cache.default_image(&build.packages, progress).map_err(Error::of_rootfs)?)
        }
    };
    let options = ImageOptions { disk_bytes, max_unpacked_bytes: bytes(build.max_unpacked_mib) };
    let mut image = cache.image(&source, &options, progress).map_err(Error::of_rootfs)?;
    if matches!(build.root, Root::DefaultImage) {
        // Another image may lack this locale, and Postgres then refuses to start.
        image.config.env.push(("LANG".into(), "C.UTF-8".into()));
    }
    Ok(image)
}
