//! A running guest, spoken to through its agent.

mod agent;
mod enclosure;
mod service;
mod volumes;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

pub(crate) use agent::{CallError, Replies};
pub(crate) use enclosure::Enclosure;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
pub(crate) use service::failure_of;
use tokio::sync::{Mutex, oneshot, watch};
use tokio::task::AbortHandle;
use warmfork_layers::Runs;
use warmfork_net::Network;
use warmfork_protocol::{Renewal, Reply, Request, Response, Status, Stream as AgentStream};
use warmfork_vmm::jail::Cause;

use self::agent::Agent;
use crate::callback::Bridge;
use crate::execution::Listener;
use crate::{Config, Display, Execution, Outcome, Stream};

pub(crate) const AGENT: &[u8] = include_bytes!(env!("WARMFORK_AGENT_PATH"));
/// A guest's clock lags by the time that the message which set it was under way, so it is set
/// again until a round trip is this short.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);
/// Of a VM's memory limit, what is left for its monitor and its guest's kernel.
const OVERHEAD_BYTES: u64 = 32 << 20;

/// What a guest is renewed to.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub id: String,
    pub machine_id: String,
    pub keep_seeds: bool,
    pub memory_limit_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
}

impl Identity {
    /// With a new machine id.
    pub fn named(id: String) -> Self {
        Self { id, machine_id: hex::encode(random_bytes::<16>()), ..Self::default() }
    }

    /// What a child of `snapshot` could grow to.
    pub fn most_memory(&self, snapshot: &warmfork_snapshots::Snapshot) -> u64 {
        let size = u64::from(snapshot.summary.machine.memory_mib) << 20;
        self.memory_limit_bytes.into_iter().fold(size, u64::min)
    }
}

/// What a guest is told when it wakes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Waking {
    /// It is a new child.
    Renewed,
    /// It is the one and only continuation of itself, so it needs nothing but the time.
    Unchanged,
}

/// Dropping it kills it.
pub(crate) struct Guest {
    pub enclosure: Enclosure,
    pub agent: Agent,
    /// The time for which captures have frozen it. Held while one does.
    pub capturing: Mutex<Duration>,
    /// How long the agent may take over something that it does at once.
    pub patience: Duration,
    /// False from a capture until the thaw. After its last, a guest must change no volume.
    pub volumes_are_open: watch::Sender<bool>,
    /// By slot.
    volume_servers: std::sync::Mutex<BTreeMap<u8, AbortHandle>>,
    /// It grows for as long as it waits for a part of its snapshot that does not come.
    pub stalls: Arc<AtomicU64>,
}

impl Guest {
    /// Starts a new session with its agent. The receiver says when it is first connected.
    pub fn attach(enclosure: Enclosure, config: &Config) -> (Self, oneshot::Receiver<()>) {
        let patience = config.limit(5);
        let (agent, connected) = Agent::start(enclosure.clone(), patience);
        let volumes_are_open = watch::Sender::new(true);
        let (capturing, volume_servers, stalls) = Default::default();
        let guest = Self {
            enclosure,
            agent,
            capturing,
            patience,
            volumes_are_open,
            volume_servers,
            stalls,
        };
        (guest, connected)
    }

    /// Connects to the agent of a guest that has booted or been restored, and wakes it. If that
    /// fails, it is gone.
    pub async fn greet(
        enclosure: Enclosure,
        identity: &Identity,
        waking: Waking,
        config: &Config,
    ) -> Result<Self, CallError> {
        let (guest, connected) = Self::attach(enclosure, config);
        let limit = config.limit(30);
        let renew = async {
            // Only then is the time read.
            let _ = connected.await;
            match waking {
                Waking::Renewed => guest.renew(identity, limit).await,
                Waking::Unchanged => guest.thaw().await,
            }
        };
        match guest.within(limit, renew).await {
            Ok(()) => {
                guest.note_progress().await;
                Ok(guest)
            }
            Err(error) => {
                guest.end().await;
                Err(error)
            }
        }
    }

    /// Kills it, and waits until nothing of it is left.
    pub async fn end(&self) {
        self.enclosure.kill();
        self.enclosure.stopped().await;
    }

    pub async fn renew(&self, identity: &Identity, limit: Duration) -> Result<(), CallError> {
        let sent = Instant::now();
        let renewal = Renewal {
            kernel_entropy: random_bytes(),
            interpreter_entropy: (!identity.keep_seeds).then(random_bytes),
            sandbox_id: identity.id.clone(),
            machine_id: identity.machine_id.clone(),
            now: unix_time(),
            memory_limit_bytes: identity
                .memory_limit_bytes
                .map(|bytes| bytes.saturating_sub(OVERHEAD_BYTES)),
            env: identity.env.clone(),
        };
        self.command(Request::Renew(renewal), limit).await?;
        let has_own_clock = self.enclosure.vm().is_some();
        if has_own_clock && sent.elapsed() > CLOCK_TOLERANCE {
            self.set_clock().await
        } else {
            Ok(())
        }
    }

