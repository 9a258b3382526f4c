//! The size of the filesystem, and where its fixed parts go.
//!
//! The superblock and the group descriptors are at the head. With `flex_bg` and no spare
//! superblock, every bitmap and inode table can go at the tail, and all between is for data.

use super::{BLOCK, INODE, offset};
use crate::Refusal;
use crate::error::Fault;

/// A group has as many blocks, and at most as many inodes, as one block has bits.
pub(super) const PER_GROUP: u32 = 8 * BLOCK as u32;
pub(super) const DESCRIPTOR: usize = 32;
/// The head of the largest disk.
pub(super) const MAX_HEAD_BLOCKS: u32 = 1025;
const MAX_BLOCKS: u64 = (1 << 32) - PER_GROUP as u64;
const MIB: u64 = (1 << 20) / BLOCK as u64;
const GIB: u64 = 1024 * MIB;
const INODES_PER_BLOCK: u32 = (BLOCK / INODE) as u32;
/// One for each 16 KiB, as mke2fs gives.
const BLOCKS_PER_INODE: u64 = 4;

/// What the content takes.
pub(super) struct Needs {
    pub blocks: u64,
    pub inodes: u64,
    /// Just past the last block that holds data now.
    pub data_end: u32,
}

pub(super) struct Geometry {
    pub blocks: u32,
    pub groups: u32,
    pub inodes_per_group: u32,
}

impl Geometry {
    pub fn choose(needs: &Needs, disk_bytes: Option<u64>) -> Result<Self, Fault> {
        let too_large = || Refusal::BeyondExt4("a disk of 16 TiB");
        let from = |first: u64, step: u64| {
            let sizes = (first.next_multiple_of(step)..=MAX_BLOCKS).step_by(step as usize);
            sizes.filter_map(|blocks| Self::holding(needs, blocks))
        };
        let Some(disk_bytes) = disk_bytes else {
            let roomy = |disk: &Self| {
                disk.data_blocks() >= needs.blocks + 3 * GIB
                    && disk.tables_start() >= needs.data_end
                    && u64::from(disk.inodes()) >= needs.inodes + 3 * GIB / BLOCKS_PER_INODE
            };
            return Ok(from(4 * GIB, GIB).find(roomy).ok_or_else(too_large)?);
        };
        let blocks = Some(disk_bytes / BLOCK as u64).filter(|&blocks| blocks <= MAX_BLOCKS);
        let blocks = blocks.ok_or_else(too_large)?;
        Self::holding(needs, blocks).ok_or_else(|| {
            match from(blocks.max(needs.blocks), MIB).next() {
                Some(disk) => Fault::DoesNotFit { disk_bytes, needed_bytes: offset(disk.blocks) },
                None => too_large().into(),
            }
        })
    }

    fn holding(needs: &Needs, blocks: u64) -> Option<Self> {
        if blocks < MIB {
            return None;
        }
        let groups = blocks.div_ceil(PER_GROUP.into());
        let spare = blocks.saturating_sub(needs.blocks) / BLOCKS_PER_INODE;
        let inodes = (needs.inodes + spare).max(blocks / BLOCKS_PER_INODE);
        let most = u64::from(PER_GROUP).min(u64::from(u32::MAX) / groups - 16);
        let per_group = inodes.div_ceil(groups).min(most) as u32;
        let inodes_per_group = per_group.next_multiple_of(INODES_PER_BLOCK);
        let disk = Self { blocks: blocks as u32, groups: groups as u32, inodes_per_group };
        (u64::from(disk.inodes()) >= needs.inodes && disk.data_blocks() >= needs.blocks)
            .then_some(disk)
    }

    pub fn inodes(&self) -> u32 {
        self.groups * self.inodes_per_group
    }

    pub fn head_blocks(&self) -> u32 {
        1 + self.groups.div_ceil((BLOCK / DESCRIPTOR) as u32)
    }

    fn table_blocks(&self) -> u32 {
        self.inodes_per_group / INODES_PER_BLOCK
    }

    fn data_blocks(&self) -> u64 {
        self.tables_start().saturating_sub(self.head_blocks()).into()
    }

    pub fn tables_start(&self) -> u32 {
        self.blocks.saturating_sub(self.groups * (2 + self.table_blocks()))
    }

    pub fn block_bitmap(&self, group: u32) -> u32 {
        self.tables_start() + group
    }

    pub fn inode_bitmap(&self, group: u32) -> u32 {
        self.tables_start() + self.groups + group
    }

    /// The tables follow one another, so together they are one array of inodes.
    pub fn inode_table(&self, group: u32) -> u32 {
        self.tables_start() + 2 * self.groups + group * self.table_blocks()
    }
}
