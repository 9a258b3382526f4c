//! The one interface over every kind of isolation: warm a parent, run each snippet in a child.

mod microvm;
mod parent;

use std::collections::BTreeMap;

use async_trait::async_trait;
pub use microvm::MicroVm;
pub use parent::{ParentHandle, ParentRegistry, WarmSpec};
use serde_json::Value;

use crate::{Error, ErrorCode, Limits};

/// A rung: one kind of isolation that runs Python snippets in children of a warm parent.
///
/// ```no_run
/// use warmfork::{Config, Controller, Env, ForkableSandbox, MicroVm};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let rung = MicroVm::new(Controller::start(Config::from_env()?).await?);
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

    /// Fails, with the reason, if it cannot run here.
    async fn check_available(&self) -> Result<(), Error>;

    /// Where [`Self::execute`] keeps parents.
    fn registry(&self) -> &ParentRegistry;

    /// The parent that [`Self::execute`] needs.
    async fn warm_spec(&self) -> Result<WarmSpec, Error>;

    /// Readies a parent.
    async fn warm(&self, spec: &WarmSpec) -> Result<ParentHandle, Error>;

    /// Runs `code` in a new child of `parent`, and ends the child. Nothing that the code does
    /// reaches the parent or a sibling.
    async fn run_forked(
        &self,
        parent: &ParentHandle,
        code: &str,
        env: &Env,
    ) -> Result<SnippetResult, RunError>;

    /// Runs `code` in a child of this rung's parent, which is warmed on first use. Concurrent calls
    /// fan out over one parent.
    async fn execute(&self, code: &str, env: &Env) -> Result<SnippetResult, RunError> {
        if !self.capabilities().isolated {
            let message = format!("the {} rung is not isolated, so it runs nothing", self.name());
            return Err(Error::new(ErrorCode::Unavailable, message).into());
        }
        self.check_available().await?;
        let spec = self.warm_spec().await?;
        let parent = self.registry().get_or_warm(&spec, self.warm(&spec)).await?;
        self.run_forked(&parent, code, env).await
    }
}

/// What a rung offers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Snippets can call the caller's functions.
    pub host_callbacks: bool,
    /// Snippets can import modules outside the standard library.
    pub third_party_libs: bool,
    /// Snippets can define classes.
    pub classes: bool,
    /// The whole standard library is there.
    pub full_stdlib: bool,
    /// Snippets can reach a network.
    pub network: bool,
    /// A real boundary confines files, credentials, processes and the network.
    pub isolated: bool,
    /// Children are forks of a warm parent.
    pub warm_fork: bool,
    /// Cheaper rungs have lower ranks.
    pub preference_rank: i32,
}

/// What a snippet is given.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Env {
    /// Copied into the child, as globals.
    pub vars: BTreeMap<String, Value>,
    /// Named source texts that run before the snippet, in order.
    pub tool_sources: Vec<(String, String)>,
    /// The default is 120 s, and 512 KiB of output.
    pub limits: Limits,
}

impl Default for Env {
    fn default() -> Self {
        let limits =
            Limits::default().timeout(std::time::Duration::from_secs(120)).output_bytes(512 << 10);
        Self { vars: BTreeMap::new(), tool_sources: Vec::new(), limits }
    }
}

impl Env {
    /// Adds to [`Env::vars`].
    pub fn var(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.vars.insert(name.into(), value.into());
        self
    }

    /// Adds to [`Env::tool_sources`].
    pub fn tool_source(mut self, name: impl Into<String>, source: impl Into<String>) -> Self {
        self.tool_sources.push((name.into(), source.into()));
        self
    }
}

/// What a snippet did.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct SnippetResult {
    /// Variables for the caller to take over. A snippet's own assignments die with its child.
    pub updated_vars: BTreeMap<String, Value>,
    /// What it printed, then `[output truncated]` if that was cut, then any `error`.
    pub stdout: String,
    /// `execution_error:<Class>`, with the message and the line, if the snippet failed.
    pub error: Option<String>,
    /// The rung that ran it.
    pub rung: &'static str,
    /// The CPU time that it used.
    pub cpu_time: std::time::Duration,
}

/// Why a snippet has no result.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// This rung cannot run this code, and nothing observable happened. Another rung may be tried.
    #[error("the {backend} rung cannot run this code: {reason}")]
    Rejected {
        /// The rung.
        backend: &'static str,
        /// What it lacks.
        reason: String,
    },
    /// The machinery broke.
    #[error(transparent)]
    Fatal(#[from] Error),
}
