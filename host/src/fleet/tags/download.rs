//! Bringing a snapshot into the data folder: from a peer that has a file, and else from the store.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::http::Method;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use warmfork_objects::{Object, Table};
use warmfork_scheduler::{Seat, shortlist};
use warmfork_snapshots::{Arrival, Blob, Portable, Store};

use super::files::{FILES, Registered};
use super::record::Record;
use super::{POLL, SharedTags};
use crate::fleet::{Worker, of_etcd, unavailable};
use crate::guest::random_bytes;
use crate::{Error, ErrorCode, blocking, joined, lock, spawn};

const PARTS_AT_ONCE: usize = 4;
/// In units of patience. A peer reads a whole file before it first sends any of it.
const PEER_TIME: u32 = 6;

/// One file on its way here.
struct Download<'a> {
    tags: &'a SharedTags,
    name: &'a str,
    length: u64,
    registered: &'a Registered,
    peers: Vec<&'a Worker>,
    /// How many of those have failed, and are not asked again.
    failed: AtomicUsize,
}

impl SharedTags {
    /// Makes sure that the data folder has the snapshot that the fleet has under `tag`.
    pub async fn bring(&self, tag: &str) -> Result<(), Error> {
        let record = self.record(tag).await?;
        lock(&self.0.last_used).insert(tag.into(), Instant::now());
        match self.copy_of(tag).await?.0 {
            Some(node) if node.id == record.summary.id => Ok(()),
            _ => self.fetch(tag, false).await,
        }
    }

    /// With `mends`, it replaces the damaged files of a copy. It goes on if its caller leaves.
    pub async fn fetch(&self, tag: &str, mends: bool) -> Result<(), Error> {
        let (tags, tag) = (self.clone(), tag.to_owned());
        joined(spawn(async move {
            let _turn = tags.0.transfers.take(&tag).await;
            loop {
                let record = tags.record(&tag).await?;
                let is_here = tags.copy_of(&tag).await?.0.is_some();
                if is_here && !(mends && record.is_durable) || tags.try_fetch(&tag, &record).await?
                {
                    lock(&tags.0.last_used).insert(tag, Instant::now());
                    return Ok(());
                }
                if !record.is_durable {
                    tags.check_has_worker(&tag, &record).await?;
                }
                if let (Some(fault), None) = (record.fault, record.manifest) {
                    return Err(unavailable(format!(
                        "snapshot {tag} cannot leave its worker: {fault}"
                    )));
                }
                tokio::time::sleep(POLL).await;
            }
        }))
        .await
    }

    /// Returns false if the record is not ready for it, or has changed.
    async fn try_fetch(&self, tag: &str, record: &Record) -> Result<bool, Error> {
        let Some(manifest) = &record.manifest else { return Ok(false) };
        let manifest = STANDARD.decode(manifest).unwrap_or_default();
        let portable = Portable::decode_trusted(tag, manifest).map_err(Error::of_store)?;
        let wanted: Vec<_> =
            portable.files().into_iter().map(|(name, bytes)| (name.to_owned(), bytes)).collect();
        let keys: Vec<_> = wanted.iter().map(|(name, _)| self.scope().key(FILES, name)).collect();
        let registered =
            self.scope().etcd().get_each::<Registered>(&keys).await.map_err(of_etcd)?;
        let Some(registered) = registered.into_iter().collect::<Option<Vec<_>>>() else {
            let is_lost =
                record.is_durable && self.record(tag).await?.summary.id == record.summary.id;
            return if is_lost {
                Err(damaged(tag, "etcd has no record of a file of it"))
            } else {
                Ok(false)
            };
        };
        let holders = self.holders(record, &wanted).await;
        // Held, so that nothing collects them before they have a tag.
        let mut blobs = Vec::new();
        for ((name, length), entry) in wanted.iter().zip(&registered) {
            let peers =
                holders.iter().filter(|(_, held)| held.contains(name)).map(|it| &it.0).collect();
            let download = Download {
                tags: self,
                name,
                length: *length,
                registered: &entry.value,
                peers,
                failed: 0.into(),
            };
            match download.run().await {
                Ok(blob) => blobs.push(blob),
                Err(error) => {
                    let now = self.record(tag).await?;
                    let has_changed = (now.is_durable, now.manifest)
                        != (record.is_durable, record.manifest.clone());
                    if !has_changed && !record.is_durable {
                        self.check_has_worker(tag, record).await?;
                    }
                    let message = format!(
                        "cannot fetch the {} file of snapshot {tag}: {error}",
                        portable.role_of(name)
                    );
                    return if has_changed {
                        Ok(false)
                    } else {
                        Err(Error::new(error.code(), message))
                    };
                }
            }
        }
        let (id, own_tag) = (record.summary.id.clone(), tag.to_owned());
        // One pack that two workers took in under two tags has one id, and a folder holds an id once.
        if let Some((twin, ..)) =
            self.copies().await?.into_iter().find(|it| it.0 != tag && it.1.as_ref() == Some(&id))
            && !self.evict(&twin).await?
        {
            return Err(unavailable(format!(
                "snapshot {tag} must wait until {twin}, which is the same, is durable"
            )));
        }
        let _turn = self.0.turns.take(tag).await;
        if self.copy_of(tag).await?.0.is_some_and(|node| node.id != id) {
            return Ok(false);
        }
        // The receipt comes first, so that no crash makes a copy look like a new snapshot.
        self.set_receipt(tag, Some(&id)).await?;
        let arrive = move |store: &Store| Arrival::new(store, &portable, &own_tag, false).finish();
        let is_same = self.local().with_store(arrive).await?.summary.id == id;
        if !is_same {
            self.drop_copy(tag).await?;
        }
        Ok(is_same)
    }

