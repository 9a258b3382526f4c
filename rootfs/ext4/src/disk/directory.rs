//! A folder's blocks. One that needs more than a block gets a hash tree, so no lookup is linear.

use rustix::fs::FileType;

use super::{BLOCK, Fields};
use crate::Refusal;

pub(super) const HASH_TEA: u8 = 2;
pub(super) const HASH_SEED: [u32; 4] = [0x6d72_6177, 0x6b72_6f66, 0x746f_6f72, 0x2e31_7366];
/// Where the index starts in the first block, after `.`, `..` and the tree's header.
const ROOT_INDEX: usize = 32;
/// Where it starts in an inner block, after an empty entry that hides it from a linear reader.
const INNER_INDEX: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Name<'a> {
    pub bytes: &'a [u8],
    pub inode: u32,
    pub kind: FileType,
}

impl Name<'_> {
    fn length(&self) -> usize {
        8 + self.bytes.len().next_multiple_of(4)
    }
}

/// More than one block means a hash tree.
pub(super) fn encode(own: u32, parent: u32, mut names: Vec<Name>) -> Result<Vec<u8>, Refusal> {
    let dots = [(&b"."[..], own), (b"..", parent)].map(|(bytes, inode)| Name {
        bytes,
        inode,
        kind: FileType::Directory,
    });
    let mut blocks = Vec::new();
    if dots.iter().chain(&names).map(Name::length).sum::<usize>() <= BLOCK {
        push_block(&mut blocks, &[&dots[..], &names].concat());
        return Ok(blocks);
    }

    push_block(&mut blocks, &dots);
    names.sort_by_cached_key(|name| hash(name.bytes));
    let (mut index, mut rest, mut last_hash) = (Vec::new(), &names[..], None);
    while let Some(first) = rest.first() {
        let mut length = 0;
        let fitting = rest.iter().take_while(|name| {
            length += name.length();
            length <= BLOCK
        });
        let leaf;
        (leaf, rest) = rest.split_at(fitting.count());
        // The low bit says that names with this hash begin in the block before.
        let first_hash = hash(first.bytes);
        let continues = u32::from(last_hash == Some(first_hash));
        index.push((first_hash | continues, push_block(&mut blocks, leaf)));
        last_hash = leaf.last().map(|name| hash(name.bytes));
    }

    let two_levels = index.len() > capacity(ROOT_INDEX);
    if two_levels {
        let inner = |leaves: &[(u32, u32)]| {
            let number = push_block(&mut blocks, &[]);
            write_index(&mut blocks[number as usize * BLOCK..], INNER_INDEX, leaves);
            (leaves[0].0, number)
        };
        index = index.chunks(capacity(INNER_INDEX)).map(inner).collect();
    }
    if index.len() > capacity(ROOT_INDEX) {
        return Err(Refusal::BeyondExt4("a folder with a gigabyte of names"));
    }
    let header_length = 8;
    blocks.set(ROOT_INDEX - 4, &[HASH_TEA, header_length, two_levels.into()]);
    write_index(&mut blocks, ROOT_INDEX, &index);
    Ok(blocks)
}

/// Returns the new block's number. Its last entry reaches to its end.
fn push_block(blocks: &mut Vec<u8>, names: &[Name]) -> u32 {
    let start = blocks.len();
    blocks.resize(start + BLOCK, 0);
    let block = &mut blocks[start..];
    let (mut at, mut last) = (0, 0);
    for name in names {
        block
            .set32(at, name.inode)
            .set16(at + 4, name.length() as u16)
            .set(at + 6, &[name.bytes.len() as u8, type_code(name.kind)])
            .set(at + 8, name.bytes);
        (last, at) = (at, at + name.length());
    }
    block.set16(last + 4, (BLOCK - last) as u16);
    (start / BLOCK) as u32
}

fn capacity(index_start: usize) -> usize {
    (BLOCK - index_start) / 8
}

fn write_index(block: &mut [u8], start: usize, entries: &[(u32, u32)]) {
    for (slot, &(hash, number)) in entries.iter().enumerate() {
        block.set32(start + 8 * slot, hash).set32(start + 8 * slot + 4, number);
    }
    // The first hash is implied, and the counts take its place.
    block.set16(start, capacity(start) as u16).set16(start + 2, entries.len() as u16);
}

fn type_code(kind: FileType) -> u8 {
    match kind {
        FileType::Unknown => 0,
        FileType::RegularFile => 1,
        FileType::Directory => 2,
        FileType::CharacterDevice => 3,
        FileType::BlockDevice => 4,
        FileType::Fifo => 5,
        FileType::Socket => 6,
        FileType::Symlink => 7,
    }
}

/// Sixteen rounds of the Tiny Encryption Algorithm, keyed with each 16 bytes of the name in turn.
fn hash(name: &[u8]) -> u32 {
    let mut state = [HASH_SEED[0], HASH_SEED[1]];
    for start in (0..name.len()).step_by(16) {
        let rest = &name[start..];
        let padding = u32::from_le_bytes([rest.len() as u8; 4]);
        let mut key = [padding; 4];
        for (word, bytes) in key.iter_mut().zip(rest.chunks(4)) {
            let shift_in = |word: u32, &byte| (word << 8).wrapping_add(byte as i8 as u32);
            *word = bytes.iter().fold(padding, shift_in);
        }
        let [mut left, mut right] = state;
        for round in 1..=16u32 {
            let sum = round.wrapping_mul(0x9e37_79b9);
            let mix = |half: u32, low: u32, high: u32| {
                (half << 4).wrapping_add(low)
                    ^ half.wrapping_add(sum)
                    ^ (half >> 5).wrapping_add(high)
            };
            left = left.wrapping_add(mix(right, key[0], key[1]));
            right = right.wrapping_add(mix(left, key[2], key[3]));
        }
        state = [state[0].wrapping_add(left), state[1].wrapping_add(right)];
    }
    // The highest even value means the end of a folder.
    (state[0] & !1).min(0xffff_fffc)
}
