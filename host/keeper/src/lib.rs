//! What a controller and its keeper say to each other.
//!
//! Each process of a sandbox ends when the controller's side of some socket closes. The keeper holds
//! a copy of that side, with a record that it never reads, so the next controller can go on.
//!
//! Its standard input is a listening socket. To each connection it sends a [`Greeting`] and then
//! all that it holds, as one batch. It is sent how long to wait for the next controller, as a
//! `Duration`, and then batches of changes. A later release must speak to an earlier keeper.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};
use warmfork_protocol::MAX_DESCRIPTORS;

pub const VERSION: u32 = 1;
const PIECE_BYTES: usize = 60 << 10;

/// Descriptor: the keeper's pidfd.
#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub version: u32,
    pub pid: u32,
}

/// In a batch of changes, one with no bytes removes its key.
#[derive(Debug, Default)]
pub struct Entry {
    pub bytes: Vec<u8>,
    pub files: Vec<OwnedFd>,
}

pub type Batch = BTreeMap<String, Entry>;

/// As much of an entry as one message holds. A batch counts only once its last has come.
#[derive(Debug, Serialize, Deserialize)]
pub struct Piece {
    key: String,
    bytes: Vec<u8>,
    is_last: bool,
}

/// Unless `is_whole`, the batch goes on with other keys.
pub fn pieces(batch: &Batch, is_whole: bool) -> Vec<(Piece, Vec<BorrowedFd<'_>>)> {
    let piece =
        |key: &str, bytes: &[u8]| Piece { key: key.into(), bytes: bytes.into(), is_last: false };
    let mut pieces = Vec::new();
    for (key, entry) in batch {
        let mut bytes = entry.bytes.chunks(PIECE_BYTES);
        let mut files = entry.files.chunks(MAX_DESCRIPTORS);
        for _ in 0..bytes.len().max(files.len()).max(1) {
            let files = files.next().unwrap_or_default().iter().map(AsFd::as_fd).collect();
            pieces.push((piece(key, bytes.next().unwrap_or_default()), files));
        }
    }
    let (last, files) = pieces.pop().unwrap_or((piece("", &[]), Vec::new()));
    pieces.push((Piece { is_last: is_whole, ..last }, files));
    pieces
}

#[derive(Default)]
pub struct Assembly(Batch);

impl Assembly {
    /// Applies the batch to `held`, if this piece ends it, and says whether it did.
    pub fn add(&mut self, (piece, files): (Piece, Vec<OwnedFd>), held: &mut Batch) -> bool {
        let entry = self.0.entry(piece.key).or_default();
        entry.bytes.extend(piece.bytes);
        entry.files.extend(files);
        if piece.is_last {
            for (key, entry) in std::mem::take(&mut self.0) {
                if entry.bytes.is_empty() {
                    held.remove(&key)
                } else {
                    held.insert(key, entry)
                };
            }
        }
        piece.is_last
    }
}

#[cfg(test)]
mod tests {
    use warmfork_protocol::Channel;

    use super::*;

    #[test]
    fn a_batch_of_any_size_counts_whole_or_not_at_all() {
        let null = || OwnedFd::from(std::fs::File::open("/dev/null").unwrap());
        let entry =
            |bytes: Vec<u8>, count| Entry { bytes, files: (0..count).map(|_| null()).collect() };
        let long: Vec<u8> = (0..200_000u32).map(|n| (n % 251) as u8).collect();
        let mut held = Batch::from([("gone".into(), entry(vec![1], 1))]);
        let changes = Batch::from([
            ("gone".into(), Entry::default()),
            ("long".into(), entry(long.clone(), 1)),
            ("wide".into(), entry(vec![2], 300)),
        ]);
        let ((near, far), mut assembly) = (Channel::pair().unwrap(), Assembly::default());
        for (piece, files) in pieces(&changes, true) {
            assert_eq!(Vec::from_iter(held.keys()), ["gone"]);
            near.send(&piece, &files).unwrap();
            assembly.add(far.receive().unwrap().unwrap(), &mut held);
        }
        assert_eq!(Vec::from_iter(held.keys()), ["long", "wide"]);
        assert_eq!((&held["long"].bytes, held["wide"].files.len()), (&long, 300));
    }
}
