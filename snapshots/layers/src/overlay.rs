//! A running guest's writes: a bitmap, and then each block at its own offset.
//!
//! An overlay has no name and never outlives its guest, so it is not a stored format.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use crate::{BLOCK_BYTES, Runs, malformed, sparse};

const BLOCKS_PER_PAGE: u64 = BLOCK_BYTES * 8;
const RETRIES_WHEN_FULL: u32 = 80;
const RETRY_DELAY: Duration = Duration::from_millis(50);

type BitmapPage = Box<[u8; BLOCK_BYTES as usize]>;

#[derive(Debug)]
pub struct Overlay {
    file: File,
    disk_bytes: u64,
    /// Read on first use, so that opening does not depend on the disk's size.
    bitmap: HashMap<u64, BitmapPage>,
}

impl Overlay {
    /// Makes `file`, which is empty, into an overlay with no blocks.
    pub fn create(file: &File, disk_bytes: u64) -> io::Result<()> {
        file.set_len(data_start(disk_bytes) + disk_bytes)
    }

    pub(crate) fn open(file: File, disk_bytes: u64) -> io::Result<Self> {
        match sparse::length(&file)? == data_start(disk_bytes) + disk_bytes {
            true => Ok(Self { file, disk_bytes, bitmap: HashMap::new() }),
            false => Err(malformed(format!("not an overlay of a {disk_bytes}-byte disk"))),
        }
    }

    /// Copies the blocks of an idle overlay to their own offsets in `target`, and says which.
    pub fn export(file: &File, disk_bytes: u64, target: &File) -> io::Result<Runs> {
        let (start, mut blocks) = (data_start(disk_bytes), Vec::new());
        let bitmap: Runs = sparse::extents(file)?.within(0..start).collect();
        for page in bitmap.chunks(BLOCK_BYTES) {
            let mut bytes = [0; BLOCK_BYTES as usize];
            file.read_exact_at(&mut bytes, page.start)?;
            for (position, byte) in (page.start..).zip(bytes).filter(|(_, byte)| *byte != 0) {
                let bits = (0..8).filter(|bit| byte & (1 << bit) != 0);
                blocks.extend(bits.map(|bit| position * 8 + bit));
            }
        }
        // A monitor can write its overlay's bitmap, so bits past the end are not believed.
        let runs: Runs = Runs::of_blocks(blocks).within(0..disk_bytes).collect();
        sparse::copy_runs(file, start, target, &runs).map(|()| runs)
    }

    pub(crate) fn holds(&mut self, block: u64) -> io::Result<bool> {
        let bit = (block % BLOCKS_PER_PAGE) as usize;
        let page = bitmap_page(&mut self.bitmap, &self.file, block / BLOCKS_PER_PAGE)?;
        Ok(page[bit / 8] & (1 << (bit % 8)) != 0)
    }

    pub(crate) fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, data_start(self.disk_bytes) + offset)
    }

    /// A block that is written only in part must be held already.
    pub(crate) fn write_at(&mut self, bytes: &[u8], offset: u64) -> io::Result<()> {
        write_patiently(&self.file, bytes, data_start(self.disk_bytes) + offset)?;
        self.mark(offset / BLOCK_BYTES..(offset + bytes.len() as u64).div_ceil(BLOCK_BYTES))
    }

    /// Marks blocks in the file at once, so that it is whole whenever its writer is idle.
    fn mark(&mut self, blocks: Range<u64>) -> io::Result<()> {
        let mut next = blocks.start;
        while next < blocks.end {
            let index = next / BLOCKS_PER_PAGE;
            let count = (blocks.end - next).min(BLOCKS_PER_PAGE - next % BLOCKS_PER_PAGE);
            let first = (next % BLOCKS_PER_PAGE) as usize;
            let bits = first..first + count as usize;
            let span = bits.start / 8..bits.end.div_ceil(8);
            let page = bitmap_page(&mut self.bitmap, &self.file, index)?;
            let mut marked = page[span.clone()].to_vec();
            bits.for_each(|bit| marked[bit / 8 - span.start] |= 1 << (bit % 8));
            if marked != page[span.clone()] {
                write_patiently(&self.file, &marked, index * BLOCK_BYTES + span.start as u64)?;
                page[span].copy_from_slice(&marked);
            }
            next += count;
        }
        Ok(())
    }
}

/// A branch that fills the filesystem fails, and gives its space back. No guest should die of that.
fn write_patiently(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let mut retries = 0..RETRIES_WHEN_FULL;
    loop {
        match file.write_all_at(bytes, offset) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
                ) && retries.next().is_some() =>
            {
                std::thread::sleep(RETRY_DELAY);
            }
            done => return done,
        }
    }
}

fn data_start(disk_bytes: u64) -> u64 {
    disk_bytes.div_ceil(BLOCK_BYTES).div_ceil(BLOCKS_PER_PAGE) * BLOCK_BYTES
}

fn bitmap_page<'a>(
    cache: &'a mut HashMap<u64, BitmapPage>,
    file: &File,
    index: u64,
) -> io::Result<&'a mut BitmapPage> {
    match cache.entry(index) {
        Entry::Occupied(entry) => Ok(entry.into_mut()),
        Entry::Vacant(entry) => {
            let mut page = Box::new([0; BLOCK_BYTES as usize]);
            file.read_exact_at(&mut page[..], index * BLOCK_BYTES)?;
            Ok(entry.insert(page))
        }
    }
}
