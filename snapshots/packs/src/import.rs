//! A pack on its way into a store, from wherever it is.

use std::io;

use warmfork_registry::Descriptor;
use warmfork_snapshots::{Arrival, Portable, Snapshot, Store};

use crate::artifact::{self, Config, Manifest, Packed};
use crate::error::{Error, failed_to};
use crate::{Import, Progress, Transfer, export, part, workers};

pub(crate) trait Source: Sync {
    /// For progress.
    const VERB: &str;

    /// A blob whose descriptor has been checked. Its bytes match its digest.
    fn read(&self, blob: &Descriptor) -> Result<Vec<u8>, Error>;

    /// Whether an earlier try left a blob on this host.
    fn has_kept(&self, blob: &Descriptor) -> bool;
}

/// One part of a file that the store lacks.
struct Job<'a> {
    /// Among the missing files.
    file: usize,
    part: &'a Descriptor,
    target: part::Target<'a>,
}

pub(crate) fn import<S: Source>(
    store: &Store,
    (source, manifest): (&S, &Manifest),
    options: Import,
    progress: Progress,
) -> Result<(Snapshot, Transfer), Error> {
    let config: Config = artifact::from_json("config", &source.read(&manifest.config)?)?;
    let tag = options.tag.as_ref().unwrap_or(&config.tag);
    [&config.tag, tag].into_iter().try_for_each(|tag| artifact::check_tag(tag))?;
    let portable =
        Portable::decode(tag, source.read(manifest.snapshot())?).map_err(Error::of_arrival)?;
    let files = manifest.files(&config, &portable)?;
    (options.check)(tag, portable.summary()).map_err(Error::Refused)?;

    let mut arrival = Arrival::new(store, &portable, tag, options.replace);
    let (names, mut transfer) = (arrival.missing()?, Transfer::default());
    let mut missing = Vec::new();
    for ((name, length), packed) in portable.files().into_iter().zip(&files) {
        match names.contains(&name) {
            true => missing.push((name, length, packed)),
            false => packed.parts.iter().for_each(|part| transfer.count(part.size, false)),
        }
    }
    check_room(store, missing.iter().map(|(.., packed)| packed.data_bytes).sum())?;
    fill(store, source, &missing, &mut arrival, |index, count, (bytes, has_moved)| {
        transfer.count(bytes, has_moved);
        transfer.report(progress, S::VERB, index, count);
    })?;
    let snapshot = arrival.finish().map_err(Error::of_arrival)?;
    // Only now, so that a refused pack leaves no record. A lost one only makes a push compress.
    let _ = missing.iter().try_for_each(|(name, _, packed)| export::remember(store, name, packed));
    Ok((snapshot, transfer))
}

/// Writes the files that are missing, each given by its name and length, and admits them.
fn fill(
    store: &Store,
    source: &impl Source,
    missing: &[(&str, u64, &Packed)],
    arrival: &mut Arrival,
    mut on_part: impl FnMut(usize, usize, (u64, bool)),
) -> Result<(), Error> {
    let drafts = missing.iter().map(|&(_, length, _)| store.draft(length).map(Some));
    let mut drafts = drafts.collect::<Result<Vec<_>, _>>()?;
    let open: Vec<_> = drafts.iter().flatten().map(|draft| draft.file().clone()).collect();
    let (mut jobs, folder) = (Vec::new(), store.blob_directory());
    for (index, (&(name, length, packed), file)) in missing.iter().zip(&open).enumerate() {
        for (part, before) in packed.parts.iter().zip((0..).step_by(part::DATA_BYTES as usize)) {
            let data_bytes = part::DATA_BYTES.min(packed.data_bytes - before);
            let target = part::Target { name, file, folder, length, data_bytes };
            jobs.push(Job { file: index, part, target });
        }
    }
    let mut admit = |file: usize| {
        let Some(draft) = drafts[file].take() else { return Ok(()) };
        // The handle that is kept above would keep the draft's lock, and the collector away.
        let admitted = arrival.admit(missing[file].0, draft);
        let _ = open[file].unlock();
        admitted.map_err(Error::of_arrival)
    };
    let write = |job: &Job| {
        let has_moved = !source.has_kept(job.part);
        part::decode(&source.read(job.part)?, &job.target).map(|()| (job.part.size, has_moved))
    };
    workers::in_order(&jobs, write, |index, done| {
        on_part(index, jobs.len(), done);
        let is_last = jobs.get(index + 1).is_none_or(|next| next.file != jobs[index].file);
        if is_last { admit(jobs[index].file) } else { Ok(()) }
    })?;
    // A file of zeros has no parts.
    (0..missing.len()).try_for_each(admit)
}

/// A small pack can expand to a great deal, and a full disk hurts whatever else runs here.
fn check_room(store: &Store, bytes: u64) -> Result<(), Error> {
    let folder = store.blob_directory();
    let check = || {
        let disk = rustix::fs::statvfs(folder)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        // A filesystem that keeps no count gives zeros.
        if bytes <= free || disk.f_blocks == 0 {
            return Ok(());
        }
        let reason = format!("it needs {} MiB, and {} MiB are free", bytes >> 20, free >> 20);
        Err(io::Error::new(io::ErrorKind::StorageFull, reason))
    };
    check().map_err(failed_to("fit the snapshot in", folder))
}
