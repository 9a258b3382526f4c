//! A small store of each format version, as that version wrote it, must open whole.
//!
//! Never change a fixture. For a new version, add one:
//! `WARMFORK_NEW_FIXTURE=tests/fixtures/vN cargo test -p warmfork-snapshots fixture`.

use std::fs;
use std::path::Path;
use std::process::Command;

use warmfork_layers::{Runs, sparse};
use warmfork_snapshots::{Base, Captured, Naming, Origin, Store};

use crate::{BLOCK, branch, build, bytes, change, store};

// What a controller keeps in a store. The black-box suite opens each fixture with one.
const WORKSPACE: &str = r#"{"id": "ws-sb-0", "source_snapshot_tag": "root", "memory_limit_mib": 256,
    "created_at_unix": 5, "last_active_unix": 6, "sandbox_id": null, "was_suspended": true}"#;
const PAUSED: &str = r#"{
    "identity": {"id": "sb-1", "machine_id": "m", "keep_seeds": false, "memory_limit_bytes": 134217728},
    "history": {"created_at_unix": 7, "snapshot_tag": "root", "snapshot_id": "i", "branches": [],
        "branch_count": 3}}"#;

fn write(folder: &Path) {
    let (store, root) = store();
    let base = build(&store, root.path(), "root", 1).unwrap();
    let naming = Naming {
        parents: vec![base.summary.id.clone()],
        is_linked: true,
        ..Naming::durable("child")
    };
    branch(&store, &naming, &base, 2, 7);
    let packed = store.compact("child", "packed", true).unwrap();
    store.set_working_set(&packed.summary.id, &Runs::of_blocks([1, 2, 5])).unwrap();
    store.set_record("workspace", "desk", Some(WORKSPACE)).unwrap();
    let origin = Origin { note: serde_json::from_str(PAUSED).unwrap(), ..Origin::default() };
    let [memory, disk] = [(); 2].map(|()| change(&store, &[], []));
    let (machine, state) = (base.summary.machine.clone(), store.draft(0).unwrap());
    let captured =
        Captured { origin, machine, base: Base::Snapshot(base.into()), state, memory, disk };
    store.publish(&Naming::durable(".paused-sb-1"), captured).unwrap();
    store.settle();
    fs::create_dir_all(folder).unwrap();
    assert!(
        Command::new("cp")
            .arg("-r")
            .arg(store.blob_directory())
            .arg(folder)
            .status()
            .unwrap()
            .success()
    );
    let catalog = rusqlite::Connection::open(root.path().join("catalog.db")).unwrap();
    catalog.execute("VACUUM INTO ?", [folder.join("catalog.db").to_str()]).unwrap();
}

fn check(fixture: &Path) {
    let copy = tempfile::tempdir().unwrap();
    assert!(
        Command::new("cp").arg("-rT").arg(fixture).arg(copy.path()).status().unwrap().success()
    );
    let store = Store::open(copy.path()).unwrap();
    store.collect().unwrap();
    assert_eq!(store.tags().unwrap(), [".paused-sb-1", "child", "packed", "root"]);
    assert_eq!(store.lineage().unwrap().ancestors("child"), ["root"]);
    assert_eq!(store.record("workspace", "desk").unwrap().as_deref(), Some(WORKSPACE));
    let blocks = |fills: [u8; 8]| fills.map(|fill| [fill; BLOCK]).concat();
    for tag in ["child", "packed"] {
        let snapshot = store.snapshot(tag).unwrap();
        assert!(bytes(&snapshot.contents.memory) == blocks([0, 1, 7, 0, 0, 0, 0, 0]));
        assert!(bytes(&snapshot.contents.disk) == blocks(*b"ii\x07iiiii"));
        assert_eq!(sparse::read_whole(snapshot.contents.state.file(), 5).unwrap(), b"state");
        assert_eq!(snapshot.summary.machine.cpu.vendor, "AuthenticAMD");
    }
    let packed = store.snapshot("packed").unwrap();
    let pages = fs::read(packed.contents.working_set.as_ref().unwrap().path()).unwrap();
    assert_eq!(Runs::decode(&pages).unwrap(), Runs::of_blocks([1, 2, 5]));
    assert_eq!(
        bytes(&branch(&store, &Naming::durable("new"), &packed, 3, 9).contents.memory)[3 * BLOCK],
        9
    );
}

#[test]
fn every_fixture_opens_whole_and_this_version_has_one() {
    if let Some(folder) = std::env::var_os("WARMFORK_NEW_FIXTURE") {
        write(folder.as_ref());
    }
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    fs::read_dir(&fixtures).unwrap().for_each(|entry| check(&entry.unwrap().path()));

    let (_store, root) = store();
    let catalog = rusqlite::Connection::open(root.path().join("catalog.db")).unwrap();
    let version: u32 = catalog.pragma_query_value(None, "user_version", |row| row.get(0)).unwrap();
    assert!(fixtures.join(format!("v{version}")).is_dir(), "version {version} has no fixture");
}
