//! Where one file's objects come from: a peer that has it, and else the store.

use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::{Body, Bytes};
use axum::http::Method;
use warmfork_objects::{Headers, Object, Table};

use super::files::{FILES, Registered};
use crate::fleet::{Scope, Worker, unavailable};
use crate::{Error, ErrorCode, blocking};

/// In units of patience. A peer reads a whole file before it first sends any of it.
const PEER_TIME: u32 = 6;

pub(super) struct Sources {
    pub scope: Scope,
    pub name: String,
    pub length: u64,
    pub registered: Registered,
    peers: Vec<Worker>,
    /// How many of those have failed. They are asked again only once the store has failed too.
    failed: AtomicUsize,
    headers: Headers,
}

impl Sources {
    pub fn new(
        scope: Scope,
        (name, length): (String, u64),
        registered: Registered,
        peers: Vec<Worker>,
    ) -> Self {
        let (failed, headers) = Default::default();
        Self { scope, name, length, registered, peers, failed, headers }
    }

    /// From the first source whose bytes `take` accepts. A span needs its `table`.
    pub async fn get<T: Send + 'static>(
        &self,
        (object, table): (Object, Option<&Table>),
        take: impl Fn(&[u8]) -> Result<T, warmfork_objects::Error> + Clone + Send + 'static,
    ) -> Result<T, Error> {
        let (scope, fleet) = (&self.scope, &self.scope.fleet.0);
        let check = async |bytes: Bytes| {
            let take = take.clone();
            blocking(move || take(&bytes)).await.map_err(of_objects)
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
        let folder = &self.registered.folder;
        let read = match (object, table) {
            (Object::Span(..), Some(table)) => {
                fleet.bucket.read_span(folder, (table, &self.headers), object).await
            }
            _ => fleet.bucket.read(folder, object).await,
        };
        let bytes = read.inspect_err(|_| self.failed.store(0, Ordering::Relaxed));
        if bytes.is_err() && self.was_collected().await {
            return Err(Error::new(
                ErrorCode::SnapshotDamaged,
                "it has been deleted from the store",
            ));
        }
        let bytes = bytes.map_err(of_objects)?;
        fleet.traffic.from_store.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        check(bytes.into()).await.map_err(|error| {
            Error::new(error.code(), format!("{}/{folder}/{object}: {error}", fleet.bucket.url()))
        })
    }

    /// As it may be if its tag was deleted while this worker had no lease.
    async fn was_collected(&self) -> bool {
        let now = self.scope.etcd().get::<Registered>(&self.scope.key(FILES, &self.name)).await;
        now.is_ok_and(|now| now.is_none_or(|it| it.value.folder != self.registered.folder))
    }
}

fn of_objects(error: warmfork_objects::Error) -> Error {
    use warmfork_objects::Error::{Damaged, Local};
    let code = match &error {
        Local(cause) if cause.kind() == std::io::ErrorKind::StorageFull => ErrorCode::StorageFull,
        Local(_) => ErrorCode::Internal,
        Damaged(_) => ErrorCode::SnapshotDamaged,
        _ => ErrorCode::Unavailable,
    };
    Error::new(code, error.to_string())
}
