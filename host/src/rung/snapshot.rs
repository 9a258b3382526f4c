//! The `forkserver`, `container` and `microvm` rungs: a snapshot is the parent, and each snippet
//! gets a Linux system with the guest agent in it.

use std::sync::Arc;

use async_trait::async_trait;
use warmfork_protocol::{Program, Request};
use warmfork_snapshots::{Snapshot, Summary};
use warmfork_snippet::FILE_NAME;

use super::result::Bounds;
use super::spares::Spares;
use super::{
    Capabilities, Env, ForkableSandbox, ParentHandle, ParentRegistry, ParentState, RunError, Rung,
    SnippetResult, WarmSpec,
};
use crate::callback::Bridge;
use crate::guest::{CallError, Guest, Identity, Waking};
use crate::namespaces::Purpose;
use crate::{Controller, Error, ErrorCode, Limits};

pub(super) struct SnapshotRung {
    pub controller: Controller,
    pub rung: Rung,
    /// `None` for the default snapshot.
    pub tag: Option<String>,
}

/// A microVM's parent. A layer has no tag, so it is held, which keeps its files.
enum Stored {
    Tagged(String),
    Layer(Arc<Snapshot>),
}

impl ParentState for Stored {}

#[async_trait]
impl ForkableSandbox for SnapshotRung {
    fn name(&self) -> &'static str {
        self.rung.as_str()
    }

    fn capabilities(&self) -> Capabilities {
        self.rung.capabilities()
    }

    async fn check_available(&self) -> Result<(), Error> {
        let core = &self.controller.0;
        core.check_rung(self.rung).await?;
        match self.tag {
            Some(_) => Ok(()),
            None => core.check_default_snapshot(self.rung).await,
        }
    }

    fn registry(&self) -> &ParentRegistry {
        self.controller.registry()
    }

    async fn warm_spec(&self) -> Result<WarmSpec, Error> {
        let (tag, summary) = match &self.tag {
            Some(tag) => (tag.clone(), self.controller.snapshots().summary(tag).await?),
            None => self.default_snapshot().await?,
        };
        self.controller.0.approvals.check(&tag, &summary)?;
        let mut spec = WarmSpec::new(self.name());
        spec.preload = summary.machine.preload.into_iter().chain(["numpy".into()]).collect();
        // A tag can be given to another snapshot. The digest also stands for its limits.
        spec.extra = [("snapshot".into(), tag), ("digest".into(), summary.id)].into();
        Ok(spec)
    }

    async fn warm(&self, spec: &WarmSpec) -> Result<ParentHandle, Error> {
        let core = &self.controller.0;
        core.check_rung(self.rung).await?;
        let tag = spec.extra.get("snapshot").filter(|_| spec.backend == self.name());
        let tag = tag.ok_or_else(|| {
            Error::invalid(format!("a {} spec names its `snapshot` in `extra`", self.rung))
        })?;
        let base = spec.base_key.as_ref().map(|key| {
            self.registry()
                .acquire(key)
                .ok_or_else(|| Error::invalid(format!("the base {key} is not in the pool")))
        });
        let base = base.transpose()?;
        crate::build::check_modules(&spec.preload)?;
        // Every parent has numpy, if its image does.
        let mut modules: Vec<_> =
            spec.preload.iter().filter(|name| *name != "numpy").cloned().collect();

        let snapshot = match base.as_ref().and_then(|base| base.state()) {
            Some(Stored::Layer(snapshot)) => snapshot.clone(),
            _ => self.load(tag).await?,
        };
        let (machine, spec) = (&snapshot.summary.machine, spec.clone());
        modules.retain(|name| !machine.preload.contains(name));
        if self.rung == Rung::MicroVm {
            let stored = match modules.is_empty() {
                true if base.is_none() => Stored::Tagged(tag.clone()),
                _ => Stored::Layer(core.import_into_layer(&snapshot, modules).await?.into()),
            };
            return Ok(ParentHandle::new(spec, stored));
        }
        let parent = match base.as_ref().and_then(|base| base.state::<Spares>()) {
            Some(base) => base.parent.layer(modules, &core.config).await?,
            None => {
                core.start_parent(
                    &snapshot,
                    [machine.preload.clone(), modules].concat(),
                    Purpose::Snippets,
                )
                .await?
            }
        };
        Ok(ParentHandle::new(spec, Spares::new(parent, u64::from(machine.memory_mib) << 20)))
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
        let ((source, tool_lines), timeout) = (env.source(code), env.timeout_on(self.rung));
        let bridge = Bridge::new(env.callbacks.clone(), core.config.callback_limit());
        let program = Program {
            is_rich: false,
            source,
            file_name: (!env.wants_value).then(|| FILE_NAME.into()),
            context: bridge.context(&env.encoded_vars()?),
            is_last: true,
            sandbox_expires_in: Some(timeout + core.config.limit(5)),
        };
        let limits = Limits::default().timeout(timeout).output_bytes(env.output_bytes);
        let request = Request::Eval { program, limits: limits.for_agent(core.config.limit(1))? };

        let memory_bytes = env.memory_mib.map(|mib| mib << 20);
        let run = async |guest: &Guest| {
            guest.run(request, timeout, env.listener.clone(), Some(bridge)).await
        };
        let is_ours = parent.spec().backend == self.name();
        let (execution, size_bytes) = match (parent.state::<Spares>(), parent.state::<Stored>()) {
            (Some(spares), _) if is_ours => {
                (run(&spares.take(core, memory_bytes).await?).await, spares.memory_bytes)
            }
            (_, Some(stored)) if is_ours => {
                let snapshot = match stored {
                    Stored::Tagged(tag) => self.load(tag).await?,
                    Stored::Layer(snapshot) => snapshot.clone(),
                };
                let identity = Identity {
                    memory_limit_bytes: memory_bytes,
                    ..Identity::named(core.new_id("run"))
                };
                let turn = core.microvm()?.starts.acquire().await;
                let live = core
                    .start_vm(&snapshot, identity.id.clone(), &identity, Waking::Renewed)
                    .await?;
                drop(turn);
                let execution = run(&live.guest).await;
                live.guest.end().await;
                (execution, u64::from(snapshot.summary.machine.memory_mib) << 20)
            }
            _ => return Err(Error::invalid("that parent is another rung's").into()),
        };
        let memory_mib = env.memory_mib.or(Some(size_bytes >> 20));
        Ok(SnippetResult::new(
            execution.map_err(lost)?,
            &Bounds { tool_lines, timeout: Some(timeout), memory_mib },
        ))
    }
}

