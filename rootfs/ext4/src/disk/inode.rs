//! One entry of an inode table.

use super::extents::{self, Extent, ROOT_BYTES};
use super::space::Space;
use super::{BLOCK, EXTRA_INODE_BYTES, Fields, INODE, xattrs};
use crate::error::Fault;
use crate::tree::{Attributes, Content, Node};

const HAS_HASH_TREE: u32 = 0x1000;
const HAS_EXTENTS: u32 = 0x8_0000;
/// Holds the root of the extent tree, a short link's target, or a device number.
const MAP: usize = 0x28;

pub(super) fn fits_in_inode(link_target: &[u8]) -> bool {
    link_target.len() < ROOT_BYTES
}

pub(super) fn encode(
    node: &Node,
    links: u16,
    (size, extents): (u64, &[Extent]),
    space: &mut Space,
) -> Result<[u8; INODE], Fault> {
    let mut inode = [0; INODE];
    let mut blocks = extents.iter().map(|extent| u64::from(extent.blocks)).sum::<u64>();
    let (size, flags) = match &node.content {
        Content::Symlink(target) if fits_in_inode(target) => {
            inode.set(MAP, target);
            (target.len() as u64, 0)
        }
        &Content::Special { major, minor, .. } => {
            match major < 256 && minor < 256 {
                true => inode.set32(MAP, major << 8 | minor),
                false => inode.set32(MAP + 4, minor & 0xff | major << 8 | (minor & !0xff) << 12),
            };
            (0, 0)
        }
        content => {
            extents::write_tree(extents, &mut inode[MAP..][..ROOT_BYTES], space)?;
            blocks += extents::tree_blocks(extents.len());
            let indexed = matches!(content, Content::Folder(_)) && size > BLOCK as u64;
            (size, if indexed { HAS_EXTENTS | HAS_HASH_TREE } else { HAS_EXTENTS })
        }
    };
    if let Some(xattrs) = &node.xattrs {
        inode.set(xattrs::INODE_OFFSET, &xattrs.in_inode);
        if !xattrs.block.is_empty() {
            inode.set32(0x68, space.store_block(&xattrs.block)?);
            blocks += 1;
        }
    }

    let Attributes { permissions, uid, gid, .. } = node.attributes;
    let sectors = blocks * (BLOCK as u64 / 512);
    inode
        .set16(0x00, node.content.kind().as_raw_mode() as u16 | permissions)
        .set16(0x02, uid as u16)
        .set16(0x78, (uid >> 16) as u16)
        .set16(0x18, gid as u16)
        .set16(0x7a, (gid >> 16) as u16)
        .set32(0x04, size as u32)
        .set32(0x6c, (size >> 32) as u32)
        .set32(0x1c, sectors as u32)
        .set16(0x74, (sectors >> 32) as u16)
        .set16(0x1a, links)
        .set32(0x20, flags)
        .set16(0x80, EXTRA_INODE_BYTES);
    // Access, change, modification and creation.
    let (low, extra) = time(&node.attributes);
    for (low_at, extra_at) in [(0x08, 0x8c), (0x0c, 0x84), (0x10, 0x88), (0x90, 0x94)] {
        inode.set32(low_at, low).set32(extra_at, extra);
    }
    Ok(inode)
}

/// Seconds, and a word with the nanoseconds above two more bits of seconds. `ext4-view` takes an
/// inode from before 1970 or just after 2038 for damaged, so such a time becomes the nearest it reads.
fn time(attributes: &Attributes) -> (u32, u32) {
    (attributes.seconds.clamp(0, i32::MAX.into()) as u32, attributes.nanoseconds << 2)
}
