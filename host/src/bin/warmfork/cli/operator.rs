//! `warmfork status`, `warm` and `reap`.

use anyhow::Result;
use serde_json::{Value, json};
use warmfork::Rung;

use super::client::Daemon;
use crate::text;

#[derive(clap::Args)]
pub struct Operation {
    /// Print the daemon's reply as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

#[derive(clap::Args)]
pub struct Warm {
    /// monty, wasm, forkserver, container or microvm
    rung: Rung,
    #[command(flatten)]
    operation: Operation,
}

impl Operation {
    pub fn status(self) -> Result<u8> {
        self.run(json!({"action": "status"}), |reply| {
            let mut rungs: Vec<_> = reply["rungs"].as_object().into_iter().flatten().collect();
            rungs.sort_by_key(|(_, rung)| rung["rank"].as_i64());
            for (name, rung) in rungs {
                let parents = reply["pool"]["by_kind"][name].as_u64().unwrap_or(0);
                let reward =
                    reply["rewards"][name].as_f64().map(|reward| format!(", reward: {reward:.2}"));
                text::line(match rung["reason"].as_str() {
                    Some(reason) => format!("{name:12}unavailable: {reason}"),
                    None => format!(
                        "{name:12}available, warm parents: {parents}{}",
                        reward.unwrap_or_default()
                    ),
                });
            }
        })
    }

    pub fn reap(self) -> Result<u8> {
        self.run(json!({"action": "reap"}), |reply| {
            let [parents, orphans, workspaces] = ["parent", "orphan", "workspace"].map(|what| &reply[format!("reaped_{what}_count")]);
            text::line(format_args!("parents closed: {parents}, orphans swept: {orphans}, workspaces suspended: {workspaces}"));
        })
    }

    fn run(self, request: Value, show: impl FnOnce(&Value)) -> Result<u8> {
        let reply = self.daemon.post("/graph/sandbox", request)?;
        if self.json {
            text::json(&reply)?;
        } else {
            show(&reply);
        }
        Ok(0)
    }
}

impl Warm {
    pub fn run(self) -> Result<u8> {
        let Self { rung, operation } = self;
        operation.run(json!({"action": "warm", "rung": rung.as_str()}), |reply| {
            let state = if reply["already_warm"] == true { "was warm already" } else { "is warm" };
            text::line(format_args!("{rung} {state}"));
        })
    }
}
