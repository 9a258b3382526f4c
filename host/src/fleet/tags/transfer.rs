//! One file on its way here, whose chunks can be had ahead of the rest.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, Weak};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{OnceCell, RwLock};
use warmfork_layers::Runs;
use warmfork_layers::supply::CHUNK_BYTES;
use warmfork_objects::{Object, Table};
use warmfork_snapshots::{Blob, Draft, Store};

use super::SharedTags;
use super::sources::Sources;
use crate::fleet::turns::Turns;
use crate::{Error, ErrorCode, lock};

const PARTS_AT_ONCE: usize = 4;
const SPANS_AT_ONCE: usize = 32;
/// So that one child that reads everything does not make every later one wait.
const MAX_WORKING_SET_CHUNKS: usize = 1024;
const WORKING_SET: &str = "working-set";

pub(super) enum File {
    Here(Arc<Blob>),
    Coming(Arc<Transfer>),
}

pub(super) struct Transfer {
    tags: SharedTags,
    sources: Sources,
    table: Arc<Table>,
    /// Taken when it is sealed.
    draft: RwLock<Option<Draft>>,
    /// The same file, for readers that ask before they read.
    pub partial: Arc<Blob>,
    /// For each row of the table.
    is_here: Mutex<Vec<bool>>,
    /// By row.
    turns: Turns,
    /// The chunks that children have asked for, unless the store has a working set already.
    wanted: Mutex<Option<BTreeSet<u32>>>,
    whole: OnceCell<Arc<Blob>>,
}

impl SharedTags {
    /// Joins any transfer of that file that is under way.
    pub(super) async fn open_file(&self, sources: Sources) -> Result<File, Error> {
        let (name, length) = (sources.name.clone(), sources.length);
        let _turn = self.0.transfers.take(&format!("/{name}")).await;
        let own = name.clone();
        if let Some(blob) = self.local().with_store(move |store| store.blob(&own, length)).await? {
            return Ok(File::Here(blob));
        }
        if let Some(transfer) = self.transfer_of(&name) {
            return Ok(File::Coming(transfer));
        }
        let hash = sources.registered.table_hash.clone();
        let decode = move |bytes: &[u8]| Table::decode(bytes, &hash).map(Arc::new);
        let (table, own) = (sources.get((Object::Table, None), decode).await?, name.clone());
        let begin = move |store: &Store| store.partial(&own, length);
        let (draft, partial) = self.local().with_store(begin).await?;
        let transfer = Arc::new(Transfer {
            tags: self.clone(),
            is_here: vec![false; table.rows()].into(),
            sources,
            table,
            draft: Some(draft).into(),
            partial,
            turns: Turns::default(),
            wanted: Some(BTreeSet::new()).into(),
            whole: OnceCell::new(),
        });
        let coming = &mut lock(&self.0.coming);
        coming.retain(|_, transfer| transfer.strong_count() > 0);
        coming.insert(name, Arc::downgrade(&transfer));
        Ok(File::Coming(transfer))
    }

    pub(super) fn transfer_of(&self, name: &str) -> Option<Arc<Transfer>> {
        lock(&self.0.coming).get(name).and_then(Weak::upgrade)
    }
}

impl File {
    pub async fn whole(self) -> Result<Arc<Blob>, Error> {
        match self {
            Self::Here(blob) => Ok(blob),
            Self::Coming(transfer) => transfer.finish().await,
        }
    }
}

impl Transfer {
    /// For a child that waits.
    pub async fn fetch_chunk(&self, chunk: u32) -> Result<(), Error> {
        let Some(row) = self.table.row_of(chunk) else { return Ok(()) };
        if let Some(wanted) = &mut *lock(&self.wanted)
            && wanted.len() < MAX_WORKING_SET_CHUNKS
        {
            wanted.insert(chunk);
        }
        // Its siblings want the same.
        let _turn = self.turns.take(&row.to_string()).await;
        self.fetch(Object::Span(row, row + 1)).await
    }

    /// Fetches what the children of an earlier worker asked for. It is only a hint, so nothing fails.
    pub async fn fetch_working_set(&self) {
        let fleet = &self.sources.scope.fleet.0;
        let path = self.working_set_path();
        let stored = tokio::time::timeout(fleet.patience, fleet.bucket.get(&path, 1 << 20)).await;
        let Some(runs) = stored.ok().and_then(|it| Runs::decode(&it.ok()??).ok()) else { return };
        lock(&self.wanted).take();
        let chunks = runs.chunks(CHUNK_BYTES).take(MAX_WORKING_SET_CHUNKS);
        let spans = self.table.spans_of(chunks.map(|bytes| (bytes.start / CHUNK_BYTES) as u32));
        let _ = self.fetch_all(spans, SPANS_AT_ONCE).await;
    }

    pub async fn leave_working_set(&self) {
        let Some(wanted) = lock(&self.wanted).take().filter(|it| !it.is_empty()) else { return };
        let starts = wanted.into_iter().map(|chunk| u64::from(chunk) * CHUNK_BYTES);
        let runs: Runs = starts.map(|start| start..start + CHUNK_BYTES).collect();
        let bucket = &self.sources.scope.fleet.0.bucket;
        if let Err(error) = bucket.put(&self.working_set_path(), runs.encode()).await {
            tracing::warn!("a working set was not stored: {error}");
        }
    }

    /// Fetches the rest. After a failure to fetch, it can be called again.
    pub async fn finish(&self) -> Result<Arc<Blob>, Error> {
        let finish = async || {
            let parts = (0..self.table.parts()).map(Object::Part).collect();
            self.fetch_all(parts, PARTS_AT_ONCE).await?;
            let (tags, name) = (&self.tags, &self.sources.name);
            let _turn = tags.0.transfers.take(&format!("/{name}")).await;
            lock(&tags.0.coming).remove(name);
            let draft = self.draft.write().await.take();
            let unkept = || Error::new(ErrorCode::Internal, "it could not be kept on this disk");
            let draft = draft.ok_or_else(unkept)?;
            match tags.local().with_store(move |store| store.seal_draft(draft)).await? {
                blob if blob.name() == name => Ok(blob),
                _ => Err(Error::new(ErrorCode::SnapshotDamaged, "it does not match its name")),
            }
        };
        self.whole.get_or_try_init(finish).await.cloned()
    }

    fn working_set_path(&self) -> String {
        format!("{}/{WORKING_SET}", self.sources.registered.folder)
    }

    async fn fetch_all(&self, objects: Vec<Object>, at_once: usize) -> Result<(), Error> {
        let fetches: Vec<_> = objects.into_iter().map(|object| self.fetch(object)).collect();
        stream::iter(fetches).buffer_unordered(at_once).try_collect().await
    }

    async fn fetch(&self, object: Object) -> Result<(), Error> {
        let rows = self.table.rows_of(object).unwrap_or_default();
        if !lock(&self.is_here)[rows.clone()].contains(&false) {
            return Ok(());
        }
        let draft = self.draft.read().await;
        let Some(file) = draft.as_ref().map(|draft| draft.file().clone()) else { return Ok(()) };
        let table = self.table.clone();
        let unpack = move |bytes: &[u8]| table.unpack(bytes, object, &file);
        self.sources.get((object, Some(&self.table)), unpack).await?;
        lock(&self.is_here)[rows].fill(true);
        Ok(())
    }
}