    /// The likeliest workers, each with the files that it has.
    async fn holders(
        &self,
        record: &Record,
        wanted: &[(String, u64)],
    ) -> Vec<(Worker, Vec<String>)> {
        let (fleet, (near, image)) = (&self.scope().fleet, record.whereabouts());
        let others: Vec<_> = fleet.others().into_iter().filter(|it| !fleet.is_silent(it)).collect();
        let seats: Vec<_> = others.iter().map(|worker| worker.seat).collect();
        let near: Vec<_> = near.into_iter().map(Seat::of).collect();
        let chance = u64::from_le_bytes(random_bytes());
        let mut asked = shortlist(&seats, (&near, Seat::of(image)), 1, chance);
        // So that one worker does not serve them all.
        let turn = chance as usize % asked.len().max(1);
        asked.rotate_left(turn);
        let names: Vec<_> = wanted.iter().map(|(name, _)| name).collect();
        let ask = async |worker: &Worker| {
            Some((worker.clone(), self.scope().ask(worker, "/peer/held", &names).await.ok()?))
        };
        let asking: Vec<_> = asked.iter().map(|it| ask(&others[it.index])).collect();
        join_all(asking).await.into_iter().flatten().collect()
    }
}

impl Download<'_> {
    async fn run(&self) -> Result<Arc<Blob>, Error> {
        let (local, name, length) = (self.tags.local(), self.name.to_owned(), self.length);
        let _turn = self.tags.0.transfers.take(&format!("/{name}")).await;
        let own = name.clone();
        if let Some(blob) = local.with_store(move |store| store.blob(&own, length)).await? {
            return Ok(blob);
        }
        let hash = self.registered.table_hash.clone();
        let table =
            self.get(Object::Table, move |bytes| Table::decode(bytes, &hash).map(Arc::new)).await?;
        let draft = local.with_store(move |store: &Store| store.draft(length)).await?;
        let parts: Vec<_> =
            (0..table.parts()).map(|part| self.get_part(&table, part, draft.file())).collect();
        stream::iter(parts).buffer_unordered(PARTS_AT_ONCE).try_collect::<()>().await?;
        match local.with_store(move |store| store.seal_draft(draft)).await? {
            blob if blob.name() == name => Ok(blob),
            _ => Err(Error::new(ErrorCode::SnapshotDamaged, "it does not match its name")),
        }
    }

    async fn get_part(
        &self,
        table: &Arc<Table>,
        part: usize,
        file: &Arc<File>,
    ) -> Result<(), Error> {
        let (table, file) = (table.clone(), file.clone());
        self.get(Object::Part(part), move |bytes| table.unpack(bytes, part, &file)).await
    }

    /// From the first source whose bytes `take` accepts.
    async fn get<T: Send + 'static>(
        &self,
        object: Object,
        take: impl Fn(&[u8]) -> Result<T, warmfork_objects::Error> + Clone + Send + 'static,
    ) -> Result<T, Error> {
        let (scope, fleet) = (self.tags.scope(), &self.tags.scope().fleet.0);
        let check = async |bytes: Bytes| {
            let take = take.clone();
            blocking(move || take(&bytes)).await.map_err(|error| match error {
                warmfork_objects::Error::Local(error) => of_disk(&error),
                error => Error::new(ErrorCode::SnapshotDamaged, error.to_string()),
            })
        };
        let mut last =
            unavailable("no worker that answers has it, and it is not in the object store yet");
        while let (index, Some(peer)) = {
            let index = self.failed.load(Ordering::Relaxed);
            (index, self.peers.get(index))
        } {
            let path = format!("/peer/files/{}/{}/{object}", self.name, self.length);
            let limits = (PEER_TIME * fleet.patience, object.max_bytes());
            last = match scope.call(peer, (Method::GET, &path), Body::empty(), limits).await {
                Ok(bytes) => {
                    fleet.traffic.from_peers.fetch_add(bytes.len() as u64, Ordering::Relaxed);
                    match check(bytes).await {
                        Err(error) if error.code() == ErrorCode::SnapshotDamaged => error,
                        taken => return taken,
                    }
                }
                Err(silence) => unavailable(silence),
            };
            tracing::warn!("{} did not come from worker {}: {last}", self.name, peer.name);
            self.failed.fetch_max(index + 1, Ordering::Relaxed);
        }
        if !self.registered.is_stored {
            return Err(last);
        }
        let bytes =
            fleet.bucket.read(&self.registered.folder, object).await.map_err(unavailable)?;
        fleet.traffic.from_store.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        check(bytes.into()).await.map_err(|error| {
            Error::new(
                error.code(),
                format!("{}/{}/{object}: {error}", fleet.bucket.url(), self.registered.folder),
            )
        })
    }
}

fn of_disk(error: &std::io::Error) -> Error {
    let is_full = error.kind() == std::io::ErrorKind::StorageFull;
    Error::new(
        if is_full { ErrorCode::StorageFull } else { ErrorCode::Internal },
        error.to_string(),
    )
}

fn damaged(tag: &str, reason: &str) -> Error {
    Error::of_store(warmfork_snapshots::Error::Damaged { tag: tag.into(), reason: reason.into() })
}
