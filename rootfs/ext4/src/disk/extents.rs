//! Extent trees, which map a file's blocks to the disk's.

use super::space::Space;
use super::{BLOCK, Fields};
use crate::error::Fault;

const MAX_BLOCKS: u32 = 1 << 15;
/// The size of a node's header, and of each entry after it.
const SLOT: usize = 12;
pub(super) const ROOT_BYTES: usize = 60;
const PER_ROOT: usize = ROOT_BYTES / SLOT - 1;
const PER_BLOCK: usize = BLOCK / SLOT - 1;

#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub logical: u32,
    pub start: u32,
    pub blocks: u32,
}

impl Extent {
    pub fn end(&self) -> u32 {
        self.start + self.blocks
    }
}

/// Grows the last extent if `next` continues it.
pub(super) fn push(extents: &mut Vec<Extent>, next: Extent) {
    match extents.last_mut() {
        Some(last)
            if (last.end(), last.logical + last.blocks) == (next.start, next.logical)
                && last.blocks + next.blocks <= MAX_BLOCKS =>
        {
            last.blocks += next.blocks
        }
        _ => extents.push(next),
    }
}

/// The blocks that a tree of so many extents takes outside its inode.
pub(super) fn tree_blocks(mut entries: usize) -> u64 {
    let mut blocks = 0;
    while entries > PER_ROOT {
        entries = entries.div_ceil(PER_BLOCK);
        blocks += entries as u64;
    }
    blocks
}

/// Puts the tree's root in `root`, and the rest in new blocks.
pub(super) fn write_tree(
    extents: &[Extent],
    root: &mut [u8],
    space: &mut Space,
) -> Result<(), Fault> {
    let leaf = |extent: &Extent| [extent.logical, extent.blocks, extent.start];
    let mut level: Vec<_> = extents.iter().map(leaf).collect();
    let mut depth = 0;
    while level.len() > PER_ROOT {
        let parent = |entries: &[[u32; 3]]| {
            let mut block = [0; BLOCK];
            write_node(&mut block, depth, entries);
            Ok([entries[0][0], space.store_block(&block)?, 0])
        };
        level = level.chunks(PER_BLOCK).map(parent).collect::<Result<_, Fault>>()?;
        depth += 1;
    }
    write_node(root, depth, &level);
    Ok(())
}

/// With 32-bit block numbers, both kinds of entry are three words.
fn write_node(node: &mut [u8], depth: u16, entries: &[[u32; 3]]) {
    const MAGIC: u16 = 0xf30a;
    let capacity = node.len() / SLOT - 1;
    node.set16(0, MAGIC).set16(2, entries.len() as u16).set16(4, capacity as u16).set16(6, depth);
    for (index, &word) in entries.as_flattened().iter().enumerate() {
        node.set32(SLOT + 4 * index, word);
    }
}
