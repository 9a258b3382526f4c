//! The blocks that are free once it is known which files survive.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

use super::extents::{self, Extent};
use super::geometry::Geometry;
use super::store::ZEROS;
use super::{BLOCK, offset};
use crate::error::Fault;

const BLOCKS_PER_MOVE: u32 = 256;

pub(super) struct Space {
    pub file: File,
    /// In order.
    pub free: VecDeque<Range<u32>>,
    limit: u32,
    disk_bytes: u64,
    needed_bytes: u64,
}

impl Space {
    /// All that `used` leaves between the head and the tables. Data below `written` that no file
    /// has any more is erased.
    pub fn new(
        file: File,
        geometry: &Geometry,
        mut used: Vec<Range<u32>>,
        written: u32,
    ) -> io::Result<Self> {
        let limit = geometry.tables_start();
        used.retain(|range| range.start < limit);
        used.sort_unstable_by_key(|range| range.start);
        used.push(limit..limit);
        let (mut free, mut next) = (VecDeque::new(), geometry.head_blocks());
        for range in used {
            if next < range.start {
                erase(&file, offset(next)..offset(range.start.min(written)))?;
                free.push_back(next..range.start);
            }
            next = range.end;
        }
        // A move can split a file at each gap, and a split can cost a block of its extent tree.
        let disk_bytes = offset(geometry.blocks);
        let needed_bytes = disk_bytes + 2 * offset(free.len() as u32 + 1);
        Ok(Self { file, free, limit, disk_bytes, needed_bytes })
    }

    fn take(&mut self, at_most: u32) -> Result<Range<u32>, Fault> {
        let Self { disk_bytes, needed_bytes, .. } = *self;
        let gap = self.free.front_mut().ok_or(Fault::DoesNotFit { disk_bytes, needed_bytes })?;
        let taken = gap.start..gap.start + at_most.min(gap.end - gap.start);
        gap.start = taken.end;
        self.free.pop_front_if(|gap| gap.start == gap.end);
        Ok(taken)
    }

    pub fn store_block(&mut self, bytes: &[u8]) -> Result<u32, Fault> {
        let block = self.take(1)?.start;
        self.file.write_all_at(bytes, offset(block)).map_err(Fault::Write)?;
        Ok(block)
    }

    /// Moves what lies beyond the room for data into the gaps that deleted files left.
    pub fn move_within(&mut self, old: &[Extent]) -> Result<Option<Vec<Extent>>, Fault> {
        if old.iter().all(|extent| extent.end() <= self.limit) {
            return Ok(None);
        }
        let mut new = Vec::new();
        for extent in old {
            let mut done = self.limit.saturating_sub(extent.start).min(extent.blocks);
            if done > 0 {
                new.push(Extent { blocks: done, ..*extent });
            }
            while done < extent.blocks {
                let to = self.take(BLOCKS_PER_MOVE.min(extent.blocks - done))?;
                let mut bytes = vec![0; to.len() * BLOCK];
                self.file
                    .read_exact_at(&mut bytes, offset(extent.start + done))
                    .and_then(|()| self.file.write_all_at(&bytes, offset(to.start)))
                    .map_err(Fault::Write)?;
                let (logical, blocks) = (extent.logical + done, to.end - to.start);
                extents::push(&mut new, Extent { logical, start: to.start, blocks });
                done += blocks;
            }
        }
        Ok(Some(new))
    }
}

/// Makes a hole, or writes zeros where the host's filesystem cannot.
fn erase(file: &File, bytes: Range<u64>) -> io::Result<()> {
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    if bytes.is_empty() || fallocate(file, punch, bytes.start, bytes.end - bytes.start).is_ok() {
        return Ok(());
    }
    bytes.step_by(BLOCK).try_for_each(|at| file.write_all_at(&ZEROS[..BLOCK], at))
}
