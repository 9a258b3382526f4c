//! Taking checkpoints, and standing still when another worker may be about to restore them.
//!
//! A worker is *sure* of its sandboxes until its lease may have ended. Without etcd it stays so only
//! while every other worker promises to restore nothing, as each does that lacks etcd too.

use std::collections::{HashMap, HashSet};
use std::sync::Weak;
use std::time::{Duration, Instant};

use tokio::task::{JoinHandle, JoinSet};

use super::member::upgrade;
use super::{Member, unavailable};
use crate::controller::Core;
use crate::sandbox::checkpoint_tag;
use crate::{Error, ErrorCode, Sandbox, SandboxState};

/// Each writes what a guest has changed, so a crowd takes turns.
const MOST_AT_ONCE: usize = 4;

struct Schedule {
    /// `None` while one is being taken.
    last: Option<Instant>,
    /// If the last was of a paused sandbox, when that had last been used.
    settled: Option<Duration>,
}

pub(super) async fn take_when_due(core: Weak<Core>) -> Option<()> {
    let (mut known, mut work) = (HashMap::<String, Schedule>::new(), JoinSet::new());
    loop {
        let rest = upgrade(&core)?.fleet().lease_time() / 30;
        tokio::time::sleep(rest).await;
        while let Some(Ok((id, settled))) = work.try_join_next() {
            known.insert(id, Schedule { last: Some(Instant::now()), settled });
        }
        let member = upgrade(&core)?;
        let mut all = member.with_checkpoints();
        let ids: HashSet<_> = all.iter().map(|sandbox| sandbox.id().to_owned()).collect();
        known.retain(|id, it| ids.contains(id) || it.last.is_none());
        for id in ids {
            known.entry(id).or_insert(Schedule { last: Some(Instant::now()), settled: None });
        }
        all.sort_by_key(|sandbox| known[sandbox.id()].last);
        // A stale copy must not replace the checkpoint of the true one.
        all.retain(|it| !member.publisher.moves.is_taken(it.id()));
        for sandbox in all.into_iter().filter(|_| member.check_is_sole_owner().is_ok()) {
            let Schedule { last, settled } = known.get_mut(sandbox.id())?;
            let has_changed = match sandbox.info().state {
                SandboxState::Paused => *settled != Some(sandbox.last_used()),
                state => state == SandboxState::Running,
            };
            let is_due = last.is_some_and(|it| Some(it.elapsed()) >= sandbox.checkpoint_period());
            if has_changed && is_due && work.len() < MOST_AT_ONCE {
                *last = None;
                work.spawn(member.clone().checkpoint(sandbox));
            }
        }
    }
}

pub(super) async fn stand_still_when_unsure(core: Weak<Core>) -> Option<()> {
    let (mut stilled, mut was_sure) = (HashMap::<_, (_, JoinHandle<()>)>::new(), false);
    loop {
        let rest = upgrade(&core)?.fleet().lease_time() / 30;
        tokio::time::sleep(rest).await;
        let member = upgrade(&core)?;
        let is_sure = member.check_is_sole_owner().is_ok();
        // At once, since a pause may have to wait for its turn, or fail.
        if std::mem::replace(&mut was_sure, is_sure) != is_sure {
            member.with_checkpoints().iter().for_each(Sandbox::apply_policy);
        }
        if is_sure {
            // Those that were restored have been deleted by now.
            for (_, (sandbox, pausing)) in stilled.drain() {
                tokio::spawn(async move {
                    let _ = pausing.await;
                    resume_when_possible(sandbox, 6 * rest).await;
                });
            }
            continue;
        }
        for sandbox in member.with_checkpoints() {
            if sandbox.info().state == SandboxState::Running {
                let entry = stilled.entry(sandbox.id().to_owned());
                entry.or_insert_with(|| (sandbox.clone(), tokio::spawn(stand_still(sandbox))));
            }
        }
    }
}

async fn stand_still(sandbox: Sandbox) {
    tracing::warn!("sandbox {} is paused, since another worker may restore it", sandbox.id());
    if let Err(error) = sandbox.pause().await {
        tracing::warn!("sandbox {} runs on, with no callers or network: {error}", sandbox.id());
    }
}

pub(super) async fn resume_when_possible(sandbox: Sandbox, rest: Duration) {
    while let Err(error) = sandbox.resume().await {
        match error.code() {
            ErrorCode::Unavailable | ErrorCode::Overloaded => tokio::time::sleep(rest).await,
            ErrorCode::SandboxNotFound => return,
            _ => return tracing::warn!("sandbox {} stays paused: {error}", sandbox.id()),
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

    fn with_checkpoints(&self) -> Vec<Sandbox> {
        let all = crate::lock(&self.core().sandboxes);
        all.values().filter(|it| it.checkpoint_period().is_some()).cloned().collect()
    }

    /// Returns the sandbox's id and [`Schedule::settled`], once the checkpoint is durable or has failed.
    async fn checkpoint(self, sandbox: Sandbox) -> (String, Option<Duration>) {
        let (id, tag) = (sandbox.id(), checkpoint_tag(sandbox.id()));
        let settled = (sandbox.info().state == SandboxState::Paused).then(|| sandbox.last_used());
        let take = async {
            sandbox.checkpoint().await?;
            self.tags.wait_durable(&tag).await
        };
        let taken = take.await;
        if let (Err(error), Ok(_)) = (&taken, self.controller.sandbox(id)) {
            tracing::warn!("sandbox {id} has no new checkpoint: {error}");
        }
        (id.into(), settled.filter(|_| taken.is_ok()))
    }
}
