use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use utoipa::ToSchema;
use warmfork::{Branch, BranchMode};

/// Every mode stores only what changed, and gives a snapshot that outlives its source.
#[derive(Deserialize, ToSchema)]
pub struct BranchRequest {
    /// One is made up if it is left out.
    pub tag: Option<String>,
    /// The default is `full`.
    mode: Option<Mode>,
    /// An older spelling of the mode `diff`.
    #[serde(default)]
    diff: bool,
    /// An older spelling of the mode `live`.
    #[serde(default)]
    live: bool,
    /// Has a full branch report the `diff_*` fields too.
    #[serde(default)]
    measure_diff: bool,
    /// If false, the answer is 202 as soon as the instant has passed. It needs the mode `live`.
    #[serde(default = "yes")]
    pub wait: bool,
    /// Links a diff to the sandbox's `snapshot_tag`, which this must equal.
    parent_tag: Option<String>,
    /// Answers only when the snapshot would survive a power loss.
    #[serde(default)]
    durable: bool,
    /// The snapshot's. It inherits none.
    labels: Option<BTreeMap<String, String>>,
    /// Has the snapshot deleted after this long.
    ttl_secs: Option<u64>,
    /// Needed if the sandbox was given a secret, which every child of the branch then has.
    #[serde(default)]
    allow_secrets: bool,
}

#[derive(Deserialize, ToSchema, Clone, Copy)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Full,
    Diff,
    Live,
}

fn yes() -> bool {
    true
}

impl BranchRequest {
    /// `Err` names the options that conflict.
    pub fn to_branch(&self) -> Result<Branch, &'static str> {
        let mode = match (self.mode, self.diff, self.live) {
            (Some(Mode::Full) | None, false, false) => BranchMode::Full,
            (Some(Mode::Diff), false, false) | (None, true, false) => BranchMode::Diff,
            (Some(Mode::Live), false, false) | (None, false, true) => BranchMode::Live,
            (Some(_), _, _) => return Err("give `mode`, or `diff` or `live`, not both"),
            (None, true, true) => return Err("give `diff` or `live`, not both"),
        };
        if self.measure_diff && mode != BranchMode::Full {
            return Err(
                "`measure_diff` is for a full branch; a diff or live one is always measured",
            );
        }
        if !self.wait && mode != BranchMode::Live {
            return Err("`wait: false` needs the mode `live`");
        }
        if !self.wait && self.durable {
            return Err("give `durable` or `wait: false`, not both");
        }
        let branch = self.tag.as_ref().map(Branch::new).unwrap_or_default();
        let branch = branch.mode(mode).measure_diff(self.measure_diff).durable(self.durable);
        let branch =
            self.labels.iter().flatten().fold(branch, |it, (key, text)| it.label(key, text));
        let branch = self.ttl_secs.map(Duration::from_secs).into_iter().fold(branch, Branch::ttl);
        let branch = branch.allow_secrets(self.allow_secrets);
        Ok(self.parent_tag.iter().fold(branch, Branch::parent_tag))
    }

    pub fn asks_for_live(&self) -> bool {
        self.live || matches!(self.mode, Some(Mode::Live))
    }
}

#[derive(Deserialize, ToSchema)]
pub struct RollbackRequest {
    /// Any snapshot.
    pub tag: String,
}
