//! `warmfork tree`, `info`, `compact` and `rmi`. Each acts on the data folder, or through the
//! daemon if one is named.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use ureq::http::Method;
use warmfork::{Config, Snapshots};

use super::client::Daemon;
use super::listings::list_snapshots;
use super::remote::deletion_status;
use crate::rest::wire::{Snapshot, SnapshotDetail};
use crate::text;

#[derive(clap::Args)]
pub struct Tree {
    /// Show only this snapshot and what came from it
    tag: Option<String>,
    #[command(flatten)]
    daemon: Daemon,
}

impl Tree {
    pub async fn run(self, config: Config) -> Result<u8> {
        let mut snapshots = list_snapshots(&self.daemon, &config).await?;
        snapshots.sort_by_key(|snapshot| snapshot.created_at_unix);
        let mut children: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for snapshot in &snapshots {
            children.entry(snapshot.based_on.as_deref()).or_default().push(snapshot);
        }
        let roots = match &self.tag {
            None => children.remove(&None).unwrap_or_default(),
            Some(tag) => match snapshots.iter().find(|snapshot| snapshot.tag == *tag) {
                Some(root) => vec![root],
                None => bail!("snapshot {tag} not found"),
            },
        };
        // Each with what precedes its own line, and the lines below it.
        let mut waiting: Vec<_> =
            roots.into_iter().rev().map(|root| (root, String::new(), String::new())).collect();
        let mut rows = Vec::new();
        while let Some((snapshot, lead, indent)) = waiting.pop() {
            rows.push([
                lead + &snapshot.tag,
                text::bytes(snapshot.memory_changed_bytes),
                text::bytes(snapshot.disk_changed_bytes),
                remarks(snapshot),
            ]);
            let below = children.remove(&Some(&snapshot.tag)).unwrap_or_default();
            waiting.extend(below.into_iter().rev().enumerate().map(|(from_last, child)| {
                let (branch, rail) = if from_last == 0 { ("└ ", "  ") } else { ("├ ", "│ ") };
                (child, format!("{indent}{branch}"), format!("{indent}{rail}"))
            }));
        }
        text::table(["TAG", "MEMORY", "DISK", "STATUS"], rows);
        Ok(0)
    }
}

fn remarks(snapshot: &Snapshot) -> String {
    let linked = snapshot.parent_tag.as_ref().map(|_| "linked");
    let unsynced = (snapshot.bootable && !snapshot.durable).then_some("not yet durable");
    [snapshot.status.as_str()]
        .into_iter()
        .chain(linked)
        .chain(unsynced)
        .collect::<Vec<_>>()
        .join(", ")
}

#[derive(clap::Args)]
pub struct Info {
    /// The snapshot
    tag: String,
    #[command(flatten)]
    daemon: Daemon,
}

impl Info {
    pub async fn run(self, config: Config) -> Result<u8> {
        let detail: Value = match self.daemon.is_named() {
            true => self.daemon.call(Method::GET, &["snapshots", &self.tag, "info"], None)?,
            false => json!(SnapshotDetail::from(
                Snapshots::open(&config).await?.detail(&self.tag).await?
            )),
        };
        text::json(&detail).map(|()| 0)
    }
}

#[derive(clap::Args)]
pub struct Compact {
    /// The snapshot to copy
    from: String,
    /// The copy's name
    to: String,
    /// Store its memory compressed. Children then fetch their pages, and share none
    #[arg(long)]
    compress: bool,
    /// Print the copy as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

impl Compact {
    pub async fn run(self, config: Config) -> Result<u8> {
        let Self { from, to, compress, json, daemon } = self;
        let copy: Snapshot = if daemon.is_named() {
            let body = json!({"to": to, "compress": compress});
            daemon.call(Method::POST, &["snapshots", &from, "compact"], Some(body))?
        } else {
            let compact = warmfork::Compact::new(from, to).compress(compress);
            Snapshots::open(&config).await?.compact(compact).await?.into()
        };
        text::json_or_line(json, &copy, &copy.tag).map(|()| 0)
    }
}

#[derive(clap::Args)]
pub struct Rmi {
    /// The snapshots. Their sandboxes and their branches are not harmed
    #[arg(required = true)]
    tags: Vec<String>,
    /// Also delete the snapshots that are linked to them, at any depth
    #[arg(long, conflicts_with = "force")]
    cascade: bool,
    /// Unlink those snapshots, which stay whole
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    daemon: Daemon,
}

impl Rmi {
    pub async fn run(self, config: Config) -> Result<u8> {
        let local =
            if self.daemon.is_named() { None } else { Some(Snapshots::open(&config).await?) };
        let query = format!("?cascade={}&force={}", self.cascade, self.force);
        let mut status = 0;
        for tag in &self.tags {
            let result = match &local {
                Some(store) if self.cascade => {
                    store.delete_cascade(tag).await.map(drop).map_err(Into::into)
                }
                Some(store) if self.force => store.delete_force(tag).await.map_err(Into::into),
                Some(store) => store.delete(tag).await.map_err(Into::into),
                None => {
                    self.daemon.call_with_query(Method::DELETE, &["snapshots", tag], &query, None)
                }
            };
            status |= deletion_status(tag, result);
        }
        if let Some(store) = local {
            store.settle().await;
        }
        Ok(status)
    }
}
