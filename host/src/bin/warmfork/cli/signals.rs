//! Ending cleanly when asked to.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use warmfork::{Config, Controller};

/// SIGHUP is left alone, so that `nohup` works. If it kills us, the launcher clears up.
pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    /// Waits for one, and returns the status with which a shell would report it.
    pub async fn next(&mut self) -> u8 {
        let kind = tokio::select! {
            _ = self.interrupt.recv() => SignalKind::interrupt(),
            _ = self.terminate.recv() => SignalKind::terminate(),
        };
        128 + kind.as_raw_value() as u8
    }
}

/// Runs `work` with a controller, and leaves nothing behind, even after a Ctrl-C.
pub async fn with_controller(
    config: Config,
    work: impl AsyncFnOnce(&Controller) -> Result<u8>,
) -> Result<u8> {
    let mut signals = Signals::catch()?;
    let controller = Controller::start(config).await?;
    let status = tokio::select! {
        biased;
        status = signals.next() => Ok(status),
        status = work(&controller) => status,
    };
    controller.shut_down().await;
    status
}
