//! What a snippet is given.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use crate::build::check_modules;
use crate::callback::{check_name, check_shape};
use crate::error::check_range;
use crate::execution::{Listener, MAX_CODE_BYTES, MAX_OUTPUT_BYTES, MAX_VARIABLES_BYTES};
use crate::{Callbacks, Error, Rung, Stream};

/// What fits well within a parent's life.
const MAX_TIMEOUT: Duration = Duration::from_secs(3000);
/// What a parent must have left beyond a run's time limit.
const MARGIN: Duration = Duration::from_secs(60);

/// What a snippet is given.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Env {
    /// Copied into the child, as globals. By default `context` is `None` and `depth` is 0.
    pub vars: BTreeMap<String, Value>,
    /// Named source texts that run before the snippet, in order.
    pub tool_sources: Vec<(String, String)>,
    /// What it may call, beside `FINAL_VAR`.
    pub callbacks: Callbacks,
    /// Modules that its parent must have imported.
    pub preload: BTreeSet<String>,
    /// Up to 3,000 s. The default is 30 s on `monty` and `wasm`, and else 120 s.
    pub timeout: Option<Duration>,
    /// From 64 MiB to 64 GiB. The default is 512 MiB on `monty`, 1 GiB on `wasm`, and else the
    /// snapshot's size.
    pub memory_mib: Option<u64>,
    /// The most output that is kept. The default is 512 KiB.
    pub output_bytes: usize,
    /// Whether a last expression gives [`crate::Execution::value`].
    pub wants_value: bool,
    pub(crate) listener: Option<Listener>,
}

impl Default for Env {
    fn default() -> Self {
        Self {
            vars: [("context".into(), Value::Null), ("depth".into(), 0.into())].into(),
            tool_sources: Vec::new(),
            callbacks: Callbacks::default(),
            preload: BTreeSet::new(),
            timeout: None,
            memory_mib: None,
            output_bytes: 512 << 10,
            wants_value: false,
            listener: None,
        }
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

    /// Sets [`Env::callbacks`].
    pub fn callbacks(self, callbacks: Callbacks) -> Self {
        Self { callbacks, ..self }
    }

    /// Adds to [`Env::preload`].
    pub fn preload(mut self, module: impl Into<String>) -> Self {
        self.preload.insert(module.into());
        self
    }

    /// Sets [`Env::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets [`Env::memory_mib`].
    pub fn memory_mib(self, memory_mib: u64) -> Self {
        Self { memory_mib: Some(memory_mib), ..self }
    }

    /// Passes output to `listener` as it arrives. On `monty` and `wasm` that is at the end, as a
    /// snippet that they reject must have shown nothing.
    pub fn on_output(self, listener: impl Fn(Stream, &[u8]) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Listener(Arc::new(listener))), ..self }
    }

    pub(crate) fn check(&self, code: &str) -> Result<(), Error> {
        let tool_bytes: usize = self.tool_sources.iter().map(|(_, text)| text.len() + 1).sum();
        check_range("the code's size in bytes", tool_bytes + code.len(), 0..=MAX_CODE_BYTES)?;
        check_range("the output limit", self.output_bytes, 0..=MAX_OUTPUT_BYTES)?;
        check_range(
            "the timeout in seconds",
            self.timeout.unwrap_or_default().as_secs(),
            0..=MAX_TIMEOUT.as_secs(),
        )?;
        self.memory_mib
            .map(|mib| check_range("the memory in MiB", mib, 64..=65_536))
            .transpose()?;
        check_modules(&self.preload)?;
        self.callbacks.check()?;
        self.vars.keys().try_for_each(|name| check_name("a variable", name))?;
        check_shape(self.vars.values())
            .map_err(|limit| Error::invalid(format!("the variables are over the limit of {limit}")))
    }

    /// The variables as JSON, once [`Self::check`] has bounded their depth.
    pub(crate) fn encoded_vars(&self) -> Result<String, Error> {
        let encoded =
            serde_json::to_string(&self.vars).map_err(|error| Error::invalid(error.to_string()))?;
        check_range("the variables' size in bytes", encoded.len(), 0..=MAX_VARIABLES_BYTES)?;
        Ok(encoded)
    }

    /// The tools and then `code`, and how many lines the tools take.
    pub(crate) fn source(&self, code: &str) -> (String, u32) {
        // Editors put a byte order mark in front, and Python reads all three line ends alike.
        let clean = |text: &str| {
            text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
        };
        let tools: String = self.tool_sources.iter().map(|(_, text)| clean(text) + "\n").collect();
        let lines = tools.matches('\n').count() as u32;
        (tools + &clean(code), lines)
    }

    pub(crate) fn timeout_on(&self, rung: Rung) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(if rung.has_snapshots() { 120 } else { 30 }))
    }

    pub(crate) fn longest_run(&self) -> Duration {
        self.timeout_on(Rung::MicroVm) + MARGIN
    }
}
