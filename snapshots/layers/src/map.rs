//! Which layer holds each block.

use std::io;
use std::ops::Range;

use crate::{BLOCK_BYTES, Runs, malformed};

/// The layers of a guest's memory and of its disk must fit in one message between processes.
pub const MAX_LAYERS: usize = 120;
pub(crate) const MAX_ENCODED_BYTES: u64 = 256 << 20;
const MAGIC: &[u8; 12] = b"WFMAP\r\n\0\x01\0\0\0";
const MAX_SIZE: u64 = 1 << 43;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// See [`crate::compressed`].
    Compressed,
}

/// Bytes that one layer holds, at the same offsets.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Piece {
    pub range: Range<u64>,
    pub layer: usize,
}

/// Layer 0, the bottom, holds whatever no other does. Later layers are newer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Map {
    size: u64,
    kinds: Vec<Kind>,
    /// In order, and none of them the bottom's.
    pieces: Vec<Piece>,
}

impl Map {
    /// One layer.
    pub fn flat(size: u64, kind: Kind) -> Self {
        Self { size, kinds: vec![kind], pieces: Vec::new() }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Each layer's.
    pub fn kinds(&self) -> &[Kind] {
        &self.kinds
    }

    /// Whether every layer can be mapped into memory.
    pub fn is_plain(&self) -> bool {
        self.kinds.iter().all(|kind| *kind == Kind::Plain)
    }

    /// What the layers above the bottom hold, in order.
    pub fn upper_pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// Pieces that cover `window`, in order, the bottom's included.
    pub fn pieces(&self, window: Range<u64>) -> impl Iterator<Item = Piece> {
        let first = self.pieces.partition_point(|piece| piece.range.end <= window.start);
        let (mut upper, mut start) = (self.pieces[first..].iter().peekable(), window.start);
        std::iter::from_fn(move || {
            let (end, layer) = match upper.next_if(|piece| piece.range.start <= start) {
                Some(piece) => (piece.range.end, piece.layer),
                None => (upper.peek().map_or(u64::MAX, |piece| piece.range.start), 0),
            };
            let range = std::mem::replace(&mut start, end)..end.min(window.end);
            (!range.is_empty()).then_some(Piece { range, layer })
        })
    }

    /// This map under a new, plain layer that holds `runs`. Layers that no longer show are left
    /// out, so it also gives each layer's old index. The new layer's is the old count.
    pub fn with_layer(&self, runs: &Runs) -> (Self, Vec<usize>) {
        let top = self.kinds.len();
        let (mut pieces, mut start) = (Vec::new(), 0);
        for run in runs.within(0..self.size).chain(std::iter::once(self.size..self.size)) {
            pieces.extend(self.pieces(start..run.start).filter(|piece| piece.layer != 0));
            start = run.end;
            pieces.extend((!run.is_empty()).then_some(Piece { range: run, layer: top }));
        }
        let mut shows = vec![false; top + 1];
        pieces.iter().for_each(|piece| shows[piece.layer] = true);
        let kept: Vec<_> = (0..=top).filter(|&layer| layer == 0 || shows[layer]).collect();
        for piece in &mut pieces {
            piece.layer = kept.partition_point(|&layer| layer < piece.layer);
        }
        let kinds = kept.iter().map(|&layer| *self.kinds.get(layer).unwrap_or(&Kind::Plain));
        (Self { size: self.size, kinds: kinds.collect(), pieces }, kept)
    }

    /// The fewest pieces that give this map when each is laid over the bottom, in order.
    pub fn strokes(&self) -> Vec<Piece> {
        let mut strokes: Vec<Piece> = Vec::new();
        // Strokes that may yet grow, beneath the newer ones that follow them.
        let (mut open, mut end) = (Vec::<usize>::new(), 0);
        for piece in &self.pieces {
            let is_detached = piece.range.start != end;
            while open.pop_if(|last| is_detached || strokes[*last].layer > piece.layer).is_some() {}
            end = piece.range.end;
            match open.last() {
                Some(&last) if strokes[last].layer == piece.layer => strokes[last].range.end = end,
                _ => {
                    open.push(strokes.len());
                    strokes.push(piece.clone());
                }
            }
        }
        strokes
    }

    /// How many bytes show of each layer.
    pub fn shown_bytes(&self) -> Vec<u64> {
        let mut bytes = vec![0; self.kinds.len()];
        for Piece { range, layer } in self.pieces(0..self.size) {
            bytes[layer] += range.end - range.start;
        }
        bytes
    }

    /// What shows of the upper layers that `is_chosen` picks.
    pub fn shown_of(&self, is_chosen: impl Fn(usize) -> bool) -> Runs {
        let chosen = self.pieces.iter().filter(|piece| is_chosen(piece.layer));
        chosen.map(|piece| piece.range.clone()).collect()
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = [&MAGIC[..], &self.size.to_le_bytes(), &[self.kinds.len() as u8]].concat();
        bytes.extend(self.kinds.iter().map(|kind| *kind as u8));
        for Piece { range, layer } in &self.pieces {
            for edge in [range.start, range.end] {
                bytes.extend((edge.div_ceil(BLOCK_BYTES) as u32).to_le_bytes());
            }
            bytes.push(*layer as u8);
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let parse = || {
            let (size, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
            let (size, (&count, rest)) = (u64::from_le_bytes(*size), rest.split_first()?);
            let (kinds, rest) = rest.split_at_checked(count.into())?;
            let kind = |byte: &u8| [Kind::Plain, Kind::Compressed].get(*byte as usize).copied();
            let kinds: Vec<_> = kinds.iter().map(kind).collect::<Option<_>>()?;
            let (entries, []) = rest.as_chunks::<9>() else { return None };
            let edge = |block| (u64::from(u32::from_le_bytes(block)) * BLOCK_BYTES).min(size);
            let mut end = 0;
            let piece = |&[a, b, c, d, e, f, g, h, layer]: &[u8; 9]| {
                let range = edge([a, b, c, d])..edge([e, f, g, h]);
                let follows = std::mem::replace(&mut end, range.end) <= range.start;
                (follows && !range.is_empty() && (1..count).contains(&layer))
                    .then_some(Piece { range, layer: layer.into() })
            };
            let pieces = entries.iter().map(piece).collect::<Option<_>>()?;
            (size <= MAX_SIZE && (1..=MAX_LAYERS).contains(&kinds.len())).then_some(Self {
                size,
                kinds,
                pieces,
            })
        };
        parse().ok_or_else(|| malformed("not a version 1 map of at most 8 TiB"))
    }
}
