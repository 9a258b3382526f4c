//! Which chunks of a file are not zero, and the hash of each.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use warmfork_layers::sparse;
use warmfork_layers::supply::CHUNK_BYTES;

use crate::{Error, Object};

pub(crate) const PART_CHUNKS: usize = 128;
/// Enough for 450 GiB of data.
pub const MAX_TABLE_BYTES: usize = 256 << 20;
const MAGIC: &[u8; 12] = b"WFTABL\r\n\x01\0\0\0";
const ROW_BYTES: usize = 36;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Chunk {
    number: u32,
    pub hash: blake3::Hash,
}

/// It follows from a file's bytes alone, wherever its holes are.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Table {
    length: u64,
    chunks: Vec<Chunk>,
}

impl Table {
    pub fn of(file: &File) -> io::Result<Self> {
        let mut table = Self { length: sparse::length(file)?, chunks: Vec::new() };
        let extents = sparse::extents(file)?;
        let numbers =
            extents.iter().flat_map(|it| it.start / CHUNK_BYTES..it.end.div_ceil(CHUNK_BYTES));
        let mut numbers: Vec<_> = numbers.map(|number| number as u32).collect();
        numbers.dedup();
        let mut buffer = vec![0; CHUNK_BYTES as usize];
        for number in numbers {
            let range = table.range_of(number);
            let bytes = &mut buffer[..(range.end - range.start) as usize];
            file.read_exact_at(bytes, range.start)?;
            if bytes.iter().any(|&byte| byte != 0) {
                table.chunks.push(Chunk { number, hash: blake3::hash(bytes) });
            }
        }
        Ok(table)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = [&MAGIC[..], &self.length.to_le_bytes()].concat();
        for Chunk { number, hash } in &self.chunks {
            bytes.extend(number.to_le_bytes().iter().chain(hash.as_bytes()));
        }
        bytes
    }

    pub fn hash(&self) -> String {
        blake3::hash(&self.encode()).to_hex().to_string()
    }

    /// Takes only the table that has `hash`.
    pub fn decode(bytes: &[u8], hash: &str) -> Result<Self, Error> {
        if blake3::hash(bytes).to_hex().as_str() != hash {
            return Err(Error::Damaged("does not match its checksum"));
        }
        let read = || {
            let (length, rows) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
            let chunk = |row: &[u8]| {
                let (number, hash) = row.split_first_chunk()?;
                Some(Chunk {
                    number: u32::from_le_bytes(*number),
                    hash: blake3::Hash::from_slice(hash).ok()?,
                })
            };
            let chunks = rows.chunks(ROW_BYTES).map(chunk).collect::<Option<_>>()?;
            let table = Self { length: u64::from_le_bytes(*length), chunks };
            table.chunks.iter().all(|it| !table.place_of(it).is_empty()).then_some(table)
        };
        read().ok_or(Error::Damaged("is not a table of version 1"))
    }

    pub fn parts(&self) -> usize {
        self.chunks.len().div_ceil(PART_CHUNKS)
    }

    pub fn rows(&self) -> usize {
        self.chunks.len()
    }

    /// `None` for a chunk of zeros.
    pub fn row_of(&self, chunk: u32) -> Option<usize> {
        self.chunks.binary_search_by_key(&chunk, |it| it.number).ok()
    }

    /// `None` unless it is a part or a span of this file.
    pub fn rows_of(&self, object: Object) -> Option<Range<usize>> {
        let (start, end) = match object {
            Object::Table => return None,
            Object::Part(part) => {
                let start = part.checked_mul(PART_CHUNKS)?;
                (start, self.rows().min(start.saturating_add(PART_CHUNKS)))
            }
            Object::Span(start, end) => (start, end),
        };
        let is_sound = start < end && end <= self.rows();
        (is_sound && start / PART_CHUNKS == (end - 1) / PART_CHUNKS).then_some(start..end)
    }

    /// The fewest spans that hold these chunks, which are in order, and no others.
    pub fn spans_of(&self, chunks: impl Iterator<Item = u32>) -> Vec<Object> {
        let rows: Vec<_> = chunks.filter_map(|chunk| self.row_of(chunk)).collect();
        let runs = rows.chunk_by(|row, next| row + 1 == *next && next % PART_CHUNKS != 0);
        runs.map(|run| Object::Span(run[0], run[0] + run.len())).collect()
    }

    pub(crate) fn chunks_of(&self, object: Object) -> Result<&[Chunk], Error> {
        let rows = self.rows_of(object).ok_or(Error::Damaged("has no such part"))?;
        Ok(&self.chunks[rows])
    }

    pub(crate) fn place_of(&self, chunk: &Chunk) -> Range<u64> {
        self.range_of(chunk.number)
    }

    fn range_of(&self, number: u32) -> Range<u64> {
        let start = u64::from(number) * CHUNK_BYTES;
        start..self.length.min(start + CHUNK_BYTES)
    }
}
