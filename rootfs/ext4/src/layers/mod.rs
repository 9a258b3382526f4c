//! Applies a layer's entries to the tree, as the OCI image specification says and umoci does.

mod archive;
mod paths;
mod pax;
mod stream;

use std::io::BufRead;

use archive::{Archive, Entry, Kind};
use paths::Resolved;

use crate::disk::Data;
use crate::error::{Fault, printable};
use crate::tree::{Children, Content, NodeId, ROOT, Tree};
use crate::{Draft, Error, Layer, Refusal};

const WHITEOUT: &[u8] = b".wh.";
/// What follows [`WHITEOUT`] in the marker of an opaque folder.
const OPAQUE: &[u8] = b".wh..opq";

pub(crate) fn apply(layer: Layer, draft: &mut Draft) -> Result<(), Error> {
    draft.tree.layer += 1;
    let mut current = None;
    let outcome = (layer.open)().map_err(Fault::Read).and_then(|source| {
        stream::decompress(source, draft.budget.bytes.limit, |tar| {
            let mut archive = Archive::new(tar);
            while let Some(entry) = archive.next(&mut draft.budget.bytes, &mut current)? {
                apply_entry(entry, &mut archive, draft)?;
            }
            Ok(())
        })
    });
    outcome.map_err(|fault| {
        // A wrong digest or a lost connection is not the fault of the entry that was being read.
        let entry = current.as_deref().filter(|_| !matches!(fault, Fault::Read(_)));
        fault.at(&layer.name, entry, draft.image)
    })
}

/// Layers made on AUFS keep the targets of hard links in folders that are named like whiteouts.
pub(crate) fn drop_markers(tree: &mut Tree) {
    for node in &mut tree.nodes {
        if let Content::Folder(children) = &mut node.content {
            children.retain(|name, _| !name.starts_with(WHITEOUT));
        }
    }
}

fn apply_entry(
    entry: Entry,
    archive: &mut Archive<impl BufRead>,
    Draft { tree, store, budget, .. }: &mut Draft,
) -> Result<(), Fault> {
    budget.entries.spend(1)?;
    let path = paths::clean(&entry.path)?;
    let Some((&name, parents)) = path.split_last() else {
        if !matches!(entry.kind, Kind::Folder) {
            return Err(Refusal::Impossible("the root can only be a folder".into()).into());
        }
        let root = Content::Folder(Children::new());
        let root = tree.prepare(root, entry.attributes, entry.xattrs, budget)?;
        tree.describe(ROOT, root);
        return Ok(());
    };
    let parent = Resolved::new(tree, parents)?;
    // Only the name makes a whiteout, whatever the entry's type.
    if let Some(hidden) = name.strip_prefix(WHITEOUT) {
        return Ok(parent.node().map_or(Ok(()), |folder| white_out(tree, folder, hidden))?);
    }
    budget.metadata.spend(name.len() as u64)?;
    let folder = parent.create(tree, budget)?;
    let content = match entry.kind {
        Kind::Folder => Content::Folder(Children::new()),
        Kind::File { size, regions } => Content::File(store.append(size, &regions, archive)?),
        Kind::Symlink(target) => Content::Symlink(target.into()),
        Kind::Special { kind, major, minor } => Content::Special { kind, major, minor },
        Kind::HardLink(target) => match link_target(tree, &target)? {
            Some(node) => return Ok(tree.link(folder, name, node)?),
            None => Content::File(Data::default()),
        },
    };
    let node = tree.prepare(content, entry.attributes, entry.xattrs, budget)?;
    tree.put(folder, name, node)?;
    Ok(())
}

/// `None` is a whiteout: an empty file to the tool that linked all empty files to the first one.
fn link_target(tree: &Tree, target: &[u8]) -> Result<Option<NodeId>, Refusal> {
    let impossible =
        |what| Refusal::Impossible(format!("it is a hard link to {:?}, {what}", printable(target)));
    let path = paths::clean(target).map_err(|why| match why {
        Refusal::LeavesRoot => Refusal::LeavesRootByLink(printable(target)),
        why => why,
    })?;
    let (name, parents) = path.split_last().ok_or_else(|| impossible("which is a folder"))?;
    match Resolved::new(tree, parents)?.node().and_then(|folder| tree.find(folder, name)) {
        Some(node) if tree.children(node).is_some() => Err(impossible("which is a folder")),
        None if !name.starts_with(WHITEOUT) => Err(impossible("which is not in the image")),
        found => Ok(found),
    }
}

/// Removes what lower layers put at `hidden`, and nothing of this layer's.
fn white_out(tree: &mut Tree, folder: NodeId, hidden: &[u8]) -> Result<(), Refusal> {
    let layer = tree.layer;
    let mut to_sweep = Vec::new();
    match (hidden, tree.children_mut(folder)) {
        (b"..", _) if folder == ROOT => return Err(Refusal::LeavesRoot),
        (b"" | b"." | b"..", _) => {
            return Err(Refusal::Impossible("it is a whiteout that names no file".into()));
        }
        (OPAQUE, _) => to_sweep.push(folder),
        (_, Some(children)) => match children.get(hidden) {
            Some(child) if child.layer == layer => to_sweep.push(child.node),
            _ => drop(children.remove(hidden)),
        },
        (_, None) => {}
    }
    while let Some(node) = to_sweep.pop() {
        if let Some(children) = tree.children_mut(node) {
            children.retain(|_, child| child.layer == layer);
            to_sweep.extend(children.values().map(|child| child.node));
        }
    }
    Ok(())
}
