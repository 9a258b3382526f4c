//! Packs. One that is accepted can be read and deleted; one that is refused changes nothing.

mod forge;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::fs::FileExt;
use std::{fs, io};

use tempfile::TempDir;
use warmfork_layers::Kind;
use warmfork_packs::{Error, ErrorKind, Import};
use warmfork_snapshots::{Dependents, Snapshot, Store};

use self::forge::{Content, Forge, Level, Step};
use crate::Target;
use crate::script::{self, Splice};

/// A map is read whole, and may have 256 MiB.
pub const TARGET: Target = Target { name: "pack", seeds, check, max_heap_bytes: 272 << 20 };

/// The records in which `warmfork-packs` keeps each file's parts.
const RECORDS: &str = "packed";

/// A store with one snapshot, which shares files with most inputs.
struct Host {
    store: Store,
    folder: TempDir,
}

#[derive(Debug, PartialEq)]
struct Holdings {
    tags: Vec<String>,
    files: BTreeSet<OsString>,
    records: Vec<(String, String)>,
}

fn check(input: &[u8]) -> bool {
    thread_local!(static HOST: Host = Host::new());
    HOST.with(|host| host.check(&Vec::from_iter(script::steps(input))))
}

impl Host {
    fn new() -> Self {
        // A store syncs often, which costs nothing on tmpfs.
        let folder =
            TempDir::with_prefix_in("warmfork-fuzz-", "/dev/shm").or_else(|_| TempDir::new());
        let folder = folder.unwrap();
        let host = Self { store: Store::open(&folder.path().join("data")).unwrap(), folder };
        // Of its files, only the image and the working set are those of an unspoiled input.
        let mut others = Vec::from([0, 2, 3].map(|file| Step::Resize { file, length: 1 << 20 }));
        others.extend([
            spoil(Level::File(1), 13, 2, &[0xf0, 0]),
            spoil(Level::File(4), 13, 1, &[16]),
        ]);
        host.unpack(&Forge::pack(&others).0, Some("resident")).unwrap();
        host
    }

    fn check(&self, steps: &[Step]) -> bool {
        let ((pack, files), before) = (Forge::pack(steps), self.holdings());
        let outcome = self.unpack(&pack, None);
        let is_accepted = outcome.is_ok();
        match outcome {
            // The resident's own tag may be asked for, and then it is the same snapshot.
            Ok(snapshot) if snapshot.tag == "resident" => {}
            Ok(snapshot) => {
                check_usable(&self.store.snapshot(&snapshot.tag).unwrap(), &files);
                let tag = snapshot.tag.clone();
                drop(snapshot);
                self.store.delete(&tag, Dependents::Delete).unwrap();
                self.store.settle();
                warmfork_packs::prune(&self.store).unwrap();
            }
            Err(Error::Io { cause, .. }) if is_lack_of_room(&cause) => {}
            Err(error) => assert_eq!(error.kind(), ErrorKind::BadInput, "{error}"),
        }
        assert_eq!(self.holdings(), before);
        self.store.snapshot("resident").unwrap();
        is_accepted
    }

    fn unpack(&self, pack: &[u8], tag: Option<&str>) -> Result<Snapshot, Error> {
        let file = self.folder.path().join("pack");
        fs::write(&file, pack).unwrap();
        let options = Import { tag: tag.map(String::from), replace: false, check: &|_, _| Ok(()) };
        warmfork_packs::unpack(&self.store, &file, options, &|_| {}).map(|(snapshot, _)| snapshot)
    }

    fn holdings(&self) -> Holdings {
        let entries = fs::read_dir(self.store.blob_directory()).unwrap();
        Holdings {
            tags: self.store.tags().unwrap(),
            files: entries.map(|entry| entry.unwrap().file_name()).collect(),
            records: self.store.records(RECORDS).unwrap(),
        }
    }
}

fn is_lack_of_room(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::FileTooLarge)
}

fn check_usable(snapshot: &Snapshot, files: &BTreeMap<String, Content>) {
    let contents = &snapshot.contents;
    let mut blobs = vec![&contents.state];
    for layered in [&contents.memory, &contents.disk] {
        blobs.extend(layered.layers.iter().chain([&layered.map_blob]));
        let mut reader = layered.stack().into_reader();
        // A mapping past the end of a plain layer would kill the monitor.
        for piece in layered.map.pieces(0..layered.map.size()) {
            let read = reader.read_at(&mut [0], piece.range.end - 1);
            assert!(read.is_ok() || layered.map.kinds()[piece.layer] == Kind::Compressed);
        }
        layered.stack().data().unwrap();
    }
    // A spoiled manifest may name a file of the resident's instead.
    for (blob, content) in blobs.iter().filter_map(|it| Some((it, files.get(it.name())?))) {
        let mut start = vec![0; content.start.len()];
        blob.file().read_exact_at(&mut start, 0).unwrap();
        assert!(start == content.start, "{} holds other bytes than its name says", blob.name());
        assert_eq!(blob.file().metadata().unwrap().len(), content.length);
    }
}

fn spoil(level: Level, at: u16, removed: u8, inserted: &[u8]) -> Step {
    Step::Spoil(level, Splice { at, removed, inserted: inserted.into() })
}

fn seeds() -> Vec<Vec<u8>> {
    let harmless = [
        spoil(Level::File(0), 1, 2, b"other"),
        spoil(Level::File(1), 20, 1, &[2]),
        spoil(Level::File(2), 0, 1, b"W"),
        spoil(Level::Part(1), 76, 1, &[0]),
        spoil(Level::CompressedPart(2), 0, 1, &[0x28]),
        spoil(Level::Snapshot, 1, 0, br#""edits":[],"#),
        spoil(Level::Config, 0, 0, b" "),
        spoil(Level::OciManifest, 1, 0, br#""schemaVersion":2,"#),
        spoil(Level::Index, 0, 0, b" "),
        spoil(Level::TarHeader(3), 124, 1, b"0"),
        spoil(Level::Tar, 0, 1, b"b"),
        Step::Resize { file: 2, length: 1 << 40 },
        Step::Resize { file: 3, length: 64 << 10 },
        Step::Resize { file: 5, length: 4096 + 512 },
    ];
    harmless.map(|step| script::encode(&[step])).into()
}
