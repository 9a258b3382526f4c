//! The `monty` and `wasm` rungs, whose interpreters come with warmfork and need no image.

use std::sync::Arc;

use async_trait::async_trait;
use warmfork_snippet::{Failure, Ran, Snippet};

use super::result::Bounds;
use super::{
    Capabilities, Env, ForkableSandbox, ParentHandle, ParentRegistry, ParentState, RunError, Rung,
    SnippetResult, WarmSpec,
};
use crate::callback::Bridge;
use crate::controller::Core;
use crate::reapers::{Label, MAX_AGE};
use crate::{Controller, Error, ErrorCode, Execution, Outcome, Stream, blocking};

pub(super) struct EmbeddedRung {
    pub controller: Controller,
    pub rung: Rung,
}

pub(crate) enum Interpreter {
    Monty { parent: warmfork_monty::Parent, _label: Option<Label> },
    Wasm(Box<warmfork_wasm::Parent>),
}

impl ParentState for Interpreter {
    fn is_alive(&self) -> bool {
        !matches!(self, Self::Monty { parent, .. } if !parent.is_alive())
    }

    /// Each is one small parent, which a snippet passes through on its way up. In a pool of two
    /// they would evict the parent that it is on its way to.
    fn takes_a_place(&self) -> bool {
        false
    }

    fn close(&self) {
        if let Self::Monty { parent, .. } = self {
            parent.close();
        }
    }
}

#[async_trait]
impl ForkableSandbox for EmbeddedRung {
    fn name(&self) -> &'static str {
        self.rung.as_str()
    }

    fn capabilities(&self) -> Capabilities {
        self.rung.capabilities()
    }

    async fn check_available(&self) -> Result<(), Error> {
        self.controller.0.check_rung(self.rung).await
    }

    fn registry(&self) -> &ParentRegistry {
        self.controller.registry()
    }

    async fn warm_spec(&self) -> Result<WarmSpec, Error> {
        Ok(WarmSpec::new(self.name()))
    }

    async fn warm(&self, spec: &WarmSpec) -> Result<ParentHandle, Error> {
        self.check_available().await?;
        if *spec != WarmSpec::new(self.name()) {
            return Err(Error::invalid(format!(
                "the {} rung has one parent, and preloads nothing",
                self.rung
            )));
        }
        let (core, cache_dir) = (&self.controller.0, self.controller.0.config.cache_dir.clone());
        let started = match self.rung {
            Rung::Monty => core.start_monty().await,
            _ => blocking(move || {
                warmfork_wasm::Parent::load(&cache_dir, &|step| tracing::info!("{step}"))
            })
            .await
            .map(|parent| Interpreter::Wasm(parent.into()))
            .map_err(unavailable),
        };
        match started {
            Ok(interpreter) => Ok(ParentHandle::new(spec.clone(), interpreter)),
            Err(error) => Err(core.note_failure(self.rung, error).await),
        }
    }

    async fn run_forked(
        &self,
        parent: &ParentHandle,
        code: &str,
        env: &Env,
    ) -> Result<SnippetResult, RunError> {
        let core = &self.controller.0;
        core.check_floor(self.rung, None)?;
        env.check(code)?;
        let interpreter =
            parent.state::<Interpreter>().filter(|_| parent.spec().backend == self.name());
        let interpreter =
            interpreter.ok_or_else(|| Error::invalid("that parent is another rung's"))?;
        let ((source, tool_lines), callbacks) = (env.source(code), env.callbacks.clone());
        let bridge = Bridge::new(callbacks, core.config.callback_limit());
        let serving = bridge.clone();
        let memory_mib = env.memory_mib.unwrap_or(if self.rung == Rung::Wasm { 1024 } else { 512 });
        let bounds = Bounds {
            tool_lines,
            timeout: Some(env.timeout_on(self.rung)),
            memory_mib: Some(memory_mib),
        };
        let snippet = Snippet {
            source,
            wants_value: env.wants_value,
            context: bridge.context(&env.encoded_vars()?),
            timeout: env.timeout_on(self.rung),
            output_bytes: env.output_bytes,
            memory_bytes: memory_mib << 20,
            bridge: Arc::new(move |request| Box::pin(serving.clone().serve(request))),
        };
        let ran = match interpreter {
            Interpreter::Monty { parent, .. } => parent.run(snippet).await,
            Interpreter::Wasm(parent) => parent.run(snippet).await,
        };
        let Ran { ending, output, truncated, cpu_time } = ran.map_err(|failure| match failure {
            Failure::Rejected(reason) => RunError::Rejected { backend: self.name(), reason },
            Failure::Broken(reason) => Error::new(
                ErrorCode::SandboxLost,
                format!("the {} rung broke: {reason}", self.rung),
            )
            .into(),
        })?;
        let execution =
            Execution::new(self.rung, Outcome::of_ending(ending), output, &truncated, cpu_time);
        if let Some(listener) = &env.listener {
            listener.0(Stream::Stdout, &execution.stdout);
            listener.0(Stream::Stderr, &execution.stderr);
        }
        Ok(SnippetResult::new(bridge.complete(execution), &bounds))
    }
}

impl Core {
    pub(super) async fn start_monty(&self) -> Result<Interpreter, Error> {
        let parent =
            warmfork_monty::Parent::start(self.config.clock.expiry()).await.map_err(unavailable)?;
        Ok(Interpreter::Monty {
            _label: self.labels().add(Rung::Monty, parent.pid(), Some(MAX_AGE)),
            parent,
        })
    }
}

pub(super) fn unavailable(failure: Failure) -> Error {
    Error::new(ErrorCode::Unavailable, failure.to_string())
}
