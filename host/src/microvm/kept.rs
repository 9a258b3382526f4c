//! Other releases of Firecracker, which are kept for the snapshots that they took.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::Mutex;
use warmfork_vmm::firecracker::Binary;
use warmfork_vmm::{Engine, Firecracker};

use crate::blocking;

pub(crate) const KEPT_PREFIX: &str = "firecracker-";

/// By path. The folder is read on each call, so that one can be added while a daemon runs.
#[derive(Default)]
pub(super) struct Kept(Mutex<HashMap<PathBuf, Arc<Firecracker>>>);

impl Kept {
    pub async fn find(
        &self,
        folder: &Path,
        version: &str,
        open: impl Fn(Binary) -> Firecracker,
    ) -> Option<Arc<dyn Engine>> {
        let known = &mut *self.0.lock().await;
        for entry in std::fs::read_dir(folder).ok()?.flatten() {
            if !entry.file_name().to_string_lossy().starts_with(KEPT_PREFIX) {
                continue;
            }
            let path = entry.path();
            if !known.contains_key(&path) {
                let inspected = blocking(move || Binary::inspect(&entry.path())).await;
                let Ok(binary) = inspected.inspect_err(|error| tracing::warn!("{error}")) else {
                    continue;
                };
                known.insert(path.clone(), open(binary).into());
            }
            if known[&path].check_version(version).is_ok() {
                return Some(known[&path].clone());
            }
        }
        None
    }
}
