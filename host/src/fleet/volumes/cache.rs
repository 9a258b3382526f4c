//! This worker's copies of volumes' objects. Each is checked when it is read, so none is synced,
//! and a failure only leaves one out. Every call blocks.

use std::collections::HashMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;

use warmfork_objects::blocks::Name;

use crate::fleet::Member;
use crate::{Error, blocking, lock};

pub(in crate::fleet) struct BlockCache {
    folder: PathBuf,
    bound: u64,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    /// The space that each takes, and when it was last used.
    files: HashMap<Name, (u64, Instant)>,
    bytes: u64,
}

impl BlockCache {
    pub fn open(folder: PathBuf, bound: u64) -> Self {
        let cache = Self { folder, bound, contents: Mutex::default() };
        for entry in fs::read_dir(&cache.folder).into_iter().flatten().flatten() {
            if let (Ok(name), Ok(file)) =
                (entry.file_name().to_string_lossy().parse(), entry.metadata())
            {
                cache.count(name, file.len());
            }
        }
        cache
    }

    pub fn bytes(&self) -> u64 {
        lock(&self.contents).bytes
    }

    pub(super) fn get(&self, name: &Name) -> Option<Vec<u8>> {
        lock(&self.contents).files.get_mut(name)?.1 = Instant::now();
        fs::read(self.path_of(name)).ok()
    }

    pub(super) fn add(&self, name: &Name, packed: &[u8]) {
        // Volumes hold whatever their guests wrote.
        let _ = DirBuilder::new().mode(0o700).create(&self.folder);
        match fs::write(self.path_of(name), packed) {
            Ok(()) => self.count(*name, packed.len() as u64),
            Err(_) => self.remove(name),
        }
    }

    pub(super) fn remove(&self, name: &Name) {
        let _ = fs::remove_file(self.path_of(name));
        let contents = &mut *lock(&self.contents);
        contents.bytes -= contents.files.remove(name).map_or(0, |(bytes, _)| bytes);
    }

    /// Above its bound, it drops the tenth that was used longest ago.
    fn count(&self, name: Name, length: u64) {
        let (mut contents, bytes) = (lock(&self.contents), length.next_multiple_of(4096));
        contents.bytes += bytes;
        contents.bytes -=
            contents.files.insert(name, (bytes, Instant::now())).map_or(0, |old| old.0);
        if contents.bytes > self.bound {
            let mut names: Vec<_> = contents.files.iter().map(|(name, it)| (it.1, *name)).collect();
            drop(contents);
            names.sort_by_key(|(used, _)| *used);
            let is_due = |_: &&_| self.bytes() > self.bound / 10 * 9;
            names.iter().take_while(is_due).for_each(|(_, name)| self.remove(name));
        }
    }

    fn path_of(&self, name: &Name) -> PathBuf {
        self.folder.join(name.to_string())
    }
}

impl Member {
    /// For a peer. It is empty if this worker lacks it.
    pub async fn cached_block(&self, name: &str) -> Result<Vec<u8>, Error> {
        let name = name.parse().map_err(|_| Error::invalid("there is no such object"))?;
        let fleet = self.fleet().clone();
        Ok(blocking(move || fleet.0.blocks.get(&name)).await.unwrap_or_default())
    }
}
