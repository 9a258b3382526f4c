//! Running code in a sandbox, and what every call passes through.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use warmfork_protocol::{Reply, Request};

use super::{GuestStatus, Live, Sandbox};
use crate::callback::Bridge;
use crate::execution::Listener;
use crate::{Error, ErrorCode, Eval, Exec, Execution, Language, Limits, Outcome, lock};

pub(super) const MAX_CALLS_IN_FLIGHT: usize = 256;

/// A call under way, which keeps its sandbox from being idle.
pub(super) struct Visit {
    pub live: Arc<Live>,
    presence: Presence,
}

pub(super) struct Presence {
    sandbox: Sandbox,
    _slot: Option<OwnedSemaphorePermit>,
}

impl Sandbox {
    /// Asks the guest agent whether it is there.
    pub async fn ping(&self) -> Result<GuestStatus, Error> {
        let visit = self.visit(None).await?;
        let status = visit.live.guest.status(Request::Ping, visit.live.guest.patience).await;
        let status = status.map_err(|error| visit.explain(error))?;
        Ok(GuestStatus {
            python_version: status.python_version,
            numpy_version: status.numpy_version,
            language: if status.has_evaluator { Language::Node } else { Language::Python },
            rung: self.0.rung.as_str(),
        })
    }

    /// Runs a command until it exits. Jobs that it leaves in the background live on, but a timeout
    /// kills all that it started.
    ///
    /// ```no_run
    /// use std::time::Duration;
    /// use warmfork::{Exec, Limits, Sandbox};
    ///
    /// # async fn example(sandbox: Sandbox) -> Result<(), warmfork::Error> {
    /// let limits = Limits::default().timeout(Duration::from_secs(5));
    /// let execution = sandbox.exec(Exec::new(["sort"]).stdin("b\na\n").limits(limits)).await?;
    /// assert!(execution.outcome.is_success());
    /// assert_eq!(execution.stdout, b"a\nb\n");
    /// # Ok(())
    /// # }
    /// ```
    pub async fn exec(&self, exec: Exec) -> Result<Execution, Error> {
        exec.check()?;
        let Exec { argv, setting, stdin, limits, listener } = exec;
        self.run(limits, listener, None, |limits| Request::Exec { argv, limits, setting, stdin })
            .await
    }

    /// Runs Python in the warm interpreter. A timeout interrupts the code and keeps its names.
    pub async fn eval(&self, mut eval: Eval) -> Result<Execution, Error> {
        eval.check()?;
        let core = eval.callbacks.as_ref().map(|_| self.core()).transpose()?;
        let bridge = eval
            .callbacks
            .zip(core)
            .map(|(callbacks, core)| Bridge::new(callbacks, core.config.callback_limit()));
        eval.program.context =
            bridge.as_ref().map(|bridge| bridge.context("{}")).unwrap_or_default();
        self.run(eval.limits, eval.listener, bridge, |limits| Request::Eval {
            program: eval.program,
            limits,
        })
        .await
    }

    /// Raises `KeyboardInterrupt` in the Python code that runs. Its names stay.
    pub async fn interrupt(&self) -> Result<(), Error> {
        self.visit(None).await?.ask(Request::Interrupt, Duration::ZERO).await.map(drop)
    }

    /// Since when it has had no call. `None` while it has one.
    pub(crate) fn idle_since(&self) -> Option<Duration> {
        let state = lock(&self.0.state);
        (state.visits == 0).then_some(state.last_used)
    }

    pub(super) async fn call(&self) -> Result<Visit, Error> {
        self.visit(Some(&self.0.calls)).await
    }

    /// Takes one of `slots`, and wakes a sandbox that pauses when idle.
    pub(super) async fn visit(&self, slots: Option<&Arc<Semaphore>>) -> Result<Visit, Error> {
        let slot =
            slots.map(|slots| slots.clone().try_acquire_owned()).transpose().map_err(|_| {
                let message = format!(
                    "sandbox {} already has {MAX_CALLS_IN_FLIGHT} calls in flight",
                    self.id()
                );
                Error::new(ErrorCode::TooManyCalls, message)
            })?;
        self.check_may_act()?;
        // Ahead of the gate, behind which an idle pause looks at this.
        lock(&self.0.state).visits += 1;
        let presence = Presence { sandbox: self.clone(), _slot: slot };
        loop {
            let live = {
                let _open = self.0.gate.read().await;
                self.live()
            };
            let wakes = lock(&self.0.state).terms.idle_pause.is_some();
            match live {
                Err(error) if error.code() == ErrorCode::SandboxPaused && wakes => {
                    self.resume().await?;
                }
                live => return Ok(Visit { live: live?, presence }),
            }
        }
    }

    pub(super) fn note_use(&self) {
        if let Some(core) = self.0.core.upgrade() {
            lock(&self.0.state).last_used = core.config.clock.now();
        }
    }

    async fn run(
        &self,
        limits: Limits,
        listener: Option<Listener>,
        bridge: Option<Arc<Bridge>>,
        request: impl FnOnce(warmfork_protocol::Limits) -> Request,
    ) -> Result<Execution, Error> {
        let visit = self.call().await?;
        let live = &visit.live;
        let limits = limits.for_agent(live.guest.patience / 5)?;
        let stalls = live.guest.stalls();
        let execution = live.guest.run(request(limits), limits.timeout, listener, bridge).await;
        if live.guest.stalls() != stalls
            && execution.as_ref().is_ok_and(|it| it.outcome == Outcome::TimedOut)
        {
            let message =
                format!("sandbox {} ran out of time while it waited for its snapshot", self.id());
            return Err(Error::new(ErrorCode::Unavailable, message));
        }
        if let Some(core) = self.0.core.upgrade() {
            live.record_working_set(&core.snapshots);
        }
        execution.map_err(|error| visit.explain(error))
    }
}

impl Visit {
    /// For work that must not keep this guest's files, should it wait for another's turn.
    pub fn leave_guest(self) -> Presence {
        self.presence
    }

    /// For what the agent answers within `wait`.
    pub async fn ask(&self, request: Request, wait: Duration) -> Result<Reply, Error> {
        let guest = &self.live.guest;
        let reply = guest.reply(guest.agent.send(request));
        let reply = guest.within_running_time(wait + 2 * guest.patience, reply).await;
        reply.map_err(|error| self.explain(error))
    }

    pub fn explain(&self, error: crate::guest::CallError) -> Error {
        self.presence.sandbox.explain(&self.live, error)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.sandbox.note_use();
        lock(&self.sandbox.0.state).visits -= 1;
    }
}
