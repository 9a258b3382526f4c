//! This worker's own lease, and what it may conclude while that is in doubt.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::watch;
use warmfork_etcd::{Lease, Transaction};

use super::{Members, Record, key_of};
use crate::fleet::{CHARTER, Fleet, Scope, of_etcd, unavailable};
use crate::{Error, lock};

impl Fleet {
    pub(in crate::fleet) fn lease(&self) -> Lease {
        self.0.members.lease.borrow().unwrap_or_default()
    }

    pub(in crate::fleet) fn lease_changes(&self) -> watch::Receiver<Option<Lease>> {
        self.0.members.lease.subscribe()
    }

    /// Changes that count only while the others still take this worker for one of them.
    pub(in crate::fleet) fn fenced(&self, lease: Lease) -> Transaction {
        let own = Transaction::default().if_leased(&key_of(self.name()), lease);
        // A missing key has no lease too, but the charter is never missing.
        if lease == Lease::default() { own.if_missing(CHARTER) } else { own }
    }

    pub(in crate::fleet) fn fenced_out(&self) -> Error {
        unavailable(format!(
            "the lease of worker {} has ended, and it has yet to rejoin",
            self.name()
        ))
    }

    pub(super) async fn enrol(&self) -> Result<Lease, Error> {
        let (Members { name, own, lease_time, .. }, etcd) = (&self.0.members, self.etcd());
        let (key, lease) = (key_of(name), etcd.grant(*lease_time).await.map_err(of_etcd)?);
        loop {
            let holder = etcd.get::<Record>(&key).await.map_err(of_etcd)?;
            if let Some(other) = holder.as_ref().filter(|it| it.value.folder_id != own.folder_id) {
                return Err(Error::invalid(format!(
                    "the worker at {} is already named {name}: give another --worker-name",
                    other.value.address
                )));
            }
            let take =
                Transaction::default().if_unchanged(&key, holder.map_or(0, |it| it.revision));
            if etcd.commit(take.put_leased(&key, own, lease)).await.map_err(of_etcd)?.is_some() {
                return Ok(lease);
            }
        }
    }

    pub(super) async fn keep_lease(self) {
        let mut is_failing = false;
        loop {
            tokio::time::sleep(self.lease_time() / if is_failing { 15 } else { 5 }).await;
            let Some(lease) = *self.0.members.lease.borrow() else { return };
            let keep = async {
                let asked = Instant::now();
                if !self.etcd().renew(lease).await.map_err(of_etcd)? {
                    let again = self.enrol().await?;
                    self.give_grace(2 * self.lease_time());
                    tracing::warn!("this worker's lease had ended, and it has rejoined");
                    self.0.members.lease.send_modify(|lease| *lease = lease.and(Some(again)));
                }
                *lock(&self.0.members.renewed) = asked;
                Ok::<_, Error>(())
            };
            match (keep.await, is_failing) {
                (Err(error), false) => {
                    tracing::warn!("this worker's lease is not renewed: {error}")
                }
                (Ok(()), true) => tracing::info!("this worker's lease is renewed again"),
                _ => continue,
            }
            is_failing = !is_failing;
        }
    }

    /// How long this worker must yet wait before it takes another for lost.
    pub(in crate::fleet) fn grace(&self) -> Duration {
        lock(&self.0.members.grace_ends).saturating_duration_since(Instant::now())
    }

    fn give_grace(&self, time: Duration) {
        let ends = &mut *lock(&self.0.members.grace_ends);
        *ends = (Instant::now() + time).max(*ends);
    }

    /// If it lacks etcd too, it promises to restore no sandbox for a lease's time.
    pub fn promise(&self) -> bool {
        let lacks_etcd = lock(&self.0.members.renewed).elapsed() > self.lease_time() / 4;
        lacks_etcd.then(|| self.give_grace(self.lease_time())).is_some()
    }

    /// Whether no other worker can restore its sandboxes for a while yet.
    pub(in crate::fleet) fn is_sure(&self) -> bool {
        self.unsure_for() < self.lease_time() * 4 / 5
    }

    fn unsure_for(&self) -> Duration {
        let renewed = lock(&self.0.members.renewed).elapsed();
        renewed.min(lock(&self.0.members.reassured).elapsed())
    }

    pub(super) async fn seek_reassurance(self) {
        let scope = Scope { fleet: self.clone(), tenant: None };
        loop {
            tokio::time::sleep(self.lease_time() / 15).await;
            // Once it has been unsure, a sandbox may have been restored, and only etcd can tell.
            if self.unsure_for() < self.lease_time() / 3 || !self.is_sure() {
                continue;
            }
            let (asked, others) = (Instant::now(), self.others());
            let promises =
                others.iter().map(|worker| scope.ask::<bool>(worker, "/peer/promise", &()));
            if join_all(promises).await.into_iter().all(|promise| promise.unwrap_or(false))
                && self.is_sure()
            {
                *lock(&self.0.members.reassured) = asked;
            }
        }
    }

    /// Gives uploads a moment, and then has the others take this worker for gone.
    pub async fn leave(&self) {
        let started = Instant::now();
        while self.members().iter().any(|it| it.tags.uploads() > 0)
            && started.elapsed() < self.lease_time()
        {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        if let Some(lease) = self.0.members.lease.send_replace(None) {
            let _ = self.etcd().revoke(lease).await;
        }
    }

    pub fn lease_time(&self) -> Duration {
        self.0.members.lease_time
    }
}
