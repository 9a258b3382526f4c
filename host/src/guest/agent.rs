//! The host's end of the link to one guest agent.
//!
//! One task owns the connection. It replaces a connection that ends, and the link replays what was
//! lost, so calls in flight never notice a snapshot. Nothing that the guest sends is believed: a
//! call gets at most its output limit and one ending, and a broken frame ends the guest.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, MutexGuard, Notify, mpsc, oneshot, watch};
use warmfork_net::Network;
use warmfork_protocol::{
    Bypass, Call, CallId, Incoming, Link, LinkError, MAX_CALLBACKS_IN_FLIGHT, MAX_REPLY_BYTES,
    NETWORK_VSOCK_PORT, PipeOrder, Reply, Request, Response,
};
use warmfork_vmm::Vm;
use warmfork_vmm::jail::Stop;

use super::{Enclosure, random_bytes};

const FIRST_RETRY: Duration = Duration::from_millis(1);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// More than one call's callbacks and all pipes can be owed. A guest that is owed it is not reading.
const MAX_BACKLOG_BYTES: usize = 512 << 20;
/// After this much that no call wants, reading pauses, so that a flood costs the host little.
const MAX_UNWANTED_BYTES: usize = 2 * MAX_REPLY_BYTES;
const FLOOD_PAUSE: Duration = Duration::from_millis(100);
const SMALL_READ_BYTES: usize = 1 << 10;
const LARGE_READ_BYTES: usize = 64 << 10;

/// Why a call got no good answer.
#[derive(Debug)]
pub(crate) enum CallError {
    Stopped(Stop),
    /// No answer came within this time.
    Silent(Duration),
    /// The agent's reason, or its wrong answer.
    Failed(String),
    /// Storing a capture failed.
    Host(crate::Error),
}

pub(crate) type Replies = mpsc::UnboundedReceiver<Response>;

enum Outgoing {
    Call(Request, Pending),
    Answer(Call),
}

pub(crate) struct Agent {
    calls: mpsc::UnboundedSender<Outgoing>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// Held to connect, and to capture, which would cut a new connection off.
    connecting: Mutex<()>,
    reset: Notify,
    /// Like `reset`, for the stream of frames.
    frames_reset: watch::Sender<()>,
}

struct Pending {
    replies: mpsc::UnboundedSender<Response>,
    /// How much more of each stream is let through.
    room: [usize; 4],
    /// How many more callbacks may await their answers.
    callback_room: usize,
    bypass: Option<Bypass>,
}

/// Keeps the link from connecting. When dropped, it replaces the connection.
pub(crate) struct Suspension<'a> {
    shared: &'a Shared,
    _guard: MutexGuard<'a, ()>,
}

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        self.shared.reset.notify_one();
        self.shared.frames_reset.send_replace(());
    }
}

