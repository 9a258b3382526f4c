//! One file of changed blocks: a header block, a bitmap, then each block at its own offset.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::BLOCK_BYTES;

const MAGIC: &[u8; 8] = b"WFDISK\r\n";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 20;
const MAX_DISK_BYTES: u64 = 1 << 43;
const BLOCKS_PER_PAGE: u64 = BLOCK_BYTES * 8;

type BitmapPage = Box<[u8; BLOCK_BYTES as usize]>;

#[derive(Debug)]
pub(crate) struct Layer {
    file: File,
    data_start: u64,
    /// Read on first use, so that opening does not depend on the disk's size.
    bitmap: HashMap<u64, BitmapPage>,
}

impl Layer {
    /// Makes `file`, which is empty, into a layer with no blocks.
    pub(crate) fn create(file: File, disk_bytes: u64) -> io::Result<Self> {
        let layer = Self::new(file, disk_bytes)?;
        layer.file.write_all_at(&header(disk_bytes), 0)?;
        layer.file.set_len(layer.data_start + disk_bytes.next_multiple_of(BLOCK_BYTES))?;
        Ok(layer)
    }

    pub(crate) fn open(file: File, disk_bytes: u64) -> io::Result<Self> {
        let mut found = [0; HEADER_BYTES];
        file.read_exact_at(&mut found, 0)?;
        if found != header(disk_bytes) {
            let reason = format!("not a version {VERSION} layer of a {disk_bytes}-byte disk");
            return Err(io::Error::new(io::ErrorKind::InvalidData, reason));
        }
        Self::new(file, disk_bytes)
    }

    fn new(file: File, disk_bytes: u64) -> io::Result<Self> {
        if disk_bytes > MAX_DISK_BYTES {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a disk holds at most 8 TiB"));
        }
        let bitmap_pages = disk_bytes.div_ceil(BLOCK_BYTES).div_ceil(BLOCKS_PER_PAGE);
        Ok(Self { file, data_start: (1 + bitmap_pages) * BLOCK_BYTES, bitmap: HashMap::new() })
    }

    pub(crate) fn holds(&mut self, block: u64) -> io::Result<bool> {
        let bit = (block % BLOCKS_PER_PAGE) as usize;
        let page = bitmap_page(&mut self.bitmap, &self.file, block / BLOCKS_PER_PAGE)?;
        Ok(page[bit / 8] & (1 << (bit % 8)) != 0)
    }

    /// The blocks held, in order.
    pub(crate) fn blocks(&mut self) -> io::Result<Vec<u64>> {
        let mut blocks = Vec::new();
        for index in 0..self.data_start / BLOCK_BYTES - 1 {
            let page = bitmap_page(&mut self.bitmap, &self.file, index)?;
            for (position, byte) in (0..).zip(page.iter()).filter(|(_, byte)| **byte != 0) {
                let first = index * BLOCKS_PER_PAGE + position * 8;
                blocks.extend((0..8).filter(|bit| byte & (1 << bit) != 0).map(|bit| first + bit));
            }
        }
        Ok(blocks)
    }

    pub(crate) fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, self.data_start + offset)
    }

    /// Stores bytes, which count only once their blocks are marked.
    pub(crate) fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, self.data_start + offset)
    }

    /// Marks blocks in the file at once, so that it is whole whenever its writer is idle.
    pub(crate) fn mark(&mut self, blocks: Range<u64>) -> io::Result<()> {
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
                self.file.write_all_at(&marked, (1 + index) * BLOCK_BYTES + span.start as u64)?;
                page[span].copy_from_slice(&marked);
            }
            next += count;
        }
        Ok(())
    }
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
            file.read_exact_at(&mut page[..], (1 + index) * BLOCK_BYTES)?;
            Ok(entry.insert(page))
        }
    }
}

fn header(disk_bytes: u64) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    header[..8].copy_from_slice(MAGIC);
    header[8..12].copy_from_slice(&VERSION.to_le_bytes());
    header[12..].copy_from_slice(&disk_bytes.to_le_bytes());
    header
}
