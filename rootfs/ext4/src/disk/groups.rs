//! The superblock, the group descriptors and the bitmaps.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crc::{CRC_16_MODBUS, Crc};

use super::geometry::{DESCRIPTOR, Geometry, PER_GROUP};
use super::space::Space;
use super::{BLOCK, EXTRA_INODE_BYTES, FIRST_INODE, Fields, INODE, directory, offset};

/// Fixed, like every time in the superblock, so that equal content gives equal bytes.
const UUID: [u8; 16] = *b"warmfoMk\xa0rootfs\x01";
const CHECKSUM: Crc<u16> = Crc::<u16>::new(&CRC_16_MODBUS);

/// `ext_attr`, `dir_index` and `sparse_super2`.
const COMPATIBLE: u32 = 0x8 | 0x20 | 0x200;
/// `filetype`, `extent` and `flex_bg`.
const INCOMPATIBLE: u32 = 0x2 | 0x40 | 0x200;
/// `sparse_super`, `large_file`, `huge_file`, `uninit_bg`, `dir_nlink` and `extra_isize`.
const READ_ONLY_COMPATIBLE: u32 = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40;

const NO_INODE_BITMAP: u16 = 1;
const NO_BLOCK_BITMAP: u16 = 2;
/// Without it, each guest's kernel would write zeros over the hole that the table is.
const TABLE_IS_ZEROED: u16 = 4;

/// The first `inodes` are in use, and `folders` counts the folders among them by group.
pub(super) fn write(
    disk: &Geometry,
    space: &Space,
    inodes: u32,
    folders: &[u16],
) -> io::Result<()> {
    let mut descriptors = Vec::new();
    let mut gaps = space.free.iter().cloned().peekable();
    let mut all_free_blocks = 0;
    for group in 0..disk.groups {
        let mut flags = TABLE_IS_ZEROED;
        let (first, end) = (group * PER_GROUP, (group + 1) * PER_GROUP);
        let mut free = Vec::new();
        while let Some(gap) = gaps.peek_mut().filter(|gap| gap.start < end) {
            let stop = gap.end.min(end);
            free.push(gap.start - first..stop - first);
            gap.start = stop;
            gaps.next_if(|gap| gap.is_empty());
        }
        let free_blocks: u32 = free.iter().map(|gap| gap.end - gap.start).sum();
        all_free_blocks += free_blocks;
        match free_blocks {
            PER_GROUP => flags |= NO_BLOCK_BITMAP,
            _ => space.file.write_all_at(&bitmap(free), offset(disk.block_bitmap(group)))?,
        }
        let used = inodes.saturating_sub(group * disk.inodes_per_group).min(disk.inodes_per_group);
        let unused = used..disk.inodes_per_group;
        let free_inodes = unused.len() as u16;
        match used {
            0 => flags |= NO_INODE_BITMAP,
            _ => space.file.write_all_at(&bitmap([unused]), offset(disk.inode_bitmap(group)))?,
        }

        let mut descriptor = [0; DESCRIPTOR];
        descriptor
            .set32(0x00, disk.block_bitmap(group))
            .set32(0x04, disk.inode_bitmap(group))
            .set32(0x08, disk.inode_table(group))
            .set16(0x0c, free_blocks as u16)
            .set16(0x0e, free_inodes)
            .set16(0x10, folders[group as usize])
            .set16(0x12, flags)
            .set16(0x1c, free_inodes); // never used, so never read
        let summed = [&UUID[..], &group.to_le_bytes(), &descriptor[..0x1e]].concat();
        descriptor.set16(0x1e, CHECKSUM.checksum(&summed));
        descriptors.extend(descriptor);
    }
    space.file.write_all_at(&descriptors, offset(1))?;
    space.file.write_all_at(&superblock(disk, all_free_blocks, disk.inodes() - inodes), 1024)
}

fn bitmap(free: impl IntoIterator<Item = Range<u32>>) -> [u8; BLOCK] {
    let mut bitmap = [0xff; BLOCK];
    for bit in free.into_iter().flatten() {
        bitmap[bit as usize / 8] &= !(1 << (bit % 8));
    }
    bitmap
}

fn superblock(disk: &Geometry, free_blocks: u32, free_inodes: u32) -> [u8; 1024] {
    let block_size = BLOCK.ilog2() - 10;
    let mut bytes = [0; 1024];
    bytes
        .set32(0x00, disk.inodes())
        .set32(0x04, disk.blocks)
        .set32(0x0c, free_blocks)
        .set32(0x10, free_inodes)
        .set32(0x18, block_size)
        .set32(0x1c, block_size) // of a cluster
        .set32(0x20, PER_GROUP)
        .set32(0x24, PER_GROUP) // clusters
        .set32(0x28, disk.inodes_per_group)
        .set16(0x36, u16::MAX) // mounts between checks: no limit
        .set16(0x38, 0xef53) // magic
        .set16(0x3a, 1) // state: clean
        .set16(0x3c, 1) // on errors: continue
        .set32(0x4c, 1) // revision: inodes of any size
        .set32(0x54, FIRST_INODE)
        .set16(0x58, INODE as u16)
        .set32(0x5c, COMPATIBLE)
        .set32(0x60, INCOMPATIBLE)
        .set32(0x64, READ_ONLY_COMPATIBLE)
        .set(0x68, &UUID)
        .set(0xec, directory::HASH_SEED.map(u32::to_le_bytes).as_flattened())
        .set(0xfc, &[directory::HASH_TEA])
        .set32(0x100, 0x4 | 0x8) // mount with user_xattr and acl
        .set16(0x15c, EXTRA_INODE_BYTES) // that every inode has
        .set16(0x15e, EXTRA_INODE_BYTES) // that new ones get
        .set32(0x160, 1) // names are hashed as signed bytes
        .set(0x174, &[4]); // 16 groups to a flexible one
    bytes
}
