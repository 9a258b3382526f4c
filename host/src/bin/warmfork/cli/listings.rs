//! `warmfork ls` and `snapshots`.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use ureq::http::Method;
use warmfork::{Config, Snapshots};

use super::client::{Daemon, by_labels};
use crate::rest::wire::{Sandbox, Snapshot};
use crate::text;

#[derive(clap::Args)]
pub struct Ls {
    /// Print an array, as the REST API does
    #[arg(long)]
    json: bool,
    /// Only those with this label; may be repeated
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    #[command(flatten)]
    daemon: Daemon,
}

impl Ls {
    pub fn run(self) -> Result<u8> {
        let sandboxes: Vec<Sandbox> = self.daemon.call_with_query(
            Method::GET,
            &["sandboxes"],
            &by_labels(&self.label),
            None,
        )?;
        if self.json {
            return text::json(&sandboxes).map(|()| 0);
        }
        let row = |sandbox: Sandbox| {
            let status = with_reason(sandbox.status, sandbox.reason);
            [
                sandbox.id,
                sandbox.snapshot_tag,
                sandbox.engine.unwrap_or(sandbox.rung),
                sandbox.pid.map_or("-".into(), |pid| pid.to_string()),
                time(sandbox.created_at_unix),
                status,
            ]
        };
        text::table(
            ["ID", "SNAPSHOT", "ENGINE", "PID", "CREATED", "STATUS"],
            sandboxes.into_iter().map(row),
        );
        Ok(0)
    }
}

/// Reads the data folder, or asks the daemon if one is named.
#[derive(clap::Args)]
pub struct ListSnapshots {
    /// Print an array, as the REST API does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

impl ListSnapshots {
    pub async fn run(self, config: Config) -> Result<u8> {
        let snapshots = list_snapshots(&self.daemon, &config).await?;
        if self.json {
            return text::json(&snapshots).map(|()| 0);
        }
        let row = |snapshot: Snapshot| {
            let (memory, vcpus) =
                (format!("{} MiB", snapshot.memory_mib), snapshot.vcpus.to_string());
            let status = with_reason(snapshot.status, snapshot.warning);
            [
                snapshot.tag,
                snapshot.engine.or(snapshot.rung).unwrap_or_default(),
                memory,
                vcpus,
                time(snapshot.created_at_unix),
                status,
            ]
        };
        text::table(
            ["TAG", "ENGINE", "MEMORY", "VCPUS", "CREATED", "STATUS"],
            snapshots.into_iter().map(row),
        );
        Ok(0)
    }
}

pub async fn list_snapshots(daemon: &Daemon, config: &Config) -> Result<Vec<Snapshot>> {
    if daemon.is_named() {
        return daemon.call(Method::GET, &["snapshots"], None);
    }
    Ok(Snapshots::open(config).await?.list().await?.into_iter().map(Into::into).collect())
}

fn time(unix_seconds: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(unix_seconds)).to_string()
}

fn with_reason(status: String, reason: Option<String>) -> String {
    reason.map(|reason| format!("{status}: {}", reason.replace('\n', " "))).unwrap_or(status)
}
