//! A worker's part in a fleet. This serves the `warmfork` binary, and is not part of the library's API.
//!
//! ```text
//! etcd          who is a worker, where each sandbox runs, what each tag names
//! object store  the files of snapshots, and the blocks of volumes
//! data folder   this worker's sandboxes, and a cache of snapshots
//! ```
//!
//! `docs/fleet.md` lists the keys, and what each failure leads to.

#![allow(missing_docs)]

mod checkpoints;
mod janitor;
mod keys;
mod member;
mod members;
mod moves;
mod offers;
mod peers;
mod quotas;
mod sandboxes;
mod settings;
mod status;
mod tags;
mod turns;
mod volumes;
mod workspaces;

use std::net::TcpListener;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use warmfork_etcd::{Etcd, Transaction};
use warmfork_objects::Bucket;

pub use self::keys::{Claim, Reply};
pub use self::member::Member;
pub(crate) use self::member::Publisher;
use self::members::Members;
pub use self::members::Worker;
pub use self::moves::{Drained, Handover};
pub use self::offers::{Plan, Share, Wanted};
pub use self::peers::{CERTIFICATE_NAME, TENANT_HEADER, Unanswered};
pub use self::sandboxes::{Far, Whereabouts};
pub use self::settings::Settings;
pub use self::status::Status;
pub(crate) use self::tags::{Early, SharedTags, TagClaim};
pub(crate) use self::volumes::Attachment;
use self::volumes::BlockCache;
pub use self::volumes::Volume;
use crate::controller::Core;
use crate::guest::random_bytes;
use crate::{Config, Error, ErrorCode, blocking};

const CHARTER: &str = "fleet";

/// Clones are handles to one worker, which all of a daemon's controllers share.
#[derive(Clone)]
pub struct Fleet(Arc<Shared>);

struct Shared {
    etcd: Etcd,
    bucket: Bucket,
    charter: Charter,
    members: Members,
    peers: peers::Peers,
    traffic: status::Traffic,
    long_leases: keys::LongLeases,
    uploads: tokio::sync::Semaphore,
    cores: Mutex<Vec<Weak<Core>>>,
    /// The bound on snapshots and `blocks` together.
    cache_bytes: u64,
    blocks: BlockCache,
    is_draining: AtomicBool,
    patience: Duration,
}

/// What the first worker wrote.
#[derive(serde::Serialize, serde::Deserialize)]
struct Charter {
    format: u32,
    id: String,
    /// Whoever can read it is a worker, so no other local user can pass for one.
    secret: String,
    /// Whether the object store has been marked with `id`.
    has_store: bool,
}

impl Fleet {
    /// Checks etcd and the object store, and makes this daemon a worker. Controllers that start
    /// with `config` take part. The other workers will call at the listener.
    pub async fn join(
        settings: Settings,
        config: &mut Config,
    ) -> Result<(Self, TcpListener), Error> {
        let patience = config.limit(5);
        let etcd = Etcd::new(&settings.cluster, settings.tls.clone(), patience).map_err(invalid)?;
        let bucket = Bucket::open(&settings.object_store).map_err(invalid)?;
        let (listener, address) = settings.listen(&etcd)?;
        let charter = Charter::agree(&etcd, &bucket).await?;
        let members = Members::new(&settings, &config.data_dir, address).await?;
        let half_of_the_disk = || {
            let disk = rustix::fs::statvfs(&config.data_dir);
            disk.map_or(u64::MAX, |disk| disk.f_blocks * disk.f_frsize / 2)
        };
        let cache_bytes =
            settings.cache_mib.map_or_else(half_of_the_disk, |mib| mib.saturating_mul(1 << 20));
        let folder = config.data_dir.join("blocks");
        let fleet = Self(Arc::new(Shared {
            members,
            blocks: blocking(move || BlockCache::open(folder, cache_bytes / 4)).await,
            peers: peers::Peers::new(settings.tls, patience),
            etcd,
            bucket,
            charter,
            traffic: Default::default(),
            long_leases: Default::default(),
            uploads: tokio::sync::Semaphore::new(2),
            cores: Mutex::default(),
            is_draining: false.into(),
            cache_bytes,
            patience,
        }));
        fleet.take_part().await?;
        config.fleet = Some(fleet.clone());
        Ok((fleet, listener))
    }

    /// What another worker's request must bear.
    pub fn secret(&self) -> &str {
        &self.0.charter.secret
    }

    fn etcd(&self) -> &Etcd {
        &self.0.etcd
    }
}

impl std::fmt::Debug for Fleet {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Fleet").field(&self.name()).finish()
    }
}

impl Charter {
    /// The collector deletes what etcd does not name, so a store must never serve two fleets.
    async fn agree(etcd: &Etcd, bucket: &Bucket) -> Result<Self, Error> {
        let [id, secret] = [(); 2].map(|()| hex::encode(random_bytes::<16>()));
        let first = Self { format: 1, id, secret, has_store: false };
        let found = Transaction::default().if_missing(CHARTER).put(CHARTER, &first);
        etcd.commit(found).await.map_err(of_etcd)?;
        let stored = etcd.get::<Self>(CHARTER).await.map_err(of_etcd)?;
        let charter = stored.map(|entry| entry.value).filter(|it| it.format == first.format);
        let charter = charter.ok_or_else(|| Error::invalid("that fleet is of a later release"))?;
        let url = bucket.url();
        match bucket.owner().await.map_err(unavailable)? {
            Some(id) if id != charter.id => {
                return Err(Error::invalid(format!(
                    "{url} holds the snapshots of another fleet: name that fleet's etcd, or another prefix"
                )));
            }
            None if charter.has_store => {
                return Err(Error::invalid(format!(
                    "{url} is not this fleet's object store: name the one that its other workers use"
                )));
            }
            // Each time, to learn now whether these credentials can write.
            _ => bucket.set_owner(&charter.id).await.map_err(unavailable)?,
        }
        let charter = Self { has_store: true, ..charter };
        etcd.commit(Transaction::default().put(CHARTER, &charter)).await.map_err(of_etcd)?;
        Ok(charter)
    }
}

/// One tenant's part of etcd and of the object store.
#[derive(Clone)]
struct Scope {
    fleet: Fleet,
    tenant: Option<String>,
}

impl Scope {
    fn of(config: &Config) -> Option<Self> {
        Some(Self { fleet: config.fleet.clone()?, tenant: config.tenant.clone() })
    }

    /// With an empty `name`, the prefix of all that kind's keys.
    fn key(&self, kind: &str, name: &str) -> String {
        match &self.tenant {
            Some(tenant) => format!("tenants/{tenant}/{kind}/{name}"),
            None => format!("own/{kind}/{name}"),
        }
    }

    fn etcd(&self) -> &Etcd {
        self.fleet.etcd()
    }

    /// Whether its conditions held.
    async fn commit(&self, transaction: Transaction) -> Result<bool, Error> {
        Ok(self.etcd().commit(transaction).await.map_err(of_etcd)?.is_some())
    }
}

/// The last part of a key.
fn name_in(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or(key)
}

fn of_etcd(error: warmfork_etcd::Error) -> Error {
    unavailable(error)
}

fn unavailable(error: impl ToString) -> Error {
    Error::new(ErrorCode::Unavailable, error.to_string())
}

fn invalid(error: impl ToString) -> Error {
    Error::invalid(error.to_string())
}
