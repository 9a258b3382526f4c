use std::num::NonZeroU64;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::lock;

/// How much idle time may be made up for at once.
const BURST: Duration = Duration::from_millis(100);

/// A token bucket, kept as the time by which all that it has let through is paid for.
#[derive(Default)]
pub(crate) struct Bucket(Mutex<Option<Instant>>);

impl Bucket {
    /// Takes `bytes`, and says when they may pass.
    pub fn take(&self, bytes: usize, per_second: NonZeroU64, now: Instant) -> Instant {
        let full = now.checked_sub(BURST).unwrap_or(now);
        let cost = Duration::from_secs_f64(bytes as f64 / per_second.get() as f64);
        let mut paid = lock(&self.0);
        let due = paid.map_or(full, |paid| paid.max(full)) + cost;
        *paid.insert(due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debt_adds_up_and_idle_time_buys_only_one_burst() {
        let (bucket, rate) = (Bucket::default(), NonZeroU64::new(1000).unwrap());
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        assert_eq!(bucket.take(1000, rate, start), start + second - BURST);
        assert_eq!(bucket.take(2000, rate, start), start + 3 * second - BURST);
        let later = start + 60 * second;
        assert_eq!(bucket.take(1000, rate, later), later + second - BURST);
    }
}
