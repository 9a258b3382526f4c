//! Bringing a whole snapshot into the data folder.

use std::time::Instant;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::future::join_all;
use warmfork_scheduler::{Seat, shortlist};
use warmfork_snapshots::{Arrival, Portable, Store};

use super::files::{FILES, Registered};
use super::record::Record;
use super::sources::Sources;
use super::{POLL, SharedTags};
use crate::fleet::{Worker, of_etcd, unavailable};
use crate::guest::random_bytes;
use crate::{Error, joined, lock, spawn};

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

    /// Its manifest, and where each file can be had. `None` if the record is not ready for that.
    pub(super) async fn sources_of(
        &self,
        tag: &str,
        record: &Record,
    ) -> Result<Option<(Portable, Vec<Sources>)>, Error> {
        let Some(manifest) = &record.manifest else { return Ok(None) };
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
                Ok(None)
            };
        };
        let holders = self.holders(record, &wanted).await;
        let sources = wanted.into_iter().zip(registered).map(|(file, entry)| {
            let peers = holders.iter().filter(|(_, held)| held.contains(&file.0));
            let peers = peers.map(|(worker, _)| worker.clone()).collect();
            Sources::new(self.scope().clone(), file, entry.value, peers)
        });
        Ok(Some((portable, sources.collect())))
    }

    /// Returns false if the record is not ready for it, or has changed.
    pub(super) async fn try_fetch(&self, tag: &str, record: &Record) -> Result<bool, Error> {
        let Some((portable, all_sources)) = self.sources_of(tag, record).await? else {
            return Ok(false);
        };
        // Held, so that nothing collects them before they have a tag.
        let mut blobs = Vec::new();
        for sources in all_sources {
            let name = &sources.name.clone();
            match async { self.open_file(sources).await?.whole().await }.await {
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

fn damaged(tag: &str, reason: &str) -> Error {
    Error::of_store(warmfork_snapshots::Error::Damaged { tag: tag.into(), reason: reason.into() })
}
