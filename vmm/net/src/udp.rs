//! UDP, to addresses that a CIDR or `*` allows. A datagram names no domain that could be checked.

use std::collections::HashMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::net::UdpSocket;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::frames::{Ends, datagram, port_unreachable};
use crate::gateway::{Gateway, Task};
use crate::kernel::ensure_remote;
use crate::lock;
use crate::policy::Direction;

/// A further one takes the place of the one that was used least lately.
const MAX_FLOWS: usize = 64;
const MAX_QUEUED_BYTES: usize = 1 << 20;
/// Counted for each datagram, so that empty ones are not free.
const OVERHEAD: usize = 64;
const MAX_DATAGRAM: usize = 65_507;
const IDLE_TIME: Duration = Duration::from_secs(60);

type Queued = (Vec<u8>, OwnedSemaphorePermit);

pub(crate) struct Table {
    flows: Mutex<HashMap<Ends, Flow>>,
    room: Arc<Semaphore>,
}

struct Flow {
    queue: mpsc::UnboundedSender<Queued>,
    used: Instant,
    _task: Task,
}

impl Default for Table {
    fn default() -> Self {
        Self { flows: Mutex::default(), room: Semaphore::new(MAX_QUEUED_BYTES).into() }
    }
}

pub(crate) fn send(gateway: &Arc<Gateway>, ends: Ends, data: &[u8]) {
    if !gateway.policy.get().allows_address(ends.remote) {
        return gateway.reply(port_unreachable(ends));
    }
    let cost = (data.len() + OVERHEAD) as u32;
    let Ok(room) = gateway.udp.room.clone().try_acquire_many_owned(cost) else { return };
    let mut flows = lock(&gateway.udp.flows);
    if flows.get(&ends).is_none_or(|flow| flow.queue.is_closed()) {
        flows.retain(|_, flow| !flow.queue.is_closed());
        if flows.len() >= MAX_FLOWS
            && let Some((&oldest, _)) = flows.iter().min_by_key(|(_, flow)| flow.used)
        {
            flows.remove(&oldest);
        }
    }
    let flow = flows.entry(ends).or_insert_with(|| Flow::start(gateway.clone(), ends));
    flow.used = Instant::now();
    let _ = flow.queue.send((data.into(), room));
}

impl Flow {
    fn start(gateway: Arc<Gateway>, ends: Ends) -> Self {
        let (queue, queued) = mpsc::unbounded_channel();
        let task = gateway.clone().spawn(async move {
            tokio::select! {
                biased;
                () = gateway.policy.revoked(|policy| policy.allows_address(ends.remote)) => {}
                outcome = relay(&gateway, ends, queued) => if outcome.is_err() {
                    gateway.reply(port_unreachable(ends));
                }
            }
        });
        Self { queue, used: Instant::now(), _task: Task(task) }
    }
}

async fn relay(
    gateway: &Gateway,
    ends: Ends,
    mut queued: mpsc::UnboundedReceiver<Queued>,
) -> io::Result<()> {
    ensure_remote(*ends.remote.ip())?;
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
    socket.connect(ends.remote).await?;
    let mut buffer = vec![0; MAX_DATAGRAM];
    loop {
        tokio::select! {
            Some((data, _room)) = queued.recv() => {
                gateway.policy.throttle(Direction::Out, data.len() + OVERHEAD).await;
                socket.send(&data).await?;
            }
            received = socket.recv_from(&mut buffer) => {
                let (length, sender) = received?;
                // Before it was connected, the socket took datagrams from anyone.
                if sender == ends.remote.into() {
                    gateway.policy.throttle(Direction::In, length + OVERHEAD).await;
                    gateway.deliver(datagram(ends, &buffer[..length])).await;
                }
            }
            () = tokio::time::sleep(IDLE_TIME) => return Ok(()),
        }
    }
}
