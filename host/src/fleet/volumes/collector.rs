//! Removing the objects that no volume leads to, beside commits and forks.
//!
//! A new root leads only to what some record led to, and to objects of its own commit, which is
//! later than that of its volume's record. So what is neither is garbage for good.

use std::collections::{HashMap, HashSet};

use warmfork_etcd::Transaction;
use warmfork_objects::blocks::{self, Name};

use super::shelf::{FOLDER, Shelf};
use crate::Error;
use crate::fleet::{Scope, of_etcd, unavailable};

impl Scope {
    /// The key that a deletion leaves.
    pub(super) fn collection_due(&self) -> String {
        self.key("janitor", "volumes")
    }

    /// Unless `is_due`, only if a volume has been deleted since the last time.
    pub(in crate::fleet) async fn collect_blocks(&self, is_due: bool) -> Result<(), Error> {
        let (key, bucket) = (self.collection_due(), &self.fleet.0.bucket);
        let note = self.etcd().get::<()>(&key).await.map_err(of_etcd)?;
        if !is_due && note.is_none() {
            return Ok(());
        }
        // Before the records are read, since a volume has one before it has any object.
        let mut paths = bucket.objects_in(&self.key(FOLDER, "")).await.map_err(unavailable)?;
        let (volumes, shelf) = (self.volumes().await?, Shelf::new(self.clone(), None));
        let mut needed = HashSet::new();
        for volume in &volumes {
            let root = volume.value.head.root()?.filter(|root| needed.insert(*root));
            let index = shelf.get(root).await?;
            for page in blocks::entries(&index).collect::<Vec<_>>() {
                let page = Some(page).filter(|page| needed.insert(*page));
                needed.extend(blocks::entries(&shelf.get(page).await?));
            }
        }
        let commits: HashMap<_, _> =
            volumes.iter().map(|it| (it.value.id, it.value.head.commit)).collect();
        let is_garbage = |name: Name| {
            let (volume, commit) = name.origin();
            !needed.contains(&name) && commits.get(&volume).is_none_or(|last| commit <= *last)
        };
        paths.retain(|path| Name::of_path(path).is_some_and(is_garbage));
        bucket.delete_all(paths).await.map_err(unavailable)?;
        if let Some(note) = note {
            self.commit(Transaction::default().if_unchanged(&key, note.revision).delete(&key))
                .await?;
        }
        Ok(())
    }
}
