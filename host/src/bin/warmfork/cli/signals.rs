//! Ending cleanly when asked to.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use warmfork::{Config, Controller};

const KINDS: [SignalKind; 3] =
    [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];

pub struct Signals([Signal; 3]);

impl Signals {
    pub fn catch() -> Result<Self> {
        let [interrupt, terminate, hangup] = KINDS.map(signal);
        Ok(Self([interrupt?, terminate?, hangup?]))
    }

    /// Waits for one, and returns the status with which a shell would report it.
    pub async fn next(&mut self) -> u8 {
        let [interrupt, terminate, hangup] = &mut self.0;
        let index = tokio::select! {
            _ = interrupt.recv() => 0,
            _ = terminate.recv() => 1,
            _ = hangup.recv() => 2,
        };
        128 + KINDS[index].as_raw_value() as u8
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
