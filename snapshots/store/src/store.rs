//! Tags over blobs.

use std::collections::{BTreeSet, HashMap};
use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use warmfork_layers::Runs;

use crate::background::{Background, Chore, Chores};
use crate::blobs::Blobs;
use crate::catalog::{Catalog, Survives};
use crate::error::{Error, failed_to};
use crate::manifest::Manifest;
use crate::reserve::Reserve;
use crate::{Blob, Contents, Draft, Summary};

/// Clones are handles to one store.
#[derive(Debug, Clone)]
pub struct Store(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    blobs: Blobs,
    catalog: Arc<Catalog>,
    background: Arc<Background>,
    chores: Chores,
    reserve: Reserve,
}

/// A checked snapshot. Its files stay while this is held, even if its tag is deleted.
#[derive(Debug, Clone)]
pub struct Snapshot {
    pub tag: String,
    pub summary: Summary,
    pub contents: Contents,
}

impl Snapshot {
    /// What [`Store::reopen`] takes.
    pub fn manifest(&self) -> Vec<u8> {
        self.contents.manifest(self.summary.clone()).encode()
    }
}

#[derive(Debug)]
pub struct Listed {
    pub tag: String,
    /// `None` if its manifest cannot be read.
    pub summary: Option<Summary>,
    /// Why it cannot be forked.
    pub damage: Option<String>,
}

impl Store {
    pub fn open(root: &Path) -> Result<Self, Error> {
        let directory = root.join("blobs");
        // Snapshots hold whatever their guests held.
        let create = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
        create.map_err(failed_to("make", &directory))?;
        let lock = File::open(&directory).and_then(|folder| folder.lock().map(|()| folder));
        let _lock = lock.map_err(failed_to("open", &directory))?;
        let reserve = Reserve(root.join("reserve"));
        let catalog = Arc::new(reserve.drawing_on(|| Catalog::open(&root.join("catalog.db")))?);
        reserve.refill();
        Ok(Self(Arc::new_cyclic(|shared: &Weak<Shared>| {
            let (shared, background) = (shared.clone(), Arc::<Background>::default());
            let chores = Chores::start(background.clone(), move |chore| {
                if let Some(Err(error)) = shared.upgrade().map(|it| Self(it).do_chore(chore)) {
                    tracing::warn!("the store was not tidied: {error}");
                }
            });
            let blobs = Blobs::new(directory, catalog.clone(), chores.clone());
            Shared { blobs, catalog, background, chores, reserve }
        })))
    }

    pub fn blob_directory(&self) -> &Path {
        &self.blobs().directory
    }

    /// Takes a copy of a root filesystem, so that later changes to `path` break no snapshot.
    pub fn import_image(&self, path: &Path) -> Result<Arc<Blob>, Error> {
        self.blobs().import(path)
    }

    /// A file of `bytes` zeros, for a capture to be written to.
    pub fn draft(&self, bytes: u64) -> Result<Draft, Error> {
        self.blobs().draft(bytes)
    }

    pub fn tags(&self) -> Result<Vec<String>, Error> {
        self.catalog().read(|sql| sql.column("SELECT tag FROM tags ORDER BY tag", []))
    }

    /// Reads no file, and so checks none.
    pub fn summary(&self, tag: &str) -> Result<Summary, Error> {
        let (_, encoded) = self.row("tag", tag)?.ok_or_else(|| Error::NotFound(tag.into()))?;
        Ok(Manifest::decode(tag, &encoded)?.summary)
    }

    pub fn snapshot(&self, tag: &str) -> Result<Snapshot, Error> {
        Ok(self.load("tag", tag)?.ok_or_else(|| Error::NotFound(tag.into()))?.0)
    }

    /// One whose [files](Contents::files) have been held all along. It need no longer have a tag.
    pub fn reopen(&self, tag: String, manifest: &[u8]) -> Result<Snapshot, Error> {
        let manifest = Manifest::decode(&tag, manifest)?;
        let contents = Contents::open(self.blobs(), &tag, &manifest)?;
        Ok(Snapshot { tag, summary: manifest.summary, contents })
    }

