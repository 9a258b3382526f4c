//! `warmfork serve`.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use rustix::net::sockopt;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use warmfork::{Config, Controller};

use super::signals::Signals;
use crate::rest::{self, AuditLog, Options, Token};
use crate::text;

const DRAIN_TIME: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    /// The address to listen on. Any but loopback needs a token file
    #[arg(long, env = "WARMFORK_BIND", default_value = "127.0.0.1:8889", value_name = "ADDRESS")]
    bind: SocketAddr,
    /// A file that holds the bearer token, of at least 16 bytes
    #[arg(long, env = "WARMFORK_TOKEN_FILE", value_name = "PATH")]
    token_file: Option<PathBuf>,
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
    /// forkd's, which warmfork has no need of
    #[arg(long, hide = true)]
    prewarm_scratch_dir: Option<PathBuf>,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<u8> {
        let tls =
            self.tls_cert.as_deref().zip(self.tls_key.as_deref()).map(read_tls).transpose()?;
        let (listener, token) = listen(self.bind, self.token_file.as_deref())?;
        let audit_path = self.audit_log.unwrap_or_else(|| config.data_dir.join("audit.log"));

        (config.approved_snapshots, config.max_parents) =
            (self.approved_snapshot, self.max_parents);
        (config.expose_address, config.queue_time) =
            (self.expose_address, Duration::from_secs(self.queue_secs));
        (config.memory_budget_mib, config.min_free_memory_mib, config.min_free_disk_mib) =
            (self.memory_budget_mib, self.min_free_memory_mib, self.min_free_disk_mib);
        let signals = Signals::catch()?;
        let controller = Controller::start(config).await?;
        if let Err(reason) = controller.check_microvm() {
            let floor = controller.floor();
            tracing::warn!("the isolation floor is {floor}, and no microVM can run: {reason}");
        }
        let serve = async {
            let audit = AuditLog::open(&audit_path)?;
            for (tag, min, max) in &self.pool {
                let set = controller.set_pool(tag, *min, *max).await;
                set.with_context(|| format!("cannot keep a pool of {tag}"))?;
            }
            let options = Options {
                branch_cap: self.branch_concurrency.get(),
                serves_old_agent_utilities: self.old_agent_utilities,
                serves_forkd_agents: self.agent_listener,
                has_token: token.is_some(),
            };
            let routes = rest::guarded(rest::router(controller.clone(), options), token, audit);
            serve(listener, tls, routes, signals).await
        };
        let served = serve.await;
        controller.shut_down().await;
        served.map(|()| 0)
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

pub fn listen(bind: SocketAddr, token_file: Option<&Path>) -> Result<(TcpListener, Option<Token>)> {
    let token = token_file.map(Token::read).transpose()?;
    ensure!(
        token.is_some() || bind.ip().to_canonical().is_loopback(),
        "refusing to serve {bind} with no token: give --token-file, or bind to loopback"
    );
    let listener = TcpListener::bind(bind).with_context(|| format!("cannot listen on {bind}"))?;
    listener.set_nonblocking(true)?;
    // Connections inherit it. Without it, a client whose machine vanishes holds its call for ever.
    sockopt::set_socket_keepalive(&listener, true)?;
    sockopt::set_tcp_keepidle(&listener, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(&listener, Duration::from_secs(10))?;
    sockopt::set_tcp_keepcnt(&listener, 6)?;
    Ok((listener, token))
}

pub async fn serve(
    listener: TcpListener,
    tls: Option<RustlsConfig>,
    routes: axum::Router,
    mut signals: Signals,
) -> Result<()> {
    let scheme = if tls.is_some() { "https" } else { "http" };
    tracing::info!("listening on {scheme}://{}", listener.local_addr()?);
    let handle = axum_server::Handle::new();
    let server = axum_server::from_tcp(listener)?.handle(handle.clone());
    tokio::spawn(async move {
        signals.next().await;
        tracing::info!("finishing the requests in flight; signal again to stop at once");
        handle.graceful_shutdown(Some(DRAIN_TIME));
        signals.next().await;
        handle.shutdown();
    });
    let (routes, plain) = (routes.into_make_service(), NoDelayAcceptor::new());
    Ok(match tls {
        Some(tls) => server.acceptor(RustlsAcceptor::new(tls).acceptor(plain)).serve(routes).await,
        None => server.acceptor(plain).serve(routes).await,
    }?)
}

fn read_tls((chain_path, key_path): (&Path, &Path)) -> Result<RustlsConfig> {
    let (chain, key) =
        (text::read_file(chain_path, "the certificate")?, text::read_file(key_path, "the key")?);
    let chain =
        CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    let chain = chain.filter(|chain| !chain.is_empty());
    let chain =
        chain.with_context(|| format!("{} holds no PEM certificate", chain_path.display()))?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok();
    let key = key
        .with_context(|| format!("{} holds no unencrypted PEM private key", key_path.display()))?;
    let provider = rustls::crypto::CryptoProvider::get_default().context("no TLS provider")?;
    let config = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key);
    let config = config.with_context(|| {
        format!("cannot use {} with {}", key_path.display(), chain_path.display())
    })?;
    Ok(RustlsConfig::from_config(Arc::new(config)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_connection_is_probed() {
        let listener = listen(([127, 0, 0, 1], 0).into(), None).unwrap().0;
        listener.set_nonblocking(false).unwrap();
        let _client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let connection = listener.accept().unwrap().0;
        assert!(sockopt::socket_keepalive(&connection).unwrap());
        assert_eq!(sockopt::tcp_keepidle(&connection).unwrap().as_secs(), 60);
    }
}
