//! Three ways for a parent to end at the cap, each of which works when the other two do not.
//!
//! 1. The kernel kills it, by a timer that it set for itself.
//! 2. The registry closes it.
//! 3. A sweep finds it by its label, also after a restart.

mod deadlines;
mod labels;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use deadlines::{watch_sandboxes, watch_snapshots};
pub(crate) use labels::Label;
use rustix::time::{ClockId, clock_gettime};

use crate::controller::Core;
use crate::{Controller, blocking};

/// No setting, so that no mistake in one can keep a parent for ever.
pub(crate) const MAX_AGE: Duration = Duration::from_secs(3600);
const TICK: Duration = Duration::from_secs(300);

/// The time since the host booted, which never goes back and which all processes share, plus
/// [`MAX_AGE`], so that a test's clock can lag on a host that has just booted.
#[derive(Clone)]
pub(crate) struct Clock(Arc<dyn Fn() -> Duration + Send + Sync>);

impl Clock {
    pub fn now(&self) -> Duration {
        self.0()
    }

    /// The reading of `CLOCK_BOOTTIME` at which a parent that starts now reaches the cap.
    pub fn expiry(&self) -> Duration {
        self.now()
    }
}

#[cfg(test)]
impl Clock {
    pub fn ahead_by(seconds: impl Fn() -> i64 + Send + Sync + 'static) -> Self {
        let shifted = move || Self::default().now().as_secs_f64() + seconds() as f64;
        Self(Arc::new(move || Duration::from_secs_f64(shifted())))
    }

    /// One that shows the seconds that it was last set to.
    pub fn stopped() -> (Self, impl Fn(u64)) {
        let now = Arc::new(std::sync::Mutex::new(Duration::ZERO));
        let shown = now.clone();
        (Self(Arc::new(move || *crate::lock(&shown))), move |seconds| {
            *crate::lock(&now) = Duration::from_secs(seconds)
        })
    }
}

impl Default for Clock {
    fn default() -> Self {
        Self(Arc::new(|| {
            Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default() + MAX_AGE
        }))
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Clock")
    }
}

/// What [`Controller::reap`] ended.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reaped {
    /// The keys of the parents that were idle, too old or dead.
    pub parents: Vec<String>,
    /// How many dead or overage parents, of any controller of the data folder, were swept away.
    pub orphans: usize,
    /// The names of the idle workspaces that were suspended.
    pub workspaces: Vec<String>,
}

impl Controller {
    /// Applies the limits on idleness and age now, as happens by itself every five minutes.
    pub async fn reap(&self) -> Reaped {
        let (parents, labels) = (self.0.parents.reap(), self.0.labels());
        let orphans = blocking(move || labels.sweep()).await;
        // A file may have been held by a process that was killed.
        let _ = self.0.snapshots.with_store(|store| store.collect()).await;
        let workspaces = self.suspend_idle_workspaces(MAX_AGE).await;
        Reaped { parents, orphans, workspaces }
    }
}

pub(crate) async fn maintain(core: Weak<Core>) {
    loop {
        tokio::time::sleep(TICK).await;
        let Some(controller) = core.upgrade().map(Controller) else { return };
        // So that a panic costs one tick, and not all that follow.
        let _ = tokio::spawn(async move { controller.reap().await }).await;
    }
}
