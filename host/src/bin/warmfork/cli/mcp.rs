//! `warmfork mcp`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use rmcp::ServiceExt;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use warmfork::Config;

use super::client::Daemon;
use super::serve;
use super::signals::{Signals, with_controller};
use crate::mcp::Server;
use crate::rest::{self, AuditLog, Options};

#[derive(clap::Args)]
pub struct Arguments {
    /// Serve streamable HTTP at /mcp on this address, in place of standard input and output
    #[arg(long, value_name = "ADDRESS")]
    bind: Option<SocketAddr>,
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
        let http =
            self.bind.map(|bind| serve::listen(bind, self.token_file.as_deref())).transpose()?;
        let serve = async |server: Server| {
            let Some((listener, token)) = http else {
                server.serve(rmcp::transport::stdio()).await?.waiting().await?;
                return Ok(0);
            };
            let mut settings =
                StreamableHttpServerConfig::default().with_legacy_session_mode(false);
            if token.is_some() {
                // The check of `Host` is against web pages, which have no token.
                settings = settings.disable_allowed_hosts();
            }
            let sessions = Arc::new(NeverSessionManager::default());
            let service =
                StreamableHttpService::new(move || Ok(server.clone()), sessions, settings);
            let routes = axum::Router::new().route_service("/mcp", service);
            let routes = rest::guarded(routes, token, AuditLog::open(&audit_path)?);
            serve::serve(listener, None, routes, Signals::catch()?).await.map(|()| 0)
        };
        if self.daemon.is_named() {
            return serve(Server::Remote(self.daemon.into())).await;
        }
        with_controller(config, async |controller| {
            serve(Server::Embedded(rest::router(controller.clone(), Options::default()))).await
        })
        .await
    }
}
