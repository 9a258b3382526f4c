//! Warm parents: what describes one, and where they are kept.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;

use crate::{Error, lock};

/// Describes a parent. Equal keys mean parents that can stand in for each other.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WarmSpec {
    /// The rung.
    pub backend: String,
    /// The modules that it must have imported.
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

/// A rung's warmed state. It is closed when its last clone is dropped.
#[derive(Debug, Clone)]
pub struct ParentHandle {
    spec: WarmSpec,
    state: Arc<dyn Any + Send + Sync>,
}

impl ParentHandle {
    /// Wraps whatever a rung needs to fork from a parent of `spec`.
    pub fn new(spec: WarmSpec, state: impl Any + Send + Sync) -> Self {
        Self { spec, state: Arc::new(state) }
    }

    /// What it was warmed for.
    pub fn spec(&self) -> &WarmSpec {
        &self.spec
    }

    /// The rung's own state, if it is a `T`.
    pub fn state<T: Any>(&self) -> Option<&T> {
        self.state.downcast_ref()
    }
}

/// The warm parents, by key.
#[derive(Debug, Default)]
pub struct ParentRegistry {
    parents: Mutex<HashMap<String, Arc<OnceCell<ParentHandle>>>>,
}

impl ParentRegistry {
    /// The parent for `spec`. One caller's `warm` makes it, while the others wait.
    pub(super) async fn get_or_warm(
        &self,
        spec: &WarmSpec,
        warm: impl Future<Output = Result<ParentHandle, Error>>,
    ) -> Result<ParentHandle, Error> {
        let slot = lock(&self.parents).entry(spec.key()).or_default().clone();
        slot.get_or_try_init(|| warm).await.cloned()
    }
}