impl Agent {
    /// Starts a new session with the agent. The receiver says when it is first connected.
    pub fn start(enclosure: Enclosure, connect_limit: Duration) -> (Self, oneshot::Receiver<()>) {
        let (calls, queue) = mpsc::unbounded_channel();
        let (connected, on_connect) = oneshot::channel();
        let shared = Arc::new(Shared::default());
        let mut session = Session {
            link: Link::new(MAX_REPLY_BYTES),
            queue,
            pending: HashMap::new(),
            last_id: 0,
            unwanted_bytes: 0,
            bypasses: VecDeque::new(),
        };
        let task_shared = shared.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = enclosure.stopped() => {}
                () = session.run(&enclosure, &task_shared, connect_limit, connected) => {}
            }
        });
        (Self { calls, shared }, on_connect)
    }

    /// The call's replies. They end without an answer only if the guest has stopped.
    pub fn send(&self, request: Request) -> Replies {
        self.send_with(request, None)
    }

    /// Also hands over the bypass that the request names.
    pub fn send_with(&self, request: Request, bypass: Option<Bypass>) -> Replies {
        let room = match &request {
            Request::Exec { limits, .. }
            | Request::Eval { limits, .. }
            | Request::Probe { limits, .. } => limits.output_bytes,
            _ => 0,
        };
        let (replies, receiver) = mpsc::unbounded_channel();
        let pending = Pending {
            replies,
            room: [room as usize; 4],
            callback_room: MAX_CALLBACKS_IN_FLIGHT,
            bypass,
        };
        let _ = self.calls.send(Outgoing::Call(request, pending));
        receiver
    }

    /// Answers a callback of the call `id`.
    pub fn answer(&self, id: CallId, number: u64, reply: Vec<u8>) {
        let _ = self
            .calls
            .send(Outgoing::Answer(Call { id, request: Request::Answer { number, reply } }));
    }

    /// Opens the guest's stream of frames, and another after each snapshot.
    pub fn carry_frames(&self, vm: Arc<dyn Vm>, network: Weak<Network>, connect_limit: Duration) {
        let (shared, mut resets) = (self.shared.clone(), self.shared.frames_reset.subscribe());
        tokio::spawn(async move {
            let carry = async {
                while network.strong_count() > 0 {
                    let guard = shared.connecting.lock().await;
                    resets.mark_unchanged();
                    let connect =
                        tokio::time::timeout(connect_limit, vm.connect(NETWORK_VSOCK_PORT));
                    let stream = connect.await.ok().and_then(Result::ok);
                    drop(guard);
                    match stream
                        .zip(network.upgrade())
                        .map(|(stream, network)| network.carry(stream))
                    {
                        Some(()) => _ = resets.changed().await,
                        None => tokio::time::sleep(LONGEST_RETRY).await,
                    }
                }
            };
            tokio::select! {
                _ = vm.jail().stopped() => {}
                () = carry => {}
            }
        });
    }

    pub async fn suspend(&self) -> Suspension<'_> {
        Suspension { shared: &self.shared, _guard: self.shared.connecting.lock().await }
    }
}

struct Session {
    link: Link<Call, Response>,
    queue: mpsc::UnboundedReceiver<Outgoing>,
    pending: HashMap<CallId, Pending>,
    last_id: CallId,
    /// Read since the last reply that was passed on.
    unwanted_bytes: usize,
    bypasses: VecDeque<Bypass>,
}

enum Ended {
    Connection,
    Reset,
    Handle,
    Protocol(String),
}

impl Session {
    async fn run(
        &mut self,
        enclosure: &Enclosure,
        shared: &Shared,
        connect_limit: Duration,
        connected: oneshot::Sender<()>,
    ) {
        let session = u64::from_le_bytes(random_bytes());
        let (mut connected, mut retry) = (Some(connected), FIRST_RETRY);
        loop {
            let guard = shared.connecting.lock().await;
            let attempt = tokio::time::timeout(connect_limit, enclosure.connect()).await;
            drop(guard);
            if let Ok(Some(stream)) = attempt {
                self.link.disconnect();
                self.link.greet(session);
                connected.take().map(|connected| connected.send(()));
                match self.serve(&stream, &shared.reset).await {
                    Ended::Connection => {}
                    Ended::Reset => {
                        retry = FIRST_RETRY;
                        continue;
                    }
                    Ended::Handle => return,
                    Ended::Protocol(error) => {
                        tracing::warn!(
                            "ending the guest with pid {}: {error}",
                            enclosure.pid().unwrap_or(0)
                        );
                        return enclosure.kill_as_crashed();
                    }
                }
            }
            tokio::time::sleep(retry).await;
            retry = (retry * 2).min(LONGEST_RETRY);
        }
    }

