//! Faults that other converters have had.

use std::io::{self, Write};
use std::thread;

use warmfork_ext4::Options;

use crate::judges::{Mounted, assert_like_umoci, debugfs, digest, fsck, is_root, names, view};
use crate::layer::*;
use crate::{MIB, convert, convert_streams, noise, scratch, size, unprivileged};

#[test]
fn a_plain_user_keeps_owners_modes_and_capabilities() {
    let dir = scratch();
    let image = dir.path().join("image");
    let layer = tar([
        folder("home/app").mode(0o700).owner(1234, 1235),
        file("su", "su").mode(0o4755),
        file("ping", "ping").xattr("security.capability", CAPABILITY),
    ]);
    unprivileged(|| convert(&[layer], &image, &Options::default()).unwrap());
    fsck(&image);
    assert!(debugfs(&image, "ls -p home").contains("/040700/1234/1235/app/"));
    assert!(debugfs(&image, "ls -p").contains("/104755/0/0/su/"));
    let capability = debugfs(&image, "ea_get -x ping security.capability");
    assert!(capability.contains("(20) = 01 00 00 02 0a 20 00"), "{capability}");
}

#[test]
fn three_layers_of_deletions() {
    let kept =
        ["deleted", "also", "replaced", "target", "opaque/old", "opaque/sub/old", "again/old"];
    let layers = [
        tar(kept.map(|path| file(path, path))),
        tar([
            file(".wh.deleted", ""),
            hard_link(".wh.also", ".wh.deleted"),
            file("opaque/sub/before", ""),
            file("opaque/.wh..wh..opq", ""),
            file("opaque/after", ""),
        ]),
        tar([
            hard_link("replaced", "target"),
            file("again/new", ""),
            file(".wh.again", ""),
            file("nowhere/.wh.nothing", ""),
        ]),
    ];
    let dir = assert_like_umoci(&layers);
    let image = dir.path().join("image");
    assert_eq!(
        ["/", "/opaque", "/opaque/sub", "/again"].map(|folder| names(&image, folder)),
        ["again opaque replaced target", "after sub", "before", "new"]
    );
    assert_eq!(view(&image).read("/replaced").unwrap(), b"target");
}

#[test]
fn every_hash_of_a_large_image_matches() {
    // At full size, 5 GB. One file of it is larger than an extent can be.
    let files: u64 = size(4000, 200_000);
    let path = |n: u64| format!("{}/{}/file{n}", n % 7, n % 300);
    // Every twentieth is a hard link to the one before.
    let original = |n: u64| if n % 20 == 19 { n - 1 } else { n };
    let content = |n: u64| match n {
        1000 => noise(n, size(3, 300) * MIB),
        _ => noise(n, fastrand::Rng::with_seed(n).u64(..if n % 50 == 1 { 2 * MIB } else { 8000 })),
    };
    let dir = scratch();
    let image = dir.path().join("image");
    let (reader, writer) = io::pipe().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut layer = zstd::Encoder::new(writer, 1).unwrap();
            for n in 0..files {
                let entry = match original(n) {
                    same if same == n => file(path(n), content(n)),
                    other => hard_link(path(n), path(other)),
                };
                layer.write_all(&entry.bytes()).unwrap();
            }
            layer.finish().unwrap();
        });
        convert_streams([reader], &image, &Options::default()).unwrap();
    });
    fsck(&image);
    let (mounted, view) = (is_root().then(|| Mounted::new(&image, "ro")), view(&image));
    for n in 0..files {
        let found = match &mounted {
            Some(mounted) => std::fs::read(mounted.0.path().join(path(n))).unwrap(),
            None => view.read(format!("/{}", path(n)).as_str()).unwrap(),
        };
        assert_eq!(digest(&found[..]), digest(&content(original(n))[..]), "{}", path(n));
    }
}
