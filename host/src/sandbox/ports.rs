//! Listeners on the host whose connections go to a port in a sandbox.

use std::collections::btree_map::Entry;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use warmfork_protocol::PipeOrder;

use super::{Child, Phase, Sandbox, pipe};
use crate::error::check_range;
use crate::{Error, ErrorCode, lock};

pub(super) const MAX_CONNECTIONS: usize = 1024;
pub(crate) const MAX_PORTS: usize = 64;
const PIECE_BYTES: usize = 64 << 10;
/// After the host has run out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Exposure {
    pub address: SocketAddr,
    task: JoinHandle<()>,
}

impl Sandbox {
    /// Listens on the host, at `host_port` or else at a free one, and carries each connection to
    /// `port` on the sandbox's loopback. A port that is exposed already keeps its address.
    pub async fn expose(&self, port: u16, host_port: Option<u16>) -> Result<SocketAddr, Error> {
        let address = self.listen_for(port, host_port)?;
        self.record().await;
        Ok(address)
    }

    pub(crate) fn listen_for(
        &self,
        port: u16,
        host_port: Option<u16>,
    ) -> Result<SocketAddr, Error> {
        check_range("the port", port, 1..=u16::MAX)?;
        let wanted = SocketAddr::new(self.core()?.config.expose_address, host_port.unwrap_or(0));
        let mut ports = lock(&self.0.ports);
        if matches!(lock(&self.0.state).phase, Phase::Deleted) {
            return Err(Error::sandbox_not_found(self.id()));
        }
        let count = ports.len();
        match ports.entry(port) {
            Entry::Occupied(known) if [0, known.get().address.port()].contains(&wanted.port()) => {
                Ok(known.get().address)
            }
            Entry::Occupied(known) => {
                let message = format!("port {port} is exposed already, at {}", known.get().address);
                Err(Error::new(ErrorCode::PortInUse, message))
            }
            Entry::Vacant(place) => {
                check_range("the number of ports", count + 1, 1..=MAX_PORTS)?;
                let (listener, address) = listen(wanted).map_err(|error| {
                    Error::new(ErrorCode::PortInUse, format!("cannot listen on {wanted}: {error}"))
                })?;
                let task = tokio::spawn(accept(Arc::downgrade(&self.0), listener, port));
                Ok(place.insert(Exposure { address, task }).address)
            }
        }
    }

    /// Stops listening for `port`, and ends its connections.
    pub async fn unexpose(&self, port: u16) -> Result<(), Error> {
        let exposure = lock(&self.0.ports).remove(&port).ok_or_else(|| {
            let message = format!("sandbox {} does not expose port {port}", self.id());
            Error::new(ErrorCode::PortNotFound, message)
        })?;
        self.record().await;
        exposure.close().await;
        Ok(())
    }

    async fn carry(self, mut client: TcpStream, port: u16) -> Option<()> {
        // Unless all goes well, the client must not take the end for the server's.
        let _ = client.set_nodelay(true).and_then(|()| client.set_zero_linger());
        let visit = self.visit(Some(&self.0.connections)).await.ok()?;
        let enclosure = visit.live.guest.enclosure.clone();
        let (mut reader, mut writer) =
            pipe::open(visit, PipeOrder::OpenPort(port), None, (2, None)).await.ok()?;
        let (mut from_client, mut to_client) = client.split();
        let inward = async {
            loop {
                from_client.readable().await.map_err(drop)?;
                let mut piece = Vec::with_capacity(PIECE_BYTES);
                let sent = match from_client.read_buf(&mut piece).await.map_err(drop)? {
                    0 => writer.finish().await.map(|()| false),
                    _ => writer.write(piece).await.map(|()| true),
                };
                // A server that takes no more may still have an answer on its way.
                if !sent.unwrap_or(false) {
                    return Ok(());
                }
            }
        };
        let outward = async {
            while let Some(piece) = reader.read().await.map_err(drop)? {
                to_client.write_all(&piece).await.map_err(drop)?;
            }
            to_client.shutdown().await.map_err(drop)
        };
        tokio::select! {
            carried = async { tokio::try_join!(inward, outward) } => carried.ok()?,
            _ = enclosure.stopped() => return None,
        };
        rustix::net::sockopt::set_socket_linger(&client, None).ok()
    }
}

impl Exposure {
    pub async fn close(mut self) {
        self.task.abort();
        let _ = (&mut self.task).await;
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn listen(address: SocketAddr) -> std::io::Result<(TcpListener, SocketAddr)> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    Ok((TcpListener::from_std(listener)?, address))
}

async fn accept(sandbox: Weak<Child>, listener: TcpListener, port: u16) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match (accepted, sandbox.upgrade()) {
                (Ok((client, _)), Some(child)) => _ = connections.spawn(Sandbox(child).carry(client, port)),
                _ => tokio::time::sleep(ACCEPT_PAUSE).await,
            },
            Some(_) = connections.join_next() => {}
        }
    }
}
