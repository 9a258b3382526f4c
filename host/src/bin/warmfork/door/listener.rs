//! Where the daemon listens, and how it stops.

use std::fmt;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use axum_server::{Handle, Server};
use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use tokio::sync::watch;

use super::crowding::Capped;
use super::{Callers, Door, Hosts};
use crate::cli::signals::Stopping;

const DRAIN_TIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = match socket_path(text) {
            Some(path) => Some(Self::Unix(path.into())),
            None => text.parse().ok().map(Self::Tcp),
        };
        address.ok_or("write IP:PORT, or unix:PATH")
    }
}

/// The path in `unix:PATH` or `unix://PATH`.
pub fn socket_path(address: &str) -> Option<&Path> {
    let path = address.strip_prefix("unix://").or(address.strip_prefix("unix:"))?;
    (!path.is_empty()).then_some(path.as_ref())
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(formatter),
            Self::Unix(path) => write!(formatter, "unix:{}", path.display()),
        }
    }
}

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

/// Removed when dropped, unless a successor's has taken its place.
pub struct SocketFile(PathBuf, fs::File);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let inode = |file: std::io::Result<fs::Metadata>| file.ok().map(|it| it.ino());
        if inode(fs::symlink_metadata(&self.0)) == inode(self.1.metadata()) {
            let _ = fs::remove_file(&self.0);
        }
    }
}

impl Address {
    /// Callers from elsewhere may know it by any name, and a page has no token. No page reaches a
    /// Unix socket.
    pub fn hosts(&self, allowed: Vec<String>) -> Hosts {
        if allowed.is_empty() && !self.is_loopback() { Hosts::Any } else { Hosts::Only(allowed) }
    }

    pub fn is_loopback(&self) -> bool {
        matches!(self, Self::Tcp(address) if address.ip().to_canonical().is_loopback())
    }

    pub fn listen(&self, has_tokens: bool) -> Result<Listener> {
        let listener = match self {
            Self::Unix(path) => listen_on_socket(path),
            Self::Tcp(address) => {
                ensure!(
                    has_tokens || self.is_loopback(),
                    "refusing to serve {self} with no token: give --token-file, or bind to loopback"
                );
                listen_on_tcp(*address).map(Listener::Tcp)
            }
        };
        listener.with_context(|| format!("cannot listen on {self}"))
    }
}

fn listen_on_tcp(address: SocketAddr) -> Result<TcpListener> {
    probing(TcpListener::bind(address)?)
}

fn probing(listener: TcpListener) -> Result<TcpListener> {
    // Connections inherit it. Without it, a client whose machine vanishes holds its call for ever.
    sockopt::set_socket_keepalive(&listener, true)?;
    sockopt::set_tcp_keepidle(&listener, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(&listener, Duration::from_secs(10))?;
    sockopt::set_tcp_keepcnt(&listener, 6)?;
    Ok(listener)
}

fn listen_on_socket(path: &Path) -> Result<Listener> {
    let address = SocketAddrUnix::new(path).context("a socket's path has at most 107 bytes")?;
    let is_socket = fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_socket());
    if is_socket
        && UnixStream::connect(path).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &address)?;
    // Held, so that no other file gets its inode.
    let held = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let file = SocketFile(path.into(), held.into());
    // Before it takes any connection. A set-group-id folder is how a group is let in.
    let folder = fs::metadata(std::path::absolute(path)?.with_file_name(""))?;
    let mode = if folder.permissions().mode() & 0o2000 == 0 { 0o600 } else { 0o660 };
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    net::listen(&socket, 1024)?;
    Ok(Listener::Unix(socket.into(), file))
}

impl Listener {
    pub fn for_peers(listener: TcpListener) -> Result<Self> {
        probing(listener).map(Self::Tcp)
    }

    /// Serves until it is stopping, and then until the requests in flight have ended.
    pub async fn serve(
        self,
        tls: Option<RustlsConfig>,
        (door, routes): (Door, Router),
        stopping: watch::Receiver<Stopping>,
    ) -> Result<()> {
        let (closing, patience) = (watch::Sender::new(false), door.patience);
        let doing = match &door.callers {
            Callers::Tokens(_) | Callers::Anyone => "listening on".into(),
            Callers::Peers(fleet) => format!("worker {} answers the others at", fleet.name()),
        };
        let routes = door.before(routes, closing.subscribe()).into_make_service();
        Ok(match self {
            Self::Unix(listener, file) => {
                tracing::info!("{doing} unix://{}", file.0.display());
                configure(axum_server::from_unix(listener)?, patience, stopping, closing)
                    .map(Capped::new)
                    .serve(routes)
                    .await
            }
            Self::Tcp(listener) => {
                let scheme = if tls.is_some() { "https" } else { "http" };
                tracing::info!("{doing} {scheme}://{}", listener.local_addr()?);
                let server =
                    configure(axum_server::from_tcp(listener)?, patience, stopping, closing);
                let plain = NoDelayAcceptor::new();
                match tls.map(RustlsAcceptor::new) {
                    Some(tls) => {
                        server.acceptor(Capped::new(tls.acceptor(plain))).serve(routes).await
                    }
                    None => server.acceptor(Capped::new(plain)).serve(routes).await,
                }
            }
        }?)
    }
}

fn configure<A: axum_server::Address + Send + Sync + 'static>(
    server: Server<A>,
    patience: Duration,
    mut stopping: watch::Receiver<Stopping>,
    closing: watch::Sender<bool>,
) -> Server<A> {
    let handle = Handle::new();
    let mut server = server.http1_only().handle(handle.clone());
    server.http_builder().http1().header_read_timeout(patience);
    tokio::spawn(async move {
        let _ = stopping.wait_for(|stage| stage.signals >= 1).await;
        handle.graceful_shutdown(Some(DRAIN_TIME));
        closing.send_replace(true);
        let _ = stopping.wait_for(|stage| stage.signals >= 2).await;
        handle.shutdown();
    });
    server
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_connection_is_probed() {
        let listener = listen_on_tcp(([127, 0, 0, 1], 0).into()).unwrap();
        let _client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let connection = listener.accept().unwrap().0;
        assert!(sockopt::socket_keepalive(&connection).unwrap());
        assert_eq!(sockopt::tcp_keepidle(&connection).unwrap().as_secs(), 60);
    }
}
