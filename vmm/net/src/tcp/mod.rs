//! TCP. One task takes each connection through these steps:
//!
//! ```text
//! SYN ─▶ allowed? ─▶ dial ─▶ handshake ─▶ first bytes ─┬▶ relay
//!           │         │      with the guest     │      └▶ HTTP proxy
//!           └─────────┴▶ refused                └▶ reset, as at any later change of policy
//! ```
//!
//! The guest's SYN is held back until the server has answered, so `connect` tells the truth.

mod flow;
mod proxy;
mod relay;
mod request;
mod sniff;

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use flow::Flow;
use rustix::net::sockopt::{set_socket_keepalive, set_tcp_keepidle};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use crate::frames::{Ends, NAME_SERVER};
use crate::gateway::Gateway;
use crate::kernel::ensure_remote;
use crate::{dns, lock};

/// A further one is refused.
const MAX_CONNECTIONS: usize = 256;
const DIAL_TIME: Duration = Duration::from_secs(30);
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
const KEEPALIVE_TIME: Duration = Duration::from_secs(60);

pub(crate) struct Table {
    /// The connections that the listener has yet to accept.
    opening: Mutex<HashMap<Ends, oneshot::Sender<TcpStream>>>,
    places: Arc<Semaphore>,
}

impl Default for Table {
    fn default() -> Self {
        Self { opening: Mutex::default(), places: Semaphore::new(MAX_CONNECTIONS).into() }
    }
}

/// The two ways to go on from a guest's SYN.
pub(crate) struct Handshake {
    /// For the tap.
    pub accept: Vec<u8>,
    /// For the guest.
    pub refuse: Vec<u8>,
}

pub(crate) fn open(gateway: &Arc<Gateway>, ends: Ends, handshake: Handshake) {
    let mut opening = lock(&gateway.tcp.opening);
    if opening.get(&ends).is_some_and(|waiting| !waiting.is_closed()) {
        return;
    }
    let flow = Flow::admit(gateway, ends.remote);
    let place = gateway.tcp.places.clone().try_acquire_owned().ok();
    let Some(place) = place.filter(|_| flow.is_some() || ends.remote == NAME_SERVER) else {
        return gateway.reply(handshake.refuse);
    };
    opening.retain(|_, waiting| !waiting.is_closed());
    let (sender, accepted) = oneshot::channel();
    opening.insert(ends, sender);
    let caller = Caller { gateway: gateway.clone(), handshake: Some(handshake), accepted };
    gateway.spawn(async move {
        let outcome = match flow {
            Some(flow) => tokio::select! {
                biased;
                () = flow.revoked() => Err(io::Error::other("it is no longer allowed")),
                outcome = connect(&flow, caller) => outcome,
            },
            None => serve_names(caller).await,
        };
        drop(place);
        if let Err(error) = outcome {
            tracing::debug!("a guest's connection to {} ended: {error}", ends.remote);
        }
    });
}

/// Hands each connection to the task that let its SYN through.
pub(crate) async fn accept(gateway: Arc<Gateway>, listener: Arc<TcpListener>) {
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        if let (Ok(()), Ok(SocketAddr::V4(local)), SocketAddr::V4(peer)) =
            (tune(&stream), stream.local_addr(), peer)
            && let Some(waiting) = lock(&gateway.tcp.opening).remove(&Ends::of_socket(local, peer))
        {
            let _ = waiting.send(stream);
        }
    }
}

/// A guest that waits in `connect`. It is refused if this is dropped unanswered.
struct Caller {
    gateway: Arc<Gateway>,
    handshake: Option<Handshake>,
    accepted: oneshot::Receiver<TcpStream>,
}

impl Caller {
    async fn answer(mut self) -> io::Result<TcpStream> {
        if let Some(handshake) = self.handshake.take() {
            self.gateway.tap.send(&handshake.accept);
        }
        timeout(HANDSHAKE_TIME, &mut self.accepted).await?.map_err(io::Error::other)
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        // First, or a quick second try from the same port would pass for a repeated SYN.
        self.accepted.close();
        if let Some(handshake) = self.handshake.take() {
            self.gateway.reply(handshake.refuse);
        }
    }
}

async fn connect(flow: &Arc<Flow>, caller: Caller) -> io::Result<()> {
    let server = dial(flow.remote).await?;
    let mut guest = caller.answer().await?;
    relay::serve(flow, &mut guest, server).await?;
    drained(&guest).await;
    Ok(())
}

async fn serve_names(caller: Caller) -> io::Result<()> {
    let gateway = caller.gateway.clone();
    let mut guest = caller.answer().await?;
    dns::serve_stream(&gateway, &mut guest).await?;
    drained(&guest).await;
    Ok(())
}

async fn dial(remote: SocketAddrV4) -> io::Result<TcpStream> {
    ensure_remote(*remote.ip())?;
    let server = timeout(DIAL_TIME, TcpStream::connect(remote)).await??;
    tune(&server)?;
    Ok(server)
}

/// A dropped socket resets its peer, which then cannot take a cut stream for a whole one. Nor does
/// it linger in the kernel, where its buffers would escape the count of connections.
fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_zero_linger()?;
    stream.set_nodelay(true)?;
    set_socket_keepalive(stream, true)?;
    Ok(set_tcp_keepidle(stream, KEEPALIVE_TIME)?)
}

/// Waits until a socket that both ends have shut down has delivered everything. No event tells.
async fn drained(stream: &TcpStream) {
    let mut pause = Duration::from_millis(1);
    while stream.peer_addr().is_ok() {
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}
