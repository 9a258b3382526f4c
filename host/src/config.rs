//! A controller's settings.

use std::env;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use warmfork_rootfs::Cache;
use warmfork_vmm::jail::Shelter;

use crate::Error;
use crate::admission::Admission;
use crate::reapers::Clock;

/// The settings of a [`crate::Controller`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    /// Holds snapshots, and the files of running sandboxes. Processes may share one.
    pub data_dir: PathBuf,
    /// Holds the default image and kernel.
    pub cache_dir: PathBuf,
    /// The engine for new snapshots. `None` picks Firecracker if it is installed and has a seccomp
    /// policy, and else the built-in engine.
    pub engine: Option<Engine>,
    /// The weakest isolation allowed. `None` means [`Isolation::MicroVm`] where the CPU can
    /// virtualise or the data folder has served microVMs, and else [`Isolation::Process`].
    pub min_isolation: Option<Isolation>,
    /// The Firecracker executable. `None` looks in the data folder's `bin`, then on `PATH`.
    pub firecracker: Option<PathBuf>,
    /// Multiplies warmfork's own time limits, for hosts that are emulated or very slow.
    pub time_scale: u32,
    /// The runtime of the `container` rung. `None` looks for crun, then runc, on `PATH`.
    pub oci_runtime: Option<PathBuf>,
    /// Lowers the number of warm parents that are kept, down to 2.
    pub max_parents: Option<usize>,
    /// The tags or digests of the only snapshots that may be forked. With none, all may be.
    pub approved_snapshots: Vec<String>,
    /// Where [`crate::Sandbox::expose`] listens. The default is loopback.
    pub expose_address: IpAddr,
    /// The most that the running sandboxes' sizes, or their limits if lower, may add up to.
    pub memory_budget_mib: Option<u64>,
    /// The memory that a fork must leave available. `None` means 5% of the host's.
    pub min_free_memory_mib: Option<u64>,
    /// With less free in the data folder, new work is refused. `None` means 2%, up to 2 GiB.
    pub min_free_disk_mib: Option<u64>,
    /// How long a fork or a resume waits for memory. The default is 10 s.
    pub queue_time: Duration,
    /// How long its sandboxes run on after its process has ended, for another controller to adopt.
    /// With `None`, the default, it neither adopts any nor leaves a record of its own.
    #[doc(hidden)]
    pub keep_time: Option<Duration>,
    /// A delegated cgroup, as a path, for all that must outlive this process and its own cgroup.
    #[doc(hidden)]
    pub cgroup: Option<PathBuf>,
    pub(crate) clock: Clock,
    pub(crate) fleet: Option<crate::fleet::Fleet>,
    pub(crate) tenant: Option<String>,
    /// That of the controller whose tenant this is.
    pub(crate) admission: Option<Arc<Admission>>,
}

impl Config {
    /// The defaults, with `data_dir` as the data folder. Reads `WARMFORK_CACHE_DIR`,
    /// `WARMFORK_FIRECRACKER`, `WARMFORK_OCI_RUNTIME` and `WARMFORK_TIME_SCALE`.
    pub fn new(data_dir: impl Into<PathBuf>) -> Result<Self, Error> {
        let data_dir = std::path::absolute(data_dir.into()).map_err(|error| {
            Error::invalid(format!("the data folder has no usable path: {error}"))
        })?;
        Ok(Self {
            // A service may have no home.
            cache_dir: Cache::default_dir().unwrap_or_else(|_| data_dir.join("cache")),
            data_dir,
            engine: None,
            min_isolation: None,
            firecracker: variable("WARMFORK_FIRECRACKER"),
            time_scale: time_scale()?,
            oci_runtime: variable("WARMFORK_OCI_RUNTIME"),
            max_parents: None,
            approved_snapshots: Vec::new(),
            expose_address: Ipv4Addr::LOCALHOST.into(),
            memory_budget_mib: None,
            min_free_memory_mib: None,
            min_free_disk_mib: None,
            queue_time: Duration::from_secs(10),
            keep_time: None,
            cgroup: None,
            clock: Clock::default(),
            fleet: None,
            tenant: None,
            admission: None,
        })
    }

