//! `warmfork mcp`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rmcp::ServiceExt;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use warmfork::Config;

use super::client::Daemon;
use super::serve::CLIENT_TIMEOUT_SECS;
use super::signals::{Signals, with_controller};
use crate::door::listener::Address;
use crate::door::{AccessFiles, AuditLog, Callers, Door};
use crate::mcp::Server;
use crate::rest::roles::Caller;
use crate::rest::{self, Options};

#[derive(clap::Args)]
pub struct Arguments {
    /// Serve streamable HTTP at /mcp on this address, in place of standard input and output
    #[arg(long, value_name = "ADDRESS")]
    bind: Option<Address>,
    /// A file that holds the bearer token for --bind. Any address but loopback needs one
    #[arg(long, value_name = "PATH", requires = "bind")]
    token_file: Option<PathBuf>,
    #[command(flatten)]
    daemon: Daemon,
}

impl Arguments {
    /// With no daemon named, its sandboxes are its own, and end with it.
    pub async fn run(self, config: Config) -> Result<u8> {
        let audit_path = config.data_dir.join("audit.log");
        let patience = Duration::from_secs(CLIENT_TIMEOUT_SECS.into()) * config.time_scale;
        let access = AccessFiles { token: self.token_file, ..AccessFiles::default() }.follow()?;
        let listen = |bind: Address| {
            bind.listen(!access.borrow().is_open).map(|listener| (listener, bind.hosts(Vec::new())))
        };
        let http = self.bind.map(listen).transpose()?;
        let serve = async |server: Server| {
            let Some((listener, hosts)) = http else {
                server.serve(rmcp::transport::stdio()).await?.waiting().await?;
                return Ok(0);
            };
            // The door checks `Host`.
            let settings = StreamableHttpServerConfig::default()
                .with_legacy_session_mode(false)
                .disable_allowed_hosts();
            let sessions = Arc::new(NeverSessionManager::default());
            let service =
                StreamableHttpService::new(move || Ok(server.clone()), sessions, settings);
            let routes = axum::Router::new().route_service("/mcp", service);
            let audit = Some(AuditLog::open(&audit_path)?);
            let door = Door { hosts, callers: Callers::Tokens(access), audit, patience };
            listener.serve(None, (door, routes), Signals::catch()?.follow(|| ())).await.map(|()| 0)
        };
        if self.daemon.is_named() {
            return serve(Server::Remote(self.daemon.into())).await;
        }
        with_controller(config, async |controller| {
            let routes = rest::router(controller.clone(), Options::default());
            serve(Server::Embedded(routes.layer(axum::Extension(Caller::admin(None))))).await
        })
        .await
    }
}