impl SnapshotRung {
    async fn load(&self, tag: &str) -> Result<Arc<Snapshot>, Error> {
        let snapshot = self.controller.snapshots().load(tag).await?;
        self.controller.0.approvals.check(tag, &snapshot.summary)?;
        match Rung::of(&snapshot.summary.machine) {
            rung if rung == self.rung => Ok(snapshot),
            other => {
                let message =
                    format!("snapshot {tag} is of the {other} rung, not of {}", self.rung);
                Err(Error::new(ErrorCode::SnapshotIncompatible, message))
            }
        }
    }

    async fn default_snapshot(&self) -> Result<(String, Summary), Error> {
        let (core, snapshots) = (&self.controller.0, self.controller.snapshots());
        let tag = core.default_tag(self.rung).await?;
        // While it has a parent, it is known to run here.
        if let Ok(summary) = snapshots.summary(&tag).await
            && self.registry().stats().by_kind.contains_key(self.name())
        {
            return Ok((tag, summary));
        }
        let tag =
            self.controller.default_snapshot_on(self.rung, |step| tracing::info!("{step}")).await?;
        snapshots.summary(&tag).await.map(|summary| (tag, summary))
    }
}

fn lost(error: CallError) -> Error {
    Error::new(ErrorCode::SandboxLost, format!("the snippet's sandbox was lost: {error}"))
}
