//! Whether the host has room for more: memory is waited for, in turn, and disk is not.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::controller::Core;
use crate::sandbox::Live;
use crate::{Error, ErrorCode, lock};

/// What a child takes before its code has done anything, with some to spare.
pub(crate) const NEWBORN_BYTES: u64 = 4 << 20;
const MAX_WAITING: usize = 4096;
/// Nothing announces that the host's memory has been freed.
const POLL: Duration = Duration::from_millis(20);
const MOST_DISK_RESERVE_BYTES: u64 = 2 << 30;

#[derive(Debug, Default)]
pub(crate) struct Admission {
    /// It is fair, and so is the queue.
    turn: tokio::sync::Mutex<()>,
    waiting: AtomicUsize,
    committed: Arc<AtomicU64>,
    newborn: Arc<AtomicU64>,
}

/// A guest's part of the budget.
#[derive(Clone, Default)]
pub(crate) struct Place(Arc<Mutex<Option<Share>>>);

/// A place for a guest that has yet to start.
pub(crate) struct Ticket {
    committed: Share,
    _newborn: Share,
}

pub(crate) struct Room {
    pub children: usize,
    /// The share of its memory that is taken.
    pub load: f64,
    pub load_per_child: f64,
    pub starts_in_flight: usize,
}

struct HostMemory {
    total: u64,
    available: u64,
    /// The reserve, and what those that are starting will take.
    kept: u64,
}

struct Share(Arc<AtomicU64>, u64);

struct Waiter<'a>(&'a AtomicUsize);

impl Core {
    /// Places for `count` sandboxes that may each grow to `bytes`, all or none.
    pub async fn admit(&self, count: usize, bytes: u64) -> Result<Vec<Ticket>, Error> {
        self.admit_within(self.config.queue_time, count, bytes).await
    }

    pub async fn admit_within(
        &self,
        time: Duration,
        count: usize,
        bytes: u64,
    ) -> Result<Vec<Ticket>, Error> {
        self.check_budget(count, bytes)?;
        let admission = &self.admission;
        let waiter = Waiter(&admission.waiting);
        if waiter.0.fetch_add(1, Ordering::Relaxed) >= MAX_WAITING {
            return Err(overloaded(&format!("{MAX_WAITING} requests are waiting already")));
        }
        // Those ahead of it give up before it does.
        let deadline = Instant::now() + time.min(Duration::from_secs(86_400));
        let _turn = admission.turn.lock().await;
        while let Some(lack) = self.lack_of_memory(count as u64, bytes) {
            if self.pools.give_one_up().await {
                continue;
            }
            if Instant::now() >= deadline {
                return Err(overloaded(&lack));
            }
            tokio::time::sleep(POLL).await;
        }
        Ok((0..count).map(|_| admission.ticket(bytes)).collect())
    }

    /// Fails if no wait would make room for them.
    pub fn check_budget(&self, count: usize, bytes: u64) -> Result<(), Error> {
        let (asked, budget) = (count as u64 * bytes, self.config.memory_budget_mib);
        if asked <= in_bytes(budget, u64::MAX) {
            return Ok(());
        }
        let (asked, budget) = (asked >> 20, budget.unwrap_or_default());
        Err(Error::invalid(format!(
            "{count} sandboxes would count as {asked} MiB, over the whole budget of {budget} MiB"
        )))
    }

    /// A place that nobody is waiting for.
    pub fn admit_spare(&self, bytes: u64) -> Result<Ticket, Error> {
        let _turn = self.admission.turn.try_lock().map_err(|_| overloaded("others are waiting"))?;
        self.lack_of_memory(1, bytes).map_or(Ok(()), |lack| Err(overloaded(&lack)))?;
        Ok(self.admission.ticket(bytes))
    }

    /// Fails if what is left of the disk should be kept for the work under way.
    pub fn check_disk(&self) -> Result<(), Error> {
        let Ok(disk) = rustix::fs::statvfs(&self.config.data_dir) else { return Ok(()) };
        let (free, size) = (disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize);
        let reserve =
            in_bytes(self.config.min_free_disk_mib, (size / 50).min(MOST_DISK_RESERVE_BYTES));
        if free >= reserve {
            return Ok(());
        }
        let (free, reserve) = (free >> 20, reserve >> 20);
        let message = format!(
            "the data folder's filesystem has {free} MiB free, and {reserve} MiB are kept for work \
             under way: delete snapshots, or see --min-free-disk-mib"
        );
        Err(Error::new(ErrorCode::StorageFull, message))
    }

