//! Taking in a snapshot from another store: its files one by one, and then its tag.

use std::io;
use std::sync::Arc;

use warmfork_layers::{Kind, Map, Stack};

use crate::blob::BlobRef;
use crate::{Blob, Contents, Draft, Error, Layered, Naming, Portable, Snapshot, Store, Summary};

/// Holds the files that have come, so that no collector takes them. Dropping it before
/// [`Self::finish`] removes those that nothing else needs.
#[derive(Debug)]
pub struct Arrival<'a> {
    store: &'a Store,
    portable: &'a Portable,
    tag: &'a str,
    may_replace: bool,
    held: Vec<Arc<Blob>>,
    already_tagged: Option<Snapshot>,
}

/// What has the tag now.
enum Occupant {
    None,
    Same(Box<Snapshot>),
    /// The id of one that gives way.
    Replaced(String),
}

impl<'a> Arrival<'a> {
    pub fn new(store: &'a Store, portable: &'a Portable, tag: &'a str, may_replace: bool) -> Self {
        Self { store, portable, tag, may_replace, held: Vec::new(), already_tagged: None }
    }

    /// The names of the files that have to come. Fails if the tag is taken.
    pub fn missing(&mut self) -> Result<Vec<&'a str>, Error> {
        let mut missing = Vec::new();
        // Compaction may have changed its files since it came.
        if let Occupant::Same(same) = self.occupant()? {
            self.already_tagged = Some(*same);
            return Ok(missing);
        }
        for (name, bytes) in self.portable.files() {
            match self.store.blobs().open(&BlobRef { name: name.into(), bytes })? {
                Ok(blob) => self.held.push(blob),
                Err(_) => missing.push(name),
            }
        }
        Ok(missing)
    }

    /// Takes `draft` as the file `name`, if that is what it holds.
    pub fn admit(&mut self, name: &str, draft: Draft) -> Result<(), Error> {
        let blobs = self.store.blobs();
        self.held.push(blobs.stage(draft)?);
        let blob = self.held.last_mut().expect("one was just added");
        *blob = blobs.seal(blob)?;
        if blob.name() != name {
            let role = self.portable.role_of(name);
            return Err(self.damaged(format!("its {role} file does not match its checksum")));
        }
        Ok(())
    }

    /// Tags it durably, in one transaction.
    pub fn finish(mut self) -> Result<Snapshot, Error> {
        if let Some(same) = self.already_tagged.take() {
            return Ok(same);
        }
        loop {
            let replaces = match self.occupant()? {
                Occupant::None => None,
                Occupant::Replaced(id) => Some(id),
                // Its files may have just been mended.
                Occupant::Same(same) => return self.store.blobs().sync_names().map(|()| *same),
            };
            let contents = Contents::open(self.store.blobs(), self.tag, &self.portable.manifest)?;
            for (role, layered) in [("memory", &contents.memory), ("disk", &contents.disk)] {
                check_fit(layered).map_err(|error| {
                    self.damaged(format!("its {role} map does not fit its layers: {error}"))
                })?;
            }
            let id = self.free_id()?;
            let summary = Summary { id: id.clone(), ..self.portable.summary().clone() };
            let naming = Naming { replaces, ..Naming::durable(self.tag) };
            match self.store.tag(&naming, summary, contents) {
                // Another import has taken the tag, or the id, since the look above.
                Err(Error::Exists(_)) => {}
                Err(Error::Catalog(_)) if self.free_id()? != id => {}
                outcome => return outcome,
            }
        }
    }

    /// The id of its first tag in a store, and the one that this tag has if it is not the first.
    fn ids(&self) -> [String; 2] {
        let first = self.portable.summary().id.clone();
        let material = format!("{first}{}", self.tag);
        let later =
            blake3::derive_key("warmfork imported snapshot id 1, again", material.as_bytes());
        [first, blake3::Hash::from_bytes(later).to_hex().to_string()]
    }

    fn free_id(&self) -> Result<String, Error> {
        let [first, later] = self.ids();
        let query = "SELECT tag FROM tags WHERE id = ? AND tag != ?";
        let other =
            self.store.catalog().read(|sql| sql.value::<String>(query, [&first, self.tag]))?;
        Ok(if other.is_some() { later } else { first })
    }

    fn occupant(&self) -> Result<Occupant, Error> {
        let Some(node) = self.store.node(self.tag)? else { return Ok(Occupant::None) };
        let ids = self.ids();
        let is_same = |snapshot: &Snapshot| {
            // In the store that it was packed from, it has an id of its own.
            let is_original = || Portable::encode(snapshot) == self.portable.encoded();
            ids.contains(&snapshot.summary.id) || (!self.may_replace && is_original())
        };
        match self.store.snapshot(self.tag) {
            Ok(snapshot) if is_same(&snapshot) => Ok(Occupant::Same(snapshot.into())),
            _ if self.may_replace || ids.contains(&node.id) => Ok(Occupant::Replaced(node.id)),
            _ => Err(Error::Exists(self.tag.into())),
        }
    }

    fn damaged(&self, reason: String) -> Error {
        Error::Damaged { tag: self.tag.into(), reason }
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        // Now, since a command that has failed exits before any chore is done.
        let names: Vec<String> = self.held.drain(..).map(|blob| blob.name().into()).collect();
        for error in names.iter().filter_map(|name| self.store.blobs().collect(name).err()) {
            tracing::warn!("an unused snapshot file may be left: {error}");
        }
    }
}

/// Touching a mapping past the end of its file would kill whoever did it.
fn check_fit(layered: &Layered) -> io::Result<()> {
    let size = layered.map.size();
    for (layer, &kind) in layered.layers.iter().zip(layered.map.kinds()) {
        if kind == Kind::Plain && layer.bytes() < size {
            return Err(io::Error::other(format!("one has {} bytes, not {size}", layer.bytes())));
        }
        if kind == Kind::Compressed {
            // Its last chunk is behind its header and the whole of its index.
            let alone = Stack::in_memory(Map::flat(size, kind), vec![layer.file().clone()])?;
            alone.into_reader().read_at(&mut [0], size.saturating_sub(1))?;
        }
    }
    Ok(())
}
