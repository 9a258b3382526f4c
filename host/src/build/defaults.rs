//! Each rung's default snapshot, which is built on first use.

use super::Build;
use crate::controller::Core;
use crate::{Controller, Error, ErrorCode, Rung};

impl Controller {
    /// The tag of the default Python snapshot, on the rung that [`Self::build`] would pick. It is
    /// built on first use, and again if it no longer runs here.
    pub async fn default_snapshot(
        &self,
        progress: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<String, Error> {
        self.default_snapshot_on(self.0.rung_for_snapshots().await?, progress).await
    }

    /// The same, on `rung`. If only approved snapshots may be forked, it is the first of those.
    pub async fn default_snapshot_on(
        &self,
        rung: Rung,
        progress: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<String, Error> {
        let (core, snapshots) = (&self.0, self.snapshots());
        let tag = core.default_tag(rung).await?;
        if core.approvals.is_restricted() {
            return Ok(tag);
        }
        let _turn = core.default_turn.lock().await;
        let runs_here = async {
            let snapshot = snapshots.load(&tag).await?;
            match rung {
                Rung::MicroVm => core.microvm()?.engine_for(&snapshot).await.map(drop),
                _ => Ok(()),
            }
        };
        match runs_here.await {
            Ok(()) => return Ok(tag),
            Err(error)
                if matches!(
                    error.code(),
                    ErrorCode::SnapshotDamaged | ErrorCode::SnapshotIncompatible
                ) =>
            {
                progress(&format!("{error}; building it again"));
                // Another process may have done so first.
                let _ = snapshots.delete_force(&tag).await;
            }
            Err(_) => {}
        }
        // The snippet that waits for it has been charged already.
        let (free, build) = (Default::default(), Build::new(&tag).rung(rung).on_progress(progress));
        match self.build_on(&free, build).await {
            Err(error) if error.code() != ErrorCode::SnapshotExists => Err(error),
            _ => Ok(tag),
        }
    }
}

impl Core {
    pub async fn default_tag(&self, rung: Rung) -> Result<String, Error> {
        if self.approvals.is_restricted() {
            return self.first_approved(rung).await;
        }
        Ok(match rung {
            Rung::MicroVm => format!("default-{}", self.microvm()?.choose_engine(None).await),
            _ => format!("default-{rung}"),
        })
    }

    /// Fails unless `rung` has a default snapshot, or can build one.
    pub async fn check_default_snapshot(&self, rung: Rung) -> Result<(), Error> {
        if !self.approvals.is_restricted()
            && self.parents.stats().by_kind.contains_key(rung.as_str())
        {
            return Ok(());
        }
        match self.snapshots.summary(&self.default_tag(rung).await?).await {
            Ok(_) => Ok(()),
            Err(_) => self.check_default_image().await,
        }
    }

    async fn first_approved(&self, rung: Rung) -> Result<String, Error> {
        let fits = async |tag: &String| {
            let summary = self.snapshots.summary(tag).await;
            summary.is_ok_and(|it| Rung::of(&it.machine) == rung && self.approvals.allows(tag, &it))
        };
        for tag in &self.config.approved_snapshots {
            if fits(tag).await {
                return Ok(tag.clone());
            }
        }
        // Some may be named by digest.
        for tag in self.snapshots.with_store(|store| store.tags()).await? {
            if fits(&tag).await {
                return Ok(tag);
            }
        }
        let message = format!(
            "no approved snapshot is of the {rung} rung. Fix: build one, and name it in --approved-snapshot"
        );
        Err(Error::needing(rung.as_str(), message))
    }
}
