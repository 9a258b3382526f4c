//! Starting microVMs before their snapshot has been downloaded.
//!
//! ```text
//! small files, working sets ──▶ children start, and ask for chunks ──▶ the rest ──▶ tagged here
//! ```

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{Notify, watch};
use warmfork_etcd::{Entry, Transaction};
use warmfork_layers::Stack;
use warmfork_layers::supply::{HERE, WHOLE, Want};
use warmfork_snapshots::{Layered, Machine, Snapshot, Store};

use super::record::Record;
use super::transfer::{File, Transfer};
use super::{HOLDS, SharedTags};
use crate::guest::random_bytes;
use crate::{Error, ErrorCode, joined, lock, spawn};

/// Each keeps a copy of its own of every page that it touches, so a crowd waits, and shares them.
const MAX_CHILDREN: usize = 8;
/// A smaller file comes as fast as its working set would.
const LEAST_BYTES: u64 = 4 << 20;
const RETRY_TIME: Duration = Duration::from_millis(250);

/// A snapshot that can be forked, and whose large files are still coming.
pub(crate) struct Early {
    pub snapshot: Arc<Snapshot>,
    /// By name.
    transfers: HashMap<String, Arc<Transfer>>,
    children: AtomicUsize,
    /// How long its children have the network to themselves.
    head_start: Duration,
    hurry: Notify,
    /// That of the last try to fetch the rest.
    outcome: watch::Sender<Option<Result<(), Error>>>,
    /// For its children's guests.
    pub stalls: Arc<AtomicU64>,
}

impl SharedTags {
    /// `None` if `count` children should wait for all of it, or need not wait.
    pub async fn bring_early(
        &self,
        (tag, count): (&str, usize),
        can_start_early: impl Fn(&Machine) -> bool,
    ) -> Result<Option<Arc<Early>>, Error> {
        if count > MAX_CHILDREN || self.copy_of(tag).await?.0.is_some() {
            return Ok(None);
        }
        let entry = self.read(tag).await?.filter(|it| !it.value.marks.has_expired());
        let Some(entry) = entry.filter(|it| can_start_early(&it.value.summary.machine)) else {
            return Ok(None);
        };
        let (tags, tag) = (self.clone(), tag.to_owned());
        let early = joined(spawn(async move {
            let (id, _turn) = (&entry.value.summary.id, tags.0.transfers.take(&tag).await);
            match tags.early_by_id(id) {
                Some(early) => Some(early),
                // The whole download says what is wrong.
                None => tags.begin_early(&tag, &entry).await.ok().flatten(),
            }
        }));
        let has_room = |early: &Arc<Early>| {
            !early.is_whole() && early.children.fetch_add(count, Relaxed) + count <= MAX_CHILDREN
        };
        Ok(early.await.filter(has_room))
    }

    /// What [`Self::bring_early`] gave, if that is where `snapshot` is from.
    pub fn early_of(&self, snapshot: &Arc<Snapshot>) -> Option<Arc<Early>> {
        self.early_by_id(&snapshot.summary.id).filter(|it| Arc::ptr_eq(&it.snapshot, snapshot))
    }

    fn early_by_id(&self, id: &str) -> Option<Arc<Early>> {
        lock(&self.0.early).get(id).and_then(Weak::upgrade)
    }

    async fn begin_early(
        &self,
        tag: &str,
        Entry { key, value: record, revision, .. }: &Entry<Record>,
    ) -> Result<Option<Arc<Early>>, Error> {
        let Some((portable, all_sources)) = self.sources_of(tag, record).await? else {
            return Ok(None);
        };
        let late = self.worth_deferring(record).await;
        let opening = all_sources.into_iter().map(async |sources| {
            // Only the store is sure to keep it.
            let is_late = late.contains(&sources.name) && sources.registered.is_stored;
            match self.open_file(sources).await? {
                file if is_late => Ok(file),
                file => file.whole().await.map(File::Here),
            }
        });
        let (mut blobs, mut transfers) = (Vec::new(), HashMap::new());
        for file in join_all(opening.collect::<Vec<_>>()).await {
            match file? {
                File::Here(blob) => blobs.push(blob),
                File::Coming(transfer) => {
                    blobs.push(transfer.partial.clone());
                    transfers.insert(transfer.partial.name().to_owned(), transfer);
                }
            }
        }
        if transfers.is_empty() {
            // While its files are held.
            return self.try_fetch(tag, record).await.map(|_| None);
        }
        // The tag may be deleted as soon as it has been forked.
        let (scope, lease) = (self.scope(), self.scope().fleet.lease());
        let (hold, names) = (
            scope.key(HOLDS, &hex::encode(random_bytes::<16>())),
            Vec::from_iter(transfers.keys()),
        );
        let put = Transaction::default().if_unchanged(key, *revision);
        let (own_tag, put) = (tag.to_owned(), put.put_leased(&hold, &names, lease));
        let open = move |store: &Store| store.untagged(own_tag, &portable, &blobs);
        let snapshot = Arc::new(self.local().with_store(open).await?);
        if !scope.commit(put).await? {
            return Ok(None);
        }
        join_all(transfers.values().map(|it| it.fetch_working_set()).collect::<Vec<_>>()).await;
        let (children, hurry, outcome, stalls) = Default::default();
        let head_start = scope.fleet.0.patience / 5;
        let early = Early { snapshot, transfers, children, head_start, hurry, outcome, stalls };
        let (early, known) = (Arc::new(early), &mut lock(&self.0.early));
        known.retain(|_, early| early.strong_count() > 0);
        known.insert(record.summary.id.clone(), Arc::downgrade(&early));
        tokio::spawn(self.clone().bring_the_rest(early.clone(), hold));
        Ok(Some(early))
    }

