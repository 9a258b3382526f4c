//! Pages by key, each distinct content held once.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sha2::{Digest, Sha256};

/// What a key costs beside its own length, so that empty pages are bounded too.
pub(super) const KEY_OVERHEAD: usize = 128;

#[derive(Clone)]
pub(super) struct Block {
    pub hash: [u8; 32],
    pub bytes: Arc<[u8]>,
}

impl Block {
    pub fn new(bytes: &[u8]) -> Self {
        Self { hash: Sha256::digest(bytes).into(), bytes: bytes.into() }
    }
}

/// Distinct blocks, each with how many hold it.
#[derive(Default)]
pub(super) struct Blocks {
    held: HashMap<[u8; 32], (Arc<[u8]>, usize)>,
    pub bytes: usize,
}

impl Blocks {
    pub fn len(&self) -> usize {
        self.held.len()
    }

    /// Makes `block` share the bytes of an equal one. Returns whether there was one.
    pub fn hold(&mut self, block: &mut Block) -> bool {
        let (bytes, holders) = self.held.entry(block.hash).or_insert((block.bytes.clone(), 0));
        (block.bytes, *holders) = (bytes.clone(), *holders + 1);
        self.bytes += if *holders == 1 { bytes.len() } else { 0 };
        *holders > 1
    }

    pub fn release(&mut self, block: &Block) {
        let Some((_, holders)) = self.held.get_mut(&block.hash) else { return };
        *holders -= 1;
        if *holders == 0 {
            self.held.remove(&block.hash);
            self.bytes -= block.bytes.len();
        }
    }
}

/// A cache: beyond its budget, the keys that were used longest ago go.
#[derive(Default)]
pub(super) struct Pages {
    pub blocks: Blocks,
    pub logical_bytes: usize,
    pub dedup_hits: u64,
    /// Each with its place in `order`.
    keys: HashMap<String, (Block, u64)>,
    order: BTreeMap<u64, String>,
    key_bytes: usize,
}

impl Pages {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn peek(&self, key: &str) -> Option<&Block> {
        self.keys.get(key).map(|(block, _)| block)
    }

    pub fn get(&mut self, key: &str) -> Option<Arc<[u8]>> {
        let newest = self.next_place();
        let (block, place) = self.keys.get_mut(key)?;
        let name = self.order.remove(&std::mem::replace(place, newest))?;
        self.order.insert(newest, name);
        Some(block.bytes.clone())
    }

    /// Returns whether the key is new.
    pub fn put(&mut self, key: &str, mut block: Block, budget: usize) -> bool {
        self.dedup_hits += u64::from(self.blocks.hold(&mut block));
        let (is_new, place) = (!self.remove(key), self.next_place());
        self.logical_bytes += block.bytes.len();
        self.key_bytes += KEY_OVERHEAD + key.len();
        self.keys.insert(key.into(), (block, place));
        self.order.insert(place, key.into());
        while self.blocks.bytes + self.key_bytes > budget
            && let Some((_, oldest)) = self.order.pop_first()
        {
            self.remove(&oldest);
        }
        is_new
    }

    fn remove(&mut self, key: &str) -> bool {
        let Some((block, place)) = self.keys.remove(key) else { return false };
        self.order.remove(&place);
        self.blocks.release(&block);
        self.logical_bytes -= block.bytes.len();
        self.key_bytes -= KEY_OVERHEAD + key.len();
        true
    }

    fn next_place(&self) -> u64 {
        self.order.last_key_value().map_or(0, |(place, _)| place + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_used_longest_ago_goes_first() {
        let (mut pages, budget) = (Pages::default(), 2 * (KEY_OVERHEAD + 1 + 100));
        pages.put("a", Block::new(&[1; 100]), budget);
        pages.put("b", Block::new(&[2; 100]), budget);
        pages.get("a");
        pages.put("c", Block::new(&[3; 100]), budget);
        assert_eq!(["a", "b", "c"].map(|key| pages.peek(key).is_some()), [true, false, true]);
        assert_eq!((pages.blocks.bytes, pages.logical_bytes), (200, 200));
    }
}
