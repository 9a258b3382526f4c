//! Things made ahead of their use, one at a time, when that holds up nothing else.

use std::pin::Pin;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};

/// A child's first calls follow its fork at once, and a refill would take their CPU.
const QUIET_TIME: Duration = Duration::from_millis(200);
/// Those calls may take longer, so it also waits until nothing else wants its CPU, but not for ever.
const GIVING_WAY_LIMIT: Duration = Duration::from_secs(5);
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
    is_cpu_awaited: fn() -> bool,
}

/// What the last taker asked for.
struct Order<T> {
    placed_at: Instant,
    /// Until its wait is over. It takes over that of the order which it replaces.
    waiting_since: Option<Instant>,
    missing: usize,
    /// Whether `missing` leaves out one that is being made, which may yet fail.
    counts_on_one: bool,
    make: Box<dyn Fn(usize) -> Making<T> + Send>,
}

enum Step<T> {
    Wait(Duration),
    Make(Making<T>),
}

impl<T> Default for Spares<T> {
    fn default() -> Self {
        let (ready, order, is_making, refill) = Default::default();
        let shelf = Shelf { ready, order, is_making, refill, has_idle_cpu, is_cpu_awaited };
        Self(Arc::new(Mutex::new(shelf)))
    }
}

impl<T> Drop for Shelf<T> {
    fn drop(&mut self) {
        self.refill.take().inspect(AbortHandle::abort);
    }
}

impl<T: Send + 'static> Spares<T> {
    /// Takes the newest. `make` is then called for each that is missing from `wanted`: at once if a
    /// CPU is idle, and else when this has not been called for a while and the host has caught up.
    /// It is told how many it has yet to make after this one.
    pub fn take<F: Future<Output = Option<T>> + Send + 'static>(
        &self,
        wanted: usize,
        make: impl Fn(usize) -> F + Send + 'static,
    ) -> Option<T> {
        let mut shelf = lock(&self.0);
        let taken = shelf.ready.pop();
        let counts_on_one = shelf.is_making && wanted > 0;
        let wanted = wanted - usize::from(counts_on_one);
        shelf.ready.truncate(wanted);
        let (placed_at, missing) = (Instant::now(), wanted - shelf.ready.len());
        let waiting_since = shelf.order.take().and_then(|it| it.waiting_since).or(Some(placed_at));
        let make = Box::new(move |left| -> Making<T> { Box::pin(make(left)) });
        shelf.order = Some(Order { placed_at, waiting_since, missing, counts_on_one, make });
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
        if let Some(order) = &mut self.order {
            order.missing +=
                usize::from(std::mem::take(&mut order.counts_on_one) && made.is_none());
        }
        self.ready.extend(made);
        self.is_making = false;
        self.order.take_if(|order| order.missing == 0);
        let order = self.order.as_mut()?;
        if let Some(waiting_since) = order.waiting_since.filter(|_| !(self.has_idle_cpu)()) {
            if let Some(rest) = QUIET_TIME.checked_sub(order.placed_at.elapsed()) {
                return Some(Step::Wait(rest));
            }
            if waiting_since.elapsed() < GIVING_WAY_LIMIT && (self.is_cpu_awaited)() {
                return Some(Step::Wait(QUIET_TIME));
            }
            order.waiting_since = None;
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
            Step::Wait(time) => tokio::time::sleep(time).await,
            Step::Make(making) => made = timeout(MAKING_LIMIT, making).await.ok().flatten(),
        }
    }
}

/// Whether one is left beside those that are busy, and two for the guest that is starting.
fn has_idle_cpu() -> bool {
    *CPUS > 3 && runnable_threads().is_some_and(|busy| busy + 2 < *CPUS)
}

fn is_cpu_awaited() -> bool {
    // SAFETY: sysconf takes an integer only.
    let hosts_cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    runnable_threads().is_some_and(|busy| busy > hosts_cpus as usize)
}

/// On the whole host, the caller included.
fn runnable_threads() -> Option<usize> {
    std::fs::read_to_string("/proc/loadavg").ok()?.split([' ', '/']).nth(3)?.parse().ok()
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
    async fn one_that_a_taker_counted_on_is_made_again_only_if_it_fails() {
        for (made, expected) in [(None, "second"), (Some("first"), "first")] {
            let spares = Spares::default();
            lock(&spares.0).has_idle_cpu = || true;
            spares.take(1, async |_| Some("first"));
            assert!(lock(&spares.0).next_step(None).is_some());
            spares.take(1, async |_| Some("second"));
            let step = lock(&spares.0).next_step(made);
            if let Some(Step::Make(making)) = step {
                let made = making.await;
                assert!(lock(&spares.0).next_step(made).is_none());
            }
            assert_eq!(lock(&spares.0).ready, [expected]);
        }
    }

    #[tokio::test]
    async fn without_one_the_refill_waits_for_quiet() {
        let (spares, taken_at) = (Spares::default(), Instant::now());
        lock(&spares.0).has_idle_cpu = || false;
        lock(&spares.0).is_cpu_awaited = || false;
        assert_eq!(spares.take(2, async |left| Some((left, Instant::now()))), None);
        while lock(&spares.0).order.is_some() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let [(1, first_at), (0, _)] = lock(&spares.0).ready[..] else { panic!("not two") };
        assert!(first_at >= taken_at + QUIET_TIME);
    }

    #[tokio::test]
    async fn it_gives_way_to_other_work_for_a_while_which_no_taker_prolongs() {
        let is_made = [QUIET_TIME, GIVING_WAY_LIMIT].map(|waited| {
            let spares = Spares::default();
            spares.take(2, async |left| Some(left));
            lock(&spares.0).order.as_mut().unwrap().waiting_since = Some(Instant::now() - waited);
            spares.take(2, async |left| Some(left));
            let mut shelf = lock(&spares.0);
            (shelf.has_idle_cpu, shelf.is_cpu_awaited) = (|| false, || true);
            shelf.order.as_mut().unwrap().placed_at -= 2 * QUIET_TIME;
            matches!(shelf.next_step(None), Some(Step::Make(_)))
        });
        assert_eq!(is_made, [false, true]);
    }
}
