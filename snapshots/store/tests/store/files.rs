//! Names, damage, durability and collection.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Command;

use serde_json::json;
use warmfork_snapshots::{Base, Captured, Dependents, Error, Naming, Origin, Store};

use crate::{BLOCK, blob_count, branch, build, bytes, change, store};

fn named(tag: &str) -> Naming {
    Naming { tag: tag.into(), ..Naming::default() }
}

#[test]
fn equal_files_are_stored_once_and_go_with_their_last_user() {
    let (store, root) = store();
    drop(build(&store, root.path(), "a", 1).unwrap());
    let held = build(&store, root.path(), "b", 2).unwrap();
    // The image, a state, one map for both sizes, and two memories.
    assert_eq!(blob_count(&store), 5);
    assert_eq!(held.contents.memory.layers[0].stored_bytes(), BLOCK as u64);

    store.delete("a", Dependents::Refuse).unwrap();
    assert_eq!(blob_count(&store), 4);
    store.delete("b", Dependents::Refuse).unwrap();
    assert_eq!(fs::read(held.contents.memory.layers[0].path()).unwrap()[BLOCK], 2);
    drop(held);
    assert_eq!(blob_count(&store), 0);
    assert!(matches!(store.delete("b", Dependents::Refuse), Err(Error::NotFound(_))));
}

#[test]
fn a_taken_tag_keeps_its_snapshot_unless_that_one_is_replaced() {
    let (store, root) = store();
    let first = build(&store, root.path(), "a", 1).unwrap();
    assert!(matches!(build(&store, root.path(), "a", 2), Err(Error::Exists(_))));
    assert_eq!(store.summary("a").unwrap(), first.summary);
    let naming = Naming { replaces: Some(first.summary.id.clone()), ..Naming::durable("a") };
    assert_eq!(branch(&store, &naming, &first, 0, 3).summary, store.summary("a").unwrap());
}

#[test]
fn a_changed_source_image_is_a_new_image() {
    let (store, root) = store();
    let first = build(&store, root.path(), "a", 1).unwrap();
    fs::write(root.path().join("image"), "another image").unwrap();
    let second = build(&store, root.path(), "b", 1).unwrap();
    assert_eq!(bytes(&first.contents.disk), [b'i'; 8 * BLOCK]);
    assert_eq!(bytes(&second.contents.disk), b"another image");
}

#[test]
fn a_folder_works_after_a_copy_that_fills_its_holes() {
    let (store, root) = store();
    let snapshot = branch(&store, &named("b"), &build(&store, root.path(), "a", 1).unwrap(), 2, 7);
    store.settle();
    let (copy, mut cp) = (tempfile::tempdir().unwrap(), Command::new("cp"));
    cp.args(["-r", "--sparse=never"]).arg(root.path().join(".")).arg(copy.path());
    assert!(cp.status().unwrap().success());
    let copied = Store::open(copy.path()).unwrap().snapshot("b").unwrap();
    assert_eq!(bytes(&copied.contents.memory), bytes(&snapshot.contents.memory));
}

#[test]
fn a_damaged_file_is_named_and_an_equal_build_mends_it() {
    let (store, root) = store();
    let path =
        build(&store, root.path(), "a", 1).unwrap().contents.memory.layers[0].path().to_owned();
    fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    File::options().write(true).open(&path).unwrap().write_all_at(b"x", 0).unwrap();
    let error = store.snapshot("a").unwrap_err().to_string();
    assert!(error.starts_with("snapshot a is damaged: its memory file"), "{error}");
    assert_eq!(store.list().unwrap()[0].damage, Some(error));

    build(&store, root.path(), "b", 1).unwrap();
    store.snapshot("a").unwrap();
}

fn rewrite_manifest(root: &std::path::Path, tag: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let catalog = rusqlite::Connection::open(root.join("catalog.db")).unwrap();
    let query = "SELECT manifest FROM tags WHERE tag = ?";
    let mut manifest: Vec<u8> = catalog.query_row(query, [tag], |row| row.get(0)).unwrap();
    change(&mut manifest);
    catalog.execute("UPDATE tags SET manifest = ? WHERE tag = ?", (manifest, tag)).unwrap();
}

#[test]
fn a_damaged_or_later_manifest_is_refused_and_its_files_are_kept() {
    let (store, root) = store();
    build(&store, root.path(), "a", 1).unwrap();
    let files = blob_count(&store);
    for (offset, cause) in [(0, "not a manifest"), (9, "later version"), (60, "checksum")] {
        rewrite_manifest(root.path(), "a", |manifest| manifest[offset] ^= 1);
        let error = store.snapshot("a").unwrap_err().to_string();
        assert!(error.contains("snapshot a") && error.contains(cause), "{error}");
        store.collect().unwrap();
        assert_eq!(blob_count(&store), files);
        rewrite_manifest(root.path(), "a", |manifest| manifest[offset] ^= 1);
    }
    let catalog = rusqlite::Connection::open(root.path().join("catalog.db")).unwrap();
    catalog.pragma_update(None, "user_version", 99).unwrap();
    assert!(matches!(Store::open(root.path()), Err(Error::TooNew(_))));
}

