//! The descriptors that a successor would need to adopt all that this process holds. The limit is
//! the process's, so the count covers every controller in it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};

use crate::{Error, ErrorCode, Rung};

const SPARE: u64 = 128;
/// Its catalog, its locks and its keeper.
const PER_TENANT: u64 = 32;

static PROMISED: AtomicU64 = AtomicU64::new(SPARE);

/// Counted until it is dropped.
pub(crate) struct Share(u64);

impl Share {
    /// For one that exists already, whatever the limit.
    pub fn of_sandbox(rung: Rung) -> Self {
        Self::take(per_sandbox(rung))
    }

    pub(super) fn of_tenant() -> Self {
        Self::take(PER_TENANT)
    }

    /// For `count` new sandboxes, all or none.
    pub(super) fn reserve(rung: Rung, count: usize) -> Result<Vec<Self>, Error> {
        let (each, limit) = (per_sandbox(rung), getrlimit(Resource::Nofile).current);
        let (more, limit) = (each * count as u64, limit.unwrap_or(u64::MAX));
        let within = |taken| Some(taken + more).filter(|needed| *needed <= limit);
        PROMISED.try_update(Relaxed, Relaxed, within).map_err(|taken| {
            let text = format!(
                "to outlive the daemon its sandboxes would need {} descriptors, and it may have \
                 {limit}. Fix: raise `ulimit -Hn`, or `LimitNOFILE`",
                taken + more
            );
            Error::new(ErrorCode::Overloaded, text)
        })?;
        Ok((0..count).map(|_| Self(each)).collect())
    }

    fn take(count: u64) -> Self {
        PROMISED.fetch_add(count, Relaxed);
        Self(count)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        PROMISED.fetch_sub(self.0, Relaxed);
    }
}

/// The most that one takes in any one process, with some to spare.
fn per_sandbox(rung: Rung) -> u64 {
    if rung == Rung::MicroVm { 20 } else { 8 }
}
