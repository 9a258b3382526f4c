//! A pack as one file.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::TempPath;
use warmfork_registry::{Descriptor, digest_of};
use warmfork_snapshots::{Snapshot, Store};

use crate::archive::{Reader, Writer};
use crate::artifact::{self, Manifest};
use crate::error::{Error, failed_to};
use crate::export::{Export, Job};
use crate::{Import, Progress, Transfer, import, part, workers};

/// Writes `file`, which appears whole or not at all, and only its owner can read.
pub fn pack(store: &Store, tag: &str, file: &Path, progress: Progress) -> Result<Transfer, Error> {
    let export = Export::open(store, tag)?;
    let output = Unfinished::create(file).map_err(failed_to("write", file))?;
    let (mut files, snapshot) = (vec![None; export.blobs.len()], export.portable.encoded());
    let jobs = export.jobs(&files)?;

    let (mut longest, largest) =
        (files.clone(), Descriptor { size: part::MAX_BYTES, ..artifact::describe_part(&[]) });
    jobs.iter().for_each(|job| job.add_to(&mut longest, largest.clone()));
    let (config, longest) = export.describe(&longest);
    let mut writer = Writer::new(&output.file, [&artifact::to_json(&longest), &config, snapshot]);

    let mut transfer = Transfer::default();
    workers::in_order(&jobs, Job::compress, |index, (part, bytes)| {
        writer.add_blob(&part, &bytes).map_err(failed_to("write", file))?;
        transfer.count(part.size, true);
        transfer.report(progress, "packed", index, jobs.len());
        jobs[index].add_to(&mut files, part);
        Ok(())
    })?;
    let manifest = artifact::to_json(&export.describe(&files).1);
    writer.finish(tag, [&manifest, &config, snapshot]).map_err(failed_to("write", file))?;
    output.keep_as(file).map_err(failed_to("write", file))?;
    Ok(Transfer { digest: Some(digest_of(&manifest)), ..transfer })
}

/// Tags the snapshot in `file`, or changes nothing.
pub fn unpack(
    store: &Store,
    file: &Path,
    options: Import,
    progress: Progress,
) -> Result<(Snapshot, Transfer), Error> {
    let reader = Reader::open(file)?;
    let encoded = reader.manifest()?;
    let manifest = Manifest::decode(&encoded)?;
    manifest.parts().iter().try_for_each(|part| reader.find(part).map(drop))?;
    let (snapshot, transfer) = import::import(store, (&reader, &manifest), options, progress)?;
    Ok((snapshot, Transfer { digest: Some(digest_of(&encoded)), ..transfer }))
}

/// Has no name where the filesystem allows, so that a kill leaves no guest's memory lying about.
struct Unfinished {
    file: File,
    name: Option<TempPath>,
}

impl Unfinished {
    fn create(target: &Path) -> io::Result<Self> {
        if target.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
        }
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        if let Ok(file) = rustix::fs::open(folder_of(target), flags, Mode::RUSR | Mode::WUSR) {
            return Ok(Self { file: file.into(), name: None });
        }
        let (file, name) = tempfile::NamedTempFile::new_in(folder_of(target))?.into_parts();
        Ok(Self { file, name: Some(name) })
    }

    fn keep_as(self, target: &Path) -> io::Result<()> {
        self.file.sync_all()?;
        let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link = |to: &Path| Ok(rustix::fs::linkat(CWD, &own, CWD, to, AtFlags::SYMLINK_FOLLOW)?);
        // A link cannot replace a file, and a rename can.
        let name = match self.name {
            Some(name) => name,
            None => tempfile::Builder::new().make_in(folder_of(target), link)?.into_temp_path(),
        };
        name.persist(target)?;
        File::open(folder_of(target))?.sync_all()
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
