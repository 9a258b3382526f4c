//! The folder that keeps images and kernels, and how an entry appears in it whole or not at all.

use std::env;
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::error::{During, Error};
use crate::{MissingTool, Progress, image, kernel};

/// Where images and kernels are kept. A hit needs no network, no tools and no write access.
#[derive(Debug, Clone)]
pub struct Cache {
    dir: PathBuf,
}

/// What is cached, and what the host lacks to make the defaults.
#[derive(Debug, Clone)]
pub struct Status {
    pub image_cached: bool,
    pub kernel_cached: bool,
    /// Listed even when the defaults are cached, since extra packages need the same tools.
    pub missing_tools: Vec<MissingTool>,
}

impl Cache {
    pub fn at(dir: PathBuf) -> Self {
        // The paths handed out must hold in processes with another working directory.
        Self { dir: std::path::absolute(&dir).unwrap_or(dir) }
    }

    /// `$WARMFORK_CACHE_DIR`, else `$XDG_CACHE_HOME/warmfork`, else `~/.cache/warmfork`.
    pub fn default_dir() -> Result<PathBuf, Error> {
        let setting = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        setting("WARMFORK_CACHE_DIR")
            .or_else(|| Some(setting("XDG_CACHE_HOME")?.join("warmfork")))
            .or_else(|| Some(env::home_dir()?.join(".cache/warmfork")))
            .ok_or_else(|| {
                Error::BadSetting("this user has no home folder: set WARMFORK_CACHE_DIR".into())
            })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Looks, and changes nothing.
    pub fn status(&self) -> Status {
        let mut missing_tools = [image::missing_tools(), kernel::missing_tools()].concat();
        missing_tools.sort_by(|a, b| a.name.cmp(&b.name));
        missing_tools.dedup();
        Status {
            image_cached: self.dir.join(image::entry_name(&Default::default())).exists(),
            kernel_cached: self.dir.join(kernel::DEFAULT_ENTRY).exists(),
            missing_tools,
        }
    }

    /// The path of the entry `name`. If it is absent, one caller runs `build` while the others
    /// wait. `build` gets an empty private folder, and returns the file or folder in it to keep.
    pub fn entry(
        &self,
        name: &str,
        progress: Progress,
        build: impl FnOnce(&Path) -> Result<PathBuf, Error>,
    ) -> Result<PathBuf, Error> {
        let entry = self.dir.join(name);
        if entry.exists() {
            return Ok(entry);
        }
        let builds = self.dir.join("builds");
        let shelf = entry.parent().unwrap_or(&self.dir);
        for dir in [&builds, shelf] {
            fs::create_dir_all(dir).during("create", dir)?;
        }
        let flat_name = name.replace('/', "-");
        let _lock = lock(&builds.join(format!("{flat_name}.lock")), progress)?;
        if entry.exists() {
            return Ok(entry);
        }

        // A killed build's tools may outlive it for a moment, so each attempt has its own folder.
        let attempts = builds.join(format!("{flat_name}.partial"));
        let _ = fs::remove_dir_all(&attempts);
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&attempts)
            .during("create", &attempts)?;
        let work = tempfile::tempdir_in(&attempts).during("write in", &attempts)?;
        let published = build(work.path()).and_then(|built| publish(&built, &entry, shelf));
        let _ = fs::remove_dir_all(&attempts);
        published.map(|()| entry)
    }
}

/// Makes a small file appear whole, with no lock: the last writer wins.
pub(crate) fn write_whole(path: &Path, content: &[u8]) -> Result<(), Error> {
    let shelf = path.parent().unwrap_or(Path::new("."));
    fs::create_dir_all(shelf).during("create", shelf)?;
    let mut draft = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o644))
        .tempfile_in(shelf)
        .during("write in", shelf)?;
    // The lock keeps `prune` away.
    draft.as_file().lock().and_then(|()| draft.write_all(content)).during("write", path)?;
    draft.persist(path).map(drop).during("create", path)
}

fn lock(path: &Path, progress: Progress) -> Result<File, Error> {
    let file = File::options().create(true).append(true).open(path).during("create", path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            progress("Waiting for another build of the same files");
            file.lock().during("lock", path)?;
        }
        Err(TryLockError::Error(cause)) => return Err(cause).during("lock", path),
    }
    Ok(file)
}

fn publish(built: &Path, entry: &Path, shelf: &Path) -> Result<(), Error> {
    let sync = |path: &Path| File::open(path).and_then(|file| file.sync_all()).during("sync", path);
    if built.is_dir() {
        // One flush, where an image's thousands of files would take one each.
        File::open(built)
            .and_then(|folder| Ok(rustix::fs::syncfs(folder)?))
            .during("sync", built)?;
    } else {
        sync(built)?;
    }
    fs::rename(built, entry).during("create", entry)?;
    sync(shelf)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::time::Duration;

    use super::*;

    fn write_entry(work: &Path) -> Result<PathBuf, Error> {
        fs::write(work.join("out"), "whole").unwrap();
        Ok(work.join("out"))
    }

    #[test]
    fn concurrent_callers_build_once() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path().into());
        let builds = AtomicUsize::new(0);
        let slow_build = |work: &Path| {
            builds.fetch_add(1, Ordering::SeqCst);
            std::thread::sleep(Duration::from_millis(200));
            write_entry(work)
        };
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let entry = cache.entry("shelf/a", &|_| {}, slow_build).unwrap();
                    assert_eq!(fs::read(entry).unwrap(), b"whole");
                });
            }
        });
        assert_eq!(builds.into_inner(), 1);
    }

    #[test]
    fn a_failed_build_leaves_no_entry_and_clears_what_a_killed_one_left() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path().into());
        let leftovers = dir.path().join("builds/shelf-a.partial");
        fs::create_dir_all(leftovers.join("old")).unwrap();
        let failed = cache.entry("shelf/a", &|_| {}, |work| {
            assert!(!leftovers.join("old").exists());
            write_entry(work).and(Err(Error::BadSetting("no".into())))
        });
        assert!(failed.is_err());
        assert!(!dir.path().join("shelf/a").exists() && !leftovers.exists());
        assert!(cache.entry("shelf/a", &|_| {}, write_entry).unwrap().exists());
    }

    #[test]
    fn status_creates_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path().join("cache"));
        let status = cache.status();
        assert!(!status.image_cached && !status.kernel_cached && !cache.dir().exists());
    }
}
