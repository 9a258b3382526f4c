//! `warmfork serve`.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use warmfork::{Config, Controller};

use super::cluster::{Cluster, Joined};
use super::signals::Signals;
use crate::door::listener::Address;
use crate::door::tenants::Tenants;
use crate::door::{AccessFiles, AuditLog, Callers, Door, Hosts, tls};
use crate::rest::Options;

pub const CLIENT_TIMEOUT_SECS: u32 = 60;
/// Longer than another worker keeps an idle connection.
const PEER_PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Arguments {
    /// IP:PORT or unix:PATH to listen on. Any IP but loopback needs tokens
    #[arg(long, env = "WARMFORK_BIND", default_value = "127.0.0.1:8889", value_name = "ADDRESS")]
    bind: Address,
    /// A name by which it may be called, beside localhost and addresses; may be repeated [default:
    /// none on loopback, and else any]
    #[arg(long, env = "WARMFORK_ALLOWED_HOSTS", value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// How long a client may take over a request's head, or fall behind with its body
    #[arg(long, env = "WARMFORK_CLIENT_TIMEOUT_SECS", default_value_t = CLIENT_TIMEOUT_SECS, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    client_timeout_secs: u32,
    /// A file that holds an admin's bearer token, of at least 16 bytes
    #[arg(long, env = "WARMFORK_TOKEN_FILE", value_name = "PATH")]
    token_file: Option<PathBuf>,
    /// A TOML file of named tokens with their roles, and of tenants with their quotas
    #[arg(long, env = "WARMFORK_ACCESS_FILE", value_name = "PATH")]
    access_file: Option<PathBuf>,
    /// A PEM certificate chain, to serve HTTPS in place of HTTP
    #[arg(long, env = "WARMFORK_TLS_CERT", value_name = "PATH", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, env = "WARMFORK_TLS_KEY", value_name = "PATH", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Gets one JSON line for each request [default: audit.log in the data folder]
    #[arg(long, env = "WARMFORK_AUDIT_LOG", value_name = "PATH")]
    audit_log: Option<PathBuf>,
    /// The most branches, pauses and suspensions at a time
    #[arg(long, env = "WARMFORK_BRANCH_CONCURRENCY", default_value = "4", value_name = "N")]
    branch_concurrency: NonZeroUsize,
    /// A tag or digest that may be forked; may be repeated [default: every snapshot]
    #[arg(long, env = "WARMFORK_APPROVED_SNAPSHOTS", value_name = "TAG", value_delimiter = ',')]
    approved_snapshot: Vec<String>,
    /// The most warm parents to keep, at least 2 [default: by the host's cores and memory]
    #[arg(long, env = "WARMFORK_MAX_PARENTS", value_name = "N")]
    max_parents: Option<usize>,
    /// Serve agent-utilities 1.x, which does not send its name: list snapshots in an object for any
    /// urllib client that sends a content type with a GET
    #[arg(long, env = "WARMFORK_OLD_AGENT_UTILITIES")]
    old_agent_utilities: bool,
    /// Serve forkd's agent protocol for each sandbox on loopback, where any local user can run code
    #[arg(long, env = "WARMFORK_AGENT_LISTENER")]
    agent_listener: bool,
    /// Where sandboxes' exposed ports listen
    #[arg(long, env = "WARMFORK_EXPOSE_ADDRESS", default_value = "127.0.0.1", value_name = "IP")]
    expose_address: IpAddr,
    /// Keep sandboxes of a snapshot ready; may be repeated
    #[arg(long, env = "WARMFORK_POOLS", value_name = "TAG=MIN[:MAX]", value_delimiter = ',', value_parser = pool)]
    pool: Vec<(String, usize, usize)>,
    /// The most that the running sandboxes' sizes may add up to
    #[arg(long, env = "WARMFORK_MEMORY_BUDGET_MIB", value_name = "MIB")]
    memory_budget_mib: Option<u64>,
    /// The memory that a create must leave available [default: 5% of the host's]
    #[arg(long, env = "WARMFORK_MIN_FREE_MEMORY_MIB", value_name = "MIB")]
    min_free_memory_mib: Option<u64>,
    /// How long a create or a resume waits for memory
    #[arg(long, env = "WARMFORK_QUEUE_SECS", default_value = "10", value_name = "SECONDS")]
    queue_secs: u64,
    /// Refuse new work with less free in the data folder [default: 2%, at most 2048]
    #[arg(long, env = "WARMFORK_MIN_FREE_DISK_MIB", value_name = "MIB")]
    min_free_disk_mib: Option<u64>,
    /// How long sandboxes wait for the next daemon after SIGTERM or a crash. SIGINT ends them
    #[arg(long, env = "WARMFORK_KEEP_SECS", default_value = "3600", value_name = "SECONDS")]
    keep_secs: u64,
    /// A delegated cgroup for sandboxes and their helpers, where a restart empties the daemon's own
    #[arg(long, env = "WARMFORK_CGROUP", value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// forkd's, which warmfork has no need of
    #[arg(long, hide = true)]
    prewarm_scratch_dir: Option<PathBuf>,
    #[command(flatten)]
    fleet: Cluster,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<u8> {
        let tls = self.tls_cert.zip(self.tls_key).map(tls::follow).transpose()?;
        let is_socket = matches!(self.bind, Address::Unix(_));
        ensure!(tls.is_none() || !is_socket, "a Unix socket takes no TLS: leave --tls-cert out");
        let access =
            AccessFiles { token: self.token_file, named_tokens: self.access_file }.follow()?;
        let listener = self.bind.listen(!access.borrow().is_open)?;
        let patience = Duration::from_secs(self.client_timeout_secs.into()) * config.time_scale;
        let data_dir = config.data_dir.clone();
        let audit_path = self.audit_log.unwrap_or_else(|| data_dir.join("audit.log"));

        (config.approved_snapshots, config.max_parents) =
            (self.approved_snapshot, self.max_parents);
        (config.expose_address, config.queue_time) =
            (self.expose_address, Duration::from_secs(self.queue_secs));
        (config.memory_budget_mib, config.min_free_memory_mib, config.min_free_disk_mib) =
            (self.memory_budget_mib, self.min_free_memory_mib, self.min_free_disk_mib);
        config.keep_time = Some(Duration::from_secs(self.keep_secs));
        config.cgroup = self.cgroup;
        let joined = self.fleet.join(&mut config).await?;
        let fleet = joined.as_ref().map(|joined| joined.fleet.clone());
        let controller = Controller::start(config).await?;
        // Only now: a Ctrl-C that gives up on an upgrade must not end the sandboxes.
        let signals = Signals::catch()?;
        if let Err(reason) = controller.check_microvm() {
            let floor = controller.floor();
            tracing::warn!("the isolation floor is {floor}, and no microVM can run: {reason}");
        }
        let options = Options {
            branch_cap: self.branch_concurrency.get(),
            serves_old_agent_utilities: self.old_agent_utilities,
            serves_forkd_agents: self.agent_listener,
        };
        let tenants = Tenants::new(controller.clone(), options, access.clone());
        let leaving = tenants.clone();
        let stopping = signals.follow(move || leaving.expect_successor());
        let serve = async {
            let audit = AuditLog::open(&audit_path)?;
            for (tag, min, max) in &self.pool {
                let set = controller.set_pool(tag, *min, *max).await;
                set.with_context(|| format!("cannot keep a pool of {tag}"))?;
            }
            let (hosts, callers) = (self.bind.hosts(self.allow_host), Callers::Tokens(access));
            let door = Door { hosts, callers, audit: Some(audit), patience };
            let routes = tenants.start(&data_dir).await;
            tell_systemd();
            let serve_peers = async {
                let Some(Joined { fleet, listener, tls }) = joined else { return Ok(()) };
                // The worker that a request came to has audited it, and keeps its caller's pace.
                let callers = Callers::Peers(fleet);
                let door = Door {
                    hosts: Hosts::Any,
                    callers,
                    audit: None,
                    patience: patience.max(PEER_PATIENCE),
                };
                listener.serve(tls, (door, routes.clone()), stopping.clone()).await
            };
            tokio::try_join!(
                serve_peers,
                listener.serve(tls, (door, routes.clone()), stopping.clone())
            )
            .map(drop)
        };
        let served = serve.await;
        if stopping.borrow().is_interrupted {
            tenants.stop(Controller::shut_down).await;
            if let Some(fleet) = fleet {
                fleet.leave().await;
            }
            return served.map(|()| 0);
        }
        // Also after a failure, so that a mistake in an upgrade loses nothing.
        tenants.stop(Controller::hand_over).await;
        served.as_ref().err().inspect(|error| crate::text::note(format_args!("{error:#}")));
        std::process::exit(served.is_err().into())
    }
}

/// Ends the start of a unit whose `Type` is `notify`.
fn tell_systemd() {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return };
    if let Err(error) = UnixDatagram::unbound().and_then(|ours| ours.send_to(b"READY=1", socket)) {
        tracing::warn!("systemd was not told that the daemon is ready: {error}");
    }
}

fn pool(text: &str) -> Result<(String, usize, usize), &'static str> {
    let read = || {
        let (tag, sizes) = text.split_once('=')?;
        let (min, max) = sizes.split_once(':').unwrap_or((sizes, sizes));
        Some((tag.into(), min.parse().ok()?, max.parse().ok()?))
    };
    read().ok_or("write TAG=SIZE or TAG=MIN:MAX")
}
