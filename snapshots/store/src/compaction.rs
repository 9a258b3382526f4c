//! Copying layers, so that a snapshot is cheaper to fork or takes less space. No byte changes.

use warmfork_layers::{Kind, Runs, compressed};

use crate::background::Chore;
use crate::blobs::Blobs;
use crate::{Contents, Error, Layered, Naming, Origin, Snapshot, Store, Summary, random_name};

/// Compaction may store one byte for this many that branches have added.
pub(crate) const GROWTH_PER_COPIED_BYTE: u64 = 4;
/// Most snapshots are forked once at most, so a new one may spend only a part of that.
const GROWTH_PER_BYTE_OF_NEW: u64 = 24;
/// What each fork of a snapshot adds to that.
const BYTES_PER_FORK: u64 = 1 << 20;
/// What a copy must take off a map's cost. A snapshot that is forked again settles for less: the
/// crumbs that would halve its cost may be those that an ancestor has already gathered.
const PERCENT_SAVED_OF_NEW: usize = 50;
const PERCENT_SAVED_OF_FORKED: usize = 20;

/// What to copy of memory, and of the disk.
pub(crate) struct Plan([Option<Runs>; 2]);

impl Plan {
    /// The plan that makes forks cheaper, if one is worth its space.
    pub fn of(contents: &Contents) -> Option<Self> {
        Self::by(contents, |it| {
            it.map.worth_copying(it.grown_bytes / GROWTH_PER_BYTE_OF_NEW, PERCENT_SAVED_OF_NEW)
        })
    }

    fn by(contents: &Contents, choose: impl Fn(&Layered) -> Option<Runs>) -> Option<Self> {
        let copies = [&contents.memory, &contents.disk].map(choose);
        copies.iter().any(Option::is_some).then_some(Self(copies))
    }

    fn carry_out(self, blobs: &Blobs, contents: &mut Contents) -> Result<bool, Error> {
        for (layered, runs) in [&mut contents.memory, &mut contents.disk].into_iter().zip(self.0) {
            if let Some(runs) = runs {
                *layered = layered.with_copy_of(blobs, &runs)?;
            }
        }
        Ok(true)
    }
}

impl Store {
    /// Copies `from` as `to`, with one layer of memory and one of disk changes.
    pub fn compact(&self, from: &str, to: &str, compress: bool) -> Result<Snapshot, Error> {
        let (Snapshot { summary, mut contents, .. }, blobs) = (self.snapshot(from)?, self.blobs());
        let (memory, draft) = (contents.memory.stack(), blobs.draft(0)?);
        let kind = if compress { Kind::Compressed } else { Kind::Plain };
        draft.fill(|file| match kind {
            Kind::Compressed => compressed::write(&memory, file),
            Kind::Plain => memory.flatten_into(file),
        })?;
        contents.memory = Layered::flat(blobs, blobs.stage(draft)?, memory.size(), kind)?;
        contents.disk = contents.disk.with_copy_of(blobs, &contents.disk.map.shown_of(|_| true))?;
        contents.working_set = None;
        let origin = Origin {
            created_at_unix: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            branched_from: Some(format!("compact:{from}")),
            heritage: summary.origin.heritage.clone(),
            ..Origin::default()
        };
        let summary = Summary {
            id: random_name(),
            origin,
            memory_changed_bytes: contents.memory.layers[0].stored_bytes(),
            disk_changed_bytes: contents.disk.map.shown_of(|_| true).bytes(),
            ..summary
        };
        self.tag(&Naming::durable(to), summary, contents)
    }

    /// Tells of a snapshot that is forked again and again by mapping its memory. That may earn it
    /// a cheaper map, in the background.
    pub fn note_forks(&self, id: &str, forks: u64) {
        self.chores().add(Chore::Compact(id.into(), forks));
    }

    pub(crate) fn compact_for_forks(&self, id: &str, forks: u64) -> Result<(), Error> {
        self.update(id, |Snapshot { contents, .. }| {
            let budget =
                contents.memory.grown_bytes / GROWTH_PER_COPIED_BYTE + forks * BYTES_PER_FORK;
            let runs = contents.memory.map.worth_copying(budget, PERCENT_SAVED_OF_FORKED);
            let plan = runs.map(|runs| Plan([Some(runs), None]));
            plan.map_or(Ok(false), |plan| plan.carry_out(self.blobs(), contents))
        })
    }

    pub(crate) fn compact_in_place(&self, id: &str) -> Result<(), Error> {
        self.update(id, |Snapshot { contents, .. }| {
            Plan::of(contents).map_or(Ok(false), |plan| plan.carry_out(self.blobs(), contents))
        })
    }

    /// Lets go of layers that only this snapshot keeps, and of which it shows at most half.
    pub(crate) fn trim(&self, id: &str) -> Result<(), Error> {
        self.update(id, |Snapshot { contents, .. }| {
            let plan = Plan::by(contents, |layered| {
                let is_wasteful = |(layer, shown): (&std::sync::Arc<crate::Blob>, u64)| {
                    2 * shown <= layer.stored_bytes()
                        && self.sole_user(&layer.reference.name).is_ok_and(|user| user.is_some())
                };
                let layers = layered.layers.iter().zip(layered.map.shown_bytes());
                let wasteful: Vec<_> = layers.map(is_wasteful).collect();
                Some(layered.map.shown_of(|layer| wasteful[layer])).filter(|runs| !runs.is_empty())
            });
            plan.map_or(Ok(false), |plan| plan.carry_out(self.blobs(), contents))
        })
    }
}
