//! Starting a guest's start command, and waiting until it is ready.

use std::time::{Duration, Instant};

use warmfork_protocol::{Reply, Request, ServiceState, Setting, Status};

use super::{CallError, Guest, wrong_answer};
use crate::launch::{Language, Launch, Ready, ReadyCheck, show_command};
use crate::log::Log;
use crate::{Config, Limits, Outcome};

const FIRST_POLL: Duration = Duration::from_millis(5);
const LONGEST_POLL: Duration = Duration::from_millis(250);
/// A command that uses no CPU for this long is waiting for something.
const IDLE_SPAN: Duration = Duration::from_millis(50);

impl Guest {
    /// Makes a child without a VM what a snapshot's memory would have made it.
    pub async fn wake(&self, launch: &Launch, config: &Config) -> Result<(), CallError> {
        if self.start_service(launch, config).await?
            && let Some(ready) = &launch.ready
        {
            self.await_ready(ready, config, &Log::silent()).await?;
        }
        if launch.language == Some(Language::Node) {
            self.start_evaluator(launch, config).await?;
        }
        Ok(())
    }

    /// Returns whether there is one to start.
    pub async fn start_service(&self, launch: &Launch, config: &Config) -> Result<bool, CallError> {
        let argv = launch.start_command();
        if argv.is_empty() || launch.has_finished {
            return Ok(false);
        }
        let shown = show_command(&argv);
        match self.command(Request::StartService { argv }, config.limit(30)).await {
            Err(CallError::Failed(reason)) => {
                Err(CallError::Failed(format!("cannot run the start command `{shown}`: {reason}")))
            }
            started => started.map(|()| true),
        }
    }

    pub async fn start_evaluator(
        &self,
        launch: &Launch,
        config: &Config,
    ) -> Result<Status, CallError> {
        let wants_node = launch.language == Some(Language::Node);
        let request = Request::StartEvaluator { wants_node, preload: launch.node_modules.clone() };
        self.status(request, config.limit(300)).await
    }

    /// Fails as soon as the start command does.
    pub async fn await_ready(
        &self,
        ready: &Ready,
        config: &Config,
        log: &Log,
    ) -> Result<ServiceState, CallError> {
        let (started, limit) = (Instant::now(), config.limit(ready.timeout_secs.min(86_400)));
        let mut pause = FIRST_POLL;
        loop {
            let (tried, left) = (Instant::now(), limit.saturating_sub(started.elapsed()));
            let fault = self.try_ready(ready, left.max(config.limit(1))).await?;
            let state = self.watch_service(log).await?;
            let Some(fault) = fault else { return Ok(state) };
            let failure = match failure_of(&state) {
                Some(failure) => format!("{failure}, before the ready check ({ready}) passed"),
                None if started.elapsed() < limit => {
                    // A check that is slow itself leaves half the time to what it waits for.
                    tokio::time::sleep(pause.max(tried.elapsed().min(config.limit(1)))).await;
                    pause = (pause * 2).min(LONGEST_POLL);
                    continue;
                }
                None => format!(
                    "the ready check ({ready}) did not pass in {} s: {fault}",
                    limit.as_secs()
                ),
            };
            return Err(CallError::Failed(log.explain(&failure)));
        }
    }

    /// For a start command with no ready check: until it ends, or waits for something.
    pub async fn await_idle(&self, config: &Config, log: &Log) -> Result<ServiceState, CallError> {
        let (started, mut used) = (Instant::now(), None);
        loop {
            let state = self.watch_service(log).await?;
            let is_idle = used.replace(state.cpu_time) == Some(state.cpu_time);
            if !state.is_running || is_idle || started.elapsed() > config.limit(10) {
                return Ok(state);
            }
            tokio::time::sleep(IDLE_SPAN * config.time_scale.max(1)).await;
        }
    }

    /// As `docker stop` does: SIGTERM, and SIGKILL after 10 s.
    pub async fn stop_service(&self, config: &Config, log: &Log) -> Result<(), CallError> {
        let (started, mut is_asked) = (Instant::now(), false);
        let stop = async {
            while let state @ ServiceState { is_running: true, .. } =
                self.watch_service(log).await?
            {
                let is_forced = state.ending.is_some() || started.elapsed() > config.limit(10);
                if !std::mem::replace(&mut is_asked, true) || is_forced {
                    self.command(Request::StopService { is_forced }, self.patience).await?;
                }
                tokio::time::sleep(FIRST_POLL * config.time_scale.max(1)).await;
            }
            Ok(())
        };
        self.within(config.limit(30), stop).await
    }

    async fn watch_service(&self, log: &Log) -> Result<ServiceState, CallError> {
        let Reply::Service(state) = self.ask(Request::WatchService, self.patience).await? else {
            return Err(wrong_answer());
        };
        log.output(&state.log);
        Ok(state)
    }

    /// What is wrong, unless it passes.
    async fn try_ready(
        &self,
        ready: &Ready,
        timeout: Duration,
    ) -> Result<Option<String>, CallError> {
        let limits = |timeout| {
            let limits = Limits::default().timeout(timeout).output_bytes(2048);
            limits.for_agent(self.patience / 5).map_err(CallError::Host)
        };
        // A server that is not up yet may take a connection and never answer it.
        let probe = |port, http_target| {
            Ok::<_, CallError>(Request::Probe {
                port,
                http_target,
                limits: limits(timeout.min(self.patience))?,
            })
        };
        let request = match ready.check.clone() {
            ReadyCheck::Command(argv) => Request::Exec {
                argv,
                limits: limits(timeout)?,
                setting: Setting::default(),
                stdin: Vec::new(),
            },
            ReadyCheck::Port(port) => probe(port, None)?,
            ReadyCheck::Http { port, target } => probe(port, Some(target))?,
        };
        let tried = self.run(request, timeout, None, None).await?;
        let said = crate::log::plain(&[tried.stdout, tried.stderr].concat());
        Ok(match tried.outcome {
            Outcome::Exited(0) => None,
            Outcome::Exited(_) if !said.trim().is_empty() => Some(said.trim().into()),
            outcome => Some(format!("it {}", outcome.describe())),
        })
    }
}

/// What went wrong with a start command, if anything has.
pub(crate) fn failure_of(state: &ServiceState) -> Option<String> {
    let outcome = Outcome::of_ending(state.ending.clone()?);
    (!outcome.is_success()).then(|| format!("the start command {}", outcome.describe()))
}