#[test]
fn a_branch_becomes_durable_and_one_that_a_reboot_overtook_is_flagged() {
    let (store, root) = store();
    let staged = branch(&store, &named("b"), &build(&store, root.path(), "a", 1).unwrap(), 2, 7);
    assert!(!staged.summary.is_durable() && !staged.contents.memory.layers[1].is_sealed());
    let durable = store.make_durable("b").unwrap();
    assert!(durable.summary.is_durable() && durable.contents.memory.layers[1].is_sealed());
    assert_eq!(durable.summary.id, staged.summary.id);

    store.settle();
    rewrite_manifest(root.path(), "b", |manifest| {
        let json = String::from_utf8(manifest.split_off(44)).unwrap();
        let json = json.replace(r#""unsynced_in_boot":null"#, r#""unsynced_in_boot":"another""#);
        manifest.splice(
            12..,
            blake3::hash(json.as_bytes()).as_bytes().iter().copied().chain(json.bytes()),
        );
    });
    let damage: Vec<_> = store.list().unwrap().into_iter().map(|listed| listed.damage).collect();
    assert!(
        matches!(&damage[..], [None, Some(why)] if why.contains("restarted before it was durable"))
    );
}

#[test]
fn a_layer_that_hardly_shows_goes_with_its_tag() {
    let (store, root) = store();
    let base =
        warmfork_snapshots::Base::Snapshot(build(&store, root.path(), "root", 1).unwrap().into());
    let all = |fill, blocks| [(); 2].map(|()| crate::change(&store, &[fill; 8 * BLOCK], 0..blocks));
    let lower = crate::publish(&store, &Naming::durable("lower"), base, all(2, 8)).unwrap();
    let base = warmfork_snapshots::Base::Snapshot(lower.into());
    drop(crate::publish(&store, &Naming::durable("upper"), base, all(3, 7)).unwrap());
    store.delete("lower", Dependents::Refuse).unwrap();
    store.settle();
    let memory = store.snapshot("upper").unwrap().contents.memory;
    let stored: Vec<_> =
        memory.layers[1..].iter().map(|layer| layer.stored_bytes() / BLOCK as u64).collect();
    assert_eq!(stored, [7, 1]);
    assert_eq!(bytes(&memory), [vec![3; 7 * BLOCK], vec![2; BLOCK]].concat());
}

#[test]
fn collecting_never_takes_a_file_from_a_writer() {
    let (_, root) = store();
    let root = root.path();
    std::thread::scope(|scope| {
        for writer in 0..3 {
            scope.spawn(move || {
                // Each has its own locks, as a process would. They all write equal files.
                let store = Store::open(root).unwrap();
                for round in 0..15 {
                    let [lower, upper] =
                        ["lower", "upper"].map(|name| format!("{name}-{writer}-{round}"));
                    let base = build(&store, root, &lower, round).unwrap();
                    store.delete(&lower, Dependents::Refuse).unwrap();
                    drop(branch(&store, &named(&upper), &base, 2, round));
                    drop(base);
                    store.collect().unwrap();
                    store.resume_sealing().unwrap();
                    assert_eq!(
                        bytes(&store.make_durable(&upper).unwrap().contents.disk)[2 * BLOCK],
                        round
                    );
                    store.delete(&upper, Dependents::Refuse).unwrap();
                }
                store.settle();
            });
        }
    });
}

#[test]
fn a_portable_snapshot_keeps_its_mark_of_secrets_and_no_grant() {
    let (store, root) = store();
    let base = build(&store, root.path(), "root", 1).unwrap();
    let heritage = Some(json!({"has_secrets": true, "egress": {"allow": ["*"]}}));
    let origin = Origin { heritage, ..Origin::default() };
    let [memory, disk] = [(); 2].map(|()| change(&store, &[], []));
    let (machine, state) = (base.summary.machine.clone(), store.draft(0).unwrap());
    let captured =
        Captured { origin, machine, base: Base::Snapshot(base.into()), state, memory, disk };
    store.publish(&Naming::durable("marked"), captured).unwrap();
    let (portable, _) = store.export("marked").unwrap();
    assert_eq!(portable.summary().origin.heritage, Some(json!({"has_secrets": true})));
}

#[test]
fn only_its_owner_can_read_the_catalog() {
    let (store, root) = store();
    store.set_record("kind", "name", Some("secret")).unwrap();
    let files = ["db", "db-wal", "db-shm"].map(|it| root.path().join(format!("catalog.{it}")));
    let modes =
        || files.each_ref().map(|file| file.metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(modes(), [0o600; 3]);

    // As a copy of the folder may leave them.
    files.iter().for_each(|file| fs::set_permissions(file, Permissions::from_mode(0o644)).unwrap());
    let again = Store::open(root.path()).unwrap();
    assert_eq!(again.record("kind", "name").unwrap().as_deref(), Some("secret"));
    assert_eq!(modes(), [0o600; 3]);
}
