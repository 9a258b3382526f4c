//! Waits until the balloon has been told of a guest's free memory.
//!
//! Linux reports it in rounds, 2 s apart, and remembers what it has reported. Every child of a
//! snapshot would do the rounds that were left, and write a page for each block in them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

const DRIVER: &str = "/sys/bus/virtio/drivers/virtio_balloon";
/// Only free blocks of at least this order are reported,
const ORDER: usize = 9;
/// and only from a zone with about this many free pages.
const ZONE_RESERVE_PAGES: u64 = 34 << ORDER;
/// Splitting a block leaves a half that starts no round.
const STRAY_BLOCKS: u64 = 4;
/// In `/proc/kpageflags`: a free page, with the bit that in any other means "up to date".
const REPORTED: u64 = 1 << 10 | 1 << 3;
/// Longer than from one round to the next.
const PATIENCE: Duration = Duration::from_secs(3);
const INTERVAL: Duration = Duration::from_millis(100);

/// It gives up when a round that is due brings no progress.
pub fn await_reports() {
    let (mut fewest, mut since) = (u64::MAX, Instant::now());
    while let Some(left) = unreported_blocks().filter(|&left| left > STRAY_BLOCKS) {
        if left < fewest {
            (fewest, since) = (left, Instant::now());
        } else if since.elapsed() > PATIENCE {
            return;
        }
        std::thread::sleep(INTERVAL);
    }
}

fn unreported_blocks() -> Option<u64> {
    let pages = Path::new(DRIVER).exists().then(|| File::open("/proc/kpageflags"))?.ok()?;
    let flags = (0..).map_while(|block: u64| {
        let mut word = [0; 8];
        pages.read_exact_at(&mut word, 8 * (block << ORDER)).ok().map(|()| u64::from_ne_bytes(word))
    });
    let reported = flags.filter(|flags| flags & REPORTED == REPORTED).count() as u64;
    Some(reportable_blocks(&fs::read_to_string("/proc/buddyinfo").ok()?).saturating_sub(reported))
}

/// Each line names a zone in four words, and then counts its free blocks of each order.
fn reportable_blocks(buddyinfo: &str) -> u64 {
    let of_zone = |line: &str| {
        let counts: Vec<u64> = line.split_whitespace().skip(4).flat_map(str::parse).collect();
        let pages: u64 = counts.iter().enumerate().map(|(order, count)| count << order).sum();
        if pages > ZONE_RESERVE_PAGES { counts.iter().skip(ORDER).sum() } else { 0 }
    };
    buddyinfo.lines().map(of_zone).sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_large_blocks_of_zones_with_room_count() {
        let zones = "Node 0, zone      DMA  0  0  0  0  0  0  0  0  1  1   3\n\
                     Node 0, zone    DMA32  9  4  7  1  0  2  1  1  5  2  90\n";
        assert_eq!(super::reportable_blocks(zones), 92);
    }
}
