//! Things made ahead of their use, one at a time, when that holds up nothing else.

use std::pin::Pin;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};

/// A child's first calls follow its fork at once, and a refill would take their CPU.
const QUIET_TIME: Duration = Duration::from_millis(200);
/// So that one that hangs does not hold up all later ones.
const MAKING_LIMIT: Duration = Duration::from_secs(60);

static CPUS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));

type Making<T> = Pin<Box<dyn Future<Output = Option<T>> + Send>>;

pub struct Spares<T>(Arc<Mutex<Shelf<T>>>);

struct Shelf<T> {
    ready: Vec<T>,
    order: Option<Order<T>>,
    is_making: bool,
    refill: Option<AbortHandle>,
    has_idle_cpu: fn() -> bool,
}

/// What the last taker asked for.
struct Order<T> {
    placed_at: Instant,
    missing: usize,
    make: Box<dyn Fn(usize) -> Making<T> + Send>,
}

enum Step<T> {
    WaitUntil(Instant),
    Make(Making<T>),
}

impl<T> Default for Spares<T> {
    fn default() -> Self {
        let (ready, order, is_making, refill) = Default::default();
        Self(Arc::new(Mutex::new(Shelf { ready, order, is_making, refill, has_idle_cpu })))
    }
}

impl<T> Drop for Shelf<T> {
    fn drop(&mut self) {
        self.refill.take().inspect(AbortHandle::abort);
    }
}

impl<T: Send + 'static> Spares<T> {
    /// Takes the newest. `make` is then called for each that is missing from `wanted`: at once if a
    /// CPU is idle, and else when this has not been called for a while. It is told how many it has
    /// yet to make after this one.
    pub fn take<F: Future<Output = Option<T>> + Send + 'static>(
        &self,
        wanted: usize,
        make: impl Fn(usize) -> F + Send + 'static,
    ) -> Option<T> {
        let mut shelf = lock(&self.0);
        let taken = shelf.ready.pop();
        let wanted = wanted.saturating_sub(shelf.is_making.into());
        shelf.ready.truncate(wanted);
        let (placed_at, missing) = (Instant::now(), wanted - shelf.ready.len());
        shelf.order =
            Some(Order { placed_at, missing, make: Box::new(move |left| Box::pin(make(left))) });
        // One that is being made is finished, or a stream of takers would never get any.
        if !shelf.is_making {
            let refill = tokio::spawn(refill(Arc::downgrade(&self.0)));
            shelf.refill.replace(refill.abort_handle()).inspect(AbortHandle::abort);
        }
        taken
    }
}

impl<T> Shelf<T> {
    fn next_step(&mut self, made: Option<T>) -> Option<Step<T>> {
        self.ready.extend(made);
        self.is_making = false;
        self.order.take_if(|order| order.missing == 0);
        let order = self.order.as_mut()?;
        let quiet_at = order.placed_at + QUIET_TIME;
        if Instant::now() < quiet_at && !(self.has_idle_cpu)() {
            return Some(Step::WaitUntil(quiet_at));
        }
        (order.missing, self.is_making) = (order.missing - 1, true);
        Some(Step::Make((order.make)(order.missing)))
    }
}

async fn refill<T>(shelf: Weak<Mutex<Shelf<T>>>) -> Option<()> {
    let mut made = None;
    loop {
        let step = {
            let shelf = shelf.upgrade()?;
            let mut shelf = lock(&shelf);
            // An abort takes effect only at an `await`.
            shelf.refill.as_ref().filter(|it| it.id() == tokio::task::id())?;
            shelf.next_step(made.take())?
        };
        match step {
            Step::WaitUntil(quiet_at) => tokio::time::sleep_until(quiet_at).await,
            Step::Make(making) => made = timeout(MAKING_LIMIT, making).await.ok().flatten(),
        }
    }
}

/// Whether one is left beside those that are busy, and two for the guest that is starting.
fn has_idle_cpu() -> bool {
    let busy = || {
        let load = std::fs::read_to_string("/proc/loadavg").ok()?;
        load.split([' ', '/']).nth(3)?.parse::<usize>().ok()
    };
    *CPUS > 3 && busy().is_some_and(|busy| busy + 2 < *CPUS)
}

fn lock<T>(shelf: &Mutex<T>) -> MutexGuard<'_, T> {
    shelf.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn with_an_idle_cpu_a_stream_of_takers_is_served() {
        let (spares, mut served) = (Spares::default(), 0);
        lock(&spares.0).has_idle_cpu = || true;
        // Making one takes longer than from one taker to the next.
        let make = async |left| {
            for _ in 0..3 {
                tokio::task::yield_now().await;
            }
            Some(left)
        };
        for _ in 0..100 {
            served += spares.take(3, make).iter().count();
            tokio::task::yield_now().await;
        }
        assert!((20..50).contains(&served), "{served}");
    }

    #[tokio::test]
    async fn without_one_the_refill_waits_for_quiet() {
        let (spares, taken_at) = (Spares::default(), Instant::now());
        lock(&spares.0).has_idle_cpu = || false;
        assert_eq!(spares.take(2, async |left| Some((left, Instant::now()))), None);
        while lock(&spares.0).order.is_some() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let [(1, first_at), (0, _)] = lock(&spares.0).ready[..] else { panic!("not two") };
        assert!(first_at >= taken_at + QUIET_TIME);
    }
}
