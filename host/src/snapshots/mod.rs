//! The snapshots of a data folder.

mod info;
mod marks;
mod memories;
mod reservation;
mod stages;
mod standby;

use std::collections::HashMap;
use std::ffi::OsString;
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Instant;

pub(crate) use info::files_of;
pub use info::{SnapshotDetail, SnapshotFile, SnapshotInfo, SnapshotStatus};
pub(crate) use reservation::Reservation;
pub(crate) use stages::stage_tag;
use tokio::sync::{Mutex, Notify, RwLock};
use warmfork_snapshots::{Contents, Dependents, Listed, Snapshot, Store, Summary};
use warmfork_vmm::Memory;

use self::memories::Memories;
use self::reservation::Reservations;
use self::standby::Standbys;
use crate::events::Journal;
use crate::fleet::SharedTags;
use crate::tenants::Account;
use crate::{Config, Engine, Error, ErrorCode, EventKind, blocking, joined};

/// Starts the tags that are the controller's own, which no caller can name.
pub(crate) const HIDDEN: char = '.';

/// Lists, describes, compacts and deletes snapshots. It needs no KVM.
#[derive(Clone)]
pub struct Snapshots {
    store: Store,
    reservations: Reservations,
    memories: Memories,
    pub(crate) standbys: Standbys,
    /// Shared by work on the store, which runs to its end even if its caller leaves.
    working: Arc<RwLock<()>>,
    /// Held to change labels and times to live, and to act on them.
    marking: Arc<Mutex<()>>,
    pub(crate) marked: Arc<Notify>,
    pub(crate) account: Account,
    pub(crate) journal: Journal,
    /// In a fleet, that decides what a tag names.
    pub(crate) shared: Option<SharedTags>,
}

/// A copy to make of a snapshot, with all its layers in one.
#[derive(Debug, Clone)]
pub struct Compact {
    from: String,
    to: String,
    compress: bool,
}

impl Compact {
    /// Copies the snapshot `from` as `to`, which has no parent.
    pub fn new(from: impl Into<String>, to: impl Into<String>) -> Self {
        Self { from: from.into(), to: to.into(), compress: false }
    }

    /// Stores the memory compressed. Children then fetch their pages, and share none.
    pub fn compress(self, compress: bool) -> Self {
        Self { compress, ..self }
    }
}

impl Snapshots {
    /// Opens the data folder, and makes it if need be.
    pub async fn open(config: &Config) -> Result<Self, Error> {
        let data_dir = config.data_dir.clone();
        let store = blocking(move || Store::open(&data_dir)).await.map_err(|error| {
            use warmfork_snapshots::Error::{TooNew, Unreleased};
            if matches!(error, TooNew(_) | Unreleased(_)) {
                return Error::of_store(error);
            }
            let message =
                format!("{error}. Fix: grant access, or name another folder with --data-dir");
            Error::new(ErrorCode::Unavailable, message)
        })?;
        let (reservations, memories, working, marking, marked, account, journal) =
            Default::default();
        let (shared, standbys) = (None, Standbys::new(store.clone()));
        let local = Self {
            store,
            reservations,
            memories,
            standbys,
            working,
            marking,
            marked,
            account,
            journal,
            shared,
        };
        Ok(Self { shared: SharedTags::of(config, local.clone()), ..local })
    }

    /// Every snapshot by tag, the damaged ones included, and then those still being written.
    pub async fn list(&self) -> Result<Vec<SnapshotInfo>, Error> {
        let mut unfinished = self.reservations.list();
        let (listed, lineage) =
            self.with_store(|store| Ok((store.list()?, store.lineage()?))).await?;
        unfinished.retain(|info| listed.iter().all(|stored| stored.tag != info.tag));
        let mut marks = self.all_marks().await?;
        let describe = |Listed { tag, summary, damage }| SnapshotInfo {
            status: damage.map_or(SnapshotStatus::Ready, SnapshotStatus::Failed),
            ..SnapshotInfo::new(
                &tag,
                summary.as_ref(),
                lineage.0.get(&tag),
                self.store.blob_directory(),
            )
            .marked(marks.remove(&tag).unwrap_or_default())
        };
        let visible = listed.into_iter().filter(|listed| !listed.tag.starts_with(HIDDEN));
        let Some(shared) = &self.shared else {
            return Ok(visible.map(describe).chain(unfinished).collect());
        };
        let mut all = shared.list().await?;
        // This worker knows more of those that it is writing.
        all.retain(|it| it.rung.is_some() || unfinished.iter().all(|own| own.tag != it.tag));
        unfinished.retain(|own| all.iter().all(|it| it.tag != own.tag));
        all.extend(
            visible.filter(|it| !SharedTags::covers(&it.tag)).map(describe).chain(unfinished),
        );
        all.sort_by_key(|it| (it.status == SnapshotStatus::Writing, it.tag.clone()));
        Ok(all)
    }

