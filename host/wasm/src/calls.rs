//! A run's callbacks in flight. They are tasks, so they go on while the guest computes.

use std::time::Duration;

use tokio::task::JoinSet;
use warmfork_snippet::Bridge;
use wasmtime::{Result, bail};

use crate::stop::Stop;

const MAX_IN_FLIGHT: usize = 16;
const MAX_REQUEST_BYTES: usize = 1 << 20;

/// Dropping it cancels the calls.
#[derive(Default)]
pub struct Calls {
    pub bridge: Option<Bridge>,
    pub any_fired: bool,
    in_flight: JoinSet<(u32, Vec<u8>)>,
}

impl Calls {
    pub fn begin(&mut self, ticket: u32, request: Vec<u8>) -> Result<()> {
        // The stubs keep to these limits, so only a snippet that goes round them is stopped here.
        if request.len() > MAX_REQUEST_BYTES {
            bail!("a request is over the limit of 1 MiB");
        }
        if self.in_flight.len() >= MAX_IN_FLIGHT {
            bail!("over {MAX_IN_FLIGHT} calls are in flight");
        }
        let Some(bridge) = self.bridge.clone() else { bail!("no snippet is running") };
        self.any_fired = true;
        self.in_flight.spawn(async move { (ticket, bridge(request).await) });
        Ok(())
    }

    pub async fn next_reply(&mut self, patience: Duration) -> Result<Option<(u32, Vec<u8>)>> {
        let finished = if patience.is_zero() {
            self.in_flight.try_join_next()
        } else {
            tokio::select! {
                Some(finished) = self.in_flight.join_next() => Some(finished),
                () = tokio::time::sleep(patience) => None,
            }
        };
        let failed = |error| Stop::Broken(format!("the bridge failed: {error}")).into();
        finished.transpose().map_err(failed)
    }
}
