//! Packs as files, and what an import does to a store.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use warmfork_packs::{Error, ErrorKind, Import};
use warmfork_snapshots::{Dependents, Error as StoreError, Naming, Origin};

use crate::forged::Forged;
use crate::snapshots::{BLOCK, MIB, assert_same, noise};
use crate::{Host, names_in, plainly, quiet, tagged};

#[test]
fn layered_compressed_and_edited_snapshots_come_back_from_the_pack_alone() {
    let source = Host::new();
    source.with_everything("edited", &source.small("flat", 1));
    source.store.compact("leaf", "compressed", true).unwrap();
    // As without a VM: memory of zeros, and a file of no length.
    let (base, empty) = (source.build("zeros", BLOCK, &[]), source.store.draft(0).unwrap());
    let about = (Origin::default(), base.summary.machine.clone());
    source.store.derive(&Naming::durable("blank"), &base, about, Some(empty)).unwrap();
    source.branch("fresh", &source.store.snapshot("compressed").unwrap(), 3);
    let packed = ["fresh", "flat", "leaf", "edited", "compressed", "blank"]
        .map(|tag| (source.pack(tag), source.store.snapshot(tag).unwrap()));
    source.store.settle();
    fs::remove_dir_all(source.path("data")).unwrap();
    for (file, original) in packed {
        let target = Host::new();
        let (_, transfer) = target.unpack(&file, plainly()).unwrap();
        assert_same(&target.store.snapshot(&original.tag).unwrap(), &original);
        assert!(transfer.moved_bytes > 0 && transfer.skipped_bytes == 0);
    }
}

#[test]
fn a_large_sparse_file_goes_in_parts_and_gets_its_holes_back() {
    let (source, target, data) = (Host::new(), Host::new(), vec![7; 40 * MIB as usize]);
    let far = (1 << 40) - BLOCK;
    let original =
        source.build("big", 1 << 40, &[(BLOCK, &data), (1 << 30, &data), (far, &noise(1, BLOCK))]);
    let file = source.pack("big");
    assert!(fs::metadata(&file).unwrap().len() < MIB);
    assert_eq!(Forged::open(&file).parts.len(), 4 + 2, "four small files, and memory in two");
    let (copy, _) = target.unpack(&file, plainly()).unwrap();
    assert_same(&copy, &original);
    assert!(copy.contents.memory.layers[0].stored_bytes() < 81 * MIB);
}

#[test]
fn a_pack_is_private_and_repeatable_and_says_nothing_of_its_store() {
    let (source, target) = (Host::new(), Host::new());
    let original = source.with_everything("app", &source.small("base", 1));
    let first = fs::read(source.pack("app")).unwrap();
    let file = source.pack("app");
    assert!(first == fs::read(&file).unwrap() && first.starts_with(b"oci-layout\0"));
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(names_in(source.folder.path()).len(), 3, "the data folder, the image and the pack");
    let text = String::from_utf8_lossy(&first);
    for secret in
        ["private", "stages", &original.summary.id, source.folder.path().to_str().unwrap()]
    {
        assert!(!text.contains(secret), "{secret}");
    }
    target.unpack(&file, plainly()).unwrap();
    assert!(first == fs::read(target.pack("app")).unwrap());
}

#[test]
fn a_pack_has_no_name_until_it_is_whole() {
    let (source, folder) = (Host::new(), tempfile::tempdir().unwrap());
    source.small("app", 1);
    let file = folder.path().join("app.pack");
    fs::write(&file, "older").unwrap();
    let look = |_: &str| assert_eq!(fs::read(&file).unwrap(), b"older");
    warmfork_packs::pack(&source.store, "app", &file, &look).unwrap();
    Host::new().unpack(&file, plainly()).unwrap();
    let error = warmfork_packs::pack(&source.store, "app", folder.path(), &quiet).unwrap_err();
    assert!(error.to_string().contains("not a regular file"), "{error}");
    let error = warmfork_packs::pack(&source.store, "other", &file, &quiet).unwrap_err();
    assert!(matches!(error, Error::Store(StoreError::NotFound(_))), "{error}");
}

#[test]
fn files_that_the_store_has_are_skipped() {
    let (source, target) = (Host::new(), Host::new());
    source.branch("child", &source.small("base", 1), 1);
    target.unpack(&source.pack("base"), plainly()).unwrap();
    let (_, transfer) = target.unpack(&source.pack("child"), plainly()).unwrap();
    assert!(transfer.moved_bytes < 3 * BLOCK && transfer.skipped_bytes > MIB / 4, "{transfer:?}");
}

