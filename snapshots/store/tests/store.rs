use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use tempfile::{TempDir, tempdir, tempfile};
use warmfork_snapshots::{Captured, Cpu, Error, Machine, Origin, Snapshot, Store};

fn store() -> (Store, TempDir) {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("image"), "an image").unwrap();
    (Store::open(folder.path()).unwrap(), folder)
}

fn publish(store: &Store, root: &Path, tag: &str, memory: &str) -> Result<Snapshot, Error> {
    let file = |text: &str| {
        let file = tempfile().unwrap();
        file.write_all_at(text.as_bytes(), 1 << 20).unwrap();
        file
    };
    let machine = Machine {
        engine: "builtin".into(),
        engine_version: "1".into(),
        agent_protocol: 1,
        host_kernel: "6.12".into(),
        cpu: Cpu { vendor: "AuthenticAMD".into(), features: vec![1], tsc_khz: 1 },
        vcpus: 1,
        memory_mib: 128,
        preload: vec![],
    };
    let captured = Captured {
        origin: Origin { created_at_unix: 1, branched_from: None, pause_micros: None },
        machine,
        state: file("state"),
        memory: file(memory),
        image: Arc::new(store.import_image(&root.join("image"))?),
        disk: file("disk"),
    };
    store.publish(tag, captured)
}

fn blob_count(store: &Store) -> usize {
    fs::read_dir(store.blob_directory()).unwrap().count()
}

#[test]
fn equal_files_are_stored_once_and_go_with_their_last_user() {
    let (store, root) = store();
    drop(publish(&store, root.path(), "a", "first").unwrap());
    let held = publish(&store, root.path(), "b", "second").unwrap();
    assert_eq!(blob_count(&store), 5);
    assert!(held.memory.stored_bytes() <= 8192);

    store.delete("a").unwrap();
    assert_eq!(blob_count(&store), 4);
    store.delete("b").unwrap();
    assert!(fs::read(held.memory.path()).unwrap().ends_with(b"second"));
    drop(held);
    store.collect().unwrap();
    assert_eq!(blob_count(&store), 0);
    assert!(matches!(store.delete("b"), Err(Error::NotFound(_))));
}

#[test]
fn a_taken_tag_keeps_its_snapshot() {
    let (store, root) = store();
    let first = publish(&store, root.path(), "a", "first").unwrap().manifest;
    assert!(matches!(publish(&store, root.path(), "a", "second"), Err(Error::Exists(_))));
    assert_eq!(store.snapshot("a").unwrap().manifest, first);
}

#[test]
fn a_changed_source_image_is_a_new_image() {
    let (store, root) = store();
    let first = publish(&store, root.path(), "a", "m").unwrap();
    fs::write(root.path().join("image"), "another image").unwrap();
    let second = publish(&store, root.path(), "b", "m").unwrap();
    assert_eq!(fs::read(first.image.path()).unwrap(), b"an image");
    assert_eq!(fs::read(second.image.path()).unwrap(), b"another image");
}

#[test]
fn a_folder_works_after_a_copy_that_fills_its_holes() {
    let (store, root) = store();
    let manifest = publish(&store, root.path(), "a", "m").unwrap().manifest;
    drop(store);
    let copy = tempdir().unwrap();
    let mut cp = std::process::Command::new("cp");
    assert!(
        cp.args(["-r", "--sparse=never"])
            .arg(root.path().join("."))
            .arg(copy.path())
            .status()
            .unwrap()
            .success()
    );
    drop(root);
    assert_eq!(Store::open(copy.path()).unwrap().snapshot("a").unwrap().manifest, manifest);
}

#[test]
fn a_damaged_file_is_named_and_an_equal_build_mends_it() {
    let (store, root) = store();
    let path = publish(&store, root.path(), "a", "memory").unwrap().memory.path().to_owned();
    fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    File::options().write(true).open(&path).unwrap().write_all_at(b"x", 0).unwrap();
    let error = store.snapshot("a").unwrap_err().to_string();
    assert!(error.starts_with("snapshot a is damaged: its memory file"), "{error}");

    publish(&store, root.path(), "b", "memory").unwrap();
    store.snapshot("a").unwrap();
}

#[test]
fn a_damaged_or_later_manifest_is_refused_and_its_files_are_kept() {
    let (store, root) = store();
    publish(&store, root.path(), "a", "m").unwrap();
    let catalog = rusqlite::Connection::open(root.path().join("catalog.db")).unwrap();
    let original: Vec<u8> =
        catalog.query_row("SELECT manifest FROM tags", [], |row| row.get(0)).unwrap();
    for (offset, cause) in [(0, "not a manifest"), (9, "later version"), (60, "checksum")] {
        let mut changed = original.clone();
        changed[offset] ^= 1;
        catalog.execute("UPDATE tags SET manifest = ?", [changed]).unwrap();
        let error = store.snapshot("a").unwrap_err().to_string();
        assert!(error.contains("snapshot a") && error.contains(cause), "{error}");
        store.collect().unwrap();
        assert_eq!(blob_count(&store), 4);
    }
    catalog.pragma_update(None, "user_version", 2).unwrap();
    assert!(matches!(Store::open(root.path()), Err(Error::TooNew(_))));
}

#[test]
fn collecting_never_takes_a_file_from_a_writer() {
    let (_, root) = store();
    let root = root.path();
    std::thread::scope(|scope| {
        for writer in 0..3 {
            scope.spawn(move || {
                let store = Store::open(root).unwrap();
                for round in 0..15 {
                    let tag = format!("{writer}-{round}");
                    drop(publish(&store, root, &tag, &round.to_string()).unwrap());
                    store.snapshot(&tag).unwrap();
                    store.delete(&tag).unwrap();
                }
            });
        }
    });
}
