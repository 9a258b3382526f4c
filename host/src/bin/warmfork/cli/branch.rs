//! `warmfork branch`, `rollback`, `pause` and `resume`, which act on a daemon's sandboxes.

use anyhow::Result;
use serde_json::{Value, json};
use ureq::http::Method;
use warmfork::BranchMode;

use super::client::Daemon;
use crate::rest::wire::{Sandbox, Snapshot};
use crate::text;

#[derive(clap::Args)]
pub struct Branch {
    /// The snapshot's name [default: one is made up]
    #[arg(long)]
    tag: Option<String>,
    /// full, diff or live. Each stores only what changed
    #[arg(long, default_value = "diff")]
    mode: BranchMode,
    /// Link it to this snapshot, which the sandbox came from
    #[arg(long, value_name = "TAG")]
    parent_tag: Option<String>,
    /// Report the size and time of a full branch's changes
    #[arg(long)]
    measure_diff: bool,
    /// Return only when it would survive a power loss
    #[arg(long, conflicts_with = "no_wait")]
    durable: bool,
    /// Return as soon as a live branch's instant has passed
    #[arg(long)]
    no_wait: bool,
    /// A label for the snapshot; may be repeated
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = super::variable)]
    label: Vec<(String, String)>,
    /// Have the snapshot deleted after this long
    #[arg(long, value_name = "SECONDS")]
    ttl: Option<u64>,
    /// Let it hold the sandbox's secrets, which all its children then have
    #[arg(long)]
    allow_secrets: bool,
    #[command(flatten)]
    target: Target,
}

impl Branch {
    pub fn run(self) -> Result<u8> {
        let body = json!({
            "tag": self.tag, "mode": self.mode.to_string(), "parent_tag": self.parent_tag,
            "measure_diff": self.measure_diff, "durable": self.durable, "wait": !self.no_wait,
            "labels": std::collections::BTreeMap::from_iter(self.label), "ttl_secs": self.ttl,
            "allow_secrets": self.allow_secrets,
        });
        let Target { id, json, daemon } = self.target;
        let snapshot: Snapshot =
            daemon.call(Method::POST, &["sandboxes", &id, "branch"], Some(body))?;
        snapshot.warning.iter().for_each(text::note);
        text::json_or_line(json, &snapshot, &snapshot.tag).map(|()| 0)
    }
}

#[derive(clap::Args)]
pub struct Rollback {
    #[command(flatten)]
    target: Target,
    /// The snapshot to go back to
    tag: String,
}

impl Rollback {
    pub fn run(self) -> Result<u8> {
        self.target.change("rollback", Some(json!({"tag": self.tag})))
    }
}

#[derive(clap::Args)]
pub struct Target {
    /// The sandbox
    id: String,
    /// Print the daemon's reply as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

impl Target {
    pub fn change(self, verb: &str, body: Option<Value>) -> Result<u8> {
        let sandbox: Sandbox =
            self.daemon.call(Method::POST, &["sandboxes", &self.id, verb], body)?;
        text::json_or_line(self.json, &sandbox, &sandbox.id).map(|()| 0)
    }
}
