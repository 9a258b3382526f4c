//! A sandbox's volumes, which are its own from its fork to its deletion, wherever it runs.

use std::path::{Component, Path};
use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use warmfork_protocol::MAX_VOLUMES;

use super::{Live, Phase, Sandbox};
use crate::error::check_range;
use crate::fleet::{Attachment, Member};
use crate::guest::{CallError, Waking};
use crate::launch::check_text;
use crate::snapshots::checked_name;
use crate::{Error, ErrorCode, lock, spawn};

/// A volume of the fleet's, and where a sandbox has it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Mount {
    /// The volume's name.
    pub name: String,
    /// The folder that shows it.
    pub path: String,
}

impl Mount {
    pub(crate) fn check_all(mounts: &[Self]) -> Result<(), Error> {
        check_range("the number of volumes", mounts.len(), 0..=MAX_VOLUMES)?;
        for (index, Self { name, path: text }) in mounts.iter().enumerate() {
            checked_name("volume's name", name)?;
            check_text("a volume's path", text)?;
            let path = Path::new(text);
            let is_plain = path.components().all(|part| part != Component::ParentDir);
            let is_the_kernels = ["/dev", "/proc", "/sys"].iter().any(|it| path.starts_with(it));
            if !path.is_absolute() || path.parent().is_none() || !is_plain || is_the_kernels {
                return Err(Error::invalid(format!(
                    "a volume cannot be at {text:.80?}: give a folder such as /data, outside /dev, /proc and /sys"
                )));
            }
            let clashes = |other: &Self| {
                other.name == *name
                    || path.starts_with(&other.path)
                    || Path::new(&other.path).starts_with(path)
            };
            if mounts[..index].iter().any(clashes) {
                return Err(Error::invalid(format!(
                    "volume {name} is named twice, or overlaps another"
                )));
            }
        }
        Ok(())
    }
}

impl Sandbox {
    /// For a guest that has just woken.
    pub(super) async fn mount_volumes(&self, live: &Live, waking: Waking) -> Result<(), Error> {
        for (slot, Mount { name, path }) in (0..).zip(self.mounts()) {
            let known =
                self.attachments().into_iter().find(|it| it.name == name && !it.is_fenced());
            let volume = match known {
                Some(volume) => volume,
                None => self.member()?.attach(&name, self.id()).await?,
            };
            lock(&self.0.volumes).insert(name.clone(), volume.clone());
            let is_anew = live.guest.mount((slot, &path), &volume, waking).await.map_err(
                |error| match error {
                    CallError::Failed(reason) => Error::new(
                        ErrorCode::FileError,
                        format!("cannot mount volume {name}: {reason}"),
                    ),
                    other => self.explain(live, other),
                },
            )?;
            if is_anew && waking == Waking::Unchanged {
                tracing::warn!(
                    "sandbox {} has volume {name} mounted anew, so its open files fail",
                    self.id()
                );
            }
        }
        Ok(())
    }

    /// It goes on for as long as etcd is away.
    pub(super) fn mount_adopted_volumes(&self, live: Arc<Live>) {
        let sandbox = self.clone();
        spawn(async move {
            loop {
                let guest = live.clone();
                let mount = async move |sandbox: Self, _| match guest.guest.enclosure.stop() {
                    Some(_) => Ok(()),
                    None => sandbox.mount_volumes(&guest, Waking::Unchanged).await,
                };
                match sandbox.transition(mount).await {
                    Err(error) if error.code() == ErrorCode::Unavailable => {}
                    Err(error) => {
                        return tracing::warn!("an adopted sandbox lacks a volume: {error}");
                    }
                    Ok(()) => return,
                }
                tokio::time::sleep(live.guest.patience).await;
            }
        });
    }

    /// Commits all that it has written so far.
    pub(crate) async fn sync_volumes(&self) -> Result<(), Error> {
        if let Ok(live) = self.live() {
            self.write_back(&live).await?;
        }
        self.flush_volumes().await
    }

    /// Before a guest ends, with all that it has cached.
    pub(super) async fn write_back_if_possible(&self, live: &Live) {
        if let Err(error) = self.write_back(live).await {
            tracing::warn!("sandbox {} may have writes that are in no volume: {error}", self.id());
        }
    }

    async fn write_back(&self, live: &Live) -> Result<(), Error> {
        if self.attachments().is_empty() {
            return Ok(());
        }
        // Neither the guest nor its caller should wait for a commit that cannot be made.
        self.member()?.check_is_sole_owner()?;
        live.guest.sync_volumes().await.map_err(|error| self.explain(live, error))
    }

    /// Commits what has reached the host.
    pub(crate) async fn flush_volumes(&self) -> Result<(), Error> {
        let volumes = self.attachments();
        let flush = try_join_all(volumes.iter().map(Attachment::flush).collect::<Vec<_>>());
        let late = |_| {
            let message = format!(
                "the volumes of sandbox {} are not stored yet: etcd or the object store is away",
                self.id()
            );
            Error::new(ErrorCode::Unavailable, message)
        };
        tokio::time::timeout(self.core()?.config.limit(30), flush).await.map_err(late)?.map(drop)
    }

    /// So that the next daemon finds them as the guest knows them.
    pub(super) async fn hold_volumes_still(&self) {
        if let Phase::Live(live) = &lock(&self.0.state).phase {
            live.guest.volumes_are_open.send_replace(false);
        }
        let _ = self.flush_volumes().await;
    }

    pub(super) async fn release_volumes(&self) {
        let (mounts, mut volumes) = (self.mounts(), std::mem::take(&mut *lock(&self.0.volumes)));
        let (Ok(member), Ok(core), false) = (self.member(), self.core(), mounts.is_empty()) else {
            return;
        };
        let release = |Mount { name, .. }| {
            let volume = volumes.remove(&name);
            spawn(member.release((name, self.id().into()), volume))
        };
        let _ =
            tokio::time::timeout(core.config.limit(30), join_all(mounts.into_iter().map(release)))
                .await;
    }

    pub(super) fn may_commit(&self) -> bool {
        self.member().is_ok_and(|member| member.check_is_sole_owner().is_ok())
    }

    pub(super) fn mounts(&self) -> Vec<Mount> {
        lock(&self.0.state).terms.volumes.clone()
    }

    fn attachments(&self) -> Vec<Arc<Attachment>> {
        lock(&self.0.volumes).values().cloned().collect()
    }

    fn member(&self) -> Result<Member, Error> {
        let lacks = || Error::invalid("volumes need a fleet: see `warmfork serve --cluster`");
        self.core()?.member().ok_or_else(lacks)
    }
}
