//! The `microvm` rung: a parent is a snapshot, and each snippet gets a KVM guest.

use async_trait::async_trait;
use tokio::sync::OnceCell;

use super::{
    Capabilities, Env, ForkableSandbox, ParentHandle, ParentRegistry, RunError, SnippetResult,
    WarmSpec,
};
use crate::microvm::RUNG;
use crate::{Controller, Error, ErrorCode, Eval, Execution, Fork, Outcome, joined};

const MAX_MESSAGE_CHARACTERS: usize = 500;

/// Runs each snippet in a microVM of its own.
pub struct MicroVm {
    controller: Controller,
    tag: OnceCell<String>,
    /// Whether a missing snapshot is built.
    is_default: bool,
}

/// The tag of a parent's snapshot.
struct Parent(String);

impl MicroVm {
    /// Forks the default Python snapshot, which is built on first use.
    pub fn new(controller: Controller) -> Self {
        Self { controller, tag: OnceCell::new(), is_default: true }
    }

    /// Forks the snapshot `tag`.
    pub fn with_snapshot(controller: Controller, tag: impl Into<String>) -> Self {
        Self { controller, tag: tag.into().into(), is_default: false }
    }
}

#[async_trait]
impl ForkableSandbox for MicroVm {
    fn name(&self) -> &'static str {
        RUNG
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            third_party_libs: true,
            classes: true,
            full_stdlib: true,
            isolated: true,
            warm_fork: true,
            preference_rank: 25,
            ..Capabilities::default()
        }
    }

    async fn check_available(&self) -> Result<(), Error> {
        self.controller.check_microvm()
    }

    fn registry(&self) -> &ParentRegistry {
        &self.controller.0.parents
    }

    async fn warm_spec(&self) -> Result<WarmSpec, Error> {
        let default_tag = || async { self.controller.0.default_tag().await.map(|(tag, _)| tag) };
        let tag = self.tag.get_or_try_init(default_tag).await?;
        let mut spec = WarmSpec::new(RUNG);
        spec.extra.insert("snapshot".into(), tag.clone());
        // A tag can be given to another snapshot. `warm` deals with one that is missing or damaged.
        if let Ok(snapshot) = self.controller.snapshots().load(tag).await {
            spec.extra.insert("digest".into(), snapshot.summary.id.clone());
        }
        Ok(spec)
    }

    async fn warm(&self, spec: &WarmSpec) -> Result<ParentHandle, Error> {
        let tag = spec.extra.get("snapshot").filter(|_| spec.backend == RUNG);
        let tag =
            tag.ok_or_else(|| Error::invalid("a microvm spec names its `snapshot` in `extra`"))?;
        if self.is_default && self.tag.get() == Some(tag) {
            self.controller.default_snapshot(|step| tracing::info!("{step}")).await?;
        }
        let detail = self.controller.snapshots().detail(tag).await?;
        let is_loaded = |module: &&String| *module == "numpy" || detail.preload.contains(module);
        if let Some(module) = spec.preload.iter().find(|module| !is_loaded(module)) {
            let message = format!("snapshot {tag} was not built with {module} preloaded");
            return Err(Error::new(ErrorCode::SnapshotIncompatible, message));
        }
        Ok(ParentHandle::new(spec.clone(), Parent(tag.clone())))
    }

    async fn run_forked(
        &self,
        parent: &ParentHandle,
        code: &str,
        env: &Env,
    ) -> Result<SnippetResult, RunError> {
        let Parent(tag) =
            parent.state().ok_or_else(|| Error::invalid("that parent is another rung's"))?;
        let tools: String =
            env.tool_sources.iter().map(|(_, source)| format!("{source}\n")).collect();
        let mut eval = Eval::script("<snippet>", tools.clone() + code).last().limits(env.limits);
        if !env.vars.is_empty() {
            eval.program.variables = serde_json::json!(env.vars).to_string();
        }
        eval.check()?;

        let (controller, fork) = (self.controller.clone(), Fork::new(tag));
        // A task of its own, so that the child is deleted even if the caller leaves.
        let run = tokio::spawn(async move {
            let child = controller.fork(fork).await?.remove(0);
            let execution = child.eval(eval).await;
            let _ = child.delete().await;
            execution
        });
        Ok(result(joined(run).await?, tools.matches('\n').count()))
    }
}

fn result(execution: Execution, tool_lines: usize) -> SnippetResult {
    let mut stdout = String::from_utf8_lossy(&execution.stdout).into_owned();
    if execution.stdout_truncated {
        // The cut may have split a character.
        stdout.truncate(stdout.strip_suffix(char::REPLACEMENT_CHARACTER).unwrap_or(&stdout).len());
        stdout.push_str("\n[output truncated]");
    }
    let error = (!execution.outcome.is_success()).then(|| {
        let summary: String =
            execution.outcome.to_string().chars().take(MAX_MESSAGE_CHARACTERS).collect();
        match &execution.outcome {
            Outcome::Raised(crate::Exception { line: Some(line), .. })
                if *line as usize > tool_lines =>
            {
                format!("execution_error:{summary} (line {})", *line as usize - tool_lines)
            }
            _ => format!("execution_error:{summary}"),
        }
    });
    if let Some(error) = &error {
        stdout.extend((!stdout.is_empty() && !stdout.ends_with('\n')).then_some('\n'));
        stdout.push_str(error);
    }
    SnippetResult {
        stdout,
        error,
        rung: RUNG,
        cpu_time: execution.cpu_time,
        ..SnippetResult::default()
    }
}
