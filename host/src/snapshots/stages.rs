//! The snapshots that builds keep of their stages, under hidden tags.
//!
//! One stays while a tagged snapshot's build has it. One of a failed build stays for a week.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use warmfork_snapshots::{Dependents, Snapshot, Summary};

use super::{HIDDEN, Snapshots};
use crate::Error;

const PREFIX: &str = ".stage-";
const UNCLAIMED_SECS: u64 = 7 * 86_400;

pub(crate) fn stage_tag(key: &str) -> String {
    format!("{PREFIX}{key}")
}

impl Snapshots {
    /// The last of `keys` that a whole snapshot has, with its index. `own_tag` is tried first, and
    /// then the newest.
    pub(crate) async fn last_built(
        &self,
        keys: &[String],
        own_tag: &str,
    ) -> Result<Option<(usize, Arc<Snapshot>)>, Error> {
        let (keys, own_tag) = (keys.to_vec(), own_tag.to_owned());
        self.with_store(move |store| {
            let mut tags: HashMap<String, Vec<String>> = HashMap::new();
            let mut all = store.summaries()?;
            all.sort_by_key(|(tag, it)| (*tag != own_tag, Reverse(it.origin.created_at_unix)));
            for (tag, summary) in all {
                if let Some(key) = summary.origin.stages.last() {
                    tags.entry(key.clone()).or_default().push(tag);
                }
            }
            Ok(keys.iter().enumerate().rev().find_map(|(index, key)| {
                let mut whole = tags.get(key)?.iter().filter_map(|tag| store.snapshot(tag).ok());
                Some((index, whole.find(|it| it.summary.origin.stages.last() == Some(key))?.into()))
            }))
        })
        .await
    }

    /// Removes the stages of a snapshot that has lost its tag, and those of failed builds that
    /// began as its own did, unless another's build has them too.
    pub(crate) async fn release_stages(&self, gone: Option<Summary>) {
        if let Some([first, _, ..]) = gone.as_ref().map(|summary| &summary.origin.stages[..]) {
            let first = Some(first.clone());
            let removed = self.remove_stages(move |stage, is_claimed| {
                !is_claimed && stage.origin.stages.first() == first.as_ref()
            });
            removed
                .await
                .unwrap_or_else(|error| tracing::warn!("a build's stages are left: {error}"));
        }
    }

    pub(super) async fn expire_stages(&self) -> Result<(), Error> {
        let now = crate::unix_now();
        self.remove_stages(move |summary, is_claimed| {
            !is_claimed && now.saturating_sub(summary.origin.created_at_unix) > UNCLAIMED_SECS
        })
        .await
    }

    /// `is_due` is also told whether a tagged snapshot's build has the stage.
    pub(crate) async fn remove_stages(
        &self,
        is_due: impl Fn(&Summary, bool) -> bool + Send + 'static,
    ) -> Result<(), Error> {
        let due = self.with_store(move |store| {
            if !store.tags()?.iter().any(|tag| tag.starts_with(PREFIX)) {
                return Ok(Vec::new());
            }
            let all = store.summaries()?;
            let tagged = all.iter().filter(|(tag, _)| !tag.starts_with(HIDDEN));
            let claimed: BTreeSet<_> =
                tagged.flat_map(|(_, it)| &it.origin.stages).map(|key| stage_tag(key)).collect();
            let stages = all.into_iter().filter(|(tag, _)| tag.starts_with(PREFIX));
            Ok(stages
                .filter(|(tag, it)| is_due(it, claimed.contains(tag)))
                .map(|(tag, _)| tag)
                .collect())
        });
        for tag in due.await? {
            match self.remove(tag, Dependents::Unlink).await {
                Err(error) if error.code() != crate::ErrorCode::SnapshotNotFound => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(())
    }
}
