//! Volumes: disks in the object store, each of which one sandbox at a time may write.
//!
//! A *commit* stores new objects, and then names their root in the volume's record, unless that
//! has changed. Whoever takes a volume changes its record, and so fences the former owner out.

mod attachment;
mod cache;
mod collector;
mod commits;
mod owners;
mod shelf;

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use warmfork_etcd::{Entry, Transaction};
use warmfork_objects::blocks::{MAX_VOLUME_BYTES, Name};

pub(crate) use self::attachment::Attachment;
pub(super) use self::cache::BlockCache;
use self::owners::Owner;
use super::{Member, Scope, name_in, of_etcd};
use crate::error::check_range;
use crate::guest::random_bytes;
use crate::snapshots::checked_name;
use crate::{Error, ErrorCode};

const KIND: &str = "volumes";
const LEAST_MIB: u64 = 16;

/// Workers of two releases share it: add only fields that have a default.
#[derive(Clone, Serialize, Deserialize)]
struct Record {
    id: u64,
    size_mib: u64,
    /// `None` if an fsync waits for a commit.
    max_loss: Option<Duration>,
    created_at: SystemTime,
    forked_from: Option<String>,
    head: Head,
    owner: Option<Owner>,
    /// The last that had it, whose cache is worth asking.
    worker: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Head {
    commit: u64,
    /// `None` until it has a filesystem.
    root: Option<String>,
    writer: Writer,
    committed_at: Option<SystemTime>,
}

/// A device in a guest, and how many of its changes the volume has.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Writer {
    token: u64,
    changes: u64,
}

pub struct Volume {
    pub name: String,
    pub size_mib: u64,
    pub max_loss: Option<Duration>,
    pub created_at: SystemTime,
    pub forked_from: Option<String>,
    pub committed_at: Option<SystemTime>,
    pub sandbox: Option<String>,
}

impl Head {
    fn root(&self) -> Result<Option<Name>, Error> {
        let damaged = |_| Error::new(ErrorCode::Internal, "etcd's record of a volume is damaged");
        self.root.as_deref().map(str::parse).transpose().map_err(damaged)
    }
}

impl Record {
    fn new(size_mib: u64, max_loss: Option<Duration>) -> Self {
        let (forked_from, head, owner, worker) = Default::default();
        let (id, created_at) = (u64::from_le_bytes(random_bytes()), SystemTime::now());
        Self { id, size_mib, max_loss, created_at, forked_from, head, owner, worker }
    }

    fn describe(self, name: &str) -> Volume {
        let Self { size_mib, max_loss, created_at, forked_from, head, owner, .. } = self;
        let (name, sandbox) = (name.into(), owner.map(|owner| owner.sandbox));
        Volume {
            name,
            size_mib,
            max_loss,
            created_at,
            forked_from,
            committed_at: head.committed_at,
            sandbox,
        }
    }
}

impl Scope {
    async fn volume(&self, name: &str) -> Result<Entry<Record>, Error> {
        let key = self.key(KIND, &checked_name("volume's name", name)?);
        let missing = || Error::new(ErrorCode::VolumeNotFound, format!("volume {name} not found"));
        self.etcd().get(&key).await.map_err(of_etcd)?.ok_or_else(missing)
    }

    async fn volumes(&self) -> Result<Vec<Entry<Record>>, Error> {
        Ok(self.etcd().list(&self.key(KIND, "")).await.map_err(of_etcd)?.entries)
    }

    /// What they could grow to.
    pub(super) async fn volume_bytes(&self) -> Result<u64, Error> {
        Ok(self.volumes().await?.iter().map(|entry| entry.value.size_mib << 20).sum())
    }
}

impl Member {
    /// By name.
    pub async fn volumes(&self) -> Result<Vec<Volume>, Error> {
        let all = self.scope().volumes().await?.into_iter();
        Ok(all.map(|entry| entry.value.describe(name_in(&entry.key))).collect())
    }

    pub async fn volume(&self, name: &str) -> Result<Volume, Error> {
        Ok(self.scope().volume(name).await?.value.describe(name))
    }

    /// It gets its filesystem when it is first mounted.
    pub async fn create_volume(
        &self,
        name: &str,
        size_mib: u64,
        max_loss: Option<Duration>,
    ) -> Result<Volume, Error> {
        check_range("size_mib", size_mib, LEAST_MIB..=MAX_VOLUME_BYTES >> 20)?;
        check_range("max_loss_secs", max_loss.map_or(1, |time| time.as_secs()), 1..=3600)?;
        let added = self.add_volume(name, Record::new(size_mib, max_loss), Transaction::default());
        added.await?.ok_or_else(|| exists(name))
    }

    /// It shares all that `from` holds, with what its sandbox has written so far.
    pub async fn fork_volume(&self, from: &str, name: &str) -> Result<Volume, Error> {
        checked_name("volume's name", name)?;
        if let Some(owner) = self.scope().volume(from).await?.value.owner {
            self.have_synced(&owner).await?;
        }
        loop {
            let Entry { key, value: source, revision, .. } = self.scope().volume(from).await?;
            let record = Record {
                forked_from: Some(from.into()),
                head: Head { writer: Writer::default(), ..source.head },
                worker: source.worker,
                ..Record::new(source.size_mib, source.max_loss)
            };
            // The collector spares only what some record leads to.
            let unchanged = Transaction::default().if_unchanged(&key, revision);
            match self.add_volume(name, record, unchanged).await? {
                Some(volume) => return Ok(volume),
                None if self.scope().volume(name).await.is_ok() => return Err(exists(name)),
                None => {}
            }
        }
    }

    pub async fn delete_volume(&self, name: &str) -> Result<(), Error> {
        loop {
            let Entry { key, value, revision, .. } = self.scope().volume(name).await?;
            self.check_is_free(name, value.owner.as_ref()).await?;
            let delete = Transaction::default().if_unchanged(&key, revision).delete(&key);
            if self.scope().commit(delete.put(&self.scope().collection_due(), &())).await? {
                return Ok(());
            }
        }
    }

    /// `None` if the name is taken, or `conditions` do not hold.
    async fn add_volume(
        &self,
        name: &str,
        record: Record,
        conditions: Transaction,
    ) -> Result<Option<Volume>, Error> {
        let key = self.scope().key(KIND, &checked_name("volume's name", name)?);
        let with_it = async { Ok(self.tags.stored_bytes().await? + (record.size_mib << 20)) };
        self.core().account.check_storage(with_it).await?;
        let is_added = self.scope().commit(conditions.if_missing(&key).put(&key, &record)).await?;
        Ok(is_added.then(|| record.describe(name)))
    }
}

fn exists(name: &str) -> Error {
    Error::new(ErrorCode::VolumeExists, format!("volume {name} already exists"))
}
