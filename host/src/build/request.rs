//! What a caller asks a build for.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use warmfork_rootfs::Source;

use super::Step;
use crate::error::check_range;
use crate::launch::{ReadyCheck, check_env};
use crate::log::Progress;
use crate::{CpuBaseline, Engine, Error, Exec, Language, Ready, Rung};

const MAX_EXTRA_KERNEL_ARGS_BYTES: usize = 1024;
const MAX_MODULES: usize = 200;
const MAX_STEPS: usize = 100;
pub(super) const MEMORY_MIB: std::ops::RangeInclusive<u64> = 128..=262_144;
pub(super) const VCPUS: std::ops::RangeInclusive<u32> = 1..=32;
pub(super) const DISK_MIB: std::ops::RangeInclusive<u64> = 16..=4 << 20;

/// A snapshot to build.
#[derive(Clone)]
pub struct Build {
    pub(super) tag: String,
    pub(super) rung: Option<Rung>,
    pub(super) engine: Option<Engine>,
    pub(super) root: Root,
    pub(super) packages: Vec<String>,
    pub(super) kernel: Option<PathBuf>,
    pub(super) kernel_args: Vec<String>,
    pub(super) memory_mib: Option<u64>,
    pub(super) vcpus: Option<u32>,
    pub(super) cpu_baseline: Option<CpuBaseline>,
    pub(super) disk_mib: Option<u64>,
    pub(super) max_unpacked_mib: Option<u64>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) workdir: Option<String>,
    pub(super) user: Option<String>,
    pub(super) steps: Vec<Step>,
    pub(super) start: Option<Vec<String>>,
    pub(super) cmd: Option<Vec<String>>,
    pub(super) ready: Option<Ready>,
    pub(super) ready_timeout: Option<Duration>,
    pub(super) after_ready: Vec<Step>,
    pub(super) language: Option<Language>,
    pub(super) preload: Vec<String>,
    pub(super) uses_cache: bool,
    pub(super) replaces: Replaces,
    pub(super) progress: Progress,
}

/// What a build starts from.
#[derive(Debug, Clone)]
pub(super) enum Root {
    DefaultImage,
    /// Or why what was given is none.
    Image(Result<Source, Error>),
    Snapshot(String),
}

/// Which other snapshot a build may take its tag from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Replaces {
    Nothing,
    /// One that a build made, and so can make again.
    Built,
    Any,
}

impl fmt::Debug for Build {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Build").field("tag", &self.tag).finish_non_exhaustive()
    }
}

impl Build {
    /// The default Python image, with numpy imported, 2 vCPUs and 512 MiB.
    pub fn new(tag: impl Into<String>) -> Self {
        Self {
            tag: tag.into(),
            rung: None,
            engine: None,
            root: Root::DefaultImage,
            packages: Vec::new(),
            kernel: None,
            kernel_args: Vec::new(),
            memory_mib: None,
            vcpus: None,
            cpu_baseline: None,
            disk_mib: None,
            max_unpacked_mib: None,
            env: BTreeMap::new(),
            workdir: None,
            user: None,
            steps: Vec::new(),
            start: None,
            cmd: None,
            ready: None,
            ready_timeout: None,
            after_ready: Vec::new(),
            language: None,
            preload: Vec::new(),
            uses_cache: true,
            replaces: Replaces::Nothing,
            progress: Arc::new(|_| {}),
        }
    }

    /// The snapshot's name, in place of a recipe's.
    pub fn tag(self, tag: impl Into<String>) -> Self {
        Self { tag: tag.into(), ..self }
    }

    /// The name that the snapshot will have. It is empty if a recipe gave none.
    #[doc(hidden)]
    pub fn planned_tag(&self) -> &str {
        &self.tag
    }

    /// `microvm`, `container` or `forkserver`. The default is `microvm` if that can run, and else
    /// the cheapest of the others at or above the floor. They boot no kernel, and have no vCPUs.
    pub fn rung(self, rung: Rung) -> Self {
        Self { rung: Some(rung), ..self }
    }

