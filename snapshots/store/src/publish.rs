//! Making a snapshot of a capture, and making it durable.

use std::sync::Arc;
use std::time::Duration;

use warmfork_layers::{Kind, Runs, sparse};

use crate::background::{self, Ticket};
use crate::catalog::Survives;
use crate::compaction::Plan;
use crate::error::Error;
use crate::{Blob, Contents, Draft, Layered, Machine, Origin, Snapshot, Store, Summary};
use crate::{lineage, random_name};

/// Each stroke adds up to two mappings, of the 65,530 that Linux allows a process.
const MAX_MEMORY_STROKES: usize = 30_000;
/// Keeps a map under its size cap.
const MAX_DISK_STROKES: usize = 8_000_000;
/// In seconds, before each try. A disk is often full only while some other branch fails.
const SEAL_DELAYS: [u64; 4] = [0, 1, 4, 10];

/// What an engine captured.
#[derive(Debug)]
pub struct Captured {
    pub origin: Origin,
    pub machine: Machine,
    pub base: Base,
    pub state: Draft,
    pub memory: Change,
    pub disk: Change,
}

/// What a guest's changes are changes to.
#[derive(Debug)]
pub enum Base {
    /// Blank memory, and this disk.
    Image(Arc<Blob>),
    Snapshot(Arc<Snapshot>),
}

/// The bytes that changed, each at its own offset in a file as long as the whole.
#[derive(Debug)]
pub struct Change {
    pub draft: Draft,
    pub runs: Runs,
}

/// Where a new snapshot goes.
#[derive(Debug, Clone, Default)]
pub struct Naming {
    pub tag: String,
    /// Ids, nearest first. The first that still has a tag is its parent.
    pub parents: Vec<String>,
    /// Whether it is a dependent of the first of those: see [`crate::Dependents`].
    pub is_linked: bool,
    /// The id of the one snapshot that it may take the tag from.
    pub replaces: Option<String>,
    /// Whether it is durable before it is tagged, and not soon after.
    pub is_durable: bool,
}

impl Naming {
    /// A snapshot with no parent, which is durable before it is tagged.
    pub fn durable(tag: impl Into<String>) -> Self {
        Self { tag: tag.into(), is_durable: true, ..Self::default() }
    }
}

impl Store {
    /// Tags a capture, whole or not at all. It hashes and syncs nothing unless it must be durable
    /// at once.
    pub fn publish(&self, naming: &Naming, captured: Captured) -> Result<Snapshot, Error> {
        let Captured { origin, machine, base, state, mut memory, disk } = captured;
        let blobs = self.blobs();
        let (memory_layers, disk_base, working_set) = match base {
            Base::Image(image) => {
                let (layer, disk_bytes) = (blobs.stage(memory.draft)?, image.bytes());
                let flat = Layered::flat(blobs, layer.clone(), layer.bytes(), Kind::Plain)?;
                (flat, Layered::flat(blobs, image, disk_bytes, Kind::Plain)?, None)
            }
            Base::Snapshot(snapshot) => {
                let base = self.latest_contents(&snapshot);
                memory.drop_unchanged(&base.memory)?;
                let layers = base.memory.with_layer(blobs, memory.draft, &memory.runs)?;
                (layers, base.disk, base.working_set)
            }
        };
        let within_limits = |layered: Layered, max_strokes| match layered.map.must_copy(max_strokes)
        {
            Some(runs) => layered.with_copy_of(blobs, &runs),
            None => Ok(layered),
        };
        let disk_layers = disk_base.with_layer(blobs, disk.draft, &disk.runs)?;
        let contents = Contents {
            state: blobs.stage(state)?,
            memory: within_limits(memory_layers, MAX_MEMORY_STROKES)?,
            disk: within_limits(disk_layers, MAX_DISK_STROKES)?,
            working_set,
            edits: Vec::new(),
        };
        let summary = Summary {
            id: random_name(),
            origin,
            machine,
            memory_changed_bytes: memory.runs.bytes(),
            disk_changed_bytes: disk.runs.bytes(),
            unsynced_in_boot: None,
        };
        self.tag(naming, summary, contents)
    }

