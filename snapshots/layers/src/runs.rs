//! A set of bytes, kept as ranges.

use std::io;
use std::ops::{Deref, Range};

use crate::{BLOCK_BYTES, malformed};

const MAGIC: &[u8; 12] = b"WFRUNS\r\n\x01\0\0\0";
const MAX_ENCODED_BYTES: usize = 1 << 20;

/// In order, with none empty and no two touching.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Runs(Vec<Range<u64>>);

impl Runs {
    pub fn of_blocks(blocks: impl IntoIterator<Item = u64>) -> Self {
        blocks.into_iter().map(|block| block * BLOCK_BYTES..(block + 1) * BLOCK_BYTES).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.iter().map(|run| run.end - run.start).sum()
    }

    pub fn union(&self, other: &Self) -> Self {
        self.iter().chain(other.iter()).cloned().collect()
    }

    /// The parts that lie in `window`.
    pub fn within(&self, window: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self[self.partition_point(|run| run.end <= window.start)..]
            .iter()
            .take_while(move |run| run.start < window.end)
            .map(move |run| run.start.max(window.start)..run.end.min(window.end))
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut left = Vec::new();
        for run in self.iter() {
            let mut start = run.start;
            for cut in other.within(run.clone()) {
                left.push(start..cut.start);
                start = cut.end;
            }
            left.push(start..run.end);
        }
        left.into_iter().collect()
    }

    /// The same bytes, in ranges of at most `most` each.
    pub fn chunks(&self, most: u64) -> impl Iterator<Item = Range<u64>> {
        self.iter().flat_map(move |run| {
            let starts = run.clone().step_by(most as usize);
            starts.map(move |start| start..run.end.min(start.saturating_add(most)))
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let edges = self.iter().flat_map(|run| [run.start, run.end]).flat_map(u64::to_le_bytes);
        MAGIC.iter().copied().chain(edges).collect()
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let body = bytes.strip_prefix(MAGIC).filter(|body| body.len() <= MAX_ENCODED_BYTES);
        let edges = body.ok_or_else(|| malformed("not a version 1 list of pages"))?.as_chunks().0;
        let run = |&[start, end]: &[[u8; 8]; 2]| u64::from_le_bytes(start)..u64::from_le_bytes(end);
        Ok(edges.as_chunks().0.iter().map(run).collect())
    }
}

impl Deref for Runs {
    type Target = [Range<u64>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl FromIterator<Range<u64>> for Runs {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            match runs.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => runs.push(range),
            }
        }
        runs.sort_by_key(|run| run.start);
        runs.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(runs)
    }
}

impl From<Range<u64>> for Runs {
    fn from(range: Range<u64>) -> Self {
        [range].into_iter().collect()
    }
}
