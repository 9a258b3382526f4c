//! How a daemon joins a fleet, and where the other workers reach it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use warmfork_etcd::Etcd;

use crate::Error;

const PORT: u16 = 8890;

pub struct Settings {
    pub cluster: String,
    pub object_store: String,
    /// The default is made up once, and kept in the data folder.
    pub name: Option<String>,
    /// The default is the address that leads to etcd.
    pub bind: Option<SocketAddr>,
    /// For etcd, and for the other workers.
    pub tls: Option<rustls::ClientConfig>,
    pub lease: Duration,
    pub cache_mib: Option<u64>,
}

impl Settings {
    /// Also gives the address to tell the others.
    pub(super) fn listen(&self, etcd: &Etcd) -> Result<(TcpListener, SocketAddr), Error> {
        let resolved = etcd.endpoints().iter().map(|it| it.as_str().to_socket_addrs());
        let endpoints: Vec<_> = resolved.flatten().flatten().collect();
        let own = endpoints.iter().find_map(|endpoint| source_for(*endpoint).ok());
        let own = own.ok_or_else(|| {
            Error::invalid(format!("no address or no route is known for {}", self.cluster))
        })?;
        let bind = self.bind.unwrap_or((own, if is_loopback(own) { 0 } else { PORT }).into());
        if self.tls.is_none() && !endpoints.iter().chain([&bind]).all(|it| is_loopback(it.ip())) {
            return Err(Error::invalid(
                "off loopback, workers and etcd need TLS: give --cluster-ca, --cluster-cert and --cluster-key",
            ));
        }
        let listen = || {
            let listener = TcpListener::bind(bind)?;
            let ip = if bind.ip().is_unspecified() { own } else { bind.ip() };
            let address = (ip, listener.local_addr()?.port()).into();
            io::Result::Ok((listener, address))
        };
        listen().map_err(|error| {
            Error::invalid(format!(
                "cannot listen for workers on {bind} (see --peer-bind): {error}"
            ))
        })
    }
}

fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

/// It only asks the routing table, and sends nothing.
fn source_for(destination: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr = if destination.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(destination)?;
    Ok(socket.local_addr()?.ip())
}
