//! Taking checkpoints, and standing still when another worker may be about to restore them.
//!
//! A worker is *sure* of its sandboxes until its lease may have ended. Without etcd it stays so only
//! while every other worker promises to restore nothing, as each does that lacks etcd too.

use std::collections::{HashMap, HashSet};
use std::sync::Weak;
use std::time::Instant;

use futures_util::future::join_all;
use tokio::task::JoinSet;

use super::member::upgrade;
use super::{Member, unavailable};
use crate::controller::Core;
use crate::sandbox::checkpoint_tag;
use crate::{Error, Sandbox, SandboxState};

/// Each writes what a guest has changed, so a crowd takes turns.
const MOST_AT_ONCE: usize = 4;

pub(super) async fn take_when_due(core: Weak<Core>) -> Option<()> {
    // `None` while one is being taken.
    let (mut last, mut work) = (HashMap::<String, Option<Instant>>::new(), JoinSet::new());
    loop {
        let rest = upgrade(&core)?.fleet().lease_time() / 30;
        tokio::time::sleep(rest).await;
        while let Some(Ok(id)) = work.try_join_next() {
            last.insert(id, Some(Instant::now()));
        }
        let member = upgrade(&core)?;
        let mut running = member.running_with_checkpoints();
        let ids: HashSet<_> = running.iter().map(|sandbox| sandbox.id().to_owned()).collect();
        last.retain(|id, since| ids.contains(id) || since.is_none());
        ids.into_iter().for_each(|id| _ = last.entry(id).or_insert(Some(Instant::now())));
        running.sort_by_key(|sandbox| last[sandbox.id()]);
        for sandbox in running {
            let since = last.get(sandbox.id()).copied().flatten();
            if since.is_some_and(|it| Some(it.elapsed()) >= sandbox.checkpoint_period())
                && work.len() < MOST_AT_ONCE
            {
                last.insert(sandbox.id().into(), None);
                work.spawn(member.clone().checkpoint(sandbox));
            }
        }
    }
}

pub(super) async fn stand_still_when_unsure(core: Weak<Core>) -> Option<()> {
    let mut stilled: Vec<Sandbox> = Vec::new();
    loop {
        let rest = upgrade(&core)?.fleet().lease_time() / 30;
        tokio::time::sleep(rest).await;
        let member = upgrade(&core)?;
        if member.check_is_sole_owner().is_err() {
            let running = member.running_with_checkpoints();
            let still = async |sandbox: &Sandbox| {
                tracing::warn!(
                    "sandbox {} is paused, since another worker may restore it",
                    sandbox.id()
                );
                if let Err(error) = sandbox.pause().await {
                    tracing::error!("sandbox {} is ended: {error}", sandbox.id());
                    sandbox.kill();
                }
            };
            join_all(running.iter().map(still).collect::<Vec<_>>()).await;
            stilled.extend(running);
            continue;
        }
        // Those that were restored have been deleted by now.
        for sandbox in std::mem::take(&mut stilled) {
            tokio::spawn(async move { sandbox.resume().await });
        }
    }
}

impl Member {
    /// Fails if another worker may have restored this one's sandboxes.
    pub(crate) fn check_is_sole_owner(&self) -> Result<(), Error> {
        match self.fleet().is_sure() && self.is_caught_up() {
            true => Ok(()),
            false => Err(unavailable(
                "this worker is cut off from etcd, and its sandboxes may be restored elsewhere",
            )),
        }
    }

    fn running_with_checkpoints(&self) -> Vec<Sandbox> {
        let all = crate::lock(&self.core().sandboxes);
        let chosen: Vec<_> =
            all.values().filter(|it| it.checkpoint_period().is_some()).cloned().collect();
        drop(all);
        chosen.into_iter().filter(|it| it.info().state == SandboxState::Running).collect()
    }

    /// Returns the sandbox's id, once the checkpoint is durable or has failed.
    async fn checkpoint(self, sandbox: Sandbox) -> String {
        let (id, tag) = (sandbox.id(), checkpoint_tag(sandbox.id()));
        let take = async {
            sandbox.checkpoint().await?;
            self.tags.wait_durable(&tag).await
        };
        if let (Err(error), Ok(_)) = (take.await, self.controller.sandbox(id)) {
            tracing::warn!("sandbox {id} has no new checkpoint: {error}");
        }
        id.into()
    }
}
