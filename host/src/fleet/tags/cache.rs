//! Keeping the data folder's copies within their bound.

use std::collections::HashSet;

use super::SharedTags;
use crate::{Error, lock};

impl SharedTags {
    /// Drops the copies that were used longest ago, of those that are durable and not in use.
    pub(in crate::fleet) async fn trim(
        &self,
        in_use: impl FnOnce() -> HashSet<String>,
    ) -> Result<(), Error> {
        let fleet = &self.scope().fleet;
        let bound = fleet.0.cache_bytes;
        if fleet.stored_bytes().await <= bound {
            return Ok(());
        }
        let (in_use, last_used) = (in_use(), |tag: &str| lock(&self.0.last_used).get(tag).copied());
        let mut copies = self.copies().await?;
        copies.retain(|(tag, _, has_receipt)| *has_receipt && !in_use.contains(tag));
        copies.sort_by_cached_key(|(tag, ..)| last_used(tag));
        for (tag, ..) in copies {
            // One that has just been brought is about to be opened.
            let is_idle = last_used(&tag).is_none_or(|used| used.elapsed() > fleet.0.patience);
            if is_idle && self.evict(&tag).await? && fleet.stored_bytes().await <= bound {
                break;
            }
        }
        Ok(())
    }

    /// Drops a copy, if it can be fetched again.
    pub(super) async fn evict(&self, tag: &str) -> Result<bool, Error> {
        let _turn = self.0.turns.take(tag).await;
        let durable =
            self.read(tag).await?.filter(|it| it.value.is_durable).map(|it| it.value.summary.id);
        let is_safe =
            durable.is_some() && self.copy_of(tag).await?.0.map(|node| node.id) == durable;
        if is_safe {
            self.drop_copy(tag).await?;
        }
        Ok(is_safe)
    }
}