    pub async fn status(&self, request: Request, limit: Duration) -> Result<Status, CallError> {
        match self.within_running_time(limit, self.call(request, |_, _| {}, None)).await? {
            Reply::Status(status) => Ok(status),
            _ => Err(wrong_answer()),
        }
    }

    /// Runs an `Exec` or an `Eval`. Whatever the code did to its guest is an outcome.
    pub async fn run(
        &self,
        request: Request,
        timeout: Duration,
        listener: Option<Listener>,
        bridge: Option<Arc<Bridge>>,
    ) -> Result<Execution, CallError> {
        let execution = self.run_unnoted(request, timeout, listener, bridge).await?;
        self.note_progress().await;
        Ok(execution)
    }

    /// For a call of our own, which is not to count as its first.
    pub async fn run_unnoted(
        &self,
        request: Request,
        timeout: Duration,
        listener: Option<Listener>,
        bridge: Option<Arc<Bridge>>,
    ) -> Result<Execution, CallError> {
        let cpu_before = self.enclosure.cpu_time();
        let mut output: [Vec<u8>; 4] = Default::default();
        let keep = |stream: AgentStream, bytes: Vec<u8>| {
            match (&listener, stream) {
                (Some(listener), AgentStream::Stdout) => listener.0(Stream::Stdout, &bytes),
                (Some(listener), AgentStream::Stderr) => listener.0(Stream::Stderr, &bytes),
                _ => {}
            }
            output[stream as usize].extend(bytes);
        };
        let (outcome, finished) = match self
            .within_running_time(
                timeout + 2 * self.patience,
                self.call(request, keep, bridge.as_ref()),
            )
            .await
        {
            Ok(Reply::Finished(finished)) => {
                (Outcome::of_ending(finished.ending.clone()), Some(finished))
            }
            Ok(_) => return Err(wrong_answer()),
            Err(CallError::Silent(_)) => (self.end_silent_guest().await?, None),
            Err(CallError::Stopped(stop)) => match stop.cause {
                Cause::GuestShutDown => (Outcome::GuestShutDown, None),
                Cause::GuestCrashed => (Outcome::GuestCrashed, None),
                Cause::OutOfMemory => (Outcome::OutOfMemory, None),
                Cause::Killed | Cause::Lost(_) => return Err(CallError::Stopped(stop)),
            },
            Err(error) => return Err(error),
        };
        let is_value_json = finished.as_ref().is_some_and(|finished| finished.is_value_json);
        let (truncated, cpu_time, interpreter_restarted) = match finished {
            Some(finished) => {
                (finished.truncated, finished.cpu_time, finished.interpreter_restarted)
            }
            None => (Vec::new(), self.enclosure.cpu_time().saturating_sub(cpu_before), false),
        };
        let [output @ .., displays] = output;
        let execution =
            Execution::new(self.enclosure.rung(), outcome, output, &truncated, cpu_time);
        let displays = Display::read_lines(&displays);
        let execution = Execution { interpreter_restarted, is_value_json, displays, ..execution };
        Ok(bridge.iter().fold(execution, |execution, bridge| bridge.complete(execution)))
    }

    async fn note_progress(&self) {
        if let Some(vm) = self.enclosure.vm() {
            vm.note_progress().await;
        }
    }

    pub fn stalls(&self) -> u64 {
        self.stalls.load(Ordering::Relaxed)
    }

    /// Whether its pages are fetched as it needs them.
    pub fn is_paged(&self) -> bool {
        self.enclosure.vm().is_some_and(|vm| vm.pager().is_some())
    }

    /// The first pages that it had to wait for, if it is paged and still runs.
    pub async fn touched_pages(&self) -> Option<Runs> {
        self.enclosure.vm()?.pager()?.touched().await.ok()
    }

    /// The guest's clock may have stood still too. It is thawed whatever becomes of that.
    pub async fn thaw(&self) -> Result<(), CallError> {
        self.volumes_are_open.send_replace(true);
        let clock = self.set_clock().await;
        clock.and(self.command(Request::Thaw, self.patience).await)
    }

    async fn set_clock(&self) -> Result<(), CallError> {
        let set = async {
            loop {
                let sent = Instant::now();
                self.command(Request::SetClock(unix_time()), self.patience).await?;
                if sent.elapsed() <= CLOCK_TOLERANCE {
                    return Ok(());
                }
            }
        };
        self.within(4 * self.patience, set).await
    }

    pub async fn command(&self, request: Request, limit: Duration) -> Result<(), CallError> {
        match self.ask(request, limit).await? {
            Reply::Done => Ok(()),
            _ => Err(wrong_answer()),
        }
    }

    pub async fn ask(&self, request: Request, limit: Duration) -> Result<Reply, CallError> {
        self.within(limit, self.call(request, |_, _| {}, None)).await
    }

