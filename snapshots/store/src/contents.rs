//! A snapshot's files, held open.

use std::fs::File;
use std::sync::Arc;

use warmfork_layers::{Kind, Map, Runs, Stack};

use crate::blob::{Blob, BlobRef, Draft};
use crate::blobs::{Blobs, Checked};
use crate::compaction::GROWTH_PER_COPIED_BYTE;
use crate::error::{Error, failed_to};
use crate::manifest::{Manifest, StackRef, Summary};

#[derive(Debug, Clone)]
pub struct Contents {
    /// The engine's own record of vCPUs and devices.
    pub state: Arc<Blob>,
    pub memory: Layered,
    /// Its bottom layer is the image.
    pub disk: Layered,
    /// The pages that a child touches first, where they have to be fetched.
    pub working_set: Option<Arc<Blob>>,
    /// Without a VM, the files that each step of a build changed in the image, oldest first.
    pub edits: Vec<Arc<Blob>>,
}

/// Memory or a disk.
#[derive(Debug, Clone)]
pub struct Layered {
    pub map: Arc<Map>,
    pub map_blob: Arc<Blob>,
    pub layers: Vec<Arc<Blob>>,
    /// What branches have added that compaction has not yet spent.
    pub(crate) grown_bytes: u64,
}

impl Contents {
    pub(crate) fn open(blobs: &Blobs, tag: &str, manifest: &Manifest) -> Result<Self, Error> {
        Self::of(tag, manifest, |part| blobs.open(part))
    }

    pub(crate) fn of(
        tag: &str,
        manifest: &Manifest,
        open: impl Fn(&BlobRef) -> Result<Checked, Error>,
    ) -> Result<Self, Error> {
        let damaged = |reason| Error::Damaged { tag: tag.into(), reason };
        let blob = |part: &BlobRef| {
            open(part)?.map_err(|fault| {
                let listed = manifest.parts().into_iter().find(|(_, it)| *it == part);
                damaged(format!("its {} file {fault}", listed.unwrap_or(("", part)).0))
            })
        };
        let layered = |stack: &StackRef| {
            let map_blob = blob(&stack.map)?;
            let map = Stack::read_map(&map_blob.file)
                .map_err(|error| damaged(format!("a map of its layers is unreadable: {error}")))?;
            if map.kinds().len() != stack.layers.len() {
                return Err(damaged("a map does not fit its layers".into()));
            }
            let layers = stack.layers.iter().map(blob).collect::<Result<_, _>>()?;
            Ok(Layered { map: map.into(), map_blob, layers, grown_bytes: stack.grown_bytes })
        };
        Ok(Self {
            state: blob(&manifest.state)?,
            memory: layered(&manifest.memory)?,
            disk: layered(&manifest.disk)?,
            working_set: manifest.working_set.as_ref().map(blob).transpose()?,
            edits: manifest.edits.iter().map(blob).collect::<Result<_, _>>()?,
        })
    }

    /// A copy of one's descriptor keeps it in the store after this process is gone, until that copy
    /// is closed or unlocked.
    pub fn files(&self) -> impl Iterator<Item = &File> {
        let stacks = [&self.memory, &self.disk].into_iter();
        let layers = stacks.flat_map(|it| it.layers.iter().chain([&it.map_blob]));
        let others = [&self.state].into_iter().chain(&self.working_set).chain(&self.edits);
        layers.chain(others).map(|blob| &*blob.file)
    }

    pub(crate) fn manifest(&self, summary: Summary) -> Manifest {
        let stack = |layered: &Layered| StackRef {
            map: layered.map_blob.reference.clone(),
            layers: layered.layers.iter().map(|layer| layer.reference.clone()).collect(),
            grown_bytes: layered.grown_bytes,
        };
        Manifest {
            summary,
            state: self.state.reference.clone(),
            memory: stack(&self.memory),
            disk: stack(&self.disk),
            working_set: self.working_set.as_ref().map(|blob| blob.reference.clone()),
            edits: self.edits.iter().map(|blob| blob.reference.clone()).collect(),
        }
    }

    /// Puts every file, and its name, on the disk.
    pub(crate) fn seal(&mut self, blobs: &Blobs) -> Result<(), Error> {
        let stacks = [&mut self.memory, &mut self.disk];
        let layers =
            stacks.into_iter().flat_map(|it| it.layers.iter_mut().chain([&mut it.map_blob]));
        let others = self.working_set.iter_mut().chain(&mut self.edits);
        for blob in layers.chain([&mut self.state]).chain(others) {
            *blob = blobs.seal(blob)?;
        }
        blobs.sync_names().map(|()| crate::step("store.sealed"))
    }
}

impl Layered {
    pub fn stack(&self) -> Stack {
        let blobs = [&self.map_blob].into_iter().chain(&self.layers);
        Stack::new(self.map.clone(), blobs.map(|blob| blob.file.clone()).collect())
    }

    pub(crate) fn flat(
        blobs: &Blobs,
        layer: Arc<Blob>,
        size: u64,
        kind: Kind,
    ) -> Result<Self, Error> {
        Self::new(blobs, Map::flat(size, kind), vec![layer], 0)
    }

    /// This, under `runs` of `draft`.
    pub(crate) fn with_layer(
        &self,
        blobs: &Blobs,
        draft: Draft,
        runs: &Runs,
    ) -> Result<Self, Error> {
        if runs.is_empty() {
            return Ok(self.clone());
        }
        let (top, (map, kept)) = (blobs.stage(draft)?, self.map.with_layer(runs));
        let layers = kept.iter().map(|&index| self.layers.get(index).unwrap_or(&top).clone());
        Self::new(blobs, map, layers.collect(), self.grown_bytes + runs.bytes())
    }

    /// The same bytes, with `runs` copied into one new layer.
    pub(crate) fn with_copy_of(&self, blobs: &Blobs, runs: &Runs) -> Result<Self, Error> {
        let draft = blobs.draft(self.map.size())?;
        let copied = self.stack().copy_into(runs, &draft.file);
        copied.map_err(failed_to("copy layers to", &draft.path))?;
        let grown_bytes = self.grown_bytes.saturating_sub(runs.bytes() * GROWTH_PER_COPIED_BYTE);
        Ok(Self { grown_bytes, ..self.with_layer(blobs, draft, runs)? })
    }

    fn new(
        blobs: &Blobs,
        map: Map,
        layers: Vec<Arc<Blob>>,
        grown_bytes: u64,
    ) -> Result<Self, Error> {
        let map_blob = blobs.stage(blobs.draft(0)?.holding(&map.encode())?)?;
        Ok(Self { map: map.into(), map_blob, layers, grown_bytes })
    }
}
