//! Which snapshot came from which. It is a record only: no snapshot needs its parent's tag.

use std::collections::BTreeMap;

use rusqlite::{Params, Row};

use crate::catalog::{Sql, Survives};
use crate::manifest::Manifest;
use crate::{Error, Naming, Store};

/// What deleting a snapshot does to its dependents, the children that were linked to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dependents {
    Refuse,
    Delete,
    Unlink,
}

/// By tag.
#[derive(Debug)]
pub struct Lineage(pub BTreeMap<String, Node>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Node {
    pub id: String,
    /// The nearest ancestor that still has a tag.
    pub parent: Option<String>,
    pub is_linked: bool,
}

impl Lineage {
    /// The chain of links above `tag`, root first.
    pub fn ancestors(&self, tag: &str) -> Vec<String> {
        let linked_parent =
            |tag: &str| self.0.get(tag).filter(|node| node.is_linked)?.parent.clone();
        let chain = std::iter::successors(linked_parent(tag), |tag| linked_parent(tag));
        let mut chain: Vec<_> = chain.take(self.0.len()).collect();
        chain.reverse();
        chain
    }

    pub fn dependents(&self, tag: &str) -> Vec<String> {
        let depends = |node: &Node| node.is_linked && node.parent.as_deref() == Some(tag);
        self.0.iter().filter(|(_, node)| depends(node)).map(|(tag, _)| tag.clone()).collect()
    }
}

impl Store {
    pub fn lineage(&self) -> Result<Lineage, Error> {
        Ok(Lineage(self.nodes("", [])?.into_iter().collect()))
    }

    /// `None` if no snapshot has the tag.
    pub fn node(&self, tag: &str) -> Result<Option<Node>, Error> {
        Ok(self.nodes("WHERE own.tag = ?", [tag])?.pop().map(|(_, node)| node))
    }

    fn nodes(&self, filter: &str, params: impl Params) -> Result<Vec<(String, Node)>, Error> {
        let query = format!(
            "SELECT own.tag, own.id, parent.tag, own.linked
             FROM tags AS own LEFT JOIN tags AS parent ON parent.id = own.parent {filter}"
        );
        let node = |row: &Row| {
            Ok((row.get(0)?, Node { id: row.get(1)?, parent: row.get(2)?, is_linked: row.get(3)? }))
        };
        self.catalog().read(|sql| sql.rows(&query, params, node))
    }

    /// Deletes tags, and gives back the space that nothing else needs. Returns the tags. An error
    /// means that none was deleted.
    pub fn delete(&self, tag: &str, dependents: Dependents) -> Result<Vec<String>, Error> {
        let remove_all = |sql: &Sql| {
            let mut tags = vec![tag.to_owned()];
            match (dependents, dependents_of(sql, tag)?) {
                (Dependents::Refuse, dependents) if !dependents.is_empty() => {
                    return Err(Error::HasDependents { tag: tag.into(), dependents });
                }
                (Dependents::Delete, mut waiting) => {
                    while let Some(next) = waiting.pop() {
                        waiting.extend(dependents_of(sql, &next)?);
                        tags.push(next);
                    }
                }
                _ => {}
            }
            let released =
                tags.iter().map(|tag| remove(sql, tag)).collect::<Result<Vec<_>, _>>()?;
            Ok((tags, released.concat()))
        };
        let (tags, released) =
            self.reserve().drawing_on(|| self.catalog().write(Survives::PowerLoss, remove_all))?;
        self.release(&released);
        Ok(tags)
    }
}

fn dependents_of(sql: &Sql, tag: &str) -> Result<Vec<String>, Error> {
    let query = "SELECT tag FROM tags WHERE linked AND parent = (SELECT id FROM tags WHERE tag = ?)
                 ORDER BY tag";
    sql.column(query, [tag])
}

pub(crate) fn add(sql: &Sql, naming: &Naming, manifest: &Manifest) -> Result<(), Error> {
    let find = |id| sql.value::<String>("SELECT id FROM tags WHERE id = ?", [id]).transpose();
    let parent = naming.parents.iter().find_map(find).transpose()?;
    let is_linked =
        naming.is_linked && parent.is_some() && parent.as_ref() == naming.parents.first();
    let row = (&naming.tag, &manifest.summary.id, parent, is_linked, manifest.encode());
    sql.change("INSERT INTO tags VALUES (?, ?, ?, ?, ?)", row)?;
    sql.set_refs(&naming.tag, Some(manifest)).map(drop)
}

/// Its children pass to its parent. Returns the blobs that it needed.
pub(crate) fn remove(sql: &Sql, tag: &str) -> Result<Vec<String>, Error> {
    let adopt = "UPDATE tags SET linked = 0, parent = (SELECT parent FROM tags WHERE tag = ?1)
                 WHERE parent = (SELECT id FROM tags WHERE tag = ?1)";
    sql.change(adopt, [tag])?;
    match sql.change("DELETE FROM tags WHERE tag = ?", [tag])? {
        true => sql.set_refs(tag, None),
        false => Err(Error::NotFound(tag.into())),
    }
}