    /// Every snapshot, by tag. A file that many share is checked once.
    pub fn list(&self) -> Result<Vec<Listed>, Error> {
        let (mut is_faulty, mut listed) = (HashMap::new(), Vec::new());
        for tag in self.tags()? {
            let Some((_, encoded)) = self.row("tag", &tag)? else { continue };
            let manifest = Manifest::decode(&tag, &encoded);
            let mut is_suspect = true;
            if let Ok(manifest) = &manifest {
                is_suspect = manifest.summary.check_survived(&tag).is_err();
                for (_, part) in manifest.parts() {
                    if !is_faulty.contains_key(&part.name) {
                        is_faulty.insert(part.name.clone(), self.blobs().open(part)?.is_err());
                    }
                    is_suspect |= is_faulty[&part.name];
                }
            }
            let damage = match is_suspect.then(|| self.snapshot(&tag)) {
                Some(Err(Error::NotFound(_))) => continue,
                checked => checked.and_then(Result::err).map(|error| error.to_string()),
            };
            listed.push(Listed { tag, summary: manifest.ok().map(|it| it.summary), damage });
        }
        Ok(listed)
    }

    /// Starts bringing a snapshot's memory into the page cache, unless this process has done so.
    pub fn prefetch(&self, snapshot: &Snapshot) {
        snapshot.contents.memory.layers.iter().for_each(|layer| self.blobs().prefetch(layer));
    }

    /// Records which pages a child of the snapshot `id` touches first, unless that is known.
    pub fn set_working_set(&self, id: &str, pages: &Runs) -> Result<(), Error> {
        self.update(id, |Snapshot { contents, .. }| {
            let is_new = contents.working_set.is_none();
            if is_new {
                let draft = self.draft(0)?.holding(&pages.encode())?;
                contents.working_set = Some(self.blobs().stage(draft)?);
            }
            Ok(is_new)
        })
    }

    /// Gives back the space of every file that no tag names and no process holds.
    pub fn collect(&self) -> Result<(), Error> {
        self.blobs().names()?.iter().try_for_each(|name| self.blobs().collect(name))
    }

    /// Waits for this process's work in the background.
    pub fn settle(&self) {
        self.background().await_all();
    }

    /// The small records of one kind that callers keep beside snapshots, by name.
    pub fn records(&self, kind: &str) -> Result<Vec<(String, String)>, Error> {
        let query = "SELECT name, body FROM records WHERE kind = ? ORDER BY name";
        self.catalog().read(|sql| sql.rows(query, [kind], |row| Ok((row.get(0)?, row.get(1)?))))
    }

    pub fn record(&self, kind: &str, name: &str) -> Result<Option<String>, Error> {
        let query = "SELECT body FROM records WHERE kind = ? AND name = ?";
        self.catalog().read(|sql| sql.value(query, [kind, name]))
    }

    /// Writes a record durably, or removes it.
    pub fn set_record(&self, kind: &str, name: &str, body: Option<&str>) -> Result<(), Error> {
        self.catalog().write(Survives::PowerLoss, |sql| sql.set_record(kind, name, body))
    }

    /// Writes or removes records, which survive a power loss only after [`Self::sync_records`].
    pub fn note_records(
        &self,
        kind: &str,
        changes: &[(String, Option<String>)],
    ) -> Result<(), Error> {
        self.catalog().write(Survives::Kill, |sql| {
            changes.iter().try_for_each(|(name, body)| sql.set_record(kind, name, body.as_deref()))
        })
    }

    /// It holds up no other write.
    pub fn sync_records(&self) -> Result<(), Error> {
        self.catalog().sync()
    }

    /// By tag, but for those whose manifests cannot be read.
    pub fn summaries(&self) -> Result<Vec<(String, Summary)>, Error> {
        let with_summary = |tag: String| self.summary(&tag).ok().map(|summary| (tag, summary));
        Ok(self.tags()?.into_iter().filter_map(with_summary).collect())
    }

    /// A snapshot, with the manifest that it was read from.
    pub(crate) fn load_by_id(&self, id: &str) -> Result<Option<(Snapshot, Vec<u8>)>, Error> {
        self.load("id", id)
    }

