//! Packs between real stores, as files and through a real registry.

mod files;
mod forged;
mod refusals;
#[path = "../../../../rootfs/registry/tests/support/registry.rs"]
mod registry;
mod remote;
mod snapshots;

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::{TempDir, tempdir};
use warmfork_packs::{Error, Import, Transfer};
use warmfork_snapshots::{Snapshot, Store};

type Imported = Result<(Snapshot, Transfer), Error>;

/// A data folder of its own.
struct Host {
    store: Store,
    folder: TempDir,
}

impl Host {
    fn new() -> Self {
        let folder = tempdir().unwrap();
        Self { store: Store::open(&folder.path().join("data")).unwrap(), folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn pack(&self, tag: &str) -> PathBuf {
        let file = self.path(&format!("{tag}.pack"));
        warmfork_packs::pack(&self.store, tag, &file, &quiet).unwrap();
        file
    }

    fn unpack(&self, file: &Path, options: Import) -> Imported {
        warmfork_packs::unpack(&self.store, file, options, &quiet)
    }

    /// Without waiting for chores, as a command that has failed would not.
    fn assert_empty(&self) {
        assert_eq!(self.store.tags().unwrap(), [""; 0]);
        assert_eq!(self.store.records("packed").unwrap(), []);
        for folder in ["data/blobs", "data/pulls"] {
            assert_eq!(names_in(&self.path(folder)), [""; 0], "in {folder}");
        }
    }
}

fn quiet(_: &str) {}

fn plainly() -> Import<'static> {
    Import { tag: None, replace: false, check: &|_, _| Ok(()) }
}

fn tagged(tag: &str) -> Import<'static> {
    Import { tag: Some(tag.into()), ..plainly() }
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}
