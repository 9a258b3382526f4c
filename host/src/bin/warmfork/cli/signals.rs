//! Ending cleanly when asked to.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use warmfork::{Config, Controller};

/// The status for SIGINT.
const INTERRUPTED: u8 = 130;

#[derive(Clone, Copy, Default)]
pub struct Stopping {
    pub signals: u8,
    /// Whether the first was SIGINT.
    pub is_interrupted: bool,
}

/// SIGHUP is left alone, so that `nohup` works. If it kills us, that is as any other kill.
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

    /// For a server: the first signal drains it, and the second stops it.
    pub fn follow(mut self, on_first: impl FnOnce() + Send + 'static) -> watch::Receiver<Stopping> {
        let (stage, stopping) = watch::channel(Stopping::default());
        tokio::spawn(async move {
            let is_interrupted = self.next().await == INTERRUPTED;
            on_first();
            tracing::info!("finishing the requests in flight; signal again to stop at once");
            stage.send_replace(Stopping { signals: 1, is_interrupted });
            self.next().await;
            stage.send_replace(Stopping { signals: 2, is_interrupted });
        });
        stopping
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
