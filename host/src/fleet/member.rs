//! A controller as a part of the fleet, and the task that keeps etcd told of it.

use std::sync::{Arc, Weak};
use std::time::Instant;

use tokio::time::MissedTickBehavior;

use super::sandboxes::{Owners, Published};
use super::{Fleet, Scope, SharedTags};
use crate::controller::Core;
use crate::{Config, Controller, Error, EventKind, lock};

/// A copy is checked whenever it is used, so this only gives space back, and bounds etcd's load.
const REVIEWED_AT_ONCE: usize = 16;

/// What a controller has told etcd.
pub(crate) struct Publisher {
    pub(super) scope: Scope,
    pub(super) published: tokio::sync::Mutex<Published>,
    /// Sandboxes that have changed, with no event.
    pub(super) named: std::sync::Mutex<Vec<String>>,
    /// The lease under which its sandboxes were last compared with their records.
    pub(super) caught_up: std::sync::Mutex<warmfork_etcd::Lease>,
    pub(super) usage: tokio::sync::Mutex<super::quotas::Told>,
    pub(super) owners: Owners,
    /// By id: held while a sandbox arrives or leaves.
    pub(super) moves: super::turns::Turns,
}

impl Publisher {
    pub fn of(config: &Config) -> Option<Arc<Self>> {
        let (published, named, caught_up, usage, owners, moves) = Default::default();
        Some(
            Self { scope: Scope::of(config)?, published, named, caught_up, usage, owners, moves }
                .into(),
        )
    }
}

#[derive(Clone)]
pub struct Member {
    pub(super) controller: Controller,
    pub(super) publisher: Arc<Publisher>,
    pub(super) tags: SharedTags,
}

impl Core {
    pub fn member(self: &Arc<Self>) -> Option<Member> {
        let (publisher, tags) = (self.publisher.clone()?, self.snapshots.shared.clone()?);
        Some(Member { controller: Controller(self.clone()), publisher, tags })
    }
}

impl Member {
    /// `None` unless it was started in a fleet.
    pub fn of(controller: &Controller) -> Option<Self> {
        controller.0.member()
    }

    pub fn fleet(&self) -> &Fleet {
        &self.scope().fleet
    }

    pub(super) fn scope(&self) -> &Scope {
        &self.publisher.scope
    }

    pub(super) fn core(&self) -> &Arc<Core> {
        &self.controller.0
    }

    /// Publishes the sandboxes and the tags that the data folder already has.
    pub(crate) async fn start(&self) {
        let core = Arc::downgrade(self.core());
        lock(&self.fleet().0.cores).push(core.clone());
        // Its sandboxes have been adopted, and must not end with a failure here.
        let published = self.publish(&[]).await.and(self.tags.review(usize::MAX).await);
        if let Err(error) = published.and(self.claim_workspaces().await) {
            tracing::warn!("the fleet has yet to be told of this data folder: {error}");
        }
        tokio::spawn(publish_changes(core.clone()));
        tokio::spawn(tidy(core.clone()));
        tokio::spawn(super::checkpoints::take_when_due(core.clone()));
        tokio::spawn(super::checkpoints::stand_still_when_unsure(core.clone()));
        tokio::spawn(super::janitor::serve(core));
    }
}

pub(super) fn upgrade(core: &Weak<Core>) -> Option<Member> {
    core.upgrade()?.member()
}

async fn publish_changes(core: Weak<Core>) -> Option<()> {
    let (mut events, mut leases, mut ticks) = {
        let member = upgrade(&core)?;
        let ticks = tokio::time::interval(member.fleet().lease_time() / 5);
        (member.controller.events(0), member.fleet().lease_changes(), ticks)
    };
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let first = tokio::select! {
            event = events.next() => Some(event?),
            _ = leases.changed() => None,
            _ = ticks.tick() => None,
        };
        let member = upgrade(&core)?;
        let events: Vec<_> =
            first.into_iter().chain(std::iter::from_fn(|| events.try_next())).collect();
        for event in events.into_iter().filter(|it| it.kind == EventKind::SnapshotCreated) {
            // Whatever fails here, the next review does.
            let tags = member.tags.clone();
            tokio::spawn(async move { tags.announce(&event.subject).await });
        }
        if let Err(error) = member.publish(&[]).await {
            tracing::debug!("etcd has yet to be told of some sandboxes: {error}");
        }
    }
}

async fn tidy(core: Weak<Core>) -> Option<()> {
    let mut reviewed = Instant::now();
    loop {
        let period = upgrade(&core)?.fleet().lease_time();
        tokio::time::sleep(period / 5).await;
        let member = upgrade(&core)?;
        let round = async {
            if reviewed.elapsed() >= 2 * period {
                reviewed = Instant::now();
                member.tags.review(REVIEWED_AT_ONCE).await?;
            }
            member.trim_cache().await
        };
        if let Err(error) = round.await {
            tracing::debug!("the cache of snapshots was not tidied: {error}");
        }
    }
}

impl Member {
    async fn trim_cache(&self) -> Result<(), Error> {
        let in_use = || {
            let forked = self.controller.sandboxes().into_iter().map(|it| it.info().snapshot_tag);
            forked.chain(self.controller.pools().into_iter().map(|pool| pool.tag)).collect()
        };
        self.tags.trim(in_use).await
    }
}
