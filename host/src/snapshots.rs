//! The snapshots of a data folder.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::sync::RwLock;
use warmfork_snapshots::{Blob, Manifest, Snapshot, Store};

use crate::{Config, Engine, Error, ErrorCode, blocking, lock};

/// Lists, describes and deletes snapshots. It needs no KVM.
#[derive(Debug, Clone)]
pub struct Snapshots {
    store: Arc<Store>,
    /// Memory files that this process has already brought into the page cache.
    prefetched: Arc<Mutex<HashSet<PathBuf>>>,
    /// Shared by work on the store, which runs to its end even if its caller leaves.
    working: Arc<RwLock<()>>,
}

/// A snapshot, as it is listed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// Its name.
    pub tag: String,
    /// The folder that holds its files.
    pub directory: PathBuf,
    /// When it was taken.
    pub created_at: SystemTime,
    /// The engine that its forks run on. `None` if its manifest is damaged.
    pub engine: Option<Engine>,
    /// Its guest's CPUs.
    pub vcpus: u8,
    /// Its guest's memory.
    pub memory_mib: u32,
    /// The sandbox that it is a branch of.
    pub branched_from: Option<String>,
    /// How long that sandbox stood still.
    pub pause: Option<Duration>,
    /// Why it cannot be forked, if it is damaged.
    pub damage: Option<String>,
}

/// A whole snapshot, with what it needs of a host.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SnapshotDetail {
    /// What a listing shows.
    pub info: SnapshotInfo,
    /// Tells it from any other snapshot that has borne its tag.
    pub digest: String,
    /// The version of the engine that took it.
    pub engine_version: String,
    /// The kernel of the host that took it.
    pub host_kernel: String,
    /// The maker of the CPUs that can run it.
    pub cpu_vendor: String,
    /// The modules imported beside numpy.
    pub preload: Vec<String>,
    /// Its files.
    pub files: Vec<SnapshotFile>,
}

/// One file of a snapshot.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SnapshotFile {
    /// `state`, `memory`, `image` or `disk`.
    pub role: &'static str,
    /// Where it is.
    pub path: PathBuf,
    /// Its length.
    pub bytes: u64,
    /// The space that it takes.
    pub stored_bytes: u64,
}

impl Snapshots {
    /// Opens the data folder, and makes it if need be.
    pub async fn open(config: &Config) -> Result<Self, Error> {
        let data_dir = config.data_dir.clone();
        let store = blocking(move || Store::open(&data_dir)).await.map_err(|error| {
            let message =
                format!("{error}. Fix: grant access, or name another folder with --data-dir");
            Error::new(ErrorCode::Unavailable, message)
        })?;
        Ok(Self { store: Arc::new(store), prefetched: Arc::default(), working: Arc::default() })
    }

    /// Every snapshot, by tag, the damaged ones included.
    pub async fn list(&self) -> Result<Vec<SnapshotInfo>, Error> {
        use warmfork_snapshots::Error::{Damaged, NotFound, TooNew};
        self.with_store(|store| {
            let describe = |tag: String| {
                let (manifest, damage) = match store.snapshot(&tag) {
                    Ok(snapshot) => (Some(snapshot.manifest), None),
                    Err(NotFound(_)) => return None,
                    Err(error @ (Damaged { .. } | TooNew(_))) => {
                        (store.manifest(&tag).ok(), Some(error.to_string()))
                    }
                    Err(error) => return Some(Err(error)),
                };
                let info = SnapshotInfo::new(tag, manifest.as_ref(), store.blob_directory());
                Some(Ok(SnapshotInfo { damage, ..info }))
            };
            store.tags()?.into_iter().filter_map(describe).collect()
        })
        .await
    }

    /// How many snapshots there are.
    pub async fn count(&self) -> Result<usize, Error> {
        self.with_store(|store| Ok(store.tags()?.len())).await
    }

    /// Checks a snapshot, and describes it.
    pub async fn detail(&self, tag: &str) -> Result<SnapshotDetail, Error> {
        let tag = checked_tag(tag)?;
        let snapshot = self.with_store(move |store| store.snapshot(&tag)).await?;
        let Snapshot { manifest, state, memory, image, disk, .. } = &snapshot;
        let blobs: [&Blob; 4] = [state, memory, image, disk];
        let files =
            manifest.parts().into_iter().zip(blobs).map(|((role, part), blob)| SnapshotFile {
                role,
                path: blob.path().into(),
                bytes: part.bytes,
                stored_bytes: blob.stored_bytes(),
            });
        Ok(SnapshotDetail {
            info: self.describe(&snapshot),
            digest: manifest.digest(),
            engine_version: manifest.machine.engine_version.clone(),
            host_kernel: manifest.machine.host_kernel.clone(),
            cpu_vendor: manifest.machine.cpu.vendor.clone(),
            preload: manifest.machine.preload.clone(),
            files: files.collect(),
        })
    }

