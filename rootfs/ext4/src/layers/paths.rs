//! Finds where an entry goes. Paths are only ever looked up in the tree, never on the host.

use crate::Refusal;
use crate::budget::Budget;
use crate::error::printable;
use crate::tree::{Content, MAX_PATH, Node, NodeId, ROOT, Tree};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// The names in `path`, with each `..` applied as text.
pub(super) fn clean(path: &[u8]) -> Result<Vec<&[u8]>, Refusal> {
    if path.len() > MAX_PATH {
        return Err(Refusal::Impossible(format!("its path is over {MAX_PATH} bytes")));
    }
    let mut names = Vec::new();
    for name in components(path) {
        match name {
            b".." => drop(names.pop().ok_or(Refusal::LeavesRoot)?),
            _ => names.push(name),
        }
    }
    Ok(names)
}

/// A path with no link left in it: each name, and its node if it has one yet.
pub(super) struct Resolved(Vec<(Vec<u8>, Option<NodeId>)>);

impl Resolved {
    pub fn new(tree: &Tree, path: &[&[u8]]) -> Result<Self, Refusal> {
        let mut resolved = Self(Vec::with_capacity(path.len()));
        // Each name comes with the link that it is from, to blame.
        let mut ahead: Vec<(&[u8], &[u8])> =
            path.iter().rev().map(|&name| (name, &b""[..])).collect();
        let mut links = 0;
        while let Some((name, link)) = ahead.pop() {
            if name == b".." {
                resolved.0.pop().ok_or_else(|| Refusal::LeavesRootByLink(printable(link)))?;
                continue;
            }
            let node = resolved.node().and_then(|folder| tree.find(folder, name));
            let Some(Content::Symlink(target)) = node.map(|node| &tree.node(node).content) else {
                resolved.0.push((name.into(), node));
                continue;
            };
            links += 1;
            if links > MAX_LINKS {
                return Err(Refusal::Impossible("its path has a loop of links".into()));
            }
            if target.starts_with(b"/") {
                resolved.0.clear();
            }
            ahead.extend(components(target).rev().map(|name| (name, &**target)));
        }
        Ok(resolved)
    }

    pub fn node(&self) -> Option<NodeId> {
        self.0.last().map_or(Some(ROOT), |(_, node)| *node)
    }

    /// Makes the folders that are missing, and marks them all as written by this layer.
    pub fn create(self, tree: &mut Tree, budget: &mut Budget) -> Result<NodeId, Refusal> {
        let mut folder = ROOT;
        for (name, node) in self.0 {
            folder = match node {
                Some(node) if tree.children(node).is_none() => {
                    let why = format!("{:?} in its path is not a folder", printable(&name));
                    return Err(Refusal::Impossible(why));
                }
                Some(node) => tree.link(folder, &name, node).map(|()| node)?,
                None => {
                    budget.entries.spend(1)?;
                    budget.metadata.spend(name.len() as u64)?;
                    tree.put(folder, &name, Node::implied_folder(0o755))?
                }
            };
        }
        Ok(folder)
    }
}
