//! Tags over blobs.

use std::collections::HashSet;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::blobs::{Blob, Blobs};
use crate::catalog::Catalog;
use crate::error::{Error, failed_to};
use crate::manifest::{Machine, Manifest, Origin};

#[derive(Debug)]
pub struct Store {
    blob_directory: PathBuf,
    catalog: Catalog,
}

/// A checked snapshot. Its files stay while this is held, even if its tag is deleted.
#[derive(Debug)]
pub struct Snapshot {
    pub tag: String,
    pub manifest: Manifest,
    pub state: Blob,
    pub memory: Blob,
    pub image: Arc<Blob>,
    pub disk: Blob,
}

/// What an engine captured, before it is stored.
#[derive(Debug)]
pub struct Captured {
    pub origin: Origin,
    pub machine: Machine,
    pub state: File,
    pub memory: File,
    pub image: Arc<Blob>,
    pub disk: File,
}

impl Store {
    pub fn open(root: &Path) -> Result<Self, Error> {
        let blob_directory = root.join("blobs");
        // Snapshots hold whatever their guests held.
        let create = DirBuilder::new().recursive(true).mode(0o700).create(&blob_directory);
        create.map_err(failed_to("make", &blob_directory))?;
        let lock = File::open(&blob_directory).and_then(|folder| folder.lock().map(|()| folder));
        let _lock = lock.map_err(failed_to("open", &blob_directory))?;
        Ok(Self { catalog: Catalog::open(&root.join("catalog.db"))?, blob_directory })
    }

    pub fn blob_directory(&self) -> &Path {
        &self.blob_directory
    }

    /// Takes a copy of a root filesystem, so that later changes to `path` break no snapshot.
    pub fn import_image(&self, path: &Path) -> Result<Blob, Error> {
        self.blobs().import(path)
    }

    pub fn tags(&self) -> Result<Vec<String>, Error> {
        Ok(self.catalog.manifests()?.into_iter().map(|(tag, _)| tag).collect())
    }

    pub fn contains(&self, tag: &str) -> Result<bool, Error> {
        Ok(self.catalog.manifest(tag)?.is_some())
    }

    pub fn manifest(&self, tag: &str) -> Result<Manifest, Error> {
        let bytes = self.catalog.manifest(tag)?.ok_or_else(|| Error::NotFound(tag.into()))?;
        Manifest::decode(tag, &bytes)
    }

    pub fn snapshot(&self, tag: &str) -> Result<Snapshot, Error> {
        let manifest = self.manifest(tag)?;
        let [state, memory, image, disk] = manifest.parts().map(|(part, reference)| {
            self.blobs().open(reference)?.or_else(|fault| {
                // Files go missing, rightly, when their tag has just been deleted.
                self.manifest(tag)?;
                Err(Error::Damaged { tag: tag.into(), reason: format!("its {part} file {fault}") })
            })
        });
        let (state, memory, image, disk) = (state?, memory?, Arc::new(image?), disk?);
        Ok(Snapshot { tag: tag.into(), manifest, state, memory, image, disk })
    }

    /// Stores a capture durably, and only then gives it its tag.
    pub fn publish(&self, tag: &str, captured: Captured) -> Result<Snapshot, Error> {
        let Captured { origin, machine, state, memory, image, disk } = captured;
        let [state, memory, disk] = [state, memory, disk].map(|file| self.blobs().add(&file));
        let (state, memory, disk) = (state?, memory?, disk?);
        let manifest = Manifest {
            origin,
            machine,
            state: state.reference.clone(),
            memory: memory.reference.clone(),
            image: image.reference.clone(),
            disk: disk.reference.clone(),
        };
        if !self.catalog.add_tag(tag, &manifest.encode())? {
            return Err(Error::Exists(tag.into()));
        }
        Ok(Snapshot { tag: tag.into(), manifest, state, memory, image, disk })
    }

    pub fn delete(&self, tag: &str) -> Result<(), Error> {
        if !self.catalog.remove_tag(tag)? {
            return Err(Error::NotFound(tag.into()));
        }
        self.collect()
    }

    /// Gives back the space of files that no tag names and no process holds.
    pub fn collect(&self) -> Result<(), Error> {
        let collected = self.blobs().collect(|| {
            let mut digests = HashSet::new();
            for (tag, bytes) in self.catalog.manifests()? {
                let manifest = Manifest::decode(&tag, &bytes)?;
                digests.extend(manifest.parts().map(|(_, part)| part.digest.clone()));
            }
            Ok(digests)
        });
        match collected {
            // Any file may belong to a manifest that cannot be read, so all are kept.
            Err(Error::Damaged { .. } | Error::TooNew(_)) => Ok(()),
            other => other,
        }
    }

    fn blobs(&self) -> Blobs<'_> {
        Blobs { directory: &self.blob_directory, catalog: &self.catalog }
    }
}