    /// The one reply of a call that has been sent.
    pub async fn reply(&self, mut replies: Replies) -> Result<Reply, CallError> {
        match replies.recv().await.map(|response| response.reply) {
            Some(Reply::Failed(reason)) => Err(CallError::Failed(reason)),
            Some(reply) => Ok(reply),
            None => Err(CallError::Stopped(self.enclosure.stopped().await)),
        }
    }

    /// Has its frames carried to `network`, for as long as both last.
    pub async fn plug_into(&self, network: &Arc<Network>) -> Result<(), CallError> {
        match &self.enclosure {
            Enclosure::Vm(vm) => {
                self.agent.carry_frames(vm.clone(), Arc::downgrade(network), self.patience);
                Ok(())
            }
            Enclosure::Namespaces(child) => {
                let joined = network.join(child.pidfd()).await;
                joined.map_err(|error| CallError::Host(crate::network::unavailable(error)))
            }
        }
    }

    /// The agent has let a time limit pass, so only ending the VM can stop the code. Under a
    /// healthy monitor, it is the code that has wedged its guest.
    async fn end_silent_guest(&self) -> Result<Outcome, CallError> {
        let checked = self
            .within(self.patience, async {
                let Some(vm) = self.enclosure.vm() else { return Ok(()) };
                if let Some(pager) = vm.pager() {
                    pager.touched().await?;
                }
                Ok(vm.check_monitor().await?)
            })
            .await;
        match (&checked, self.enclosure.vm()) {
            (Err(_), Some(vm)) => vm.jail().kill_as_lost("the monitor stopped answering"),
            _ => self.enclosure.kill_as_crashed(),
        }
        let stop = self.enclosure.stopped().await;
        checked.map(|()| Outcome::TimedOut).map_err(|_| CallError::Stopped(stop))
    }

    async fn call(
        &self,
        request: Request,
        mut on_output: impl FnMut(AgentStream, Vec<u8>),
        bridge: Option<&Arc<Bridge>>,
    ) -> Result<Reply, CallError> {
        let (mut replies, mut callbacks) = (self.agent.send(request), FuturesUnordered::new());
        loop {
            let response = tokio::select! {
                response = replies.recv() => response,
                Some((id, number, reply)) = callbacks.next() => {
                    self.agent.answer(id, number, reply);
                    continue;
                }
            };
            let Some(Response { id, reply }) = response else {
                return Err(CallError::Stopped(self.enclosure.stopped().await));
            };
            match reply {
                Reply::Output(stream, bytes) => on_output(stream, bytes),
                Reply::Callback { number, request } => {
                    let serve =
                        async move |bridge: Arc<Bridge>| (id, number, bridge.serve(request).await);
                    callbacks.extend(bridge.cloned().map(serve));
                }
                Reply::Failed(reason) => return Err(CallError::Failed(reason)),
                reply => return Ok(reply),
            }
        }
    }

    /// Like [`Self::within`], but the time that captures take does not count, and a stall starts it anew.
    pub async fn within_running_time<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        let expired = async {
            let (mut counted, mut remaining) = (*self.capturing.lock().await, limit);
            while !remaining.is_zero() {
                let stalls = self.stalls();
                tokio::time::sleep(remaining).await;
                let total = *self.capturing.lock().await;
                remaining = total - std::mem::replace(&mut counted, total);
                if self.stalls() != stalls {
                    remaining = limit;
                }
            }
        };
        tokio::select! {
            biased;
            result = work => result,
            () = expired => Err(CallError::Silent(limit)),
        }
    }

    pub async fn within<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        tokio::time::timeout(limit, work).await.unwrap_or(Err(CallError::Silent(limit)))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.enclosure.kill();
    }
}

impl From<warmfork_vmm::Error> for CallError {
    fn from(error: warmfork_vmm::Error) -> Self {
        match error {
            warmfork_vmm::Error::Stopped(stop) => Self::Stopped(stop),
            full if full.is_storage_full() => Self::Host(crate::Error::of_vmm(full)),
            other => Self::Failed(other.to_string()),
        }
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stopped(stop) if stop.console.is_empty() => stop.fmt(formatter),
            Self::Stopped(stop) => write!(formatter, "{stop}. Its console ends:\n{}", stop.console),
            Self::Silent(limit) => {
                write!(formatter, "the guest did not answer in {} s", limit.as_secs())
            }
            Self::Failed(reason) => formatter.write_str(reason),
            Self::Host(error) => error.fmt(formatter),
        }
    }
}

pub(crate) fn wrong_answer() -> CallError {
    CallError::Failed("the guest agent gave the wrong kind of answer".into())
}

fn unix_time() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

#[doc(hidden)]
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let filled = rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()));
    assert_eq!(filled, Ok(N), "the kernel fills any request of up to 256 random bytes");
    bytes
}
