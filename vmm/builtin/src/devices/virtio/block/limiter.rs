//! Token buckets for a disk's bytes and requests.
//!
//! A bucket may be overdrawn, so that no request is too large for it. Later ones then wait in their
//! queue for a timer: sleeping would stop the vCPU that asked, and hold up a pause.

use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use warmfork_control::builtin::DiskRates;

use crate::error::{During, Result, die};

/// A full bucket holds this much time's worth.
const BURST: Duration = Duration::from_secs(1);
/// Tokens gather meanwhile, so this saves wake-ups and costs no throughput.
const SHORTEST_WAIT: Duration = Duration::from_millis(10);

pub struct Limiter {
    bytes: Option<Bucket>,
    requests: Option<Bucket>,
    timer: OwnedFd,
}

impl Limiter {
    /// `None` if `rates` limit nothing.
    pub fn new(rates: DiskRates) -> Result<Option<Self>> {
        if rates == DiskRates::default() {
            return Ok(None);
        }
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .during("making the disk's timer")?;
        let full = |per_second| Bucket { per_second, full_at: Instant::now() };
        let (bytes, requests) = (rates.bytes_per_second, rates.operations_per_second);
        Ok(Some(Self { bytes: bytes.map(full), requests: requests.map(full), timer }))
    }

    /// It expires when a request that was refused may be tried again.
    pub fn timer(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }

    /// Pays for a request, or else sets the timer.
    pub fn admits(&mut self, bytes: u64) -> bool {
        let now = Instant::now();
        let buckets = self.bytes.iter().chain(&self.requests);
        let debt = buckets.map(|bucket| bucket.debt(now)).max().unwrap_or_default();
        if debt.is_zero() {
            self.bytes.iter_mut().for_each(|bucket| bucket.take(bytes, now));
            self.requests.iter_mut().for_each(|bucket| bucket.take(1, now));
        } else {
            self.wake_after(debt.max(SHORTEST_WAIT)).unwrap_or_else(|error| die(error));
        }
        debt.is_zero()
    }

    fn wake_after(&self, wait: Duration) -> Result<()> {
        const ACTION: &str = "setting the disk's timer";
        let it_value = Timespec::try_from(wait).during(ACTION)?;
        let once = Itimerspec { it_value, it_interval: Timespec::default() };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).map(drop).during(ACTION)
    }
}

struct Bucket {
    per_second: NonZeroU64,
    full_at: Instant,
}

impl Bucket {
    /// How long until it is no longer overdrawn.
    fn debt(&self, now: Instant) -> Duration {
        self.full_at.saturating_duration_since(now + BURST)
    }

    fn take(&mut self, tokens: u64, now: Instant) {
        let cost = Duration::from_secs_f64(tokens as f64 / self.per_second.get() as f64);
        self.full_at = self.full_at.max(now) + cost;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_saves_up_one_second_and_repays_any_debt() {
        let start = Instant::now();
        let mut bucket = Bucket { per_second: NonZeroU64::new(100).unwrap(), full_at: start };
        let rested = start + 60 * BURST;
        bucket.take(100, rested);
        assert_eq!(bucket.debt(rested), Duration::ZERO);
        bucket.take(500, rested);
        assert_eq!(bucket.debt(rested), 5 * BURST);
        assert_eq!(bucket.debt(rested + 5 * BURST), Duration::ZERO);
    }
}
