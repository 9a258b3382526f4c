//! A snapshot on its way out, and the store's memory of what its files' parts came to.

use std::sync::Arc;

use warmfork_layers::Runs;
use warmfork_registry::Descriptor;
use warmfork_snapshots::{Blob, Portable, Store};

use crate::artifact::{self, Config, Listed, MAX_PARTS, Manifest, Packed};
use crate::error::{Error, failed_to};
use crate::part;

/// The kind of record, by a blob's name, that spares a push from compressing it only to learn that
/// the registry has it.
const RECORDS: &str = "packed";

/// Holds the snapshot's files, so its tag may be deleted meanwhile.
pub(crate) struct Export<'a> {
    tag: &'a str,
    pub portable: Portable,
    /// In the order of their names.
    pub blobs: Vec<Arc<Blob>>,
}

/// A part that is yet to be compressed.
pub(crate) struct Job<'a> {
    /// Among the export's blobs.
    pub index: usize,
    blob: &'a Blob,
    pub runs: Runs,
}

impl<'a> Export<'a> {
    pub fn open(store: &Store, tag: &'a str) -> Result<Self, Error> {
        artifact::check_tag(tag)?;
        let (portable, blobs) = store.export(tag)?;
        Ok(Self { tag, portable, blobs })
    }

    /// The parts of the files that `known`, which has an entry for each, lacks.
    pub fn jobs(&self, known: &[Option<Packed>]) -> Result<Vec<Job<'_>>, Error> {
        let mut jobs = Vec::new();
        for (index, blob) in self.blobs.iter().enumerate().filter(|it| known[it.0].is_none()) {
            let parts = part::cut(blob.file()).map_err(failed_to("read", blob.path()))?;
            jobs.extend(parts.into_iter().map(|runs| Job { index, blob, runs }));
        }
        match jobs.len() + known.iter().flatten().map(|it| it.parts.len()).sum::<usize>() {
            ..=MAX_PARTS => Ok(jobs),
            parts => Err(Error::TooLarge { tag: self.tag.into(), parts, most: MAX_PARTS }),
        }
    }

    /// The config, and the OCI manifest.
    pub fn describe(&self, files: &[Option<Packed>]) -> (Vec<u8>, Manifest) {
        let listed = |(blob, file): (&Arc<Blob>, &Option<Packed>)| Listed {
            name: blob.name().into(),
            data_bytes: file.as_ref().map_or(0, |file| file.data_bytes),
        };
        let listed = self.blobs.iter().zip(files).map(listed).collect();
        let config = artifact::to_json(&Config { tag: self.tag.into(), files: listed });
        let parts = files.iter().flatten().flat_map(|file| file.parts.iter().cloned());
        let manifest = Manifest::new(&config, self.portable.encoded(), parts);
        (config, manifest)
    }
}

impl Job<'_> {
    pub fn compress(&self) -> Result<(Descriptor, Vec<u8>), Error> {
        let bytes = part::encode(self.blob.name(), self.blob.file(), &self.runs);
        let bytes = bytes.map_err(failed_to("read", self.blob.path()))?;
        Ok((artifact::describe_part(&bytes), bytes))
    }

    /// Adds what this came to, after the earlier parts of its file.
    pub fn add_to(&self, files: &mut [Option<Packed>], part: Descriptor) {
        let file = files[self.index].get_or_insert(Packed { data_bytes: 0, parts: Vec::new() });
        file.data_bytes += self.runs.bytes();
        file.parts.push(part);
    }
}

pub(crate) fn recall(store: &Store, name: &str) -> Result<Option<Packed>, Error> {
    Ok(store.record(RECORDS, name)?.and_then(|body| serde_json::from_str(&body).ok()))
}

/// Only for parts that were made from the blob, or were seen to give it.
pub(crate) fn remember(store: &Store, name: &str, file: &Packed) -> Result<(), Error> {
    if recall(store, name)?.as_ref() != Some(file) {
        let body = serde_json::to_string(file).expect("it is plain data");
        store.set_record(RECORDS, name, Some(&body))?;
    }
    Ok(())
}

/// Drops the records of blobs that the store no longer has.
pub(crate) fn forget_collected(store: &Store) -> Result<(), Error> {
    for (name, _) in store.records(RECORDS)? {
        if !store.blob_directory().join(&name).exists() {
            store.set_record(RECORDS, &name, None)?;
        }
    }
    Ok(())
}
