//! A running guest, spoken to through its agent.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use warmfork_layers::Runs;
use warmfork_protocol::{Renewal, Reply, Request, Status, Stream as AgentStream};
use warmfork_vmm::Vm;
use warmfork_vmm::jail::{Cause, Jail};

use super::agent::{Agent, CallError};
use crate::execution::Listener;
use crate::{Config, Execution, Outcome, Stream};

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
}

/// What a guest is told when it wakes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Waking {
    /// It is a new child.
    Renewed,
    /// It is the one and only continuation of itself, so it needs nothing but the time.
    Unchanged,
}

/// Dropping it kills the VM.
pub(crate) struct Guest {
    pub(super) vm: Arc<dyn Vm>,
    pub(super) agent: Agent,
    /// The time for which captures have frozen it. Held while one does.
    pub(super) capturing: Mutex<Duration>,
    /// How long the agent may take over something that it does at once.
    pub patience: Duration,
}

impl Guest {
    /// Connects to the agent of a guest that has booted or been restored, and wakes it. If that
    /// fails, the VM is gone.
    pub async fn adopt(
        vm: Box<dyn Vm>,
        identity: &Identity,
        waking: Waking,
        config: &Config,
    ) -> Result<Self, CallError> {
        let (vm, patience): (Arc<dyn Vm>, _) = (vm.into(), config.limit(5));
        let (agent, connected) = Agent::start(vm.clone(), patience);
        let guest = Self { vm, agent, capturing: Mutex::default(), patience };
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
            Ok(()) => Ok(guest),
            Err(error) => {
                guest.end().await;
                Err(error)
            }
        }
    }

    pub fn jail(&self) -> &Jail {
        self.vm.jail()
    }

    /// Kills the VM, and waits until nothing of it is left.
    pub async fn end(&self) {
        self.jail().kill();
        self.jail().stopped().await;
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
        };
        self.command(Request::Renew(renewal), limit).await?;
        if sent.elapsed() > CLOCK_TOLERANCE { self.set_clock().await } else { Ok(()) }
    }

    pub async fn status(&self, request: Request, limit: Duration) -> Result<Status, CallError> {
        match self.within_running_time(limit, self.call(request, |_, _| {})).await? {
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
    ) -> Result<Execution, CallError> {
        let cpu_before = self.jail().cpu_time();
        let mut output: [Vec<u8>; 3] = Default::default();
        let keep = |stream: AgentStream, bytes: Vec<u8>| {
            match (&listener, stream) {
                (Some(listener), AgentStream::Stdout) => listener.0(Stream::Stdout, &bytes),
                (Some(listener), AgentStream::Stderr) => listener.0(Stream::Stderr, &bytes),
                _ => {}
            }
            output[stream as usize].extend(bytes);
        };
        let (outcome, finished) = match self
            .within_running_time(timeout + 2 * self.patience, self.call(request, keep))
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
        let cut =
            |stream| finished.as_ref().is_some_and(|finished| finished.truncated.contains(&stream));
        let [stdout, stderr, value] = output;
        let has_value = outcome.is_success() && (!value.is_empty() || cut(AgentStream::Value));
        Ok(Execution {
            outcome,
            stdout,
            stderr,
            value: has_value.then(|| String::from_utf8_lossy(&value).into_owned()),
            stdout_truncated: cut(AgentStream::Stdout),
            stderr_truncated: cut(AgentStream::Stderr),
            value_truncated: cut(AgentStream::Value),
            cpu_time: match &finished {
                Some(finished) => finished.cpu_time,
                None => self.jail().cpu_time().saturating_sub(cpu_before),
            },
            interpreter_restarted: finished.is_some_and(|finished| finished.interpreter_restarted),
            rung: super::RUNG,
        })
    }

    /// Whether its pages are fetched as it needs them.
    pub fn is_paged(&self) -> bool {
        self.vm.pager().is_some()
    }

    /// The first pages that it had to wait for, if it is paged and still runs.
    pub async fn touched_pages(&self) -> Option<Runs> {
        self.vm.pager()?.touched().await.ok()
    }

    /// The guest's clock may have stood still too. It is thawed whatever becomes of that.
    pub(super) async fn thaw(&self) -> Result<(), CallError> {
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
        match self.within(limit, self.call(request, |_, _| {})).await? {
            Reply::Done => Ok(()),
            _ => Err(wrong_answer()),
        }
    }

    /// The agent has let a time limit pass, so only ending the VM can stop the code. Under a
    /// healthy monitor, it is the code that has wedged its guest.
    async fn end_silent_guest(&self) -> Result<Outcome, CallError> {
        let checked = self
            .within(self.patience, async {
                if let Some(pager) = self.vm.pager() {
                    pager.touched().await?;
                }
                Ok(self.vm.check_monitor().await?)
            })
            .await;
        match checked {
            Ok(()) => self.jail().kill_as_crashed(),
            Err(_) => self.jail().kill_as_lost("the monitor stopped answering"),
        }
        let stop = self.jail().stopped().await;
        checked.map(|()| Outcome::TimedOut).map_err(|_| CallError::Stopped(stop))
    }

    async fn call(
        &self,
        request: Request,
        mut on_output: impl FnMut(AgentStream, Vec<u8>),
    ) -> Result<Reply, CallError> {
        let mut replies = self.agent.send(request);
        loop {
            match replies.recv().await {
                Some(Reply::Output(stream, bytes)) => on_output(stream, bytes),
                Some(Reply::Failed(reason)) => return Err(CallError::Failed(reason)),
                Some(reply) => return Ok(reply),
                None => return Err(CallError::Stopped(self.jail().stopped().await)),
            }
        }
    }

    /// Like [`Self::within`], but the time that captures take does not count.
    async fn within_running_time<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        let expired = async {
            let (mut counted, mut remaining) = (*self.capturing.lock().await, limit);
            while !remaining.is_zero() {
                tokio::time::sleep(remaining).await;
                let total = *self.capturing.lock().await;
                remaining = total - std::mem::replace(&mut counted, total);
            }
        };
        tokio::select! {
            biased;
            result = work => result,
            () = expired => Err(CallError::Silent(limit)),
        }
    }

    pub(super) async fn within<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        tokio::time::timeout(limit, work).await.unwrap_or(Err(CallError::Silent(limit)))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.jail().kill();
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

fn wrong_answer() -> CallError {
    CallError::Failed("the guest agent gave the wrong kind of answer".into())
}

fn unix_time() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let filled = rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()));
    assert_eq!(filled, Ok(N), "the kernel fills any request of up to 256 random bytes");
    bytes
}