    /// How many snapshots are stored.
    #[doc(hidden)]
    pub async fn count(&self) -> Result<usize, Error> {
        let tags = self.with_store(Store::tags).await?;
        Ok(tags.iter().filter(|tag| !tag.starts_with(HIDDEN)).count())
    }

    /// Fails unless a new snapshot could take `tag` now.
    #[doc(hidden)]
    pub async fn check_free(&self, tag: &str) -> Result<(), Error> {
        let tag = checked_tag(tag)?;
        if self.is_writing(&tag) {
            return self.reservations.explain(&tag).map_or(Ok(()), Err);
        }
        match self.shared_for(&tag)? {
            Some(shared) => shared.check_free(&tag).await,
            None => self.check_not_stored(tag).await,
        }
    }

    /// Checks a snapshot, and describes it.
    pub async fn detail(&self, tag: &str) -> Result<SnapshotDetail, Error> {
        if let Some(shared) = self.shared_for(tag)? {
            return shared.detail(tag).await.map_err(|error| self.explain(tag, error));
        }
        let detail = self.with_tag(tag, |store, tag| {
            Ok(SnapshotDetail::of(&store.snapshot(tag)?, &store.lineage()?, store.blob_directory()))
        });
        let detail = detail.await?;
        let info = detail.info.marked(self.marks_of(tag, &detail.digest).await?);
        Ok(SnapshotDetail { info, ..detail })
    }

    /// Waits until a snapshot is written, and [is durable](SnapshotInfo::is_durable).
    pub async fn wait_durable(&self, tag: &str) -> Result<SnapshotInfo, Error> {
        self.reservations.await_writing(tag).await;
        let Some(shared) = self.shared_for(tag)? else {
            return self.describe(&self.make_durable(tag).await?).await;
        };
        shared.wait_durable(tag).await.map_err(|error| self.explain(tag, error))?;
        shared.describe(tag, None).await
    }

    pub(crate) async fn make_durable(&self, tag: &str) -> Result<Snapshot, Error> {
        if let Some(shared) = self.shared_for(tag)? {
            shared.wait_durable(tag).await?;
        }
        self.with_tag(tag, Store::make_durable).await
    }

    /// Makes the copy, durably.
    pub async fn compact(
        &self,
        Compact { from, to, compress }: Compact,
    ) -> Result<SnapshotInfo, Error> {
        if checked_tag(&from)? == checked_tag(&to)? {
            return Err(Error::invalid(format!("the copy of {from} needs another tag")));
        }
        let (reservation, snapshots) = (self.reserve(&to).await?, self.clone());
        joined(tokio::spawn(async move {
            let _held = reservation;
            let copy =
                snapshots.with_tag(&from, move |store, from| store.compact(from, &to, compress));
            let copy = copy.await?;
            snapshots.journal.note(EventKind::SnapshotCreated, &copy.tag);
            snapshots.describe(&copy).await
        }))
        .await
    }

    /// Deletes a tag, unless snapshots are linked to it. Its sandboxes and its branches are not
    /// harmed: they keep the layers that they need.
    pub async fn delete(&self, tag: &str) -> Result<(), Error> {
        self.delete_as(tag, Dependents::Refuse).await.map(drop)
    }

    /// Deletes a tag, and all that are linked to it at any depth. Returns those tags.
    pub async fn delete_cascade(&self, tag: &str) -> Result<Vec<String>, Error> {
        self.delete_as(tag, Dependents::Delete).await
    }

    /// Deletes a tag, and unlinks the snapshots that are linked to it, which stay whole.
    pub async fn delete_force(&self, tag: &str) -> Result<(), Error> {
        self.delete_as(tag, Dependents::Unlink).await.map(drop)
    }

    /// Waits for the work that goes on in the background: hashing, syncing, compacting and
    /// giving space back. What a process leaves undone, the next controller takes up.
    pub async fn settle(&self) {
        drop(self.working.write().await);
        self.memories.let_go(|_| true);
        self.standbys.let_go(|_| true);
        let store = self.store.clone();
        blocking(move || store.settle()).await;
    }

    async fn delete_as(&self, tag: &str, dependents: Dependents) -> Result<Vec<String>, Error> {
        let had_failed = self.reservations.forget_failure(tag);
        let (tag, own) = (&checked_tag(tag)?, self.summary(tag).await);
        let removed = self.remove(tag.clone(), dependents).await;
        self.release_stages(own.ok().filter(|_| removed.is_ok())).await;
        match removed {
            Err(error) if error.code() == ErrorCode::SnapshotNotFound && had_failed => {
                Ok(vec![tag.into()])
            }
            deleted => deleted.map_err(|error| self.explain(tag, error)),
        }
    }

