//! `warmfork doctor`, and `warmfork setup`, which applies its fixes.

use anyhow::Result;
use serde_json::json;
use warmfork::{Check, CheckStatus, Config, FirecrackerRelease};

use crate::text;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    /// Fails only if no sandbox can run.
    pub async fn run(self, config: Config) -> Result<u8> {
        let checks = warmfork::doctor(&config).await;
        let worst = checks.iter().map(|check| check.status).max().unwrap_or(CheckStatus::Ok);
        let has_no_rung = checks
            .iter()
            .filter_map(|check| check.data.as_ref())
            .any(|ladder| ladder.warm_rungs.is_empty());
        if self.json {
            let describe = |Check { name, status, detail, remediation, data, .. }| json!({"name": name, "status": word(status), "detail": detail, "remediation": remediation, "data": data});
            let checks: Vec<_> = checks.into_iter().map(describe).collect();
            text::json(&json!({"status": word(worst), "checks": checks}))?;
        } else {
            for Check { name, status, detail, remediation, data, .. } in checks {
                text::line(format_args!("{:6}{name:15}{detail}", word(status)));
                remediation.inspect(|fix| text::line(format_args!("{:21}Fix: {fix}", "")));
                for (rung, status) in data.iter().flat_map(|ladder| &ladder.rungs) {
                    status.reason.as_ref().inspect(|reason| {
                        text::line(format_args!("{:21}{rung} is unavailable: {reason}", ""))
                    });
                }
            }
        }
        Ok((worst == CheckStatus::Error || has_no_rung).into())
    }
}

fn word(status: CheckStatus) -> &'static str {
    match status {
        CheckStatus::Ok => "ok",
        CheckStatus::Warn => "warn",
        _ => "error",
    }
}

#[derive(clap::Subcommand)]
pub enum Setup {
    /// Grant a plain user what warmfork needs. It says first what it will change
    Host(super::host_setup::Arguments),
    /// Download the pinned Firecracker release into the data folder
    Firecracker {
        /// Where to get the release archive, for a mirror
        #[arg(long, env = "WARMFORK_FIRECRACKER_URL", default_value_t = FirecrackerRelease::default().url)]
        url: String,
        /// The SHA-256 that the archive must have
        #[arg(long, value_name = "HEX", default_value_t = FirecrackerRelease::default().sha256)]
        sha256: String,
    },
}

impl Setup {
    pub async fn run(self, config: Config) -> Result<u8> {
        let (url, sha256) = match self {
            Self::Host(command) => return command.run(),
            Self::Firecracker { url, sha256 } => (url, sha256),
        };
        let mut release = FirecrackerRelease::default();
        (release.url, release.sha256) = (url, sha256);
        text::line(release.install(&config, |step| text::note(step)).await?.display());
        Ok(0)
    }
}
