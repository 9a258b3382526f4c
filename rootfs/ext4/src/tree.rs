//! The filesystem's names and attributes, in memory. A node that loses its last name stays here,
//! but is never written.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use rustix::fs::FileType;

use crate::Refusal;
use crate::budget::Budget;
use crate::disk::{Data, Xattr, Xattrs};

pub(crate) type NodeId = u32;
pub(crate) const ROOT: NodeId = 0;
pub(crate) const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;

#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes {
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub seconds: i64,
    pub nanoseconds: u32,
}

pub(crate) type Children = BTreeMap<Box<[u8]>, Child>;

#[derive(Clone, Copy)]
pub(crate) struct Child {
    pub node: NodeId,
    /// The last layer that wrote this name or one below it. Its own whiteouts spare the name.
    pub layer: u32,
}

pub(crate) enum Content {
    Folder(Children),
    File(Data),
    Symlink(Box<[u8]>),
    /// A device, a FIFO or a socket.
    Special {
        kind: FileType,
        major: u32,
        minor: u32,
    },
}

impl Content {
    pub fn kind(&self) -> FileType {
        match self {
            Self::Folder(_) => FileType::Directory,
            Self::File(_) => FileType::RegularFile,
            Self::Symlink(_) => FileType::Symlink,
            Self::Special { kind, .. } => *kind,
        }
    }

    fn check(&self) -> Result<(), Refusal> {
        match self {
            Self::Symlink(target) if target.is_empty() || target.contains(&0) => {
                Err(Refusal::BeyondExt4("a link whose target is empty or has a NUL"))
            }
            Self::Symlink(target) if target.len() > MAX_PATH => {
                Err(Refusal::BeyondExt4("a link whose target is over 4095 bytes"))
            }
            Self::Special { major, minor, .. } if *major >= 1 << 12 || *minor >= 1 << 20 => {
                Err(Refusal::BeyondExt4("so large a device number"))
            }
            _ => Ok(()),
        }
    }
}

pub(crate) struct Node {
    pub attributes: Attributes,
    pub xattrs: Option<Rc<Xattrs>>,
    pub content: Content,
}

impl Node {
    /// A folder that no entry describes.
    pub fn implied_folder(permissions: u16) -> Self {
        let attributes = Attributes { permissions, ..Attributes::default() };
        Self { attributes, xattrs: None, content: Content::Folder(Children::new()) }
    }
}

pub(crate) struct Tree {
    pub nodes: Vec<Node>,
    /// The layer being applied.
    pub layer: u32,
    /// Files that have extended attributes mostly have the same ones.
    xattrs: HashSet<Rc<Xattrs>>,
}

impl Tree {
    pub fn new() -> Self {
        Self { nodes: vec![Node::implied_folder(0o755)], layer: 0, xattrs: HashSet::new() }
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    pub fn children(&self, id: NodeId) -> Option<&Children> {
        match &self.node(id).content {
            Content::Folder(children) => Some(children),
            _ => None,
        }
    }

    pub fn children_mut(&mut self, id: NodeId) -> Option<&mut Children> {
        match &mut self.nodes[id as usize].content {
            Content::Folder(children) => Some(children),
            _ => None,
        }
    }

    pub fn find(&self, folder: NodeId, name: &[u8]) -> Option<NodeId> {
        Some(self.children(folder)?.get(name)?.node)
    }

    /// Checks a node and pays for its memory.
    pub fn prepare(
        &mut self,
        content: Content,
        mut attributes: Attributes,
        xattrs: Vec<Xattr>,
        budget: &mut Budget,
    ) -> Result<Node, Refusal> {
        content.check()?;
        if let Content::Symlink(target) = &content {
            attributes.permissions = 0o777;
            budget.metadata.spend(target.len() as u64)?;
        }
        let xattrs = Xattrs::encode(xattrs, content.kind(), &mut attributes.permissions)?;
        if let Some(new) = xattrs.as_ref().filter(|xattrs| !self.xattrs.contains(*xattrs)) {
            budget.metadata.spend((new.in_inode.len() + new.block.len()) as u64)?;
            self.xattrs.insert(Rc::new(new.clone()));
        }
        let xattrs = xattrs.and_then(|xattrs| self.xattrs.get(&xattrs).cloned());
        Ok(Node { attributes, xattrs, content })
    }

    /// Gives a folder the attributes of `like`, and keeps what is in it.
    pub fn describe(&mut self, folder: NodeId, like: Node) {
        let node = &mut self.nodes[folder as usize];
        (node.attributes, node.xattrs) = (like.attributes, like.xattrs);
    }

    /// Replaces whatever had the name, except that a folder merges with a folder.
    pub fn put(&mut self, folder: NodeId, name: &[u8], node: Node) -> Result<NodeId, Refusal> {
        let id = match self.find(folder, name).filter(|&old| self.children(old).is_some()) {
            Some(old) if node.content.kind() == FileType::Directory => {
                self.describe(old, node);
                old
            }
            _ => {
                self.nodes.push(node);
                NodeId::try_from(self.nodes.len() - 1)
                    .map_err(|_| Refusal::BeyondExt4("so many files"))?
            }
        };
        self.link(folder, name, id).map(|()| id)
    }

    pub fn link(&mut self, folder: NodeId, name: &[u8], node: NodeId) -> Result<(), Refusal> {
        if name.len() > MAX_NAME || name.contains(&0) {
            return Err(Refusal::BeyondExt4("a name that is over 255 bytes or has a NUL"));
        }
        let child = Child { node, layer: self.layer };
        self.children_mut(folder).expect("callers link into folders").insert(name.into(), child);
        Ok(())
    }
}
