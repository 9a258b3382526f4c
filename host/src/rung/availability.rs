//! Whether each rung can run here, found by trying it and remembered for a while.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::Mutex;
use warmfork_rootfs::Cache;

use super::Rung;
use super::embedded::unavailable;
use crate::controller::Core;
use crate::{Error, ErrorCode, Isolation, blocking};

const TRUSTED_IF_UP: Duration = Duration::from_secs(300);
const TRUSTED_IF_DOWN: Duration = Duration::from_secs(30);

/// Each with the time at which it goes stale.
type Finding = Option<(Result<(), Error>, Duration)>;

pub(crate) struct Findings(HashMap<Rung, Mutex<Finding>>);

impl Default for Findings {
    fn default() -> Self {
        Self(Rung::ALL.iter().map(|rung| (*rung, Mutex::default())).collect())
    }
}

impl Core {
    /// `raised` is a request's own floor, which counts only if it is the higher.
    pub fn check_floor(&self, rung: Rung, raised: Option<Isolation>) -> Result<(), Error> {
        let floor = raised.into_iter().fold(self.floor, Isolation::max);
        if rung.isolation() >= floor {
            return Ok(());
        }
        let message = format!("the {rung} rung is below the isolation floor, which is {floor}");
        Err(Error::needing(floor.as_str(), message))
    }

    /// Fails unless `rung` is allowed, and can confine code here.
    pub async fn check_rung(&self, rung: Rung) -> Result<(), Error> {
        self.check_floor(rung, None)?;
        let mut finding = self.findings.0[&rung].lock().await;
        if let Some((known, _)) =
            finding.as_ref().filter(|(_, until)| self.config.clock.now() < *until)
        {
            return known.clone();
        }
        let found = self
            .probe(rung)
            .await
            .map_err(|error| Error::needing(rung.as_str(), error.to_string()));
        let trusted = if found.is_ok() { TRUSTED_IF_UP } else { TRUSTED_IF_DOWN };
        *finding = Some((found.clone(), self.config.clock.now() + trusted));
        found
    }

    /// Takes a rung out for a while if it has proved unable to set itself up.
    pub async fn note_failure(&self, rung: Rung, error: Error) -> Error {
        if error.code() == ErrorCode::Unavailable {
            let until = self.config.clock.now() + TRUSTED_IF_DOWN;
            *self.findings.0[&rung].lock().await = Some((Err(error.clone()), until));
        }
        error
    }

    /// Fails if the default image is not cached, and cannot be made.
    pub async fn check_default_image(&self) -> Result<(), Error> {
        let cache = Cache::at(self.config.cache_dir.clone());
        let status = blocking(move || cache.status()).await;
        match status.missing_tools.first().filter(|_| !status.image_cached) {
            None => Ok(()),
            Some(tool) => {
                let message =
                    format!("making the default image needs {}. Fix: {}", tool.name, tool.fix);
                Err(Error::new(ErrorCode::Unavailable, message))
            }
        }
    }

    async fn probe(&self, rung: Rung) -> Result<(), Error> {
        match rung {
            Rung::Monty => self.start_monty().await.map(drop),
            Rung::Wasm => {
                let cache_dir = self.config.cache_dir.clone();
                blocking(move || warmfork_wasm::check(&cache_dir)).await.map_err(unavailable)
            }
            Rung::ForkServer | Rung::Container => self.probe_namespaces(rung).await,
            Rung::MicroVm => self.microvm().map(drop),
        }
    }
}
