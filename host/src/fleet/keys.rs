//! Idempotency keys, which hold whichever worker a request is sent to again.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use warmfork_etcd::{Lease, Transaction};

use super::{Fleet, Member, name_in, of_etcd};
use crate::Error;

const KIND: &str = "keys";
const KEPT_FOR: Duration = Duration::from_secs(86_400);
/// Keys that are made within this time share a lease.
const LEASE_SHARING: Duration = Duration::from_secs(3600);
/// Under etcd's limit on a request. A longer reply is made again from its sandboxes' receipts.
const MAX_REPLY_BYTES: usize = 1 << 20;
const POLL: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
struct Record {
    request: String,
    /// The run of a worker that is at work on it.
    worker: Option<(String, Lease)>,
    reply: Option<Reply>,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub status: u16,
    pub body: serde_json::Value,
}

pub enum Claim {
    /// This worker is to do the work, and then to settle the key.
    Ours {
        was_begun: bool,
    },
    Answered(Reply),
    /// The key was used for another request.
    Conflict,
}

#[derive(Default)]
pub(super) struct LongLeases(tokio::sync::Mutex<HashMap<Duration, (Lease, Instant)>>);

impl Fleet {
    /// One that ends by itself, a little over `time` from now.
    pub(super) async fn lease_for(&self, time: Duration) -> Result<Lease, Error> {
        let mut leases = self.0.long_leases.0.lock().await;
        if let Some(&(lease, _)) = leases.get(&time).filter(|it| it.1.elapsed() < LEASE_SHARING) {
            return Ok(lease);
        }
        let lease = self.etcd().grant(time + LEASE_SHARING).await.map_err(of_etcd)?;
        leases.insert(time, (lease, Instant::now()));
        Ok(lease)
    }
}

impl Member {
    /// Waits while another worker is at work on it. `key` and `request` are hashes.
    pub async fn claim_key(&self, key: &str, request: &str) -> Result<Claim, Error> {
        let (key, fleet) = (self.scope().key(KIND, key), self.fleet());
        loop {
            let found = fleet.etcd().get::<Record>(&key).await.map_err(of_etcd)?;
            let revision = found.as_ref().map_or(0, |entry| entry.revision);
            match found.map(|entry| entry.value) {
                Some(record) if record.request != request => return Ok(Claim::Conflict),
                Some(Record { reply: Some(reply), .. }) => return Ok(Claim::Answered(reply)),
                // This worker's own repeats wait in memory, and never come here.
                Some(Record { worker: Some((name, lease)), .. })
                    if name != fleet.name()
                        && fleet.worker(&name).await?.is_some_and(|it| it.lease == lease) =>
                {
                    tokio::time::sleep(POLL).await;
                    continue;
                }
                _ => {}
            }
            let worker = Some((fleet.name().into(), fleet.lease()));
            let ours = Record { request: request.into(), worker, reply: None };
            let claim = Transaction::default().if_unchanged(&key, revision);
            match self
                .scope()
                .commit(claim.put_leased(&key, &ours, fleet.lease_for(KEPT_FOR).await?))
                .await
            {
                Ok(true) => return Ok(Claim::Ours { was_begun: revision != 0 }),
                Ok(false) => {}
                Err(error) => {
                    // It may have been made all the same.
                    self.settle_key(name_in(&key), request, (None, revision != 0)).await;
                    return Err(error);
                }
            }
        }
    }

    /// Keeps a success, or frees the key after a failure. Other workers wait for that, so it goes
    /// on trying in the background.
    pub async fn settle_key(
        &self,
        key: &str,
        request: &str,
        (success, was_begun): (Option<Reply>, bool),
    ) {
        let (key, fleet) = (self.scope().key(KIND, key), self.fleet());
        // What an earlier worker made must still be found by the next try.
        let kept = (success.is_some() || was_begun).then(|| {
            let reply = success.filter(|it| it.body.to_string().len() <= MAX_REPLY_BYTES);
            Record { request: request.into(), worker: None, reply }
        });
        let (member, (tried, first_try)) = (self.clone(), oneshot::channel::<()>());
        let rest = fleet.lease_time() / 5;
        tokio::spawn(async move {
            let mut tried = Some(tried);
            while member.try_to_settle(&key, kept.as_ref()).await.is_err() {
                tried.take();
                tokio::time::sleep(rest).await;
            }
        });
        let _ = first_try.await;
    }

    async fn try_to_settle(&self, key: &str, kept: Option<&Record>) -> Result<(), Error> {
        let found = self.scope().etcd().get::<Record>(key).await.map_err(of_etcd)?;
        let is_ours =
            |record: &Record| record.worker.as_ref().is_some_and(|it| it.0 == self.fleet().name());
        let Some(claim) = found.filter(|entry| is_ours(&entry.value)) else { return Ok(()) };
        let unchanged = Transaction::default().if_unchanged(key, claim.revision);
        let settle = match kept {
            Some(record) => unchanged.put_leased(key, record, claim.lease),
            None => unchanged.delete(key),
        };
        self.scope().commit(settle).await.map(drop)
    }
}