    /// Deletes a tag. Its sandboxes run on, and keep its files until they end.
    pub async fn delete(&self, tag: &str) -> Result<(), Error> {
        let tag = checked_tag(tag)?;
        self.with_store(move |store| store.delete(&tag)).await
    }

    pub(crate) fn describe(&self, snapshot: &Snapshot) -> SnapshotInfo {
        SnapshotInfo::new(
            snapshot.tag.clone(),
            Some(&snapshot.manifest),
            self.store.blob_directory(),
        )
    }

    pub(crate) async fn check_free(&self, tag: &str) -> Result<(), Error> {
        let tag = checked_tag(tag)?;
        self.with_store(move |store| match store.contains(&tag)? {
            true => Err(warmfork_snapshots::Error::Exists(tag)),
            false => Ok(()),
        })
        .await
    }

    /// Checks a snapshot, and readies it to be forked.
    pub(crate) async fn lease(&self, tag: &str) -> Result<Lease, Error> {
        let (tag, prefetched) = (checked_tag(tag)?, self.prefetched.clone());
        let load = move |store: &Store| {
            let snapshot = store.snapshot(&tag)?;
            if lock(&prefetched).insert(snapshot.memory.path().into()) {
                snapshot.memory.prefetch();
            }
            Ok(snapshot)
        };
        Ok(Lease { snapshot: Some(self.with_store(load).await?), store: self.store.clone() })
    }

    /// Waits for work that its callers left, so that its files can be collected.
    pub(crate) async fn settle(&self) {
        drop(self.working.write().await);
    }

    /// Gives back the space of files that nothing needs any more.
    pub(crate) async fn collect(&self) {
        if let Err(error) = self.with_store(Store::collect).await {
            tracing::warn!("unused snapshot files were not removed: {error}");
        }
    }

    pub(crate) async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, warmfork_snapshots::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (store, working) = (self.store.clone(), self.working.clone().read_owned().await);
        blocking(move || (work(&store), working)).await.0.map_err(Error::of_store)
    }
}

/// A snapshot in use. If its tag has been deleted meanwhile, its files go with this.
pub(crate) struct Lease {
    snapshot: Option<Snapshot>,
    store: Arc<Store>,
}

impl std::ops::Deref for Lease {
    type Target = Snapshot;

    fn deref(&self) -> &Snapshot {
        self.snapshot.as_ref().expect("only `drop` takes it")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(Snapshot { tag, manifest, .. }) = self.snapshot.take() else { return };
        let store = self.store.clone();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || {
                if store.manifest(&tag).ok() != Some(manifest) {
                    let _ = store.collect();
                }
            });
        }
    }
}

impl SnapshotInfo {
    fn new(tag: String, manifest: Option<&Manifest>, directory: &Path) -> Self {
        let (origin, machine) =
            manifest.map(|manifest| (&manifest.origin, &manifest.machine)).unzip();
        Self {
            tag,
            directory: directory.into(),
            created_at: UNIX_EPOCH
                + Duration::from_secs(origin.map_or(0, |origin| origin.created_at_unix)),
            engine: machine.and_then(|machine| machine.engine.parse().ok()),
            vcpus: machine.map_or(0, |machine| machine.vcpus),
            memory_mib: machine.map_or(0, |machine| machine.memory_mib),
            branched_from: origin.and_then(|origin| origin.branched_from.clone()),
            pause: origin.and_then(|origin| origin.pause_micros).map(Duration::from_micros),
            damage: None,
        }
    }
}

fn checked_tag(tag: &str) -> Result<String, Error> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
    if (1..=64).contains(&tag.len()) && tag.bytes().all(is_allowed) {
        return Ok(tag.into());
    }
    let shown: String = tag.chars().take(80).collect();
    Err(Error::invalid(format!("{shown:?} is not a tag: use 1 to 64 letters, digits, '_' or '-'")))
}
