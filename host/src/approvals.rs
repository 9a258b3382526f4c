//! Which snapshots may be forked, when only some may.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use warmfork_snapshots::Summary;

use crate::snapshots::checked_name;
use crate::{Error, ErrorCode, Snapshots};

/// Tags or digests. A tag stands for the snapshot that first bears it, since any caller could
/// otherwise delete that and give the tag to a branch of their own.
pub(crate) struct Approvals(BTreeMap<String, OnceLock<String>>);

impl Approvals {
    pub async fn new(names: &[String], snapshots: &Snapshots) -> Result<Self, Error> {
        let mut approved = BTreeMap::new();
        for name in names {
            let digest =
                snapshots.summary(&checked_name("tag", name)?).await.map(|summary| summary.id);
            approved.insert(name.clone(), digest.map_or(OnceLock::new(), OnceLock::from));
        }
        Ok(Self(approved))
    }

    pub fn is_restricted(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn allows(&self, tag: &str, summary: &Summary) -> bool {
        let is_same =
            |digest: &OnceLock<String>| *digest.get_or_init(|| summary.id.clone()) == summary.id;
        !self.is_restricted()
            || self.0.contains_key(&summary.id)
            || self.0.get(tag).is_some_and(is_same)
    }

    pub fn check(&self, tag: &str, summary: &Summary) -> Result<(), Error> {
        let message = match self.allows(tag, summary) {
            true => return Ok(()),
            false if self.0.contains_key(tag) => {
                format!("snapshot {tag} has been replaced since it was approved")
            }
            false => format!("snapshot {tag} is not approved: see --approved-snapshot"),
        };
        Err(Error::new(ErrorCode::SnapshotNotApproved, message))
    }
}
