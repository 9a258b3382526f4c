//! What a stage does in its sandbox, on any rung.

use warmfork_protocol::ServiceState;

use super::plan::{Plan, Work};
use crate::guest::{CallError, Guest, failure_of};
use crate::launch::{Launch, show_command};
use crate::log::Log;
use crate::{Config, Language};

impl Plan {
    pub fn title(&self, index: usize) -> String {
        let what = match &self.stages[index].work {
            Work::Step(step, _) | Work::AfterReady(step, _) => step.to_string(),
            Work::Start => "start".into(),
            Work::Finish => format!("warm {} on the {} rung", self.build.tag, self.rung),
        };
        format!("[{}/{}] {what}", index + 1, self.stages.len())
    }

    pub fn failure_title(&self, index: usize) -> String {
        let tag = &self.build.tag;
        match &self.stages[index].work {
            Work::Step(step, _) | Work::AfterReady(step, _) => {
                let place =
                    step.place.as_ref().map(|place| format!("{place}: ")).unwrap_or_default();
                format!("{tag}: {place}the step to {step} failed")
            }
            Work::Start | Work::Finish => tag.clone(),
        }
    }

    /// Starts the start command, unless `is_started`, and waits until it is ready. Returns whether
    /// it has run to its end.
    pub async fn get_ready(
        &self,
        guest: &Guest,
        is_started: bool,
        config: &Config,
        log: &Log,
    ) -> Result<bool, CallError> {
        let (launch, command) = (&self.launch, self.launch.start_command());
        let must_work =
            self.names_its_start() || launch.ready.is_some() || !self.build.after_ready.is_empty();
        let tolerate = |failure: String| {
            if must_work {
                return Err(CallError::Failed(log.explain(&failure)));
            }
            log.say(&format!("warning: {failure}; it came with the image, so the build goes on"));
            Ok(true)
        };
        let is_starting = !is_started && !command.is_empty();
        if is_starting {
            log.say(&format!("starting `{}`", show_command(&command)));
            match guest.start_service(launch, config).await {
                Err(CallError::Failed(failure)) => return tolerate(failure),
                started => started?,
            };
        }
        let state = match &launch.ready {
            Some(ready) => guest.await_ready(ready, config, log).await?,
            None if is_starting => guest.await_idle(config, log).await?,
            None => ServiceState::default(),
        };
        match failure_of(&state) {
            Some(failure) => tolerate(failure),
            None if state.is_running && launch.ready.is_none() => {
                log.say("it has no ready check, and is taken to be ready; add one to be sure");
                Ok(false)
            }
            None => Ok(!state.is_running),
        }
    }

    /// Returns the launch to store, with the language that the image has turned out to have.
    pub async fn start_evaluator(
        &self,
        guest: &Guest,
        config: &Config,
    ) -> Result<Launch, CallError> {
        let mut launch = self.launch.clone();
        if matches!(launch.language, None | Some(Language::Node))
            && guest.start_evaluator(&launch, config).await?.has_evaluator
        {
            launch.language = Some(Language::Node);
        }
        Ok(launch)
    }
}
