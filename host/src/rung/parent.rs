//! A warm parent, and what describes one.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use sha2::{Digest, Sha256};

/// Describes a parent. Equal keys mean parents that can stand in for each other.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WarmSpec {
    /// The rung.
    pub backend: String,
    /// The modules that it must have imported, beyond those of its base.
    pub preload: BTreeSet<String>,
    /// The key of the spec that it extends.
    pub base_key: Option<String>,
    /// The rung's own settings.
    pub extra: BTreeMap<String, String>,
}

impl WarmSpec {
    /// A spec for the rung `backend`, with nothing else set.
    pub fn new(backend: impl Into<String>) -> Self {
        Self { backend: backend.into(), ..Self::default() }
    }

    /// The first 16 hex digits of SHA-256 over the four fields, as a compact JSON array.
    ///
    /// ```
    /// let mut spec = warmfork::WarmSpec::new("firecracker");
    /// spec.extra.insert("snapshot".into(), "pyagent".into());
    /// assert_eq!(spec.key(), "a7329fbf0ed1c584");
    /// ```
    pub fn key(&self) -> String {
        let extra: Vec<_> = self.extra.iter().collect();
        let fields = serde_json::json!([self.backend, self.preload, self.base_key, extra]);
        hex::encode(&Sha256::digest(fields.to_string())[..8])
    }
}

/// Whatever a rung needs to fork from a parent. Dropping it must end the parent.
pub trait ParentState: Any + Send + Sync {
    /// Whether it can still be forked.
    fn is_alive(&self) -> bool {
        true
    }

    /// Whether it counts toward the registry's capacity, which is sized for whole interpreters.
    fn takes_a_place(&self) -> bool {
        true
    }

    /// Ends it now, with any children, though handles to it remain. It may be called again.
    fn close(&self) {}
}

/// A rung's warmed state. It ends when its last clone is dropped.
#[derive(Clone)]
pub struct ParentHandle {
    spec: Arc<WarmSpec>,
    state: Arc<dyn ParentState>,
    /// The parent that it is a layer of. The registry links them.
    pub(super) base: Option<Arc<Self>>,
}

impl ParentHandle {
    /// Wraps a parent of `spec`.
    pub fn new(spec: WarmSpec, state: impl ParentState) -> Self {
        Self { spec: spec.into(), state: Arc::new(state), base: None }
    }

    /// What it was warmed for.
    pub fn spec(&self) -> &WarmSpec {
        &self.spec
    }

    /// The rung's own state, if it is a `T`.
    pub fn state<T: ParentState>(&self) -> Option<&T> {
        (&*self.state as &dyn Any).downcast_ref()
    }

    /// The modules that it and all its ancestors have imported.
    pub fn contents(&self) -> BTreeSet<String> {
        self.chain().flat_map(|parent| parent.spec.preload.iter().cloned()).collect()
    }

    /// Whether it can still be forked.
    pub fn is_alive(&self) -> bool {
        self.state.is_alive()
    }

    /// See [`ParentState::close`].
    pub fn close(&self) {
        self.state.close();
    }

    pub(super) fn takes_a_place(&self) -> bool {
        self.state.takes_a_place()
    }

    /// Itself, and then its ancestors.
    pub(super) fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |parent| parent.base.as_deref())
    }
}

impl fmt::Debug for ParentHandle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("ParentHandle").field(&self.spec).finish()
    }
}
