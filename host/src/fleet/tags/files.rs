//! The register of files in the object store, and serving this worker's own to its peers.
//!
//! Each time that a file is registered it gets a new folder. So once the collector has struck it
//! from the register, that folder is garbage for good, however late it is emptied.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use warmfork_objects::{Object, Table};
use warmfork_snapshots::Blob;

use super::SharedTags;
use crate::fleet::Member;
use crate::{Error, ErrorCode, blocking, lock};

pub(super) const FILES: &str = "files";
const KEPT_TABLES: usize = 64;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Registered {
    pub folder: String,
    pub table_hash: String,
    pub is_stored: bool,
    /// The collector found no tag that needs it, and will look once more.
    pub is_doomed: bool,
}

/// Those of the files that were last sent, by name.
#[derive(Default)]
pub(super) struct Tables(Mutex<VecDeque<(String, LazyTable)>>);

type LazyTable = Arc<OnceCell<Arc<Table>>>;

impl SharedTags {
    pub(super) async fn table_of(&self, blob: &Blob) -> Result<Arc<Table>, Error> {
        let cell = {
            let tables = &mut lock(&self.0.tables.0);
            let known = tables.iter().position(|(name, _)| name == blob.name());
            let entry = known.and_then(|index| tables.remove(index));
            let entry = entry.unwrap_or_else(|| (blob.name().into(), Arc::default()));
            tables.truncate(KEPT_TABLES);
            tables.push_front(entry.clone());
            entry.1
        };
        let file = blob.file().clone();
        let table = cell.get_or_try_init(|| blocking(move || Table::of(&file).map(Arc::new))).await;
        table.cloned().map_err(|error| unreadable(blob, error))
    }

    /// Those of `names` that the data folder has, unchecked.
    pub(super) async fn held(&self, mut names: Vec<String>) -> Vec<String> {
        let held = self.local().with_store(move |store| {
            names.retain(|name| store.has_blob(name));
            Ok(names)
        });
        held.await.unwrap_or_default()
    }

    pub(in crate::fleet) async fn missing_bytes(
        &self,
        tag: &str,
        id: &str,
        files: &[(String, u64)],
    ) -> u64 {
        // Compaction may have given it other files here.
        if self.copy_of(tag).await.is_ok_and(|(node, _)| node.is_some_and(|node| node.id == id)) {
            return 0;
        }
        let held = self.held(files.iter().map(|(name, _)| name.clone()).collect()).await;
        let is_missing = |name| !held.contains(name) && self.transfer_of(name).is_none();
        files.iter().filter(|(name, _)| is_missing(name)).map(|(_, bytes)| bytes).sum()
    }
}

impl Member {
    pub async fn held(&self, names: Vec<String>) -> Vec<String> {
        self.tags.held(names).await
    }

    /// An object of the file `name`, which is `bytes` long, as the object store would give it.
    pub async fn object(&self, name: String, bytes: u64, object: &str) -> Result<Vec<u8>, Error> {
        let object: Object =
            object.parse().map_err(|_| Error::invalid("there is no such object"))?;
        let blob = self.tags.local().with_store(move |store| store.blob(&name, bytes)).await?;
        let blob = blob.ok_or_else(|| {
            Error::new(ErrorCode::SnapshotNotFound, "this worker lacks that file")
        })?;
        let table = self.tags.table_of(&blob).await?;
        if object == Object::Table {
            return Ok(table.encode());
        }
        blocking(move || table.pack(blob.file(), object).map_err(|error| unreadable(&blob, error)))
            .await
    }
}

fn unreadable(blob: &Blob, error: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorCode::SnapshotDamaged,
        format!("cannot read {}: {error}", blob.path().display()),
    )
}
