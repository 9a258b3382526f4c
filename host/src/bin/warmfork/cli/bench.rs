//! `warmfork bench`.

use anyhow::{Result, bail};
use rustix::process::{Resource, getrlimit, setrlimit};
use warmfork::{Config, Controller, Isolation, Rung};

use super::signals::Signals;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    options: warmfork_bench::Options,
}

impl Arguments {
    pub async fn run(self, config: Config) -> Result<u8> {
        let (mut options, installed) = (self.options, config.data_dir.join("bin/firecracker"));
        if let Some(engine) = config.engine {
            options.prefer_engine(&engine.to_string());
        }
        if installed.is_file() && std::env::var_os("WARMFORK_FIRECRACKER").is_none() {
            warmfork_bench::use_firecracker(installed);
        }
        if options.needs_kvm() && !options.peer_only {
            // A controller raises it. A peer would inherit that, and each of its Firecrackers
            // would make a table for so many descriptors.
            let descriptors = getrlimit(Resource::Nofile);
            check_has_microvms(config).await?;
            setrlimit(Resource::Nofile, descriptors)?;
        }
        let (mut signals, own_binary) = (Signals::catch()?, std::env::current_exe()?);
        let mut work =
            tokio::task::spawn_blocking(move || options.measure(&own_binary, "real clock"));
        let status = tokio::select! {
            is_sound = &mut work => return Ok((!is_sound??).into()),
            status = signals.next() => status,
        };
        // Its data folders are in memory.
        warmfork_bench::stop();
        let _ = work.await;
        Ok(status)
    }
}

async fn check_has_microvms(mut config: Config) -> Result<()> {
    config.min_isolation = Some(Isolation::Process);
    let controller = Controller::start(config).await?;
    let reason = controller.ladder().await.rungs[Rung::MicroVm.as_str()].reason.clone();
    controller.shut_down().await;
    match reason {
        Some(reason) => {
            bail!("{reason}. Meanwhile --rungs, --crowd and --upload measure the lower rungs")
        }
        None => Ok(()),
    }
}
