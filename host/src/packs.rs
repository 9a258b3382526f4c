//! Moving snapshots between machines, and giving back the space of caches.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use warmfork_packs as packs;
use warmfork_rootfs::Cache;
use warmfork_snapshots::{Snapshot, Store, Summary};

use crate::controller::Core;
use crate::launch::Launch;
use crate::log::{Progress, plain};
use crate::namespaces::prune_trees;
use crate::snapshots::checked_name;
use crate::{Controller, Error, ErrorCode, Rung, SnapshotInfo, Snapshots, blocking};

/// Where a snapshot is sent, or taken from.
#[derive(Clone)]
pub struct Pack {
    place: Place,
    progress: Progress,
}

#[derive(Debug, Clone)]
enum Place {
    File(PathBuf),
    Registry(String),
}

/// A pack to take in.
#[derive(Debug, Clone)]
pub struct Import {
    pack: Pack,
    tag: Option<String>,
    replace: bool,
    force: bool,
}

/// What a pack's transfer came to. Bytes are compressed ones.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Transfer {
    /// The snapshot in this data folder.
    pub snapshot: SnapshotInfo,
    /// What was read or written.
    pub moved_bytes: u64,
    /// What was there already.
    pub skipped_bytes: u64,
    /// The digest of the pack's OCI manifest.
    pub digest: String,
}

impl Pack {
    /// One file.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self { place: Place::File(path.into()), progress: Arc::new(|_| {}) }
    }

    /// An artifact in an OCI registry, such as `ghcr.io/owner/name:1`.
    pub fn registry(reference: impl Into<String>) -> Self {
        Self { place: Place::Registry(reference.into()), progress: Arc::new(|_| {}) }
    }

    /// Is given a short line, meant for a person, for each part.
    pub fn on_progress(self, progress: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(progress), ..self }
    }
}

impl fmt::Debug for Pack {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place.fmt(formatter)
    }
}

impl Import {
    /// Under the tag that it was packed with.
    pub fn new(pack: Pack) -> Self {
        Self { pack, tag: None, replace: false, force: false }
    }

    /// Under this tag.
    pub fn tag(self, tag: impl Into<String>) -> Self {
        Self { tag: Some(tag.into()), ..self }
    }

    /// Whether it takes the tag from another snapshot.
    pub fn replace(self, replace: bool) -> Self {
        Self { replace, ..self }
    }

    /// Whether it is taken in even if this host cannot run it.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }
}

impl Snapshots {
    /// Sends all that a fork of `tag` needs, but for what a registry already has.
    pub async fn export(
        &self,
        tag: &str,
        Pack { place, progress }: Pack,
    ) -> Result<Transfer, Error> {
        let (snapshot, tag) = (self.wait_durable(tag).await?, tag.to_owned());
        let send = move |store: &Store| {
            Ok(match place {
                Place::File(path) => packs::pack(store, &tag, &path, &*progress),
                Place::Registry(reference) => packs::push(store, &tag, &reference, &*progress),
            })
        };
        Ok(Transfer::new(snapshot, self.with_store(send).await?.map_err(of_packs)?))
    }
}

impl Controller {
    /// Takes in the files that the data folder lacks, and tags the snapshot. One that this host
    /// cannot run is refused first, with the reason.
    pub async fn import(&self, import: Import) -> Result<Transfer, Error> {
        let Import { pack: Pack { place, progress }, tag, replace, force } = import;
        tag.as_deref().map(|tag| checked_name("tag", tag)).transpose()?;
        let (core, runtime) = (self.0.clone(), tokio::runtime::Handle::current());
        let receive = move |store: &Store| {
            let check = |tag: &str, summary: &Summary| match force {
                true => Ok(()),
                false => runtime.block_on(core.check_runs_here(tag, summary)),
            };
            let import = packs::Import { tag, replace, check: &check };
            Ok(match place {
                Place::File(path) => packs::unpack(store, &path, import, &*progress),
                Place::Registry(reference) => packs::pull(store, &reference, import, &*progress),
            })
        };
        let snapshots = self.snapshots();
        let (snapshot, moved): (Snapshot, _) =
            snapshots.with_store(receive).await?.map_err(of_packs)?;
        Ok(Transfer::new(snapshots.describe(&snapshot).await?, moved))
    }

    /// Gives back the space of all that can be fetched or built again: builds' stages, downloaded
    /// layers, converted images and interrupted pulls. No snapshot or sandbox is harmed.
    pub async fn prune(&self) -> Result<(), Error> {
        let (snapshots, cache_dir) = (self.snapshots(), self.0.config.cache_dir.clone());
        snapshots.remove_stages(|_, _| true).await?;
        snapshots.with_store(|store| Ok(packs::prune(store))).await?.map_err(of_packs)?;
        blocking(move || {
            prune_trees(&cache_dir).map_err(|error| {
                Error::new(
                    ErrorCode::Internal,
                    format!("cannot prune {}: {error}", cache_dir.display()),
                )
            })?;
            Cache::at(cache_dir).prune().map(drop).map_err(Error::of_rootfs)
        })
        .await
    }
}

impl Core {
    pub async fn check_runs_here(
        &self,
        tag: &str,
        Summary { machine, .. }: &Summary,
    ) -> Result<(), String> {
        let check = async {
            let rung = Rung::of(machine);
            Launch::of(machine)?;
            self.check_rung(rung).await?;
            match rung {
                Rung::MicroVm => self.microvm()?.check_machine(tag, machine).await.map(drop),
                _ => crate::namespaces::check_machine(tag, machine),
            }
        };
        check.await.map_err(|error| match error.code() {
            ErrorCode::SnapshotIncompatible => error.to_string(),
            _ => format!("snapshot {tag} cannot run on this host: {error}"),
        })
    }
}

impl Transfer {
    fn new(snapshot: SnapshotInfo, moved: packs::Transfer) -> Self {
        let packs::Transfer { moved_bytes, skipped_bytes, digest } = moved;
        Self { snapshot, moved_bytes, skipped_bytes, digest: digest.unwrap_or_default() }
    }
}

fn of_packs(error: packs::Error) -> Error {
    let code = match (error.kind(), &error) {
        (_, packs::Error::Refused(_) | packs::Error::TooNew(_)) => ErrorCode::SnapshotIncompatible,
        (packs::ErrorKind::BadInput, _) => ErrorCode::InvalidArgument,
        (packs::ErrorKind::Unreachable, _) => ErrorCode::Unavailable,
        (packs::ErrorKind::Io, _) => ErrorCode::Internal,
    };
    match error {
        packs::Error::Store(error) => Error::of_store(error),
        // It may quote the pack.
        error => Error::new(code, plain(error.to_string().as_bytes())),
    }
}
