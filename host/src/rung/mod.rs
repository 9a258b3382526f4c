//! The one interface over every kind of isolation: warm a parent, run each snippet in a child.

mod availability;
mod embedded;
mod env;
mod kind;
mod lineage;
mod parent;
mod registry;
mod result;
mod snapshot;
mod spares;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
pub(crate) use availability::Findings;
pub use env::Env;
pub use kind::{Capabilities, Rung};
pub use parent::{ParentHandle, ParentState, WarmSpec};
pub use registry::{Lease, ParentRegistry, PoolStats};
pub use result::{RunError, SnippetResult};

use self::embedded::EmbeddedRung;
use self::snapshot::SnapshotRung;
use crate::{Controller, Error, ErrorCode};

/// A rung: one kind of isolation that runs Python snippets in children of a warm parent.
///
/// ```no_run
/// use warmfork::{Config, Controller, Env, Rung};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let rung = Controller::start(Config::from_env()?).await?.rung(Rung::MicroVm);
/// let result = rung.execute("print(n * 7)", &Env::default().var("n", 6)).await?;
/// assert_eq!(result.stdout, "42\n");
/// # Ok(())
/// # }
/// ```
#[async_trait]
pub trait ForkableSandbox: Send + Sync {
    /// The rung's name.
    fn name(&self) -> &'static str;

    /// What snippets on it can use.
    fn capabilities(&self) -> Capabilities;

    /// Fails, with the reason, if it cannot run here or is below the floor. The finding may be a
    /// few minutes old.
    async fn check_available(&self) -> Result<(), Error>;

    /// Where [`Self::execute`] keeps parents.
    fn registry(&self) -> &ParentRegistry;

    /// The parent that [`Self::execute`] needs, if no further module is wanted.
    async fn warm_spec(&self) -> Result<WarmSpec, Error>;

    /// Readies a parent. If `spec` has a base, that is in the registry.
    async fn warm(&self, spec: &WarmSpec) -> Result<ParentHandle, Error>;

    /// Runs `code` in a new child of `parent`, and ends the child. Nothing that the code does
    /// reaches the parent or a sibling.
    async fn run_forked(
        &self,
        parent: &ParentHandle,
        code: &str,
        env: &Env,
    ) -> Result<SnippetResult, RunError>;

    /// A parent that has imported `modules`, and will last for `lasting`. If the registry has
    /// none, one is built on the parent that holds the most of them.
    async fn parent_with(
        &self,
        modules: &BTreeSet<String>,
        lasting: Duration,
    ) -> Result<Lease, Error> {
        if self.capabilities().isolation.is_none() {
            let message = format!("the {} rung is not isolated, so it runs nothing", self.name());
            return Err(Error::new(ErrorCode::Unavailable, message));
        }
        self.check_available().await?;
        let (registry, root) = (self.registry(), self.warm_spec().await?);
        let mut wanted = root.clone();
        wanted.preload.extend(modules.iter().cloned());
        let base = match registry.nearest(&wanted, lasting) {
            Some(nearest) => nearest,
            None => registry.get_or_warm(&root, lasting, self.warm(&root)).await?,
        };
        wanted.preload = &wanted.preload - &base.contents();
        if wanted.preload.is_empty() {
            return Ok(base);
        }
        wanted.base_key = Some(base.spec().key());
        registry.get_or_warm(&wanted, lasting, self.warm(&wanted)).await
    }

    /// Runs `code` in a child of this rung's parent, which is warmed on first use. Concurrent calls
    /// fan out over one parent.
    async fn execute(&self, code: &str, env: &Env) -> Result<SnippetResult, RunError> {
        env.check(code)?;
        let parent = self.parent_with(&env.preload, env.longest_run()).await?;
        self.run_forked(&parent, code, env).await
    }
}

impl Controller {
    /// One rung. Those that fork a snapshot use the default one, which is built on first use.
    pub fn rung(&self, rung: Rung) -> Arc<dyn ForkableSandbox> {
        match rung.has_snapshots() {
            true => Arc::new(SnapshotRung { controller: self.clone(), rung, tag: None }),
            false => Arc::new(EmbeddedRung { controller: self.clone(), rung }),
        }
    }

    /// The rung of the snapshot `tag`, with that as its parent.
    pub async fn rung_of_snapshot(&self, tag: &str) -> Result<Arc<dyn ForkableSandbox>, Error> {
        let rung = Rung::of(&self.snapshots().summary(tag).await?.machine);
        Ok(Arc::new(SnapshotRung { controller: self.clone(), rung, tag: Some(tag.into()) }))
    }

    /// The warm parents of its rungs.
    pub fn registry(&self) -> &ParentRegistry {
        &self.0.parents
    }
}