    async fn serve(&mut self, stream: &UnixStream, reset: &Notify) -> Ended {
        let mut buffer = vec![0; SMALL_READ_BYTES];
        loop {
            let interest = match self.link.output().is_empty() {
                true => Interest::READABLE,
                false => Interest::READABLE | Interest::WRITABLE,
            };
            tokio::select! {
                biased;
                () = reset.notified() => return Ended::Reset,
                // Ahead of the socket, so that a greeting and a first call share a packet.
                call = self.queue.recv() => match call {
                    Some(Outgoing::Answer(_) | Outgoing::Call(Request::Pipe(..) | Request::Process(..), _))
                        if self.link.backlog() > MAX_BACKLOG_BYTES =>
                    {
                        return Ended::Protocol("over 512 MiB of answers and input are unread".into());
                    }
                    Some(Outgoing::Call(request, pending)) => self.begin(request, pending),
                    Some(Outgoing::Answer(answer)) => {
                        if let Some(pending) = self.pending.get_mut(&answer.id) {
                            pending.callback_room += 1;
                            self.link.send(&answer);
                        }
                    }
                    None => return Ended::Handle,
                },
                _ = stream.ready(interest) => {
                    if self.move_bytes(stream, &mut buffer).is_err() {
                        return Ended::Connection;
                    }
                    if let Err(error) = self.deliver() {
                        return Ended::Protocol(error.to_string());
                    }
                    if self.unwanted_bytes > MAX_UNWANTED_BYTES {
                        self.unwanted_bytes = 0;
                        tokio::time::sleep(FLOOD_PAUSE).await;
                    }
                }
            }
        }
    }

    fn begin(&mut self, request: Request, mut pending: Pending) {
        // Even if nobody waits for it any more, or the guest would stay frozen, or keep a pipe.
        let is_owed = matches!(request, Request::Thaw | Request::Pipe(_, PipeOrder::Close));
        if !pending.replies.is_closed() || is_owed {
            self.pending.retain(|_, earlier| !earlier.replies.is_closed());
            self.last_id += 1;
            self.link.send(&Call { id: self.last_id, request });
            self.bypasses.extend(pending.bypass.take());
            self.pending.insert(self.last_id, pending);
        }
    }

    fn move_bytes(&mut self, stream: &UnixStream, buffer: &mut Vec<u8>) -> io::Result<()> {
        let unless_blocked = |result: io::Result<usize>| match result {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            other => other,
        };
        self.hand_over_bypasses(stream);
        if !self.link.output().is_empty() && self.bypasses.is_empty() {
            self.link.mark_written(unless_blocked(stream.try_write(self.link.output()))?);
        }
        let count = unless_blocked(stream.try_read(buffer))?;
        self.link.feed(&buffer[..count]);
        self.unwanted_bytes += count;
        if count == buffer.len() {
            buffer.resize(LARGE_READ_BYTES, 0);
        }
        Ok(())
    }

    /// Each rides on the next byte, and so is there before its order.
    fn hand_over_bypasses(&mut self, stream: &UnixStream) {
        while let Some((bypass, byte)) = self.bypasses.front().zip(self.link.output().first()) {
            match stream.try_io(Interest::WRITABLE, || bypass.send(stream, *byte)) {
                Ok(()) => self.link.mark_written(1),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // The guest refuses that one order.
                Err(error) => tracing::warn!("cannot hand an upload's socket over: {error}"),
            }
            self.bypasses.pop_front();
        }
    }

    fn deliver(&mut self) -> Result<(), LinkError> {
        while let Some(incoming) = self.link.receive()? {
            let Incoming::Message(mut response) = incoming else { continue };
            let Some(pending) = self.pending.get_mut(&response.id) else { continue };
            let replies = match &mut response.reply {
                Reply::Output(stream, bytes) => {
                    let room = &mut pending.room[*stream as usize];
                    bytes.truncate(*room);
                    *room -= bytes.len();
                    (!bytes.is_empty()).then(|| pending.replies.clone())
                }
                Reply::Callback { .. } => pending.callback_room.checked_sub(1).map(|room| {
                    pending.callback_room = room;
                    pending.replies.clone()
                }),
                _ => self.pending.remove(&response.id).map(|pending| pending.replies),
            };
            if let Some(replies) = replies {
                self.unwanted_bytes = 0;
                let _ = replies.send(response);
            }
        }
        Ok(())
    }
}