    fn lack_of_memory(&self, count: u64, bytes: u64) -> Option<String> {
        let committed = self.admission.committed.load(Ordering::Relaxed);
        let budget = in_bytes(self.config.memory_budget_mib, u64::MAX);
        if committed + count * bytes > budget {
            let (committed, budget) = (committed >> 20, budget >> 20);
            return Some(format!("{committed} MiB of the memory budget of {budget} MiB are taken"));
        }
        let HostMemory { available, kept, .. } = self.host_memory()?;
        let (available, needed) =
            (available >> 20, kept.saturating_add(count * NEWBORN_BYTES) >> 20);
        (available < needed).then(|| {
            self.snapshots.standbys.let_go(|_| true);
            format!("the host has {available} MiB of memory available, and needs {needed} MiB")
        })
    }

    /// What would be admitted now of sandboxes that may each grow to `bytes`.
    pub fn room(&self, bytes: u64) -> Room {
        let committed = self.admission.committed.load(Ordering::Relaxed);
        let (budget, bytes) =
            (in_bytes(self.config.memory_budget_mib, u64::MAX).max(1), bytes.max(1));
        let in_budget = (budget.saturating_sub(committed) / bytes, committed, bytes, budget);
        let on_host = self.host_memory().map(|HostMemory { total, available, kept }| {
            let children = available.saturating_sub(kept) / NEWBORN_BYTES;
            (children, total.saturating_sub(available), NEWBORN_BYTES, total)
        });
        let children = on_host.map_or(in_budget.0, |it| it.0.min(in_budget.0));
        // A budget is the operator's own measure of a worker's size.
        let (_, taken, each, whole) =
            on_host.filter(|_| self.config.memory_budget_mib.is_none()).unwrap_or(in_budget);
        Room {
            children: children as usize,
            load: taken as f64 / whole as f64,
            load_per_child: each as f64 / whole as f64,
            starts_in_flight: (self.admission.newborn.load(Ordering::Relaxed) / NEWBORN_BYTES)
                as usize,
        }
    }

    fn host_memory(&self) -> Option<HostMemory> {
        let text = std::fs::read_to_string("/proc/meminfo").ok()?;
        let field = |name| {
            let line = text.lines().find_map(|line| line.strip_prefix(name))?;
            line.split_whitespace().next()?.parse::<u64>().ok().map(|kib| kib << 10)
        };
        let (total, newborn) =
            (field("MemTotal:")?, self.admission.newborn.load(Ordering::Relaxed));
        let kept = in_bytes(self.config.min_free_memory_mib, total / 20).saturating_add(newborn);
        Some(HostMemory { total, available: field("MemAvailable:")?, kept })
    }
}

impl Admission {
    /// With no check, for a guest that takes another's place.
    pub fn ticket(&self, bytes: u64) -> Ticket {
        let share = |total: &Arc<AtomicU64>, bytes| {
            total.fetch_add(bytes, Ordering::Relaxed);
            Share(total.clone(), bytes)
        };
        Ticket {
            committed: share(&self.committed, bytes),
            _newborn: share(&self.newborn, NEWBORN_BYTES),
        }
    }
}

impl Ticket {
    /// Keeps the place until it is given up, or this guest has stopped for whatever reason.
    pub fn give_to(self, live: &Live) {
        let (place, enclosure) = (live.place.clone(), live.guest.enclosure.clone());
        *lock(&place.0) = Some(self.committed);
        tokio::spawn(async move {
            enclosure.stopped().await;
            place.give_up();
        });
    }
}

impl Place {
    pub fn give_up(&self) {
        lock(&self.0).take();
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

fn in_bytes(mib: Option<u64>, default: u64) -> u64 {
    mib.map_or(default, |mib| mib.saturating_mul(1 << 20))
}

fn overloaded(reason: &str) -> Error {
    Error::new(ErrorCode::Overloaded, format!("there is no room for now: {reason}"))
}
