//! The servers that are measured.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::api::Client;
use crate::host::time_limit;

/// The name of the target that ratios are taken to.
pub const PEER: &str = "peer";
const TAG: &str = "bench";
const POLL: Duration = Duration::from_millis(50);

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

    pub(crate) fn installed() -> Vec<Self> {
        let path = env::var_os("PATH").unwrap_or_default();
        let on_path = env::split_paths(&path).any(|folder| folder.join("firecracker").is_file());
        if on_path || env::var_os("WARMFORK_FIRECRACKER").is_some_and(|named| !named.is_empty()) {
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

    /// Builds a snapshot in a new data folder on tmpfs, and serves it.
    pub fn warmfork(binary: &Path, engine: Engine) -> Result<Self> {
        let name = engine.name();
        let folder = tempfile::Builder::new().prefix("warmfork-bench-").tempdir_in("/dev/shm")?;
        let data_dir = folder.path().join("data");
        fs::create_dir(&data_dir)?;
        let warmfork = |subcommand| {
            let mut command = Command::new(binary);
            command.args([subcommand, "--engine", name]).arg("--data-dir").arg(&data_dir);
            command.stdin(Stdio::null()).stdout(io::stderr());
            command
        };
        eprintln!("bench: building a snapshot on {name}");
        run_to_end(warmfork("build").args(["--tag", TAG, "--memory", "512", "--vcpus", "2"]))?;

        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let process = warmfork("serve").args(["--bind", &address.to_string()]).spawn()?;
        let daemon = Some(Daemon { process, _folder: folder });
        let mut target =
            Self { name, address, tag: TAG.into(), needs_network_namespaces: false, daemon };
        target.wait_until_serving()?;
        Ok(target)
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

fn run_to_end(command: &mut Command) -> Result<()> {
    let status = command.stdout(io::stderr()).status();
    let status = status.with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed ({status})");
    Ok(())
}

struct Daemon {
    process: Child,
    _folder: TempDir,
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let deadline = Instant::now() + time_limit(30);
        if let Ok(None) = self.process.try_wait() {
            // SAFETY: kill takes integers only. The child is not reaped, so the id is still its own.
            unsafe { libc::kill(self.process.id() as libc::pid_t, libc::SIGTERM) };
        }
        while matches!(self.process.try_wait(), Ok(None)) && Instant::now() < deadline {
            sleep(POLL);
        }
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