    /// Takes hidden tags too.
    pub(crate) async fn remove(
        &self,
        tag: String,
        dependents: Dependents,
    ) -> Result<Vec<String>, Error> {
        let tags = match self.shared.as_ref().filter(|_| SharedTags::covers(&tag)) {
            Some(shared) => shared.delete(&tag, dependents).await?,
            None => self.remove_files(tag, dependents).await?,
        };
        for tag in tags.iter().filter(|tag| !tag.starts_with(HIDDEN)) {
            self.journal.note(EventKind::SnapshotDeleted, tag);
        }
        Ok(tags)
    }

    /// From the data folder alone.
    pub(crate) async fn remove_files(
        &self,
        tag: String,
        dependents: Dependents,
    ) -> Result<Vec<String>, Error> {
        let tags = self.with_store(move |store| store.delete(&tag, dependents)).await?;
        self.memories.let_go(|tag| tags.contains(tag));
        self.standbys.let_go(|tag| tags.contains(tag));
        self.unmark(&tags).await;
        Ok(tags)
    }

    /// In a fleet, this is what announces a new snapshot before its maker is answered.
    pub(crate) async fn describe(
        &self,
        Snapshot { tag, summary, .. }: &Snapshot,
    ) -> Result<SnapshotInfo, Error> {
        let node = self.with_local_tag(tag, Store::node).await?;
        let info =
            SnapshotInfo::new(tag, Some(summary), node.as_ref(), self.store.blob_directory());
        let Some(shared) = self.shared_for(tag)? else {
            return Ok(info.marked(self.marks_of(tag, &summary.id).await?));
        };
        match shared.describe(tag, Some(&summary.id)).await {
            // It has been made, and is announced once etcd is back.
            Err(error) if error.code() == ErrorCode::Unavailable => Ok(SnapshotInfo {
                is_durable: false,
                upload_fault: Some(error.to_string()),
                ..info
            }),
            described => described,
        }
    }

    pub(crate) fn is_writing(&self, tag: &str) -> bool {
        self.reservations.status(tag) == Some(SnapshotStatus::Writing)
    }

    pub(crate) fn shared_for(&self, tag: &str) -> Result<Option<&SharedTags>, Error> {
        let is_shared = SharedTags::covers(&checked_tag(tag)?);
        Ok(self.shared.as_ref().filter(|_| is_shared))
    }

    pub(crate) fn blob_directory(&self) -> &std::path::Path {
        self.store.blob_directory()
    }