    /// The names of its large layers. Memory that is mostly here is better mapped, and so shared.
    async fn worth_deferring(&self, record: &Record) -> Vec<String> {
        let memory = || record.files.iter().filter(|file| file.role == "memory");
        let held = self.held(memory().map(|file| file.name.clone()).collect()).await;
        let (here, missing): (Vec<_>, Vec<_>) = memory().partition(|it| held.contains(&it.name));
        let [here, missing] =
            [here, missing].map(|files| files.iter().map(|it| it.stored_bytes).sum::<u64>());
        let is_deferred = |role: &str| match role {
            "memory" => missing > here,
            role => role == "image" || role == "disk",
        };
        let large = record.files.iter().filter(|file| file.stored_bytes >= LEAST_BYTES);
        large.filter(|file| is_deferred(&file.role)).map(|file| file.name.clone()).collect()
    }

    async fn bring_the_rest(self, early: Arc<Early>, hold: String) {
        let _ = tokio::time::timeout(early.head_start, early.hurry.notified()).await;
        let Snapshot { tag, summary, .. } = &*early.snapshot;
        while let Err(error) = early.finish().await {
            let message = format!("cannot fetch the rest of snapshot {tag}: {error}");
            tracing::warn!("{message}");
            early.outcome.send_replace(Some(Err(Error::new(error.code(), message))));
            tokio::time::sleep(early.head_start).await;
            // No child is left.
            if Arc::strong_count(&early) == 1 {
                break;
            }
        }
        if early.is_whole() && self.summary(tag).await.is_ok_and(|now| now.id == summary.id) {
            let _ = self.fetch(tag, false).await;
        }
        drop(early);
        while self.scope().commit(Transaction::default().delete(&hold)).await.is_err() {
            tokio::time::sleep(self.scope().fleet.lease_time()).await;
        }
    }
}

impl Early {
    /// For one process, which asks here for each chunk that it needs.
    pub fn stack_of(self: &Arc<Self>, layered: &Layered) -> io::Result<Stack> {
        let transfer = |blob: &Arc<warmfork_snapshots::Blob>| self.transfers.get(blob.name());
        let layers: Vec<_> = layered.layers.iter().map(|blob| transfer(blob).cloned()).collect();
        if self.is_whole() || layers.iter().all(Option::is_none) {
            return Ok(layered.stack());
        }
        let (near, far) = std::os::unix::net::UnixStream::pair()?;
        near.set_nonblocking(true)?;
        tokio::spawn(self.clone().supply(UnixStream::from_std(near)?, layers));
        Ok(layered.stack().supplied_by(far.into()))
    }

    /// Has the rest come now, and waits for that.
    pub async fn await_whole(&self) -> Result<(), Error> {
        let mut outcome = self.outcome.subscribe();
        self.hurry.notify_one();
        if !self.is_whole() {
            let _ = outcome.changed().await;
        }
        outcome.borrow().clone().unwrap_or(Ok(()))
    }

    fn is_whole(&self) -> bool {
        matches!(*self.outcome.borrow(), Some(Ok(())))
    }

    async fn finish(&self) -> Result<(), Error> {
        for transfer in self.transfers.values() {
            let hint = tokio::time::timeout(self.head_start, transfer.leave_working_set());
            tokio::join!(hint, transfer.finish()).1?;
        }
        self.outcome.send_replace(Some(Ok(())));
        Ok(())
    }

    async fn supply(self: Arc<Self>, mut reader: UnixStream, layers: Vec<Option<Arc<Transfer>>>) {
        let serve = async {
            let mut want = [0; 8];
            while reader.read_exact(&mut want).await.is_ok() {
                let Want { layer, chunk } = Want::decode(want);
                if let Some(Some(transfer)) = layers.get(layer as usize) {
                    self.fetch_patiently(transfer, chunk).await?;
                }
                let _ = reader.write_all(&[HERE]).await;
            }
            Ok::<_, Error>(())
        };
        let mut outcome = self.outcome.subscribe();
        let whole = async { _ = outcome.wait_for(|it| matches!(it, Some(Ok(())))).await };
        let last_word = tokio::select! {
            served = serve => served.err().map(|error| error.to_string().into_bytes()),
            () = whole => Some(vec![WHOLE]),
        };
        let _ = reader.write_all(&last_word.unwrap_or_default()).await;
    }

    /// It waits for a store that is away, since the child could not go on without this.
    async fn fetch_patiently(&self, transfer: &Transfer, chunk: u32) -> Result<(), Error> {
        let fetch = async {
            loop {
                match transfer.fetch_chunk(chunk).await {
                    Err(error) if error.code() == ErrorCode::Unavailable => {
                        self.stalls.fetch_add(1, Relaxed);
                        tokio::time::sleep(RETRY_TIME).await;
                    }
                    fetched => return fetched,
                }
            }
        };
        let mut fetch = std::pin::pin!(fetch);
        loop {
            match tokio::time::timeout(self.head_start, &mut fetch).await {
                Ok(fetched) => return fetched,
                Err(_) => self.stalls.fetch_add(1, Relaxed),
            };
        }
    }
}
