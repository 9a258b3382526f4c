//! Where a file has parted from its reflinked copy, without reading either.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use crate::{BLOCK_BYTES, Runs};

const FS_IOC_FIEMAP: libc::Ioctl = 0xc020_660b;
const FLAG_SYNC: u32 = 0x1;
const EXTENT_LAST: u32 = 0x1;
const EXTENT_SHARED: u32 = 0x2000;
const BATCH: usize = 256;

/// The kernel's `struct fiemap`, with room for its extents.
#[repr(C)]
struct Request {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    room: u32,
    _reserved: u32,
    extents: [Extent; BATCH],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Extent {
    logical: u64,
    physical: u64,
    length: u64,
    _reserved: [u64; 2],
    flags: u32,
    _more_reserved: [u32; 3],
}

impl Extent {
    fn range(&self) -> Range<u64> {
        self.logical..self.logical + self.length
    }

    /// Equal for two extents that are the same blocks where they overlap. Any other flag, such as
    /// that of compression, makes the address inexact.
    fn placement(&self) -> Option<u64> {
        (self.flags & !(EXTENT_LAST | EXTENT_SHARED) == 0)
            .then(|| self.physical.wrapping_sub(self.logical))
    }
}

/// Every block that either file holds and the two do not share.
pub(crate) fn unshared(left: &File, right: &File) -> io::Result<Runs> {
    let (left, right) = (extents(left)?, extents(right)?);
    let mut shared = Vec::new();
    for ours in left.iter().filter(|extent| extent.placement().is_some()) {
        let first = right.partition_point(|theirs| theirs.range().end <= ours.logical);
        let near = right[first..].iter().take_while(|theirs| theirs.logical < ours.range().end);
        shared.extend(near.filter(|theirs| theirs.placement() == ours.placement()).map(|theirs| {
            ours.logical.max(theirs.logical)..ours.range().end.min(theirs.range().end)
        }));
    }
    let held: Runs = left.iter().chain(&right).map(Extent::range).collect();
    let whole_blocks = |run: &Range<u64>| {
        run.start - run.start % BLOCK_BYTES..run.end.next_multiple_of(BLOCK_BYTES)
    };
    Ok(held.without(&shared.into_iter().collect()).iter().map(whole_blocks).collect())
}

fn extents(file: &File) -> io::Result<Vec<Extent>> {
    let mut found: Vec<Extent> = Vec::new();
    loop {
        let start = found.last().map_or(0, |last| last.range().end);
        let mut request = Request {
            start,
            length: u64::MAX - start,
            flags: FLAG_SYNC,
            mapped: 0,
            room: BATCH as u32,
            _reserved: 0,
            extents: [Extent::default(); BATCH],
        };
        // SAFETY: the kernel writes at most `room` extents, and the request has that many.
        if unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP, &raw mut request) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let batch = &request.extents[..request.mapped as usize];
        found.extend(batch);
        if batch.last().is_none_or(|last| last.flags & EXTENT_LAST != 0) {
            return Ok(found);
        }
    }
}