    /// Changes how a snapshot is stored, if it is still there and `change` says that it changed
    /// something. If another change gets in first, `change` is called again.
    pub(crate) fn update(
        &self,
        id: &str,
        change: impl Fn(&mut Snapshot) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        while let Some((mut snapshot, old)) = self.load_by_id(id)? {
            if !change(&mut snapshot)? {
                break;
            }
            let Snapshot { tag, summary, mut contents } = snapshot;
            let survives = match summary.is_durable() {
                true => contents.seal(self.blobs()).map(|()| Survives::PowerLoss)?,
                false => Survives::Kill,
            };
            let manifest = contents.manifest(summary);
            let is_swapped = self.catalog().write(survives, |sql| {
                let swap = "UPDATE tags SET manifest = ? WHERE id = ? AND manifest = ?";
                let is_swapped = sql.change(swap, (manifest.encode(), id, &old))?;
                is_swapped.then(|| sql.set_refs(&tag, Some(&manifest))).transpose()
            })?;
            if let Some(released) = is_swapped {
                released.into_iter().for_each(|name| self.0.chores.add(Chore::Released(name)));
                break;
            }
        }
        Ok(())
    }

    /// Deals with the blobs of a tag that is gone. The next sweep takes whatever this leaves.
    pub(crate) fn release(&self, names: &[String]) {
        let mut heirs = BTreeSet::new();
        for name in names {
            crate::step("collect.untagged");
            match self.blobs().collect(name).and_then(|()| self.sole_user(name)) {
                Ok(heir) => heirs.extend(heir),
                Err(error) => tracing::warn!("an unused snapshot file may be left: {error}"),
            }
        }
        heirs.into_iter().for_each(|id| self.0.chores.add(Chore::Trim(id)));
        self.0.reserve.refill();
    }

    pub(crate) fn chores(&self) -> &Chores {
        &self.0.chores
    }

    pub(crate) fn reserve(&self) -> &Reserve {
        &self.0.reserve
    }

    /// The id of the one snapshot that needs a blob, if there is just one.
    pub(crate) fn sole_user(&self, name: &str) -> Result<Option<String>, Error> {
        let query = "SELECT id FROM refs JOIN tags USING (tag) WHERE name = ? LIMIT 2";
        let mut users = self.catalog().read(|sql| sql.column(query, [name]))?;
        Ok(users.pop().filter(|_| users.is_empty()))
    }

    pub(crate) fn blobs(&self) -> &Blobs {
        &self.0.blobs
    }

    pub(crate) fn catalog(&self) -> &Catalog {
        &self.0.catalog
    }

    pub(crate) fn background(&self) -> &Arc<Background> {
        &self.0.background
    }

    fn do_chore(&self, chore: Chore) -> Result<(), Error> {
        match chore {
            Chore::Released(name) => self.blobs().collect(&name),
            Chore::Trim(id) => self.trim(&id),
            Chore::Compact(id, forks) => self.compact_for_forks(&id, forks),
        }
    }

    fn load(&self, column: &str, key: &str) -> Result<Option<(Snapshot, Vec<u8>)>, Error> {
        loop {
            let Some((tag, encoded)) = self.row(column, key)? else { return Ok(None) };
            let manifest = Manifest::decode(&tag, &encoded)?;
            manifest.summary.check_survived(&tag)?;
            match Contents::open(self.blobs(), &tag, &manifest) {
                Ok(contents) => {
                    return Ok(Some((
                        Snapshot { tag, summary: manifest.summary, contents },
                        encoded,
                    )));
                }
                // Files go missing, rightly, when their tag has just been deleted or compacted.
                Err(_) if self.row(column, key)?.is_none_or(|(_, now)| now != encoded) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn row(&self, column: &str, key: &str) -> Result<Option<(String, Vec<u8>)>, Error> {
        let query = format!("SELECT tag, manifest FROM tags WHERE {column} = ?");
        let read = |row: &rusqlite::Row| Ok((row.get(0)?, row.get(1)?));
        Ok(self.catalog().read(|sql| sql.rows(&query, [key], read))?.pop())
    }
}