    /// Like [`Config::new`], in `$WARMFORK_DATA_DIR`, else `$XDG_DATA_HOME/warmfork`, else
    /// `~/.local/share/warmfork`.
    pub fn from_env() -> Result<Self, Error> {
        let shared =
            variable("XDG_DATA_HOME").or_else(|| Some(env::home_dir()?.join(".local/share")));
        let data_dir =
            variable("WARMFORK_DATA_DIR").or(shared.map(|shared| shared.join("warmfork")));
        Self::new(
            data_dir
                .ok_or_else(|| Error::invalid("there is no home folder: set WARMFORK_DATA_DIR"))?,
        )
    }

    /// One of our own time limits, in seconds on real hardware.
    pub(crate) fn limit(&self, seconds: u64) -> Duration {
        Duration::from_secs(seconds) * self.time_scale.max(1)
    }

    pub(crate) fn shelter(&self) -> Result<Option<Shelter>, Error> {
        let open = |path: &PathBuf| {
            Shelter::open(path).map_err(|error| {
                Error::invalid(format!("cannot use {} as a cgroup: {error}", path.display()))
            })
        };
        self.cgroup.as_ref().map(open).transpose()
    }

    pub(crate) fn callback_limit(&self) -> Duration {
        self.limit(60)
    }

    pub(crate) fn installed_firecracker(&self) -> PathBuf {
        self.programs().join("firecracker")
    }

    /// Tenants share that of the folder above theirs.
    pub(crate) fn programs(&self) -> PathBuf {
        let depth = if self.tenant.is_some() { 2 } else { 0 };
        self.data_dir.ancestors().nth(depth).unwrap_or(&self.data_dir).join("bin")
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(Into::into)
}

fn time_scale() -> Result<u32, Error> {
    let Some(text) = variable("WARMFORK_TIME_SCALE") else { return Ok(1) };
    let scale = text.to_str().and_then(|text| text.trim().parse().ok());
    scale.filter(|scale| (1..=1000).contains(scale)).ok_or_else(|| {
        Error::invalid(format!(
            "WARMFORK_TIME_SCALE must be a whole number from 1 to 1000, not {text:?}"
        ))
    })
}

/// The monitor under a microVM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// Upstream Firecracker.
    Firecracker,
    /// warmfork's own monitor, which needs no installing.
    Builtin,
}

/// A class of isolation, weakest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Isolation {
    /// A confined process.
    Process,
    /// A container.
    Container,
    /// A KVM guest.
    MicroVm,
}

/// A level of the x86-64 psABI. A guest that is built to one runs on any server of its vendor's
/// that has that level.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CpuBaseline {
    /// SSE4.2.
    V2 = 2,
    /// AVX2, as since Haswell and Zen.
    V3 = 3,
    /// AVX-512, as since Skylake and Zen 4.
    V4 = 4,
}

/// Gives an enum `Display` and `FromStr`, from one list of names.
macro_rules! named {
    ($type:ident, $what:literal, $($variant:ident = $name:literal),+) => {
        impl $type {
            /// Its name in flags and in REST.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                match text {
                    $($name => Ok(Self::$variant),)+
                    _ => Err(Error::invalid(format!(
                        "{text:?} is not {}: use one of {}", $what, [$($name),+].join(", ")
                    ))),
                }
            }
        }
    };
}

pub(crate) use named;

named!(CpuBaseline, "a CPU baseline", V2 = "x86-64-v2", V3 = "x86-64-v3", V4 = "x86-64-v4");
named!(Engine, "an engine", Firecracker = "firecracker", Builtin = "builtin");
named!(
    Isolation,
    "an isolation class",
    MicroVm = "microvm",
    Container = "container",
    Process = "process"
);
