//! Each fault is named, and leaves nothing in the store.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use warmfork_packs::{Error, ErrorKind, Import};

use crate::forged::{Forged, write_tar};
use crate::snapshots::{MIB, noise};
use crate::{Host, plainly, tagged};

/// Before a part's first run: its magic, its version and its file's name.
const FIRST_RUN: usize = 12 + 64;
const MEMORY: &str = "/memory/layers/0";

fn packed() -> (Host, PathBuf) {
    let source = Host::new();
    source.branch("app", &source.small("base", 1), 1);
    let file = source.pack("app");
    (source, file)
}

#[track_caller]
fn assert_refused(file: &Path, options: Import, words: &str) -> Error {
    let target = Host::new();
    let error = target.unpack(file, options).expect_err(words);
    assert!(error.to_string().contains(words), "{error}, and not: {words}");
    assert_eq!(error.kind(), ErrorKind::BadInput, "{error}");
    target.assert_empty();
    error
}

#[test]
fn a_cut_or_changed_file() {
    let (source, file) = packed();
    let (mut bytes, broken) = (fs::read(file).unwrap(), source.path("broken"));
    let last_header = bytes.windows(13).rposition(|it| it == b"blobs/sha256/").unwrap();
    for length in [520, 1024, 1100, bytes.len() / 2, last_header, last_header + 9] {
        fs::write(&broken, &bytes[..length]).unwrap();
        assert_refused(&broken, plainly(), "cut short");
    }
    bytes[last_header + 520] ^= 1;
    fs::write(&broken, &bytes).unwrap();
    assert_refused(&broken, plainly(), "does not match its digest");
}

#[test]
fn what_is_not_a_pack() {
    let (source, _) = packed();
    for bytes in [vec![], b"hello".to_vec(), noise(1, MIB)] {
        fs::write(source.path("other"), bytes).unwrap();
        assert_refused(&source.path("other"), plainly(), "not a warmfork pack");
    }
    assert_refused(source.folder.path(), plainly(), "not a regular file");
    assert_refused(&source.path("absent"), plainly(), "cannot open");
    let tar_of = |names: &[&str]| {
        write_tar(&source, names.iter().map(|name| (name.to_string(), b"[]".into())).collect())
    };
    assert_refused(&tar_of(&["etc/passwd"]), plainly(), "holds no OCI layout");
    assert_refused(
        &tar_of(&["manifest.json", "repositories"]),
        plainly(),
        "warmfork build --image",
    );
}

#[test]
fn a_bad_tag_or_the_callers_check() {
    let (_source, file) = packed();
    for tag in ["", ".paused-1", "a/b", &"a".repeat(65)] {
        assert_refused(&file, tagged(tag), "is not a tag");
    }
    // Were any part read before the check, this would be found instead.
    let (host, mut forged) = (Host::new(), Forged::open(&file));
    forged.parts.iter_mut().for_each(|part| part[0] ^= 1);
    let options = Import {
        check: &|tag, summary| Err(format!("{tag} needs {}", summary.machine.cpu.vendor)),
        ..plainly()
    };
    let error = assert_refused(&forged.write(&host), options, "app needs GenuineIntel");
    assert!(matches!(error, Error::Refused(_)));
}

#[test]
fn forgeries_whose_digests_match() {
    type Forge = fn(&mut Forged);
    let cases: [(&str, Forge); 19] = [
        ("later version", |it| {
            it.manifest["artifactType"] = "application/vnd.warmfork.snapshot.v2".into();
        }),
        ("later version", |it| it.snapshot_version = 3),
        ("an artifact of type \"text/plain\"", |it| {
            it.manifest["artifactType"] = "text/plain".into()
        }),
        ("warmfork build --image", |it| {
            it.manifest.as_object_mut().unwrap().remove("artifactType");
            it.manifest["config"]["mediaType"] = "application/vnd.oci.image.config.v1+json".into();
        }),
        ("is not a tag", |it| it.config["tag"] = "../app".into()),
        ("over the limit", |it| it.config["padding"] = " ".repeat(2 << 20).into()),
        ("not 64 hex digits", |it| it.snapshot["id"] = "mine".into()),
        ("impossible size or date", |it| {
            it.snapshot["origin"]["created_at_unix"] = u64::MAX.into()
        }),
        ("outside the store", |it| it.snapshot["state"]["name"] = "../catalog.db".into()),
        ("state file by content", |it| {
            it.snapshot["state"]["name"] = format!("new-{}", "a".repeat(64)).into();
        }),
        ("impossible length", |it| it.snapshot["state"]["bytes"] = u64::MAX.into()),
        ("parts are not those", |it| drop(it.parts.pop())),
        ("twice", |it| it.parts[1] = it.parts[0].clone()),
        ("memory file does not match its checksum", |it| it.part(MEMORY)[FIRST_RUN + 20] ^= 1),
        ("out of place", |it| it.part(MEMORY)[FIRST_RUN + 6] = 1),
        ("expands past its stated size", |it| it.part(MEMORY).extend(vec![0; 8 << 20])),
        ("is unreadable", |it| it.part(MEMORY).truncate(1000)),
        ("a map does not fit its layers", |it| {
            let layers = it.snapshot["memory"]["layers"].as_array_mut().unwrap();
            layers.push(layers[0].clone());
        }),
        ("memory map does not fit its layers", |it| {
            let [memory, disk] = ["memory", "disk"].map(|name| it.snapshot[name]["layers"].take());
            (it.snapshot["memory"]["layers"], it.snapshot["disk"]["layers"]) = (disk, memory);
        }),
    ];
    let (source, file) = packed();
    Host::new().unpack(&Forged::open(&file).write(&source), plainly()).unwrap();
    for (words, forge) in cases {
        let mut forged = Forged::open(&file);
        forge(&mut forged);
        assert_refused(&forged.write(&source), plainly(), words);
    }
}

#[test]
fn a_pack_that_would_fill_the_disk() {
    let ((source, file), target) = (packed(), Host::new());
    let (mut forged, parts) = (Forged::open(&file), 16_000_u64);
    let disk = rustix::fs::statvfs(target.folder.path()).unwrap();
    if disk.f_bavail * disk.f_frsize >= parts * 63 * MIB {
        return eprintln!("skipped: this disk has room for the largest pack");
    }
    let (name, bytes) = ("f".repeat(64), parts * 64 * MIB);
    forged.snapshot["edits"] = json!([{ "name": name, "bytes": bytes }]);
    forged.config["files"]
        .as_array_mut()
        .unwrap()
        .push(json!({ "name": name, "data_bytes": bytes }));
    forged.parts.extend((0..parts).map(|index| index.to_le_bytes().to_vec()));
    let error = target.unpack(&forged.write(&source), plainly()).unwrap_err();
    assert!(error.to_string().contains("MiB are free") && error.kind() == ErrorKind::Io, "{error}");
    target.assert_empty();
}
