//! The host's end of the link to one guest agent.
//!
//! One task owns the connection. It replaces a connection that ends, and the link replays what was
//! lost, so calls in flight never notice a snapshot. Nothing that the guest sends is believed: a
//! call gets at most its output limit and one ending, and a broken frame ends the VM.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, MutexGuard, Notify, mpsc, oneshot};
use warmfork_protocol::{
    Call, CallId, Incoming, Link, LinkError, MAX_REPLY_BYTES, Reply, Request, Response, VSOCK_PORT,
};
use warmfork_vmm::Vm;
use warmfork_vmm::jail::Stop;

use super::random_bytes;

const FIRST_RETRY: Duration = Duration::from_millis(1);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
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

pub(super) struct Agent {
    calls: mpsc::UnboundedSender<(Request, Pending)>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// Held to connect, and to capture, which would cut a new connection off.
    connecting: Mutex<()>,
    reset: Notify,
}

struct Pending {
    replies: mpsc::UnboundedSender<Reply>,
    /// How much more of each stream is let through.
    room: [usize; 3],
}

/// Keeps the link from connecting. When dropped, it replaces the connection.
pub(super) struct Suspension<'a> {
    shared: &'a Shared,
    _guard: MutexGuard<'a, ()>,
}

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        self.shared.reset.notify_one();
    }
}

impl Agent {
    /// Starts a new session with the agent in `vm`. The receiver says when it is first connected.
    pub fn start(vm: Arc<dyn Vm>, connect_limit: Duration) -> (Self, oneshot::Receiver<()>) {
        let (calls, queue) = mpsc::unbounded_channel();
        let (connected, on_connect) = oneshot::channel();
        let shared = Arc::new(Shared::default());
        let mut session = Session {
            link: Link::new(MAX_REPLY_BYTES),
            queue,
            pending: HashMap::new(),
            last_id: 0,
        };
        let task_shared = shared.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = vm.jail().stopped() => {}
                () = session.run(&*vm, &task_shared, connect_limit, connected) => {}
            }
        });
        (Self { calls, shared }, on_connect)
    }

    /// The call's replies. They end without an answer only if the VM has stopped.
    pub fn send(&self, request: Request) -> mpsc::UnboundedReceiver<Reply> {
        let room = match &request {
            Request::Exec { limits, .. } | Request::Eval { limits, .. } => limits.output_bytes,
            _ => 0,
        };
        let (replies, receiver) = mpsc::unbounded_channel();
        let _ = self.calls.send((request, Pending { replies, room: [room as usize; 3] }));
        receiver
    }

    pub async fn suspend(&self) -> Suspension<'_> {
        Suspension { shared: &self.shared, _guard: self.shared.connecting.lock().await }
    }
}

struct Session {
    link: Link<Call, Response>,
    queue: mpsc::UnboundedReceiver<(Request, Pending)>,
    pending: HashMap<CallId, Pending>,
    last_id: CallId,
}

enum Ended {
    Connection,
    Reset,
    Handle,
    Protocol(LinkError),
}

impl Session {
    async fn run(
        &mut self,
        vm: &dyn Vm,
        shared: &Shared,
        connect_limit: Duration,
        connected: oneshot::Sender<()>,
    ) {
        let session = u64::from_le_bytes(random_bytes());
        let (mut connected, mut retry) = (Some(connected), FIRST_RETRY);
        loop {
            let guard = shared.connecting.lock().await;
            let attempt = tokio::time::timeout(connect_limit, vm.connect(VSOCK_PORT)).await;
            drop(guard);
            if let Ok(Ok(stream)) = attempt {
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
                        tracing::warn!("ending the VM with pid {}: {error}", vm.jail().pid());
                        return vm.jail().kill_as_crashed();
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
                    Some((request, pending)) => self.begin(request, pending),
                    None => return Ended::Handle,
                },
                _ = stream.ready(interest) => {
                    if self.move_bytes(stream, &mut buffer).is_err() {
                        return Ended::Connection;
                    }
                    if let Err(error) = self.deliver() {
                        return Ended::Protocol(error);
                    }
                }
            }
        }
    }

    fn begin(&mut self, request: Request, pending: Pending) {
        // Even if nobody waits for it any more, or the guest would stay frozen.
        if !pending.replies.is_closed() || request == Request::Thaw {
            self.pending.retain(|_, earlier| !earlier.replies.is_closed());
            self.last_id += 1;
            self.link.send(&Call { id: self.last_id, request });
            self.pending.insert(self.last_id, pending);
        }
    }

    fn move_bytes(&mut self, stream: &UnixStream, buffer: &mut Vec<u8>) -> io::Result<()> {
        let unless_blocked = |result: io::Result<usize>| match result {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            other => other,
        };
        if !self.link.output().is_empty() {
            self.link.mark_written(unless_blocked(stream.try_write(self.link.output()))?);
        }
        let count = unless_blocked(stream.try_read(buffer))?;
        self.link.feed(&buffer[..count]);
        if count == buffer.len() {
            buffer.resize(LARGE_READ_BYTES, 0);
        }
        Ok(())
    }

    fn deliver(&mut self) -> Result<(), LinkError> {
        while let Some(incoming) = self.link.receive()? {
            let Incoming::Message(Response { id, reply }) = incoming else { continue };
            let Reply::Output(stream, mut bytes) = reply else {
                if let Some(pending) = self.pending.remove(&id) {
                    let _ = pending.replies.send(reply);
                }
                continue;
            };
            if let Some(Pending { replies, room }) = self.pending.get_mut(&id) {
                bytes.truncate(room[stream as usize]);
                room[stream as usize] -= bytes.len();
                if !bytes.is_empty() {
                    let _ = replies.send(Reply::Output(stream, bytes));
                }
            }
        }
        Ok(())
    }
}