    /// What the data folder's snapshots take. It blocks.
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.stored_files().values().sum()
    }

    /// The same, for each file by name.
    pub(crate) fn stored_files(&self) -> HashMap<OsString, u64> {
        let blobs = std::fs::read_dir(self.blob_directory()).into_iter().flatten().flatten();
        blobs
            .filter_map(|blob| Some((blob.file_name(), blob.metadata().ok()?.blocks() * 512)))
            .collect()
    }

    /// The id of the snapshot that has `tag`, which the next one that is made here may replace.
    pub(crate) async fn to_replace(&self, tag: &str) -> Result<Option<String>, Error> {
        let Some(shared) = self.shared_for(tag)? else {
            return Ok(self.with_local_tag(tag, Store::node).await?.map(|node| node.id));
        };
        let id = shared.summary(tag).await?.id;
        shared.allow_replacing(tag, &id);
        Ok(Some(id))
    }

    /// Keeps a free tag from other callers.
    pub(crate) async fn reserve(&self, tag: &str) -> Result<Reservation, Error> {
        let mut info =
            SnapshotInfo::new(&checked_tag(tag)?, None, None, self.store.blob_directory());
        info.created_at = std::time::SystemTime::now();
        let mut reservation = self.reservations.reserve(info)?;
        self.check_quota().await?;
        if let Some(shared) = self.shared_for(tag)? {
            reservation.in_fleet = Some(shared.claim(tag).await?);
        }
        self.check_not_stored(tag.into()).await.map(|()| reservation)
    }

    /// Fails if no more may be stored, even without the stages of failed builds, which no caller
    /// can delete.
    pub(crate) async fn check_quota(&self) -> Result<(), Error> {
        if self.check_stored().await.is_ok() {
            return Ok(());
        }
        self.remove_stages(|_, is_claimed| !is_claimed).await?;
        self.check_stored().await
    }

    async fn check_stored(&self) -> Result<(), Error> {
        let own = self.clone();
        let stored_bytes = async {
            match &self.shared {
                Some(shared) => shared.stored_bytes().await,
                None => Ok(blocking(move || own.stored_bytes()).await),
            }
        };
        self.account.check_storage(stored_bytes).await
    }

    async fn check_not_stored(&self, tag: String) -> Result<(), Error> {
        self.with_store(move |store| match store.node(&tag)? {
            Some(_) => Err(warmfork_snapshots::Error::Exists(tag)),
            None => Ok(()),
        })
        .await
    }

    /// Checks a snapshot, and readies it to be forked. Its files stay while it is held.
    pub(crate) async fn load(&self, tag: &str) -> Result<Arc<Snapshot>, Error> {
        match (self.with_tag(tag, load).await, self.shared_for(tag)?) {
            (Err(error), Some(shared)) if error.code() == ErrorCode::SnapshotDamaged => {
                shared.fetch(tag, true).await?;
                self.with_tag(tag, load).await
            }
            (loaded, _) => loaded,
        }
    }

    /// Opens no file, and so checks none.
    pub(crate) async fn summary(&self, tag: &str) -> Result<Summary, Error> {
        let Some(shared) = self.shared_for(tag)? else {
            return self.with_tag(tag, Store::summary).await;
        };
        match shared.summary(tag).await {
            // So that pools outlast etcd's absence.
            Err(error) if error.code() == ErrorCode::Unavailable => {
                self.with_local_tag(tag, Store::summary).await.or(Err(error))
            }
            found => found.map_err(|error| self.explain(tag, error)),
        }
    }

    pub(crate) async fn load_hidden(&self, tag: String) -> Result<Arc<Snapshot>, Error> {
        self.with_store(move |store| load(store, &tag)).await
    }

    pub(crate) fn memory_of(&self, snapshot: &Arc<Snapshot>, engine: Engine) -> Arc<Memory> {
        self.memories.of(&self.store, snapshot, engine)
    }

    /// Takes up what a killed process left, and gives back the space that nothing needs.
    pub(crate) async fn tidy(&self) {
        let swept = self.with_store(|store| store.collect().and(store.resume_sealing())).await;
        if let Err(error) = swept.and(self.expire_stages().await) {
            tracing::warn!("the data folder was not tidied: {error}");
        }
    }

    /// Work on a caller's tag, which in a fleet is fetched first.
    pub(crate) async fn with_tag<T: Send + 'static>(
        &self,
        tag: &str,
        work: impl FnOnce(&Store, &str) -> Result<T, warmfork_snapshots::Error> + Send + 'static,
    ) -> Result<T, Error> {
        if let Some(shared) = self.shared_for(tag)? {
            shared.bring(tag).await.map_err(|error| self.explain(tag, error))?;
        }
        self.with_local_tag(tag, work).await
    }

    pub(crate) async fn with_local_tag<T: Send + 'static>(
        &self,
        tag: &str,
        work: impl FnOnce(&Store, &str) -> Result<T, warmfork_snapshots::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let checked = checked_tag(tag)?;
        self.with_store(move |store| work(store, &checked))
            .await
            .map_err(|error| self.explain(tag, error))
    }

    pub(crate) async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, warmfork_snapshots::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (store, working) = (self.store.clone(), self.working.clone().read_owned().await);
        blocking(move || (work(&store), working)).await.0.map_err(Error::of_store)
    }

    /// Has `work` go on in the background, and [`Self::settle`] wait for it.
    pub(crate) async fn finish_later(&self, work: impl Future<Output = ()> + Send + 'static) {
        let working = self.working.clone().read_owned().await;
        crate::spawn(async move { (work.await, drop(working)) });
    }

    pub(crate) fn explain(&self, tag: &str, error: Error) -> Error {
        let is_missing = error.code() == ErrorCode::SnapshotNotFound;
        self.reservations.explain(tag).filter(|_| is_missing).unwrap_or(error)
    }
}

impl fmt::Debug for Snapshots {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Snapshots").field(&self.store.blob_directory()).finish()
    }
}

fn load(store: &Store, tag: &str) -> Result<Arc<Snapshot>, warmfork_snapshots::Error> {
    let (started, snapshot) = (Instant::now(), store.snapshot(tag)?);
    store.prefetch(&snapshot);
    let (took, Contents { memory, disk, .. }) = (started.elapsed(), &snapshot.contents);
    tracing::debug!(
        "{tag}: opened in {took:?}, with {} layers of memory in {} mappings, and {} of disk",
        memory.layers.len(),
        memory.map.strokes().len() + 1,
        disk.layers.len()
    );
    Ok(snapshot.into())
}

fn checked_tag(tag: &str) -> Result<String, Error> {
    checked_name("tag", tag)
}

pub(crate) fn checked_name(what: &str, name: &str) -> Result<String, Error> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
    if (1..=64).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(name.into());
    }
    let shown: String = name.chars().take(80).collect();
    Err(Error::invalid(format!(
        "{shown:?} is not a {what}: use 1 to 64 letters, digits, '_' or '-'"
    )))
}
