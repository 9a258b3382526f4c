//! A layer in LZ4 chunks, any of which can be read alone.
//!
//! A header; for each chunk, its offset and its length, which is 0 for one of zeros; the chunks.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use lz4_flex::block::{compress, decompress_into, get_maximum_output_size};

use crate::{Runs, Stack, malformed, sparse};

const MAGIC: &[u8; 12] = b"WFLZ4\r\n\0\x01\0\0\0";
/// Small, because page faults are scattered and each unpacks a whole chunk.
const CHUNK_BYTES: u64 = 32 << 10;
const ENTRY_BYTES: usize = 12;
const ENTRIES_PER_READ: u64 = 4096;

/// Writes all of `source` to `target`, an empty file.
pub fn write(source: &Stack, target: &File) -> io::Result<()> {
    let (size, mut reader) = (source.size(), source.clone().into_reader());
    let mut end = entry_offset(size.div_ceil(CHUNK_BYTES));
    target.write_all_at(MAGIC, 0)?;
    target.set_len(end)?;
    let widen = |run: &Range<u64>| {
        run.start - run.start % CHUNK_BYTES..run.end.next_multiple_of(CHUNK_BYTES).min(size)
    };
    for chunk in source.data()?.iter().map(widen).collect::<Runs>().chunks(CHUNK_BYTES) {
        let mut bytes = [0; CHUNK_BYTES as usize];
        reader.read_at(&mut bytes[..(chunk.end - chunk.start) as usize], chunk.start)?;
        if !sparse::is_zero(&bytes) {
            let packed = compress(&bytes);
            let entry = [&end.to_le_bytes()[..], &(packed.len() as u32).to_le_bytes()].concat();
            target.write_all_at(&entry, entry_offset(chunk.start / CHUNK_BYTES))?;
            target.write_all_at(&packed, end)?;
            end += packed.len() as u64;
        }
    }
    Ok(())
}

/// The chunks that are not all zero. The index of 8 TiB has 3 GiB, so its holes are not read.
pub(crate) fn extents(file: &File, size: u64) -> io::Result<Runs> {
    let index = entry_offset(0)..entry_offset(size.div_ceil(CHUNK_BYTES));
    if sparse::length(file)? < index.end {
        return Err(malformed("a compressed layer ends inside its index"));
    }
    let entries_in = |run: Range<u64>| {
        let entry_bytes = ENTRY_BYTES as u64;
        (run.start - index.start) / entry_bytes..(run.end - index.start).div_ceil(entry_bytes)
    };
    let written: Runs = sparse::extents(file)?.within(index.clone()).map(entries_in).collect();
    let mut held = Vec::new();
    for chunks in written.chunks(ENTRIES_PER_READ) {
        let mut entries = vec![0; (chunks.end - chunks.start) as usize * ENTRY_BYTES];
        file.read_exact_at(&mut entries, entry_offset(chunks.start))?;
        let starts = chunks.map(|chunk| chunk * CHUNK_BYTES).zip(entries.chunks(ENTRY_BYTES));
        let filled = starts.filter(|(_, entry)| !sparse::is_zero(entry));
        held.push(Runs::from_iter(filled.map(|(start, _)| start..size.min(start + CHUNK_BYTES))));
    }
    Ok(held.iter().flat_map(|runs| runs.iter().cloned()).collect())
}

fn entry_offset(chunk: u64) -> u64 {
    MAGIC.len() as u64 + chunk * ENTRY_BYTES as u64
}

/// The chunk that was last unpacked.
#[derive(Debug, Default)]
pub(crate) struct ChunkCache {
    /// Its layer and its number.
    key: Option<(usize, u64)>,
    bytes: Vec<u8>,
}

impl ChunkCache {
    pub fn read_at(
        &mut self,
        layer: usize,
        read: &impl Fn(&mut [u8], u64) -> io::Result<()>,
        mut buffer: &mut [u8],
        mut offset: u64,
    ) -> io::Result<()> {
        while !buffer.is_empty() {
            let key = (layer, offset / CHUNK_BYTES);
            if self.key != Some(key) {
                self.unpack(read, key)?;
            }
            let held = &self.bytes[(offset % CHUNK_BYTES) as usize..];
            let (part, rest) = buffer.split_at_mut(held.len().min(buffer.len()));
            part.copy_from_slice(&held[..part.len()]);
            (offset, buffer) = (offset + part.len() as u64, rest);
        }
        Ok(())
    }

    fn unpack(
        &mut self,
        read: &impl Fn(&mut [u8], u64) -> io::Result<()>,
        key: (usize, u64),
    ) -> io::Result<()> {
        if self.key.take().is_none_or(|(layer, _)| layer != key.0) {
            let mut magic = [0; MAGIC.len()];
            read(&mut magic, 0)?;
            if magic != *MAGIC {
                return Err(malformed("not a version 1 compressed layer"));
            }
        }
        let mut entry = [0; ENTRY_BYTES];
        read(&mut entry, entry_offset(key.1))?;
        let [offset @ .., a, b, c, d] = entry;
        let length = u32::from_le_bytes([a, b, c, d]) as usize;
        self.bytes.resize(CHUNK_BYTES as usize, 0);
        let mut packed = vec![0; length.min(get_maximum_output_size(self.bytes.len()))];
        read(&mut packed, u64::from_le_bytes(offset))?;
        if length == 0 {
            self.bytes.fill(0);
        } else if decompress_into(&packed, &mut self.bytes).ok() != Some(self.bytes.len()) {
            return Err(malformed(format!("chunk {} of a compressed layer is damaged", key.1)));
        }
        self.key = Some(key);
        Ok(())
    }
}
