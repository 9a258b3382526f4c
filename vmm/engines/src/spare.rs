//! One thing made ahead of its use, while nothing else is being started.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::task::AbortHandle;

/// A child's first calls follow its fork at once, and a refill would take their CPU.
const QUIET_TIME: Duration = Duration::from_millis(200);

pub(crate) struct Spare<T>(Arc<Mutex<Slot<T>>>);

struct Slot<T> {
    ready: Option<T>,
    refill: Option<AbortHandle>,
}

impl<T: Send + 'static> Spare<T> {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Slot { ready: None, refill: None })))
    }

    /// Takes what is ready, and has `make` replace it once this has not been called for a while.
    pub fn take(&self, make: impl Future<Output = Option<T>> + Send + 'static) -> Option<T> {
        let shared: Weak<_> = Arc::downgrade(&self.0);
        let refill = tokio::spawn(async move {
            tokio::time::sleep(QUIET_TIME).await;
            if let (Some(made), Some(slot)) = (make.await, shared.upgrade()) {
                lock(&slot).ready = Some(made);
            }
        });
        let mut slot = lock(&self.0);
        slot.refill.replace(refill.abort_handle()).inspect(AbortHandle::abort);
        slot.ready.take()
    }
}

fn lock<T>(slot: &Mutex<T>) -> MutexGuard<'_, T> {
    slot.lock().unwrap_or_else(PoisonError::into_inner)
}
