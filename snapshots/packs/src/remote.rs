//! A pack in a registry.

use std::fs;
use std::path::Path;

use warmfork_registry::media_type::OCI_MANIFEST;
use warmfork_registry::{Client, Descriptor, Error as RegistryError, Repository, digest_of};
use warmfork_snapshots::{Snapshot, Store};

use crate::artifact::{self, Manifest, hex_of};
use crate::error::{Error, failed_to};
use crate::export::{self, Export, Job};
use crate::import::{self, Source};
use crate::pulls::Downloads;
use crate::{Import, Progress, Transfer, workers};

/// Sends the parts that the repository lacks, and then the manifest, which alone makes it appear.
pub fn push(
    store: &Store,
    tag: &str,
    reference: &str,
    progress: Progress,
) -> Result<Transfer, Error> {
    let (repository, export) = (open(reference)?, Export::open(store, tag)?);
    let send = |digest: &str, bytes: &[u8]| match repository.has_blob(digest)? {
        true => Ok::<_, Error>(false),
        false => Ok(repository.put_blob(digest, bytes).map(|()| true)?),
    };
    // First, so that a wrong name or password is found before anything is compressed.
    send(&digest_of(export.portable.encoded()), export.portable.encoded())?;

    let (mut files, mut transfer) = (Vec::new(), Transfer::default());
    let recall_if_sent = |name: &&str| {
        let file = export::recall(store, name)?;
        for part in file.iter().flat_map(|file| &file.parts) {
            if !repository.has_blob(&part.digest)? {
                return Ok(None);
            }
        }
        Ok(file)
    };
    let names: Vec<_> = export.blobs.iter().map(|blob| blob.name()).collect();
    workers::in_order(&names, recall_if_sent, |_, file| {
        file.iter().flat_map(|file| &file.parts).for_each(|part| transfer.count(part.size, false));
        files.push(file);
        Ok(())
    })?;

    let jobs = export.jobs(&files)?;
    let compress_and_send = |job: &Job| {
        let (part, bytes) = job.compress()?;
        send(&part.digest, &bytes).map(|has_moved| (part, has_moved))
    };
    workers::in_order(&jobs, compress_and_send, |index, (part, has_moved)| {
        transfer.count(part.size, has_moved);
        transfer.report(progress, "pushed", index, jobs.len());
        let file = jobs[index].index;
        jobs[index].add_to(&mut files, part);
        let is_last = jobs.get(index + 1).is_none_or(|next| next.index != file);
        let whole = files[file].as_ref().filter(|_| is_last);
        whole.map_or(Ok(()), |whole| export::remember(store, names[file], whole))
    })?;
    let (config, manifest) = export.describe(&files);
    send(&manifest.config.digest, &config)?;
    let digest = repository.put_manifest(OCI_MANIFEST, &artifact::to_json(&manifest))?;
    Ok(Transfer { digest: Some(digest), ..transfer })
}

/// Fetches the files that the store lacks, and tags the snapshot. What an interrupted pull has
/// fetched is kept for the next, or for [`crate::prune`].
pub fn pull(
    store: &Store,
    reference: &str,
    options: Import,
    progress: Progress,
) -> Result<(Snapshot, Transfer), Error> {
    let repository = open(reference)?;
    let (own, encoded) = repository.manifest()?;
    let manifest = Manifest::decode(&encoded)?;
    let downloads = Downloads::claim(store, hex_of(&own), progress)?;
    let source = Remote { repository: &repository, folder: &downloads.folder };
    let outcome = import::import(store, (&source, &manifest), options, progress);
    let metadata = [&manifest.config, manifest.snapshot()];
    match outcome {
        Ok(_) | Err(Error::Damaged(_) | Error::Registry(RegistryError::BadContent(_))) => {
            downloads.discard()
        }
        Err(_) => downloads.discard_if_only(metadata.map(hex_of)),
    }
    let (snapshot, transfer) = outcome?;
    Ok((snapshot, Transfer { digest: Some(own.digest), ..transfer }))
}

fn open(reference: &str) -> Result<Repository, Error> {
    Ok(Client::from_env()?.repository(&reference.parse()?))
}

struct Remote<'a> {
    repository: &'a Repository,
    folder: &'a Path,
}

impl Source for Remote<'_> {
    const VERB: &'static str = "pulled";

    fn read(&self, blob: &Descriptor) -> Result<Vec<u8>, Error> {
        let path = self.folder.join(hex_of(blob));
        self.repository.download(blob, &path)?;
        fs::read(&path).map_err(failed_to("read", &path))
    }

    fn has_kept(&self, blob: &Descriptor) -> bool {
        self.folder.join(hex_of(blob)).exists()
    }
}
