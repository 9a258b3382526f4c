//! Which sandbox may write a volume.

use std::sync::Arc;

use axum::http::Method;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use warmfork_etcd::{Entry, Lease, Transaction};

use super::{Attachment, Record};
use crate::fleet::{Member, Scope, Whereabouts, unavailable};
use crate::guest::random_bytes;
use crate::{Error, ErrorCode, SandboxState};

/// In units of patience.
const SYNC_TIME: u32 = 13;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Owner {
    pub sandbox: String,
    pub worker: String,
    pub lease: Lease,
    /// Tells one attachment from the next.
    pub claim: u64,
}

impl Member {
    /// Takes a volume that is free, or was that sandbox's already.
    pub(crate) async fn attach(&self, name: &str, sandbox: &str) -> Result<Arc<Attachment>, Error> {
        let (scope, fleet) = (self.scope(), self.fleet());
        loop {
            let (Entry { key, value, revision, .. }, lease) =
                (scope.volume(name).await?, fleet.lease());
            self.check_is_free(name, value.owner.as_ref().filter(|it| it.sandbox != sandbox))
                .await?;
            if scope.is_given_up(sandbox).await? {
                return Err(Error::sandbox_not_found(sandbox));
            }
            let (worker, claim) = (fleet.name().to_owned(), u64::from_le_bytes(random_bytes()));
            let owner = Owner { sandbox: sandbox.into(), worker: worker.clone(), lease, claim };
            let peer = value.worker.clone().filter(|last| *last != worker);
            let record = Record { owner: Some(owner.clone()), worker: Some(worker), ..value };
            let take = fleet.fenced(lease).if_unchanged(&key, revision).put(&key, &record);
            if scope.commit(take).await? {
                return Attachment::open(scope.clone(), (name, &record), owner, peer).await;
            }
            if scope.volume(name).await?.revision == revision {
                return Err(fleet.fenced_out());
            }
        }
    }

    pub(super) async fn check_is_free(
        &self,
        name: &str,
        owner: Option<&Owner>,
    ) -> Result<(), Error> {
        let Some(Owner { sandbox: id, worker, lease, .. }) = owner else { return Ok(()) };
        let is_held = self.controller.sandbox(id).is_ok()
            || match self.locate_afresh(id).await? {
                Whereabouts::On(_) => true,
                Whereabouts::Stranded(far) => far.info.state == SandboxState::Paused,
                // It is being made, or its last writes are being stored.
                Whereabouts::Nowhere => {
                    self.fleet().worker(worker).await?.is_some_and(|it| it.lease == *lease)
                        || self.controller.sandbox(id).is_ok()
                }
            };
        let message =
            || format!("volume {name} is in use by sandbox {id}: delete that, or fork the volume");
        if is_held { Err(Error::new(ErrorCode::VolumeInUse, message())) } else { Ok(()) }
    }

    /// Boxed, since it may restore that sandbox, which attaches its volumes.
    fn locate_afresh<'a>(&'a self, id: &'a str) -> BoxFuture<'a, Result<Whereabouts, Error>> {
        self.forget_owner(id);
        Box::pin(self.locate(id))
    }

    /// Has the owner commit what its guest has written, unless its worker is gone.
    pub(super) async fn have_synced(&self, owner: &Owner) -> Result<(), Error> {
        match self.fleet().worker(&owner.worker).await? {
            Some(worker) if worker.name == self.fleet().name() => {
                self.sync_volumes(&owner.sandbox).await
            }
            Some(worker) => {
                let (path, time) =
                    (format!("/peer/sync/{}", owner.sandbox), SYNC_TIME * self.fleet().0.patience);
                let call =
                    self.scope().call(&worker, (Method::POST, &path), ().into(), (time, 4096));
                call.await.map(drop).map_err(unavailable)
            }
            None => Ok(()),
        }
    }

    pub async fn sync_volumes(&self, sandbox: &str) -> Result<(), Error> {
        match self.controller.sandbox(sandbox) {
            Ok(sandbox) => sandbox.sync_volumes().await,
            Err(_) => Ok(()),
        }
    }

    /// Frees the volume of a sandbox that has ended here, once all its writes are stored. It goes on
    /// until etcd and the store let it.
    pub(crate) fn release(
        &self,
        (name, sandbox): (String, String),
        attachment: Option<Arc<Attachment>>,
    ) -> impl Future<Output = ()> + use<> {
        let scope = self.scope().clone();
        async move {
            if let Some(attachment) = attachment {
                let _ = attachment.flush().await;
            }
            while let Err(error) = scope.try_releasing(&name, &sandbox).await
                && error.code() == ErrorCode::Unavailable
            {
                tokio::time::sleep(scope.fleet.lease_time() / 15).await;
            }
        }
    }
}

impl Scope {
    async fn try_releasing(&self, name: &str, sandbox: &str) -> Result<(), Error> {
        loop {
            let Entry { key, value, revision, .. } = self.volume(name).await?;
            // One that has moved keeps its volumes.
            if value.owner.as_ref().is_none_or(|it| it.sandbox != sandbox)
                || self.is_given_up(sandbox).await?
            {
                return Ok(());
            }
            let free = Transaction::default().if_unchanged(&key, revision);
            if self.commit(free.put(&key, &Record { owner: None, ..value })).await? {
                return Ok(());
            }
        }
    }
}
