//! Things made ahead of their use, one at a time, while nothing else is being started.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::task::AbortHandle;

/// A child's first calls follow its fork at once, and a refill would take their CPU.
const QUIET_TIME: Duration = Duration::from_millis(200);

pub struct Spares<T>(Arc<Mutex<Shelf<T>>>);

struct Shelf<T> {
    ready: Vec<T>,
    refill: Option<AbortHandle>,
}

impl<T> Default for Spares<T> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Shelf { ready: Vec::new(), refill: None })))
    }
}

impl<T> Drop for Shelf<T> {
    fn drop(&mut self) {
        self.refill.take().inspect(AbortHandle::abort);
    }
}

impl<T: Send + 'static> Spares<T> {
    /// Takes the newest. Once this has not been called for a while, `make` is called for each
    /// that is missing from `wanted`. It is told how many it has yet to make after this one.
    pub fn take<F: Future<Output = Option<T>> + Send>(
        &self,
        wanted: usize,
        make: impl Fn(usize) -> F + Send + 'static,
    ) -> Option<T> {
        let mut shelf = lock(&self.0);
        let taken = shelf.ready.pop();
        shelf.ready.truncate(wanted);
        let (missing, shared) = (wanted - shelf.ready.len(), Arc::downgrade(&self.0));
        let refill = tokio::spawn(async move {
            tokio::time::sleep(QUIET_TIME).await;
            for left in (0..missing).rev() {
                let made = make(left);
                if let Some((made, shelf)) = made.await.zip(shared.upgrade()) {
                    lock(&shelf).ready.push(made);
                }
            }
        });
        shelf.refill.replace(refill.abort_handle()).inspect(AbortHandle::abort);
        taken
    }
}

fn lock<T>(shelf: &Mutex<T>) -> MutexGuard<'_, T> {
    shelf.lock().unwrap_or_else(PoisonError::into_inner)
}
