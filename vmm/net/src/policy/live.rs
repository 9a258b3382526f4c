//! The policy of a running sandbox, which can change under its connections.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::watch;

use super::Policy;
use super::bucket::Bucket;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Out,
    In,
}

pub(crate) struct LivePolicy(watch::Sender<Term>);

/// A policy with buckets of its own, so that debt run up at an old rate is forgotten.
struct Term {
    policy: Arc<Policy>,
    buckets: [Bucket; 2],
}

impl From<Policy> for Term {
    fn from(policy: Policy) -> Self {
        Self { policy: policy.into(), buckets: Default::default() }
    }
}

impl LivePolicy {
    pub fn new(policy: Policy) -> Self {
        Self(watch::Sender::new(policy.into()))
    }

    pub fn get(&self) -> Arc<Policy> {
        self.0.borrow().policy.clone()
    }

    pub fn set(&self, policy: Policy) {
        self.0.send_replace(policy.into());
    }

    /// Returns once the policy fails `allows`.
    pub async fn revoked(&self, allows: impl Fn(&Policy) -> bool) {
        let _ = self.0.subscribe().wait_for(|term| !allows(&term.policy)).await;
    }

    /// Returns once `bytes` more may pass.
    pub async fn throttle(&self, direction: Direction, bytes: usize) {
        let mut terms = self.0.subscribe();
        loop {
            let now = Instant::now();
            let due = {
                let term = terms.borrow_and_update();
                let Some(rate) = term.policy.bytes_per_second else { return };
                let bucket = &term.buckets[direction as usize];
                NonZeroU64::new(rate).map(|rate| bucket.take(bytes, rate, now))
            };
            match due {
                Some(due) if due <= now => return,
                Some(due) => {
                    if tokio::time::timeout_at(due.into(), terms.changed()).await.is_err() {
                        return;
                    }
                }
                None => drop(terms.changed().await),
            }
        }
    }

    /// How much to pass at once, so that a low rate gives a trickle and not long silences.
    pub fn portion(&self) -> usize {
        let rate = self.0.borrow().policy.bytes_per_second;
        rate.map_or(usize::MAX, |rate| (rate / 10).clamp(1, u32::MAX.into()) as usize)
    }
}
