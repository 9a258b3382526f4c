//! A snapshot's files as a folder in the cache: its image, with each step's edits.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use warmfork_protocol::parent::UNPRIVILEGED_ID;
use warmfork_rootfs::Cache;
use warmfork_snapshots::Blob;

use super::edits;
use crate::controller::Core;
use crate::log::Progress;
use crate::{Error, ErrorCode, blocking};

const SHELF: &str = "folders";

/// It is not pruned while this is held.
pub(crate) struct Tree {
    pub path: PathBuf,
    pub(super) lock: File,
}

impl Core {
    /// The blobs must be sealed.
    pub async fn tree(
        &self,
        image: Arc<Blob>,
        edits: Vec<Arc<Blob>>,
        progress: Progress,
    ) -> Result<Tree, Error> {
        let cache = Cache::at(self.config.cache_dir.clone());
        blocking(move || find_tree(&cache, &image, &edits, &progress)).await
    }
}

fn find_tree(
    cache: &Cache,
    image: &Blob,
    edits: &[Arc<Blob>],
    progress: &Progress,
) -> Result<Tree, Error> {
    let owner = rustix::process::geteuid().is_root().then_some(UNPRIVILEGED_ID);
    let name_of =
        |blob: &Blob| blob.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
    let failed = |error| Error::new(ErrorCode::Internal, format!("cannot open the image: {error}"));
    let user = owner.unwrap_or(rustix::process::geteuid().as_raw());
    loop {
        let path = match edits.split_last() {
            None => {
                let file = File::open(image.path()).map_err(failed)?;
                cache.image_folder((file, &name_of(image)), owner, &**progress)
            }
            Some((last, earlier)) => {
                let names: String = edits.iter().map(|blob| name_of(blob)).collect();
                let digest = blake3::hash((name_of(image) + &names).as_bytes()).to_hex();
                let name = format!("{SHELF}/{digest:.32}-{user}");
                let is_made = cache.dir().join(&name).exists();
                let base =
                    (!is_made).then(|| find_tree(cache, image, earlier, progress)).transpose()?;
                cache.entry(&name, &**progress, |work| {
                    let root = work.join("root");
                    let base = base.ok_or_else(|| io::Error::other("it has just been pruned"));
                    base.and_then(|base| link_copy(&base.path, &root, owner))
                        .and_then(|()| File::open(last.path()))
                        .and_then(|stored| edits::apply(BufReader::new(stored), &root, owner))
                        .map_err(|cause| warmfork_rootfs::Error::Io {
                            action: "apply a step's edits in",
                            path: work.into(),
                            cause,
                        })
                        .map(|()| root)
                })
            }
        };
        if let Some(tree) = hold(path.map_err(Error::of_rootfs)?).map_err(failed)? {
            return Ok(tree);
        }
    }
}

/// `None` if it was pruned first.
fn hold(path: PathBuf) -> io::Result<Option<Tree>> {
    let lock = match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    lock.lock_shared()?;
    let is_there = fs::metadata(&path).ok().map(|it| it.ino()) == Some(lock.metadata()?.ino());
    Ok(is_there.then_some(Tree { path, lock }))
}

/// Files are hard links, so they take no space, and share their pages in memory.
fn link_copy(source: &Path, target: &Path, owner: Option<u32>) -> io::Result<()> {
    let mut waiting = vec![(source.to_owned(), target.to_owned())];
    while let Some((source, target)) = waiting.pop() {
        fs::create_dir(&target)?;
        fs::set_permissions(&target, fs::metadata(&source)?.permissions())?;
        lchown(&target, owner, owner)?;
        for entry in fs::read_dir(source)? {
            let entry = entry?;
            let (from, to) = (entry.path(), target.join(entry.file_name()));
            if entry.file_type()?.is_dir() {
                waiting.push((from, to))
            } else {
                fs::hard_link(from, to)?
            }
        }
    }
    Ok(())
}

/// Removes each folder that no parent runs in. It is made again when it is next needed.
pub(crate) fn prune_trees(cache_dir: &Path) -> io::Result<()> {
    let Ok(entries) = fs::read_dir(cache_dir.join(SHELF)) else { return Ok(()) };
    for path in entries.flatten().map(|entry| entry.path()).collect::<Vec<_>>() {
        if let Ok(folder) = File::open(&path)
            && folder.try_lock().is_ok()
        {
            // It loses its name first, so that a kill leaves no half folder under it.
            let gone = path.with_extension(folder.metadata()?.ino().to_string());
            fs::rename(&path, &gone).and_then(|()| fs::remove_dir_all(&gone))?;
        }
    }
    Ok(())
}
