//! `warmfork nodes` and `drain`.

use anyhow::{Result, ensure};
use ureq::http::Method;

use super::client::Daemon;
use crate::rest::wire::{Drained, Worker};
use crate::text;

#[derive(clap::Args)]
pub struct Nodes {
    /// Print an array, as the REST API does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

impl Nodes {
    pub fn run(self) -> Result<u8> {
        let workers: Vec<Worker> = self.daemon.call(Method::GET, &["workers"], None)?;
        if self.json {
            return text::json(&workers).map(|()| 0);
        }
        let row = |worker: Worker| {
            let figure = |text: String| if worker.warning.is_some() { "-".into() } else { text };
            [
                worker.name,
                worker.address,
                figure(worker.sandboxes.to_string()),
                figure(format!("{:.0}%", 100.0 * worker.load)),
                figure(format!("{:.1} of {}", worker.busy_cpus, worker.cpus)),
                figure(text::bytes(worker.stored_bytes)),
                figure(worker.uploads.to_string()),
                worker.status,
            ]
        };
        let header =
            ["NAME", "ADDRESS", "SANDBOXES", "MEMORY", "CPUS", "SNAPSHOTS", "UPLOADS", "STATUS"];
        text::table(header, workers.into_iter().map(row));
        Ok(0)
    }
}

#[derive(clap::Args)]
pub struct Drain {
    /// The worker
    name: String,
    /// Let it take sandboxes again
    #[arg(long)]
    undo: bool,
    /// Print the daemon's reply as JSON
    #[arg(long, conflicts_with = "undo")]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

impl Drain {
    pub fn run(self) -> Result<u8> {
        let route = ["workers", &self.name, "drain"];
        if self.undo {
            return self.daemon.call(Method::DELETE, &route, None).map(|()| 0);
        }
        let drained: Drained = self.daemon.call(Method::POST, &route, None)?;
        match self.json {
            true => text::json(&drained)?,
            false => drained.moved.iter().for_each(text::line),
        }
        drained
            .left
            .iter()
            .for_each(|(id, reason)| text::note(format_args!("{id} is left: {reason}")));
        let (name, left, uploads) = (&self.name, drained.left.len(), drained.uploads);
        ensure!(
            left + uploads == 0,
            "{name} takes no more, but has {left} sandboxes and {uploads} uploads left"
        );
        Ok(0)
    }
}
