//! Which pages a snapshot's children touch first. One child is watched, and later ones get those
//! pages mapped before they run.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use warmfork_control::builtin::{Pages, Prefault};
use warmfork_control::servers::Region;
use warmfork_layers::{BLOCK_BYTES, Runs};

use crate::Need;
use crate::engine::blocking;

/// The second child is watched, as many snapshots have only one, and then one in so many.
const WATCH_PERIOD: u64 = 256;
/// Each child gets the pages of its renewal and first call,
const EACH: Bound = Bound { calls: 1, written_bytes: 3 << 20, touched_bytes: 16 << 20 };
/// and the one that is ready for the next request gets more.
const NEXT: Bound = Bound { calls: 4, written_bytes: 6 << 20, touched_bytes: 24 << 20 };
const PRESENT: u64 = 1 << 63;
const IN_A_FILE: u64 = 1 << 61;
const ENTRIES_PER_READ: u64 = 8192;

/// It limits what a child that does something else has wasted.
struct Bound {
    calls: u64,
    written_bytes: u64,
    touched_bytes: u64,
}

#[derive(Default)]
pub struct Habits {
    children: AtomicU64,
    /// For [`EACH`] and for [`NEXT`].
    learned: Mutex<[Option<Prefault>; 2]>,
}

pub(crate) struct Watch {
    habits: Arc<Habits>,
    pid: u32,
    regions: Vec<Region>,
    sees_reads: bool,
    looks: AtomicU64,
}

impl Habits {
    /// For one more child.
    pub(crate) fn next(&self, need: Need) -> Prefault {
        // The first lesson is not left to a monitor that may never be started.
        let is_counted = need == Need::Now || self.children.load(Ordering::Relaxed) > 1;
        if is_counted && self.children.fetch_add(1, Ordering::Relaxed) % WATCH_PERIOD == 1 {
            return Prefault::Watched;
        }
        let learned = self.learned.lock().unwrap_or_else(PoisonError::into_inner);
        learned[usize::from(need == Need::Next)].clone().unwrap_or_default()
    }

    fn learn(&self, calls: u64, touched: &Runs, written: &Runs) {
        let mut learned = self.learned.lock().unwrap_or_else(PoisonError::into_inner);
        for (slot, bound) in learned.iter_mut().zip([EACH, NEXT]) {
            if calls <= bound.calls
                && written.bytes() <= bound.written_bytes
                && touched.bytes() <= bound.touched_bytes
            {
                *slot = Some(Prefault::Map {
                    touched: Pages::of(touched),
                    written: Pages::of(written),
                });
            }
        }
    }
}

impl Watch {
    pub fn new(habits: Arc<Habits>, pid: u32, regions: Vec<Region>) -> Self {
        Self { habits, pid, regions, sees_reads: true, looks: 0.into() }
    }

    /// For a monitor in which a read maps the page's neighbours too.
    pub fn of_writes_only(self) -> Self {
        Self { sees_reads: false, ..self }
    }

    /// Call this after its renewal, and after each call.
    pub async fn look(&self) {
        let calls = self.looks.fetch_add(1, Ordering::Relaxed);
        if calls > NEXT.calls {
            return;
        }
        let (pid, regions) = (self.pid, self.regions.clone());
        match blocking(move || mapped_pages(pid, &regions)).await {
            Ok((_, written)) if !self.sees_reads => self.habits.learn(calls, &written, &written),
            Ok((touched, written)) => self.habits.learn(calls, &touched, &written),
            Err(error) => tracing::debug!("a child's pages were not learned: {error}"),
        }
    }
}

/// The pages that a process has mapped, and those among them that are its own copies.
fn mapped_pages(pid: u32, regions: &[Region]) -> io::Result<(Runs, Runs)> {
    let page_map = File::open(format!("/proc/{pid}/pagemap"))?;
    let (mut touched, mut written) = (Vec::new(), Vec::new());
    let mut buffer = vec![0; 8 * ENTRIES_PER_READ as usize];
    for region in regions {
        let [address, offset, pages] =
            [region.address, region.offset, region.size].map(|bytes| bytes / BLOCK_BYTES);
        for first in (0..pages).step_by(ENTRIES_PER_READ as usize) {
            let entries = &mut buffer[..8 * ENTRIES_PER_READ.min(pages - first) as usize];
            page_map.read_exact_at(entries, 8 * (address + first))?;
            for (page, entry) in (offset + first..).zip(entries.as_chunks().0) {
                let entry = u64::from_ne_bytes(*entry);
                if entry & PRESENT != 0 {
                    touched.push(page);
                    written.extend((entry & IN_A_FILE == 0).then_some(page));
                }
            }
        }
    }
    Ok((Runs::of_blocks(touched), Runs::of_blocks(written)))
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, ProtFlags, mmap};

    use super::*;

    #[test]
    fn a_page_map_tells_copies_from_shared_pages() {
        let (file, size) = (tempfile::tempfile().unwrap(), 40 << 20);
        file.set_len(size).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the place.
        let start = unsafe {
            mmap(std::ptr::null_mut(), size as usize, access, MapFlags::PRIVATE, &file, 0)
        };
        let page = |number: usize| start.unwrap().cast::<u8>().wrapping_add(number << 12);
        // SAFETY: the page is within the mapping.
        unsafe { page(0).read_volatile() };
        // SAFETY: so is this one.
        unsafe { page(9000).write_volatile(1) };
        let region = Region { address: page(0) as u64, offset: 100 << 12, size };
        let (touched, written) = mapped_pages(std::process::id(), &[region]).unwrap();
        assert_eq!(written, Runs::of_blocks([9100]));
        assert_eq!(Runs::of_blocks([100, 9100]).without(&touched), Runs::default());
        assert!(touched.bytes() < size / 4);
    }

    #[test]
    fn the_second_child_teaches_the_rest_within_bounds() {
        let habits = Habits::default();
        let written_by = |need| match habits.next(need) {
            Prefault::Map { written, .. } => written.offsets().collect::<Runs>().bytes() >> 20,
            other => panic!("{other:?}"),
        };
        assert!(matches!(
            [Need::Now, Need::Next, Need::Now].map(|it| habits.next(it)),
            [Prefault::None, Prefault::None, Prefault::Watched]
        ));
        for (calls, mib) in [(0, 1), (1, 4), (2, 5), (3, 7)] {
            let pages = Runs::from(0..mib << 20);
            habits.learn(calls, &pages, &pages);
        }
        assert_eq!([written_by(Need::Later), written_by(Need::Next)], [1, 5]);
    }
}
