//! The end of a process's output, by offset.

use std::collections::VecDeque;
use std::ops::Range;

use warmfork_protocol::{MAX_PIECE_BYTES, Piece, Stream};

/// Small writes are joined up to this size.
const JOINED_BYTES: usize = 16 << 10;
/// What a piece costs beside its bytes, so that streams which take turns stay bounded too.
const PIECE_OVERHEAD: usize = 64;

pub struct Log {
    pieces: VecDeque<Piece>,
    capacity: usize,
    end: u64,
}

impl Log {
    pub fn new(capacity: usize) -> Self {
        Self { pieces: VecDeque::new(), capacity, end: 0 }
    }

    pub fn kept(&self) -> Range<u64> {
        self.pieces.front().map_or(self.end, |piece| piece.offset)..self.end
    }

    pub fn cost(&self) -> usize {
        (self.end - self.kept().start) as usize + PIECE_OVERHEAD * self.pieces.len()
    }

    pub fn is_overfull(&self) -> bool {
        (self.end - self.kept().start) as usize > self.capacity || self.is_too_fine()
    }

    fn is_too_fine(&self) -> bool {
        PIECE_OVERHEAD * self.pieces.len() > self.capacity + JOINED_BYTES
    }

    pub fn push(&mut self, stream: Stream, bytes: &[u8]) {
        match self.pieces.back_mut() {
            Some(last) if last.stream == stream && last.bytes.len() < JOINED_BYTES => {
                last.bytes.extend(bytes);
            }
            _ => self.pieces.push_back(Piece { stream, offset: self.end, bytes: bytes.into() }),
        }
        self.end += bytes.len() as u64;
    }

    /// Drops what is over its capacity, but nothing from `unread` on.
    pub fn trim(&mut self, unread: u64) {
        let start = self.end.saturating_sub(self.capacity as u64).min(unread);
        while let Some(first) = self.pieces.front() {
            let first_end = first.offset + first.bytes.len() as u64;
            if first_end > start && !(self.is_too_fine() && first_end <= unread) {
                break;
            }
            self.pieces.pop_front();
        }
        if let Some(first) = self.pieces.front_mut().filter(|first| first.offset < start) {
            first.bytes.drain(..(start - first.offset) as usize);
            first.offset = start;
        }
    }

    /// As much from `offset` on as fits in a reply.
    pub fn read(&self, offset: u64) -> Vec<Piece> {
        let is_before = |piece: &Piece| piece.offset + piece.bytes.len() as u64 <= offset;
        let mut room = MAX_PIECE_BYTES;
        let cut = |piece: &Piece| {
            let skipped = offset.saturating_sub(piece.offset);
            let rest = &piece.bytes[skipped as usize..];
            let bytes = rest[..rest.len().min(room)].to_vec();
            room = room.saturating_sub(bytes.len() + PIECE_OVERHEAD);
            let offset = piece.offset + skipped;
            (!bytes.is_empty()).then_some(Piece { stream: piece.stream, offset, bytes })
        };
        self.pieces.range(self.pieces.partition_point(is_before)..).map_while(cut).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(log: &Log, offset: u64) -> Vec<(u64, String)> {
        let shown = |piece: Piece| (piece.offset, String::from_utf8(piece.bytes).unwrap());
        log.read(offset).into_iter().map(shown).collect()
    }

    #[test]
    fn it_keeps_its_end_and_what_a_reader_has_yet_to_get() {
        let mut log = Log::new(4);
        log.push(Stream::Stdout, b"abc");
        log.push(Stream::Stderr, b"defg");
        log.trim(1);
        assert_eq!(text(&log, 0), [(1, "bc".into()), (3, "defg".into())]);
        log.trim(u64::MAX);
        assert_eq!((log.kept(), text(&log, 5)), (3..7, vec![(5, "fg".into())]));
        assert_eq!(text(&log, 9), []);
    }

    #[test]
    fn one_large_write_is_cut_and_not_dropped() {
        let mut log = Log::new(4);
        log.push(Stream::Stdout, &[b'x'; 1 << 16]);
        log.trim(u64::MAX);
        assert_eq!(text(&log, 0), [((1 << 16) - 4, "xxxx".into())]);
    }

    #[test]
    fn streams_that_take_turns_cost_bounded_memory() {
        let mut log = Log::new(1 << 16);
        for stream in [Stream::Stdout, Stream::Stderr].repeat(1 << 16) {
            log.push(stream, b"x");
            log.trim(u64::MAX);
        }
        assert!(log.cost() <= (2 << 16) + JOINED_BYTES);
    }
}
