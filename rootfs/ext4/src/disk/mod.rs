//! The ext4 format, as Linux's `Documentation/filesystems/ext4` describes it.

mod directory;
mod extents;
mod geometry;
mod groups;
mod inode;
mod space;
mod store;
mod xattrs;

use std::io::{BufWriter, Seek, SeekFrom, Write};

use geometry::{Geometry, Needs};
use space::Space;
pub(crate) use store::{Data, Store};
pub(crate) use xattrs::{Xattr, Xattrs};

use crate::Refusal;
use crate::error::{Fault, printable};
use crate::tree::{Content, Node, NodeId, ROOT, Tree};

const BLOCK: usize = 4096;
const INODE: usize = 256;
/// The fields that follow the first 128 bytes of an inode.
const EXTRA_INODE_BYTES: u16 = 32;
const ROOT_INODE: u32 = 2;
/// Those before it are reserved.
const FIRST_INODE: u32 = 11;
const MAX_LINKS: u32 = 65_000;

/// A node that has a name in the end.
struct Survivor {
    node: NodeId,
    parent_inode: u32,
    links: u32,
    data: Data,
}

/// The root is the first survivor.
fn inode_number(survivor: usize) -> u32 {
    if survivor == 0 { ROOT_INODE } else { FIRST_INODE - 1 + survivor as u32 }
}

/// Makes a filesystem of `tree` around the data in `store`.
pub(crate) fn finish(mut tree: Tree, mut store: Store, size: Option<u64>) -> Result<(), Fault> {
    if tree.find(ROOT, b"lost+found").is_none() {
        tree.put(ROOT, b"lost+found", Node::implied_folder(0o700))?;
    }
    let mut survivors = write_folders(&tree, &mut store)?;
    store.flush().map_err(Fault::Write)?;

    let inodes = inode_number(survivors.len() - 1).max(FIRST_INODE);
    let mut needs = Needs { blocks: 0, inodes: inodes.into(), data_end: 0 };
    let mut used = Vec::new();
    for survivor in &survivors {
        let (extents, xattrs) = (store.extents(&survivor.data), &tree.node(survivor.node).xattrs);
        needs.blocks += extents::tree_blocks(extents.len());
        needs.blocks += u64::from(xattrs.as_ref().is_some_and(|xattrs| !xattrs.block.is_empty()));
        for extent in extents {
            needs.blocks += u64::from(extent.blocks);
            needs.data_end = needs.data_end.max(extent.end());
            used.push(extent.start..extent.end());
        }
    }
    // For the extent trees of files that a move splits.
    needs.blocks += 64;
    let disk = Geometry::choose(&needs, size)?;

    let file = store.file.try_clone().map_err(Fault::Write)?;
    let mut space = Space::new(file, &disk, used, store.end).map_err(Fault::Write)?;
    for Survivor { data, .. } in &mut survivors {
        if let Some(moved) = space.move_within(store.extents(data))? {
            *data = store.record(data.size, &moved);
        }
    }
    // Cutting the file first drops whatever was appended where the tables go.
    for end in [disk.tables_start(), disk.blocks] {
        store.file.set_len(offset(end)).map_err(Fault::Write)?;
    }
    let folders = write_inodes(&tree, &survivors, &store, &disk, &mut space)?;
    groups::write(&disk, &space, inodes, &folders).map_err(Fault::Write)
}

/// Numbers the nodes that the root leads to, and appends the blocks of folders and long links.
fn write_folders(tree: &Tree, store: &mut Store) -> Result<Vec<Survivor>, Fault> {
    let found =
        |node, parent_inode| Survivor { node, parent_inode, links: 0, data: Data::default() };
    let mut survivors = vec![Survivor { links: 1, ..found(ROOT, ROOT_INODE) }];
    // By node. Zero is the root's, which is nobody's child.
    let mut positions = vec![0u32; tree.nodes.len()];
    let mut next = 0;
    while let Some(&Survivor { node, parent_inode, .. }) = survivors.get(next) {
        survivors[next].data = match &tree.node(node).content {
            Content::Folder(children) => {
                let mut names = Vec::with_capacity(children.len());
                survivors[next].links += 1;
                for (bytes, child) in children {
                    let position = &mut positions[child.node as usize];
                    if *position == 0 {
                        *position = survivors.len() as u32;
                        survivors.push(found(child.node, inode_number(next)));
                    }
                    let (position, kind) =
                        (*position as usize, tree.node(child.node).content.kind());
                    survivors[next].links += u32::from(kind.is_dir());
                    survivors[position].links += 1;
                    if survivors[position].links > MAX_LINKS {
                        let name = printable(bytes);
                        let why = format!("{name:?} has over {MAX_LINKS} hard links, ext4's limit");
                        return Err(Refusal::Impossible(why).into());
                    }
                    names.push(directory::Name { bytes, inode: inode_number(position), kind });
                }
                store.append_bytes(&directory::encode(inode_number(next), parent_inode, names)?)?
            }
            Content::Symlink(target) if !inode::fits_in_inode(target) => {
                store.append_bytes(target)?
            }
            Content::File(data) => data.clone(),
            _ => Data::default(),
        };
        next += 1;
    }
    Ok(survivors)
}

/// Returns how many folders each group has.
fn write_inodes(
    tree: &Tree,
    survivors: &[Survivor],
    store: &Store,
    disk: &Geometry,
    space: &mut Space,
) -> Result<Vec<u16>, Fault> {
    let mut folders = vec![0; disk.groups as usize];
    let mut table = BufWriter::with_capacity(64 * BLOCK, &store.file);
    for (position, Survivor { node, links, data, .. }) in survivors.iter().enumerate() {
        let (node, index) = (tree.node(*node), inode_number(position) - 1);
        if index < FIRST_INODE {
            let at = offset(disk.inode_table(0)) + u64::from(index) * INODE as u64;
            table.seek(SeekFrom::Start(at)).map_err(Fault::Write)?;
        }
        folders[(index / disk.inodes_per_group) as usize] +=
            u16::from(node.content.kind().is_dir());
        // For a folder, one link means more than can be counted.
        let links = if *links > MAX_LINKS { 1 } else { *links as u16 };
        let inode = inode::encode(node, links, (data.size, store.extents(data)), space)?;
        table.write_all(&inode).map_err(Fault::Write)?;
    }
    table.flush().map_err(Fault::Write)?;
    Ok(folders)
}

fn offset(block: u32) -> u64 {
    u64::from(block) * BLOCK as u64
}

/// Sets little-endian fields by their offsets.
trait Fields {
    fn set(&mut self, at: usize, bytes: &[u8]) -> &mut Self;

    fn set16(&mut self, at: usize, value: u16) -> &mut Self {
        self.set(at, &value.to_le_bytes())
    }

    fn set32(&mut self, at: usize, value: u32) -> &mut Self {
        self.set(at, &value.to_le_bytes())
    }
}

impl Fields for [u8] {
    fn set(&mut self, at: usize, bytes: &[u8]) -> &mut Self {
        self[at..at + bytes.len()].copy_from_slice(bytes);
        self
    }
}