    /// Tags a new snapshot that shares every file of `base`, with `edits` on top.
    pub fn derive(
        &self,
        naming: &Naming,
        base: &Snapshot,
        (origin, machine): (Origin, Machine),
        edits: Option<Draft>,
    ) -> Result<Snapshot, Error> {
        let mut contents = self.latest_contents(base);
        let mut summary = Summary { id: random_name(), origin, machine, ..base.summary.clone() };
        if let Some(edits) = edits.map(|draft| self.blobs().stage(draft)).transpose()? {
            summary.disk_changed_bytes = edits.bytes();
            contents.edits.push(edits);
        }
        self.tag(naming, summary, contents)
    }

    /// Returns once a snapshot would survive a power loss.
    pub fn make_durable(&self, tag: &str) -> Result<Snapshot, Error> {
        self.seal(&self.snapshot(tag)?.summary.id)?;
        self.snapshot(tag)
    }

    /// Starts to make durable what a killed process left.
    pub fn resume_sealing(&self) -> Result<(), Error> {
        for (_, summary) in self.summaries()?.into_iter().filter(|(_, it)| !it.is_durable()) {
            self.finish_later(summary.id, self.background().begin_seal(), None);
        }
        Ok(())
    }

    pub(crate) fn tag(
        &self,
        naming: &Naming,
        mut summary: Summary,
        mut contents: Contents,
    ) -> Result<Snapshot, Error> {
        crate::step("store.staged");
        if naming.is_durable {
            contents.seal(self.blobs())?;
        }
        summary.set_durable(naming.is_durable);
        let (manifest, tag) = (contents.manifest(summary.clone()), &naming.tag);
        let turn = self.background().begin_seal();
        let plan = Plan::of(&contents).map(|_| self.background().begin_compaction(&summary.id));
        let is_final = naming.is_durable || naming.replaces.is_some();
        let survives = if is_final { Survives::PowerLoss } else { Survives::Kill };
        let released = self.catalog().write(survives, |sql| {
            let released = match sql.value::<String>("SELECT id FROM tags WHERE tag = ?", [tag])? {
                None => Vec::new(),
                old if old == naming.replaces => lineage::remove(sql, tag)?,
                Some(_) => return Err(Error::Exists(tag.clone())),
            };
            lineage::add(sql, naming, &manifest).map(|()| released)
        })?;
        crate::step("store.tagged");
        self.finish_later(summary.id.clone(), turn, plan);
        self.release(&released);
        Ok(Snapshot { tag: tag.clone(), summary, contents })
    }

    /// A child is built on its base as compaction left it, or each would be compacted anew.
    fn latest_contents(&self, base: &Snapshot) -> Contents {
        self.background().await_compaction(&base.summary.id);
        match self.load_by_id(&base.summary.id) {
            Ok(Some((latest, _))) => latest.contents,
            _ => base.contents.clone(),
        }
    }

    fn finish_later(&self, id: String, turn: Ticket, compaction: Option<Ticket>) {
        let store = self.clone();
        background::spawn(move || {
            if let Some(Err(error)) = compaction.map(|_held| store.compact_in_place(&id)) {
                tracing::warn!("a snapshot was not compacted: {error}");
            }
            for delay in SEAL_DELAYS {
                std::thread::sleep(Duration::from_secs(delay));
                match store.seal(&id) {
                    Err(error @ Error::Damaged { .. }) => return tracing::error!("{error}"),
                    Err(error) => tracing::warn!("a snapshot is not durable yet: {error}"),
                    Ok(()) => break,
                }
            }
            drop(turn);
        });
    }

    fn seal(&self, id: &str) -> Result<(), Error> {
        self.update(id, |snapshot| {
            let was_durable = snapshot.summary.is_durable();
            snapshot.summary.set_durable(true);
            Ok(!was_durable)
        })
    }
}

impl Change {
    /// About half of a small step's dirty pages are as they were: reference counts that went up
    /// and down, page tables that were only walked, and pages that userfaultfd brought in.
    /// Some of them stay, where they lie in a long run of new ones.
    fn drop_unchanged(&mut self, base: &Layered) -> Result<(), Error> {
        let changed = self.draft.fill(|file| base.stack().likely_differences(file, &self.runs))?;
        self.draft.fill(|file| sparse::punch(file, &self.runs.without(&changed)))?;
        self.runs = changed;
        Ok(())
    }
}
