//! `warmfork selftest`: whether this host's CPU and kernel keep a guest whole across forks.

mod checks;

use std::time::Instant;

use anyhow::Result;
use serde::Serialize;
use warmfork::{Config, Controller, Isolation, Rung};

use self::checks::Trial;
use super::signals::with_controller;
use crate::text;

#[derive(clap::Args)]
pub struct Arguments {
    /// The snapshot to try, which needs Python and numpy [default: that of `run`]
    #[arg(long)]
    tag: Option<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

/// Nothing in it names the host or its user, unless an error quotes a path.
#[derive(Serialize)]
struct Report {
    version: &'static str,
    cpu: String,
    host_kernel: String,
    engine: String,
    checks: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    name: &'static str,
    passed: bool,
    detail: String,
    seconds: f64,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<u8> {
        // So that a host without KVM is told what it lacks, and not of a floor.
        config.min_isolation = Some(Isolation::Process);
        with_controller(config, async |controller| {
            let report = self.examine(controller).await?;
            match self.json {
                true => text::json(&report)?,
                false => report.print(),
            }
            Ok(report.checks.iter().any(|finding| !finding.passed).into())
        })
        .await
    }

    async fn examine(&self, controller: &Controller) -> Result<Report> {
        let tag = match &self.tag {
            Some(tag) => tag.clone(),
            None => controller.default_snapshot_on(Rung::MicroVm, |step| text::note(step)).await?,
        };
        let (snapshot, trial) =
            (controller.snapshots().detail(&tag).await?, Trial::new(controller, &tag));
        let checks = vec![
            find("vector registers", &trial, trial.registers()).await,
            find("timers", &trial, trial.timers()).await,
            find("clocks", &trial, trial.clocks()).await,
            find("live branch", &trial, trial.live_branch()).await,
        ];
        let engine = snapshot.info.engine.map(|engine| engine.to_string()).unwrap_or_default();
        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model =
            cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Ok(Report {
            version: env!("CARGO_PKG_VERSION"),
            cpu: model.map_or(snapshot.cpu_vendor, |(_, model)| model.into()),
            host_kernel: rustix::system::uname().release().to_string_lossy().into(),
            engine: format!("{engine} {}", snapshot.engine_version),
            checks,
        })
    }
}

async fn find(
    name: &'static str,
    trial: &Trial<'_>,
    check: impl Future<Output = Result<String>>,
) -> Finding {
    let (started, outcome) = (Instant::now(), check.await);
    trial.clear().await;
    let (passed, seconds) = (outcome.is_ok(), started.elapsed().as_secs_f64());
    Finding { name, passed, seconds, detail: outcome.unwrap_or_else(|error| format!("{error:#}")) }
}

impl Report {
    fn print(&self) {
        let Self { version, cpu, host_kernel, engine, checks } = self;
        text::line(format_args!(
            "warmfork {version}, on {engine}\n{cpu}, with Linux {host_kernel}\n"
        ));
        let row = |Finding { name, passed, detail, seconds }: &Finding| {
            let result = if *passed { "ok" } else { "FAILED" };
            [result.into(), (*name).into(), format!("{seconds:.1} s"), detail.clone()]
        };
        text::table(["RESULT", "CHECK", "TIME", "DETAIL"], checks.iter().map(row));
    }
}
