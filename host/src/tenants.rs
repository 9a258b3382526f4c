//! Tenants: controllers that share a host and nothing that is stored, each within a quota.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::custody::Share;
use crate::snapshots::checked_name;
use crate::{Config, Controller, Error, ErrorCode, lock};

/// The most that a controller may hold. `None` is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Quota {
    /// Sandboxes that have not been deleted, with the snippets and builds that are running.
    pub sandboxes: Option<u64>,
    /// The sum of their sizes, or of their limits if lower. One that is paused counts for nothing.
    pub memory_mib: Option<u64>,
    /// Once its snapshots take this much, it can store no more.
    pub storage_mib: Option<u64>,
}

impl Controller {
    /// Starts a controller on the folder `tenants/NAME` of this one's data folder. The two have the
    /// same settings, floor and memory budget, and neither sees what the other holds. Each is shut
    /// down by itself.
    #[doc(hidden)]
    pub async fn start_tenant(&self, name: &str) -> Result<Self, Error> {
        let (own, name) = (&self.0.config, checked_name("tenant's name", name)?);
        let config = Config {
            data_dir: own.data_dir.join("tenants").join(&name),
            min_isolation: Some(self.floor()),
            tenant: Some(name),
            admission: Some(self.0.admission.clone()),
            ..own.clone()
        };
        Self::start(config).await
    }

    /// Limits what it takes from now on. Nothing that it already has is ended.
    #[doc(hidden)]
    pub fn set_quota(&self, quota: Quota) {
        lock(&self.0.account.0).quota = quota;
    }
}

/// What a controller has taken of its quota.
#[derive(Clone, Default)]
pub(crate) struct Account(Arc<Mutex<Ledger>>);

#[derive(Default)]
struct Ledger {
    quota: Quota,
    sandboxes: u64,
    bytes: u64,
}

/// Some sandboxes, and the sum of their sizes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Taken {
    pub sandboxes: u64,
    pub bytes: u64,
}

/// One sandbox's part of a quota, until it is dropped.
pub(crate) struct Charge {
    account: Account,
    bytes: u64,
    /// Its part of the process's, which is given back at the same moment.
    pub descriptors: Option<Share>,
}

impl Account {
    /// For `count` sandboxes of `bytes` each, all or none.
    pub fn charge(&self, count: usize, bytes: u64) -> Result<Vec<Charge>, Error> {
        let ledger = &mut *lock(&self.0);
        check("sandboxes", ledger.sandboxes, count as u64, ledger.quota.sandboxes)?;
        ledger.check_memory(count as u64 * bytes)?;
        ledger.sandboxes += count as u64;
        ledger.bytes += count as u64 * bytes;
        Ok((0..count).map(|_| Charge { account: self.clone(), bytes, descriptors: None }).collect())
    }

    /// For one that exists already, whatever the quota.
    pub fn charge_existing(&self, bytes: u64) -> Charge {
        let ledger = &mut *lock(&self.0);
        (ledger.sandboxes, ledger.bytes) = (ledger.sandboxes + 1, ledger.bytes + bytes);
        Charge { account: self.clone(), bytes, descriptors: None }
    }

    pub fn taken(&self) -> Taken {
        let Ledger { sandboxes, bytes, .. } = *lock(&self.0);
        Taken { sandboxes, bytes }
    }

    pub fn limits_sandboxes(&self) -> bool {
        let Quota { sandboxes, memory_mib, .. } = lock(&self.0).quota;
        sandboxes.or(memory_mib).is_some()
    }

    /// Fails if what several workers have taken, with `asked` among it, is over the quota.
    pub fn check_with(&self, all: impl Iterator<Item = Taken>, asked: Taken) -> Result<(), Error> {
        let (sandboxes, bytes) =
            all.fold((0, 0), |sum, it| (sum.0 + it.sandboxes, sum.1 + it.bytes));
        let quota = lock(&self.0).quota;
        if asked.sandboxes > 0 {
            check(
                "sandboxes",
                sandboxes.saturating_sub(asked.sandboxes),
                asked.sandboxes,
                quota.sandboxes,
            )?;
        }
        check(
            "memory_mib",
            bytes.saturating_sub(asked.bytes) >> 20,
            asked.bytes >> 20,
            quota.memory_mib,
        )
    }

    /// `stored_bytes` is awaited only if there is a limit.
    pub async fn check_storage(
        &self,
        stored_bytes: impl Future<Output = Result<u64, Error>>,
    ) -> Result<(), Error> {
        let Some(limit) = lock(&self.0).quota.storage_mib else { return Ok(()) };
        match stored_bytes.await? >> 20 {
            stored if stored < limit => Ok(()),
            stored => Err(Error::new(
                ErrorCode::QuotaExceeded,
                format!(
                    "the quota of storage_mib is {limit}, and snapshots and volumes take {stored}"
                ),
            )),
        }
    }
}

impl Ledger {
    fn check_memory(&self, more_bytes: u64) -> Result<(), Error> {
        check("memory_mib", self.bytes >> 20, more_bytes >> 20, self.quota.memory_mib)
    }
}

impl Charge {
    /// Only growth can be refused.
    pub fn resize(&mut self, bytes: u64) -> Result<(), Error> {
        let ledger = &mut *lock(&self.account.0);
        if bytes > self.bytes {
            ledger.check_memory(bytes - self.bytes)?;
        }
        ledger.bytes = ledger.bytes + bytes - self.bytes;
        self.bytes = bytes;
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let ledger = &mut *lock(&self.account.0);
        ledger.sandboxes -= 1;
        ledger.bytes -= self.bytes;
    }
}

fn check(name: &str, taken: u64, asked: u64, limit: Option<u64>) -> Result<(), Error> {
    match limit.filter(|limit| taken + asked > *limit) {
        None => Ok(()),
        Some(limit) => Err(Error::new(
            ErrorCode::QuotaExceeded,
            format!("the quota of {name} is {limit}: {taken} in use, and {asked} more asked for"),
        )),
    }
}