    /// Makes a microVM's snapshot, and overrides [`crate::Config::engine`].
    pub fn engine(self, engine: Engine) -> Self {
        Self { engine: Some(engine), ..self }
    }

    /// Starts from an OCI image: a registry's reference, `oci:FOLDER[:TAG]`, `oci-archive:FILE[:TAG]`
    /// or `docker-archive:FILE[:NAME]`.
    pub fn image(self, source: &str) -> Self {
        Self { root: Root::Image(Source::parse(source).map_err(Error::of_rootfs)), ..self }
    }

    /// Starts from a folder, a tarball, an ext4 file, an OCI layout or a `docker save` archive,
    /// which is never changed.
    pub fn rootfs(self, path: impl Into<PathBuf>) -> Self {
        Self { root: Root::Image(Ok(Source::path(path.into()))), ..self }
    }

    /// Starts from a snapshot, with its settings and its start command, and stores only the
    /// difference.
    pub fn base(self, tag: impl Into<String>) -> Self {
        Self { root: Root::Snapshot(tag.into()), ..self }
    }

    /// Adds a Debian package to the default image.
    pub fn package(mut self, name: impl Into<String>) -> Self {
        self.packages.push(name.into());
        self
    }

    /// Boots this ELF `vmlinux` or bzImage in place of the default kernel.
    pub fn kernel(self, path: impl Into<PathBuf>) -> Self {
        Self { kernel: Some(path.into()), ..self }
    }

    /// Adds to the guest kernel's command line.
    pub fn kernel_arg(mut self, argument: impl Into<String>) -> Self {
        self.kernel_args.push(argument.into());
        self
    }

    /// The guest's memory, from 128 MiB to 256 GiB.
    pub fn memory_mib(self, memory_mib: u64) -> Self {
        Self { memory_mib: Some(memory_mib), ..self }
    }

    /// The guest's CPUs, from 1 to 32.
    pub fn vcpus(self, vcpus: u32) -> Self {
        Self { vcpus: Some(vcpus), ..self }
    }

    /// Hides the CPU's newer features from a microVM, so that older hosts can run it.
    pub fn cpu_baseline(self, baseline: CpuBaseline) -> Self {
        Self { cpu_baseline: Some(baseline), ..self }
    }

    /// The size of the guest's disk, up to 4 TiB. Only what is used takes space.
    pub fn disk_mib(self, disk_mib: u64) -> Self {
        Self { disk_mib: Some(disk_mib), ..self }
    }

    /// Refuses an image that expands past this.
    pub fn max_unpacked_mib(self, limit: u64) -> Self {
        Self { max_unpacked_mib: Some(limit), ..self }
    }

    /// Sets a variable, over the image's `ENV`. `$NAME` and `${NAME}` in it are expanded if known.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Replaces the image's `WORKDIR`.
    pub fn workdir(self, path: impl Into<String>) -> Self {
        Self { workdir: Some(path.into()), ..self }
    }

    /// Replaces the image's `USER`.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Adds a step, which runs in a sandbox before the start command.
    pub fn step(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// Replaces the image's `ENTRYPOINT` and `CMD`. With no arguments, nothing is started.
    pub fn start(self, argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { start: Some(argv.into_iter().map(Into::into).collect()), ..self }
    }

    /// Replaces the image's `CMD` alone.
    pub fn cmd(self, argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { cmd: Some(argv.into_iter().map(Into::into).collect()), ..self }
    }

    /// Takes the snapshot only once this passes.
    pub fn ready(self, ready: Ready) -> Self {
        Self { ready: Some(ready), ..self }
    }

    /// How long the ready check may take to pass, up to a day. The default is 60 s.
    pub fn ready_timeout(self, timeout: Duration) -> Self {
        Self { ready_timeout: Some(timeout), ..self }
    }

    /// Adds a step that runs once the start command is ready.
    pub fn after_ready(mut self, step: Step) -> Self {
        self.after_ready.push(step);
        self
    }

    /// What evals are written in. The default is Python, unless the image says otherwise in forkd's
    /// `/etc/forkd-recipe.env`.
    pub fn language(self, language: Language) -> Self {
        Self { language: Some(language), ..self }
    }

    /// Imports a module of that language before the snapshot is taken.
    pub fn preload(mut self, module: impl Into<String>) -> Self {
        self.preload.push(module.into());
        self
    }

    /// Whether stages that an earlier build has run are taken from it, as they are by default.
    pub fn use_cache(self, uses_cache: bool) -> Self {
        Self { uses_cache, ..self }
    }

    /// Whether it takes the tag from any other snapshot. By default only a recipe's build does, and
    /// only from another build's snapshot.
    pub fn replace(self, replace: bool) -> Self {
        Self { replaces: if replace { Replaces::Any } else { Replaces::Nothing }, ..self }
    }

    /// Is given each line of the build's log. What its commands print starts with `  | `.
    pub fn on_progress(self, progress: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(progress), ..self }
    }