#[test]
fn the_id_follows_from_the_content_and_not_from_what_a_pack_claims() {
    let [source, one, other] = [(); 3].map(|()| Host::new());
    let (approved, file) = (source.small("app", 1).summary.id, source.pack("app"));
    let id = |host: &Host, file: &Path, tag| host.unpack(file, tagged(tag)).unwrap().0.summary.id;
    let first = id(&one, &file, "a");
    assert_eq!(id(&other, &file, "b"), first);
    let second = id(&one, &file, "b");
    assert!(second != first && second == id(&one, &file, "b") && first != approved);

    for claimed in [approved, first] {
        let mut forged = Forged::open(&file);
        forged.snapshot["id"] = claimed.clone().into();
        forged.snapshot["origin"]["stages"] = serde_json::json!(["key"]);
        forged.snapshot["origin"]["note"] = "workspace".into();
        let target = Host::new();
        let summary = target.unpack(&forged.write(&target), plainly()).unwrap().0.summary;
        assert!(summary.id != claimed && summary.origin.stages.is_empty());
        assert_eq!(summary.origin.note, None);
    }
}

#[test]
fn a_taken_tag_is_kept_unless_it_is_replaced() {
    let (source, target) = (Host::new(), Host::new());
    let (original, local) = (source.small("app", 1), target.small("app", 2));
    let file = source.pack("app");
    let error = target.unpack(&file, plainly()).unwrap_err();
    assert!(matches!(error, Error::Store(StoreError::Exists(_))), "{error}");
    assert_eq!(error.kind(), ErrorKind::BadInput);
    assert_eq!(target.store.summary("app").unwrap(), local.summary);

    let (copy, _) = target.unpack(&file, Import { replace: true, ..plainly() }).unwrap();
    assert_same(&target.store.snapshot("app").unwrap(), &original);
    for (host, summary) in [(&target, copy.summary), (&source, original.summary)] {
        let (again, transfer) = host.unpack(&file, plainly()).unwrap();
        assert_eq!((again.summary, transfer.moved_bytes), (summary, 0));
    }
}

#[test]
fn importing_again_mends_a_damaged_copy() {
    let (source, target) = (Host::new(), Host::new());
    let (original, file) = (source.small("app", 1), source.pack("app"));
    let layer =
        target.unpack(&file, plainly()).unwrap().0.contents.memory.layers[0].path().to_owned();
    fs::set_permissions(&layer, fs::Permissions::from_mode(0o600)).unwrap();
    fs::File::options().write(true).open(&layer).unwrap().write_all_at(b"rot", 0).unwrap();
    target.store.snapshot("app").unwrap_err();
    target.unpack(&file, plainly()).unwrap();
    assert_same(&target.store.snapshot("app").unwrap(), &original);
}

#[test]
fn imports_race_each_other_and_the_collector() {
    let (source, target, is_over) = (Host::new(), Host::new(), AtomicBool::new(false));
    let original = source.with_everything("app", &source.small("base", 1));
    let file = source.pack("app");
    // Each handle has locks of its own, as a process does.
    let handle = || warmfork_snapshots::Store::open(&target.path("data")).unwrap();
    let import = |tag| warmfork_packs::unpack(&handle(), &file, tagged(tag), &quiet);
    for _ in 0..5 {
        is_over.store(false, Ordering::Relaxed);
        let outcomes = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    target.store.collect().unwrap();
                }
            });
            let outcomes =
                ["a", "a", "b"].map(|tag| scope.spawn(move || import(tag))).map(|it| it.join());
            is_over.store(true, Ordering::Relaxed);
            outcomes
        });
        let ids = outcomes.map(|outcome| outcome.unwrap().unwrap().0.summary.id);
        assert!(ids[0] == ids[1] && ids[0] != ids[2]);
        for tag in ["a", "b"] {
            assert_same(&target.store.snapshot(tag).unwrap(), &original);
        }
        drop(["a", "b"].map(|tag| target.store.delete(tag, Dependents::Refuse).unwrap()));
    }
}

/// It was packed from the snapshot that is made here. Never write it again.
#[test]
fn a_version_1_pack_opens_with_the_id_that_it_always_had() {
    let (source, target) = (Host::new(), Host::new());
    let original =
        source.with_everything("v1", &source.build("base", 8 * BLOCK, &[(0, b"kernel")]));
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1.pack");
    let (copy, _) = target.unpack(&file, plainly()).unwrap();
    assert_same(&copy, &original);
    assert_eq!(
        (&*copy.tag, &*copy.summary.id),
        ("v1", "1823b56e0f3b199d21c2b6b900301463c953f7332e97a851b91aa717f067c709")
    );
}
