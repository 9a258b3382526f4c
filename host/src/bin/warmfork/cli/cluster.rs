//! The flags with which `warmfork serve` joins a fleet.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use axum_server::tls_rustls::RustlsConfig;
use warmfork::Config;
use warmfork::fleet::{Fleet, Settings};

use crate::door::listener::Listener;
use crate::door::tls::ClusterIdentity;

#[derive(clap::Args)]
#[command(next_help_heading = "Options for a fleet")]
pub struct Cluster {
    /// Join a fleet: etcd://HOST:PORT[,HOST:PORT...][/NAME]
    #[arg(long, env = "WARMFORK_CLUSTER", value_name = "URL", requires = "object_store")]
    cluster: Option<String>,
    /// Where its snapshots are kept: s3://BUCKET[/PREFIX], gs://BUCKET[/PREFIX] or file:///FOLDER
    #[arg(long, env = "WARMFORK_OBJECT_STORE", value_name = "URL", requires = "cluster")]
    object_store: Option<String>,
    /// This worker's name [default: the host's, and a part of the data folder's id]
    #[arg(long, env = "WARMFORK_WORKER_NAME", value_name = "NAME", requires = "cluster")]
    worker_name: Option<String>,
    /// Where the other workers call [default: the address that leads to etcd, and port 8890, or any
    /// on loopback]
    #[arg(long, env = "WARMFORK_PEER_BIND", value_name = "IP:PORT", requires = "cluster")]
    peer_bind: Option<SocketAddr>,
    /// The PEM authority behind the certificates of etcd and of the workers. Needed off loopback
    #[arg(long, env = "WARMFORK_CLUSTER_CA", value_name = "PATH", requires_all = ["cluster", "cluster_cert"])]
    cluster_ca: Option<PathBuf>,
    /// This worker's PEM certificate, which must bear the DNS name `warmfork-worker`
    #[arg(long, env = "WARMFORK_CLUSTER_CERT", value_name = "PATH", requires = "cluster_key")]
    cluster_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, env = "WARMFORK_CLUSTER_KEY", value_name = "PATH", requires = "cluster_ca")]
    cluster_key: Option<PathBuf>,
    /// How long this worker may be silent before its sandboxes are reported as lost
    #[arg(long, env = "WARMFORK_LEASE_SECS", default_value_t = 15, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(2..=3600))]
    lease_secs: u64,
    /// Above this, unused snapshots that are durable leave the data folder [default: half of its
    /// filesystem]
    #[arg(long, env = "WARMFORK_CACHE_MIB", value_name = "MIB", requires = "cluster")]
    cache_mib: Option<u64>,
}

/// A fleet that has been joined, and the way in for its other workers.
pub struct Joined {
    pub fleet: Fleet,
    pub listener: Listener,
    pub tls: Option<RustlsConfig>,
}

impl Cluster {
    pub async fn join(self, config: &mut Config) -> Result<Option<Joined>> {
        let Some((cluster, object_store)) = self.cluster.zip(self.object_store) else {
            return Ok(None);
        };
        let files = self.cluster_ca.zip(self.cluster_cert.zip(self.cluster_key));
        let identity = files.map(|(ca, (chain, key))| ClusterIdentity::read(&ca, &chain, &key));
        let (client, tls) = identity.transpose()?.map(|it| (it.client, it.server)).unzip();
        let settings = Settings {
            cluster,
            object_store,
            name: self.worker_name,
            bind: self.peer_bind,
            tls: client,
            lease: Duration::from_secs(self.lease_secs),
            cache_mib: self.cache_mib,
        };
        let (fleet, listener) = Fleet::join(settings, config).await?;
        Ok(Some(Joined { fleet, listener: Listener::for_peers(listener)?, tls }))
    }
}
