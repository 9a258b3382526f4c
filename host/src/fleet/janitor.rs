//! The work that one worker does for a whole tenant: restoring sandboxes, ending what has expired, and collecting files.

use std::sync::Weak;

use super::Member;
use super::member::upgrade;
use crate::Error;
use crate::controller::Core;

/// A round reads every tag, so it rests for one more lease with each of so many.
const TAGS_PER_LEASE: usize = 2000;
/// Listing a bucket costs money, and only a crash leaves strays.
const ROUNDS_PER_SWEEP: u64 = 100;
/// Each commit to a volume leaves garbage.
const ROUNDS_PER_BLOCK_SWEEP: u64 = 20;

pub(super) async fn serve(core: Weak<Core>) -> Option<()> {
    let (mut tags, mut rounds) = (0, 0);
    loop {
        let rest = upgrade(&core)?.fleet().lease_time() * (1 + tags / TAGS_PER_LEASE) as u32;
        tokio::time::sleep(rest).await;
        let cleaned = upgrade(&core)?.clean(rounds).await;
        let cleaned =
            cleaned.inspect_err(|error| tracing::warn!("snapshots were not collected: {error}"));
        (tags, rounds) = cleaned.ok().flatten().map_or((0, 0), |tags| (tags, rounds + 1));
    }
}

impl Member {
    /// Returns the number of tags, if it was this worker's turn. Two at once would do no harm.
    async fn clean(&self, round: u64) -> Result<Option<usize>, Error> {
        let (scope, lease) = (self.scope(), self.fleet().lease());
        let key = scope.key("janitor", "worker");
        match scope.etcd().get::<String>(&key).await.map_err(super::of_etcd)? {
            Some(holder) if holder.lease == lease => {}
            Some(_) => return Ok(None),
            None => {
                let take = self.fleet().fenced(lease).if_missing(&key);
                if !scope.commit(take.put_leased(&key, &self.fleet().name(), lease)).await? {
                    return Ok(None);
                }
            }
        }
        self.tend_stranded().await?;
        let tags = self.tags.collect(round.is_multiple_of(ROUNDS_PER_SWEEP)).await?;
        if let Err(error) = scope.collect_blocks(round.is_multiple_of(ROUNDS_PER_BLOCK_SWEEP)).await
        {
            tracing::warn!("volumes' blocks were not collected: {error}");
        }
        Ok(Some(tags))
    }
}
