//! The servers that are measured.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::api::Client;
use crate::host::{check_goes_on, time_limit};

/// The name of the target that ratios are taken to.
pub const PEER: &str = "peer";
const TAG: &str = "bench";
const POLL: Duration = Duration::from_millis(50);
/// The other settings are the operator's, and could have a daemon of ours join their fleet.
const KEPT_SETTINGS: [&str; 5] =
    ["CACHE_DIR", "DEBIAN_MIRROR", "FIRECRACKER", "OCI_RUNTIME", "TIME_SCALE"];

static FIRECRACKER: OnceLock<PathBuf> = OnceLock::new();

/// For one that no variable names, and that is not on `PATH`.
pub fn use_firecracker(binary: PathBuf) {
    let _ = FIRECRACKER.set(binary);
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum Engine {
    Builtin,
    Firecracker,
}

impl Engine {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Builtin => "builtin",
            Self::Firecracker => "firecracker",
        }
    }

    fn large_name(self) -> &'static str {
        match self {
            Self::Builtin => "builtin, large",
            Self::Firecracker => "firecracker, large",
        }
    }

    pub(crate) fn installed() -> Vec<Self> {
        let path = env::var_os("PATH").unwrap_or_default();
        let on_path = env::split_paths(&path).any(|folder| folder.join("firecracker").is_file());
        let is_named = env::var_os("WARMFORK_FIRECRACKER").is_some_and(|named| !named.is_empty());
        if on_path || is_named || FIRECRACKER.get().is_some() {
            return vec![Self::Builtin, Self::Firecracker];
        }
        eprintln!("bench: Firecracker is not installed, so only the built-in engine is measured");
        vec![Self::Builtin]
    }
}

pub struct Target {
    pub name: &'static str,
    pub address: SocketAddr,
    pub tag: String,
    /// forkd reaches a child over its network, so it runs several only with one namespace each.
    pub needs_network_namespaces: bool,
    daemon: Option<Daemon>,
}

impl Target {
    pub fn peer(url: &str, tag: &str, start: Option<&str>) -> Result<Self> {
        let authority = url.strip_prefix("http://").map(|rest| rest.trim_end_matches('/'));
        let address = authority.and_then(|it| it.to_socket_addrs().ok()?.next());
        let address = address.with_context(|| format!("{url} is not a known http://HOST:PORT"))?;
        if let Some(command) = start {
            eprintln!("bench: starting the peer");
            run_to_end(Command::new("sh").args(["-c", command]))?;
        }
        let peer = Self {
            name: PEER,
            address,
            tag: tag.into(),
            needs_network_namespaces: true,
            daemon: None,
        };
        Client::connect(&peer)?;
        Ok(peer)
    }

    /// Builds a snapshot in a new data folder under `parent`, and serves it.
    pub fn warmfork(binary: &Path, engine: Engine, parent: &Path) -> Result<Self> {
        let name = engine.name();
        let folder = tempfile::Builder::new().prefix("warmfork-bench-").tempdir_in(parent)?;
        let warmfork = |subcommand| command(binary, subcommand, engine, folder.path());
        eprintln!("bench: building a snapshot on {name}");
        run_to_end(warmfork("build").args(["--tag", TAG, "--memory", "512", "--vcpus", "2"]))?;

        Self::start(name, TAG, warmfork("serve"), folder)
    }

    /// Serves an empty data folder under `parent`, with no floor above the lowest.
    pub fn serve(name: &'static str, binary: &Path, parent: &Path) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("warmfork-bench-").tempdir_in(parent)?;
        let mut serve = command(binary, "serve", Engine::Builtin, folder.path());
        serve.args(["--min-isolation", "process"]);
        Self::start(name, "", serve, folder)
    }

    fn start(name: &'static str, tag: &str, mut serve: Command, folder: TempDir) -> Result<Self> {
        check_goes_on()?;
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        // A large create must not outlast the connections that wait for it.
        serve.arg(format!("--client-timeout-secs={}", time_limit(600).as_secs()));
        let process = serve.args(["--bind", &address.to_string()]).spawn()?;
        let daemon = Some(Daemon { process, folder });
        let mut target =
            Self { name, address, tag: tag.into(), needs_network_namespaces: false, daemon };
        target.wait_until_serving()?;
        Ok(target)
    }

    /// A second snapshot on the same daemon, with more memory and a longer disk.
    pub fn enlarged(&self, binary: &Path, engine: Engine, memory_mib: u32) -> Result<Self> {
        let folder = self.daemon.as_ref().context("it is not warmfork")?.folder.path();
        let image = folder.join("large.ext4");
        let original = Client::connect(self)?.files(&self.tag, &["image"])?.concat();
        let mut copy = Command::new("cp");
        run_to_end(copy.args(["--sparse=always", "--no-preserve=mode", &original]).arg(&image))?;
        let file = fs::File::options().write(true).open(&image)?;
        file.set_len(16 * file.metadata()?.len())?;

        let (name, tag) = (engine.large_name(), format!("{TAG}-large"));
        eprintln!("bench: building a snapshot on {name}");
        let mut build = command(binary, "build", engine, folder);
        run_to_end(
            build
                .args(["--tag", &tag, "--memory", &memory_mib.to_string(), "--rootfs"])
                .arg(&image),
        )?;
        Ok(Self { name, address: self.address, tag, needs_network_namespaces: false, daemon: None })
    }

    pub fn pid(&self) -> Option<u32> {
        self.daemon.as_ref().map(|daemon| daemon.process.id())
    }

    fn wait_until_serving(&mut self) -> Result<()> {
        let deadline = Instant::now() + time_limit(30);
        while let Some(error) = Client::connect(self).err() {
            if let Some(status) = self.daemon.as_mut().and_then(|it| it.process.try_wait().ok()?) {
                bail!("`warmfork serve` ended ({status})");
            }
            ensure!(Instant::now() < deadline, "`warmfork serve` does not answer: {error:#}");
            sleep(POLL);
        }
        Ok(())
    }
}

fn command(binary: &Path, subcommand: &str, engine: Engine, folder: &Path) -> Command {
    let mut command = Command::new(binary);
    command
        .args([subcommand, "--engine", engine.name()])
        .arg("--data-dir")
        .arg(folder.join("data"));
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let setting = name.strip_prefix("WARMFORK_").or(name.strip_prefix("FORKD_"));
        if setting.is_some_and(|setting| !KEPT_SETTINGS.contains(&setting)) {
            command.env_remove(name);
        }
    }
    command.envs(FIRECRACKER.get().map(|binary| ("WARMFORK_FIRECRACKER", binary)));
    if env::var_os("RUST_LOG").is_none() {
        // Or each sandbox would add a line to the progress.
        command.env("RUST_LOG", "warn");
    }
    command.stdin(Stdio::null()).stdout(io::stderr());
    command
}

fn run_to_end(command: &mut Command) -> Result<()> {
    check_goes_on()?;
    let status = command.stdout(io::stderr()).status();
    let status = status.with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed ({status})");
    Ok(())
}

struct Daemon {
    process: Child,
    folder: TempDir,
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let deadline = Instant::now() + time_limit(30);
        if let Ok(None) = self.process.try_wait() {
            // SAFETY: kill takes integers only. The child is not reaped, so the id is still its own.
            unsafe { libc::kill(self.process.id() as libc::pid_t, libc::SIGINT) };
        }
        while matches!(self.process.try_wait(), Ok(None)) && Instant::now() < deadline {
            sleep(POLL);
        }
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
