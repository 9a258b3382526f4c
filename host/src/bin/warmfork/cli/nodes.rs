//! `warmfork nodes`.

use anyhow::Result;
use ureq::http::Method;

use super::client::Daemon;
use crate::rest::wire::Worker;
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
