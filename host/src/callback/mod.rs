//! Functions of the caller's that code in a sandbox may call.

mod bridge;
mod shape;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use bridge::Bridge;
use futures_util::future::BoxFuture;
use serde_json::{Map, Value};
pub(crate) use shape::check_shape;

use crate::Error;
use crate::error::check_range;

/// Built in: it reports a value to the caller, and names it as the answer.
pub(crate) const FINAL_VAR: &str = "FINAL_VAR";
const MAX_CALLBACKS: usize = 256;
const MAX_NAME_BYTES: usize = 64;

/// One call of a callback. All of it comes from the sandbox's code, so trust none of it.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Call {
    /// The callback's name.
    pub name: String,
    /// Its positional arguments.
    pub args: Vec<Value>,
    /// Its named ones.
    pub kwargs: Map<String, Value>,
}

impl Call {
    /// A call of `name` with these positional arguments.
    pub fn new(name: impl Into<String>, args: impl IntoIterator<Item = Value>) -> Self {
        Self { name: name.into(), args: args.into_iter().collect(), kwargs: Map::new() }
    }

    /// The parameter at `position`, which may also be given as `name`.
    pub fn argument(&self, position: usize, name: &str) -> Option<&Value> {
        self.args.get(position).or_else(|| self.kwargs.get(name))
    }
}

/// Why a callback failed. The code gets `RuntimeError("bridge_error:<Kind>")`, and never a message,
/// which might hold a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("bridge_error:{0}")]
pub struct CallbackError(String);

impl CallbackError {
    /// `kind` is a name such as `KeyError`. Anything else is passed on as `Error`.
    pub fn new(kind: &str) -> Self {
        Self(if is_name(kind) { kind } else { "Error" }.into())
    }

    /// One of ours, with the limit that it is about.
    pub(crate) fn over(kind: &str, limit: &str) -> Self {
        Self(format!("{kind} (the limit is {limit})"))
    }
}

type Function = dyn Fn(Call) -> BoxFuture<'static, Result<Value, CallbackError>> + Send + Sync;

/// Callbacks by name. Each becomes a global function in the sandbox.
///
/// ```
/// use warmfork::{CallbackError, Callbacks};
///
/// // In the sandbox: `await double(21)`.
/// let callbacks = Callbacks::default().with("double", async |call| {
///     let number = call.argument(0, "n").and_then(|n| n.as_i64());
///     Ok((2 * number.ok_or(CallbackError::new("TypeError"))?).into())
/// });
/// ```
#[derive(Clone, Default)]
pub struct Callbacks {
    /// Each with whether its stub is awaited.
    functions: BTreeMap<String, (bool, Arc<Function>)>,
    has_fired: Arc<AtomicBool>,
}

impl Callbacks {
    /// Adds one that the code awaits, so that its calls can overlap. A call has 60 s, and is
    /// cancelled if its run ends first.
    pub fn with<F>(
        self,
        name: impl Into<String>,
        function: impl Fn(Call) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Value, CallbackError>> + Send + 'static,
    {
        self.add(name.into(), true, Arc::new(move |call| Box::pin(function(call))))
    }

    /// Adds one that the code calls like any function. One named `FINAL_VAR` is told of each value
    /// that the code reports, as it does so.
    pub fn with_sync<F>(
        self,
        name: impl Into<String>,
        function: impl Fn(Call) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Value, CallbackError>> + Send + 'static,
    {
        self.add(name.into(), false, Arc::new(move |call| Box::pin(function(call))))
    }

    /// Their names.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.functions.keys().map(String::as_str)
    }

    /// Calls one. After this its run is never passed to another rung.
    pub async fn call(&self, call: Call) -> Result<Value, CallbackError> {
        let (_, function) =
            self.functions.get(&call.name).ok_or(CallbackError::new("NotAllowed"))?;
        self.note_firing();
        function(call).await
    }

    fn add(mut self, name: String, is_async: bool, function: Arc<Function>) -> Self {
        self.functions.insert(name, (is_async, function));
        self
    }

    fn note_firing(&self) {
        self.has_fired.store(true, Ordering::SeqCst);
    }

    /// The same functions, for one run, with its own record of whether any has fired.
    pub(crate) fn afresh(&self) -> Self {
        Self { functions: self.functions.clone(), has_fired: Arc::default() }
    }

    pub(crate) fn has_fired(&self) -> bool {
        self.has_fired.load(Ordering::SeqCst)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_range("the number of callbacks", self.functions.len(), 0..=MAX_CALLBACKS)?;
        self.names().try_for_each(|name| check_name("a callback", name))
    }
}

impl fmt::Debug for Callbacks {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.names()).finish()
    }
}

fn is_name(text: &str) -> bool {
    text.len() <= MAX_NAME_BYTES && ruff_python_stdlib::identifiers::is_identifier(text)
}

pub(crate) fn check_name(what: &str, name: &str) -> Result<(), Error> {
    if is_name(name) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{:?} cannot name {what}: use a Python identifier of at most {MAX_NAME_BYTES} bytes",
        name.chars().take(80).collect::<String>()
    )))
}
