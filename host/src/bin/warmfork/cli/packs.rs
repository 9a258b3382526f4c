//! `warmfork pack`, `unpack`, `push`, `pull` and `prune`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use warmfork::{Config, Import, Isolation, Snapshots, Transfer};

use super::signals::with_controller;
use crate::rest::wire::Snapshot;
use crate::text;

#[derive(clap::Args)]
pub struct Pack {
    /// The snapshot
    tag: String,
    /// The file to write [default: TAG.pack]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Push {
    /// The snapshot
    tag: String,
    /// Where to, such as ghcr.io/owner/name:1
    reference: String,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Unpack {
    /// What `pack` wrote
    file: PathBuf,
    #[command(flatten)]
    arrival: Arrival,
}

#[derive(clap::Args)]
pub struct Pull {
    /// Where from, by tag or by digest
    reference: String,
    #[command(flatten)]
    arrival: Arrival,
}

#[derive(clap::Args)]
struct Arrival {
    /// The snapshot's name [default: the one that it was packed with]
    #[arg(long)]
    tag: Option<String>,
    /// Take the tag from another snapshot
    #[arg(long)]
    replace: bool,
    /// Store it even if this host cannot run it
    #[arg(long)]
    force: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Pack {
    pub async fn run(self, config: Config) -> Result<u8> {
        let file = self.output.unwrap_or_else(|| format!("{}.pack", self.tag).into());
        anyhow::ensure!(
            file.as_os_str() != "-",
            "a pack cannot go to standard output: name a file"
        );
        let sent = export(&config, &self.tag, warmfork::Pack::file(&file)).await?;
        report(self.json, sent, &file.to_string_lossy())
    }
}

impl Push {
    pub async fn run(self, config: Config) -> Result<u8> {
        let sent = export(&config, &self.tag, warmfork::Pack::registry(self.reference)).await?;
        report(self.json, sent.clone(), &sent.digest)
    }
}

impl Unpack {
    pub async fn run(self, config: Config) -> Result<u8> {
        self.arrival.import(config, warmfork::Pack::file(self.file)).await
    }
}

impl Pull {
    pub async fn run(self, config: Config) -> Result<u8> {
        self.arrival.import(config, warmfork::Pack::registry(self.reference)).await
    }
}

impl Arrival {
    async fn import(self, mut config: Config, pack: warmfork::Pack) -> Result<u8> {
        if self.force {
            // Nothing will run, so no floor has to be met.
            config.min_isolation = Some(Isolation::Process);
        }
        let import = Import::new(pack.on_progress(|line| text::note(line)));
        let import = self.tag.into_iter().fold(import, Import::tag);
        with_controller(config, async |controller| {
            let taken = controller.import(import.replace(self.replace).force(self.force)).await?;
            report(self.json, taken.clone(), &taken.snapshot.tag)
        })
        .await
    }
}

pub async fn prune(mut config: Config) -> Result<u8> {
    config.min_isolation = Some(Isolation::Process);
    with_controller(config, async |controller| Ok(controller.prune().await.map(|()| 0)?)).await
}

async fn export(config: &Config, tag: &str, pack: warmfork::Pack) -> Result<Transfer> {
    let snapshots = Snapshots::open(config).await?;
    Ok(snapshots.export(tag, pack.on_progress(|line| text::note(line))).await?)
}

fn report(as_json: bool, transfer: Transfer, name: &str) -> Result<u8> {
    let Transfer { snapshot, moved_bytes, skipped_bytes, digest, .. } = transfer;
    let (moved, skipped) = (text::bytes(moved_bytes), text::bytes(skipped_bytes));
    text::note(format_args!("moved {moved}; {skipped} was there already"));
    let result = json!({
        "snapshot": Snapshot::from(snapshot), "digest": digest,
        "moved_bytes": moved_bytes, "skipped_bytes": skipped_bytes,
    });
    text::json_or_line(as_json, &result, name).map(|()| 0)
}
