//! `warmfork front`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use warmfork::Config;

use super::serve::CLIENT_TIMEOUT_SECS;
use super::signals::Signals;
use crate::door::listener::Address;
use crate::door::{Callers, Door, tls};
use crate::front::{Front, Region};

#[derive(clap::Args)]
pub struct Arguments {
    /// A fleet, by any address of its API; may be repeated, also with the same name
    #[arg(
        long,
        required = true,
        env = "WARMFORK_REGIONS",
        value_name = "NAME=URL",
        value_delimiter = ','
    )]
    region: Vec<Region>,
    /// IP:PORT or unix:PATH to listen on. Off loopback, every region must ask for tokens
    #[arg(long, env = "WARMFORK_BIND", default_value = "127.0.0.1:8889", value_name = "ADDRESS")]
    bind: Address,
    /// A name by which it may be called, beside localhost and addresses; may be repeated
    #[arg(long, env = "WARMFORK_ALLOWED_HOSTS", value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// A PEM certificate chain, to serve HTTPS in place of HTTP
    #[arg(long, env = "WARMFORK_TLS_CERT", value_name = "PATH", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, env = "WARMFORK_TLS_KEY", value_name = "PATH", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl Arguments {
    pub async fn run(self, config: Config) -> Result<u8> {
        let tls = self.tls_cert.zip(self.tls_key).map(tls::follow).transpose()?;
        let is_public = matches!(self.bind, Address::Tcp(_)) && !self.bind.is_loopback();
        let front = Front::new(self.region, is_public, Duration::from_secs(3) * config.time_scale)?;
        front.check_regions().await?;
        let (listener, hosts) = (self.bind.listen(true)?, self.bind.hosts(self.allow_host));
        let patience = Duration::from_secs(CLIENT_TIMEOUT_SECS.into()) * config.time_scale;
        let door = Door { hosts, callers: Callers::Anyone, audit: None, patience };
        listener
            .serve(tls, (door, front.routes()), Signals::catch()?.follow(|| ()))
            .await
            .map(|()| 0)
    }
}