    /// Whether it reads any path of the host's that its author chose.
    #[doc(hidden)]
    pub fn names_paths(&self) -> bool {
        let is_local =
            matches!(&self.root, Root::Image(Ok(source)) if !matches!(source, Source::Registry(_)));
        is_local
            || self.kernel.is_some()
            || self.steps.iter().chain(&self.after_ready).any(Step::copies)
    }

    /// Finds the mistakes that need no look at a file or a host. [`crate::Controller::build`] does
    /// so too.
    pub fn check(&self) -> Result<(), Error> {
        if self.tag.is_empty() {
            return Err(Error::invalid("the snapshot needs a name: give a tag"));
        }
        crate::snapshots::checked_name("tag", &self.tag)?;
        self.memory_mib.map_or(Ok(()), |mib| check_range("the memory in MiB", mib, MEMORY_MIB))?;
        self.vcpus.map_or(Ok(()), |count| check_range("the number of vCPUs", count, VCPUS))?;
        self.disk_mib.map_or(Ok(()), |mib| check_range("the disk in MiB", mib, DISK_MIB))?;
        check_range(
            "the number of steps",
            self.steps.len() + self.after_ready.len(),
            0..=MAX_STEPS,
        )?;
        check_range("the number of modules to preload", self.preload.len(), 0..=MAX_MODULES)?;
        check_env(&self.env)?;
        self.steps.iter().chain(&self.after_ready).try_for_each(Step::check)?;
        match self.ready.as_ref().map(|ready| &ready.check) {
            Some(ReadyCheck::Command(argv)) => Exec::new(argv).check()?,
            Some(ReadyCheck::Port(port)) => check_range("the port", *port, 1..=u16::MAX)?,
            _ => {}
        }
        let extra = self.kernel_args.join(" ");
        if extra.len() > MAX_EXTRA_KERNEL_ARGS_BYTES
            || !extra.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        {
            return Err(Error::invalid(
                "kernel arguments must be at most 1,024 printable ASCII characters",
            ));
        }
        match &self.root {
            Root::DefaultImage => Ok(()),
            _ if !self.packages.is_empty() => {
                Err(Error::invalid("packages can be added only to the default image"))
            }
            Root::Image(source) => source.clone().map(drop),
            Root::Snapshot(tag) if *tag == self.tag => {
                Err(Error::invalid(format!("{tag} cannot be its own base: give it another tag")))
            }
            Root::Snapshot(_) => Ok(()),
        }
    }
}

pub(crate) fn check_modules<'a>(names: impl IntoIterator<Item = &'a String>) -> Result<(), Error> {
    let is_module = |name: &str| {
        name.len() <= 256 && name.split('.').all(ruff_python_stdlib::identifiers::is_identifier)
    };
    names.into_iter().zip(1..).try_for_each(|(name, count)| {
        if !is_module(name) {
            let name: String = name.chars().take(80).collect();
            return Err(Error::invalid(format!("{name:?} is not the name of a Python module")));
        }
        check_range("the number of modules to preload", count, 0..=MAX_MODULES)
    })
}
