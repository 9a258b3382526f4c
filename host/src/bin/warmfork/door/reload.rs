//! Takes up changed files while the daemon runs.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

const POLL: Duration = Duration::from_millis(500);

/// Some files' contents, as they were last taken up.
pub struct Watched {
    paths: Vec<PathBuf>,
    taken: Option<blake3::Hash>,
}

impl Watched {
    /// Call it before they are first read, so that no change is missed.
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self { taken: digest(&paths), paths }
    }

    /// Calls `reload` when they have changed and then stayed the same, as a file that is half
    /// written has not. A failure is logged, and what was in force stays so.
    pub fn on_change(
        mut self,
        what: &'static str,
        reload: impl Fn() -> Result<()> + Send + 'static,
    ) {
        // A pipe cannot be read again.
        if self.paths.is_empty() || self.taken.is_none() {
            return;
        }
        std::thread::spawn(move || {
            let mut seen = self.taken;
            loop {
                std::thread::sleep(POLL);
                let before = std::mem::replace(&mut seen, digest(&self.paths));
                if seen == before && seen != self.taken {
                    self.taken = seen;
                    match reload() {
                        Ok(()) => tracing::info!("reloaded {what}"),
                        Err(error) => tracing::error!("kept {what} as before: {error:#}"),
                    }
                }
            }
        });
    }
}

/// `None` unless all are readable files.
fn digest(paths: &[PathBuf]) -> Option<blake3::Hash> {
    let mut all = blake3::Hasher::new();
    for path in paths {
        let bytes = path.is_file().then(|| std::fs::read(path).ok())??;
        all.update(blake3::hash(&bytes).as_bytes());
    }
    Some(all.finalize())
}
