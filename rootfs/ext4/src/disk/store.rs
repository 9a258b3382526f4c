//! Appends data to the image, before the size of the filesystem is known.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::extents::{self, Extent};
use super::geometry::MAX_HEAD_BLOCKS;
use super::{BLOCK, offset};
use crate::Refusal;
use crate::error::Fault;

/// A piece of zeros becomes a hole. Smaller pieces would let a file take more extents.
const PIECE: usize = 64 << 10;
const BUFFER: usize = 512 << 10;
pub(super) static ZEROS: [u8; PIECE] = [0; PIECE];

/// Where a file's bytes are.
#[derive(Clone, Default)]
pub(crate) struct Data {
    pub(super) size: u64,
    /// Indexes into the store's extents.
    pub(super) extents: Range<u32>,
}

pub(crate) struct Store {
    pub(super) file: File,
    extents: Vec<Extent>,
    /// The first block that nothing was appended to.
    pub(super) end: u32,
    /// Its first `pending` bytes belong just before `end`.
    buffer: Box<[u8]>,
    pending: usize,
}

impl Store {
    pub fn new(file: File) -> Self {
        let buffer = vec![0; BUFFER].into();
        Self { file, extents: Vec::new(), end: MAX_HEAD_BLOCKS, buffer, pending: 0 }
    }

    /// `source` gives the bytes of `regions`, which are in order. The rest of `size` is zeros.
    pub fn append(
        &mut self,
        size: u64,
        regions: &[Range<u64>],
        source: &mut impl Read,
    ) -> Result<Data, Fault> {
        if size > offset(u32::MAX) {
            return Err(Refusal::BeyondExt4("a file of 16 TiB").into());
        }
        let mut extents = Vec::new();
        let mut regions = regions.iter().filter(|region| !region.is_empty()).cloned().peekable();
        while let Some(next) = regions.peek() {
            let start = next.start - next.start % PIECE as u64;
            let end = size.min(start + PIECE as u64);
            let length = ((end - start) as usize).next_multiple_of(BLOCK);
            if self.pending + length > BUFFER {
                self.flush().map_err(Fault::Write)?;
            }
            let piece = &mut self.buffer[self.pending..][..length];
            piece.fill(0);
            while let Some(region) = regions.peek_mut().filter(|region| region.start < end) {
                let stop = region.end.min(end);
                let part = &mut piece[(region.start - start) as usize..(stop - start) as usize];
                source.read_exact(part).map_err(Fault::reading)?;
                region.start = stop;
                regions.next_if(|region| region.is_empty());
            }
            if *piece != ZEROS[..length] {
                let (logical, blocks) = ((start / BLOCK as u64) as u32, (length / BLOCK) as u32);
                extents::push(&mut extents, Extent { logical, start: self.end, blocks });
                self.pending += length;
                self.end = self.end.checked_add(blocks).ok_or(Refusal::BeyondExt4("16 TiB"))?;
            }
        }
        Ok(self.record(size, &extents))
    }

    pub(super) fn append_bytes(&mut self, mut bytes: &[u8]) -> Result<Data, Fault> {
        let whole = 0..bytes.len() as u64;
        self.append(whole.end, &[whole], &mut bytes)
    }

    pub(super) fn record(&mut self, size: u64, extents: &[Extent]) -> Data {
        let first = self.extents.len() as u32;
        self.extents.extend(extents);
        Data { size, extents: first..self.extents.len() as u32 }
    }

    pub(super) fn extents(&self, data: &Data) -> &[Extent] {
        &self.extents[data.extents.start as usize..data.extents.end as usize]
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        let pending = std::mem::take(&mut self.pending);
        self.file.write_all_at(&self.buffer[..pending], offset(self.end) - pending as u64)
    }
}
