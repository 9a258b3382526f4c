//! Files that the lab makes once and keeps under `target/lab`.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cargo;

/// The folder that `fill` makes from `inputs`. It appears whole or not at all.
pub fn folder(
    name: &str,
    inputs: impl Hash,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    let parent = cargo::target_dir().join("lab");
    let folder = parent.join(format!("{name}-{:016x}", hasher.finish()));
    if !folder.exists() {
        fs::create_dir_all(&parent)?;
        let partial = tempfile::tempdir_in(parent)?;
        fill(partial.path())?;
        // Another xtask may have made the same folder meanwhile.
        fs::rename(&partial, &folder)
            .or_else(|error| folder.exists().then_some(()).ok_or(error))?;
    }
    Ok(folder)
}
