//! How well each rung has done lately.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use crate::lock;
use crate::reapers::Clock;

const PRIOR: f64 = 0.5;
const ALPHA: f64 = 0.3;
/// Without this a rung that has been demoted would never be tried again.
const HALF_LIFE: Duration = Duration::from_secs(600);

/// A moving average of 1 for each result and 0 for each breakdown, which drifts back to the prior.
#[derive(Debug, Default)]
pub(crate) struct Rewards {
    clock: Clock,
    /// Each with the time of its last outcome.
    averages: Mutex<BTreeMap<&'static str, (f64, Duration)>>,
}

impl Rewards {
    pub fn new(clock: Clock) -> Self {
        Self { clock, averages: Mutex::default() }
    }

    pub fn record(&self, rung: &'static str, has_worked: bool) {
        let mut averages = lock(&self.averages);
        let old = averages.get(rung).map_or(PRIOR, |average| self.decayed(*average));
        averages
            .insert(rung, ((1.0 - ALPHA) * old + ALPHA * f64::from(has_worked), self.clock.now()));
    }

    /// Lower goes first. The reward moves a rank by at most 5 either way.
    pub fn score(&self, rung: &str, rank: i32) -> f64 {
        let reward = lock(&self.averages).get(rung).map_or(PRIOR, |average| self.decayed(*average));
        f64::from(rank) - 10.0 * (reward - PRIOR)
    }

    pub fn all(&self) -> BTreeMap<String, f64> {
        lock(&self.averages)
            .iter()
            .map(|(rung, average)| (rung.to_string(), self.decayed(*average)))
            .collect()
    }

    fn decayed(&self, (average, since): (f64, Duration)) -> f64 {
        let half_lives = self.clock.now().saturating_sub(since).div_duration_f64(HALF_LIFE);
        PRIOR + (average - PRIOR) * 0.5_f64.powf(half_lives)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outcomes_move_the_average_and_time_moves_it_back() {
        let (clock, set) = Clock::stopped();
        let rewards = Rewards::new(clock);
        let near = |rung: &str, expected: f64| {
            assert!((rewards.all()[rung] - expected).abs() < 1e-9, "{:?}", rewards.all())
        };
        for expected in [0.35, 0.245, 0.1715] {
            rewards.record("a", false);
            near("a", expected);
        }
        rewards.record("b", true);
        near("b", 0.65);
        assert_eq!((rewards.all().len(), rewards.score("untried", 18)), (2, 18.0));
        assert!(rewards.score("a", 15) > rewards.score("b", 18));
        set(600);
        near("b", 0.575);
        assert!(rewards.score("a", 15) < rewards.score("b", 18));
    }
}
