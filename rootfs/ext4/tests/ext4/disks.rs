//! The filesystem around the files: its size, its free space and its holes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use warmfork_ext4::{Error, Options};

use crate::judges::{Mounted, debugfs, fsck, is_root, view};
use crate::layer::{file, tar};
use crate::{MIB, convert, noise, scratch};

fn disk(bytes: u64) -> Options {
    Options { disk_bytes: Some(bytes), ..Options::default() }
}

#[test]
fn the_default_disk_is_roomy_sparse_and_writable() {
    let dir = scratch();
    let image = dir.path().join("image");
    let layer = tar((0..500).map(|n| file(format!("indexed/file-{n}"), "")));
    convert(&[layer], &image, &Options::default()).unwrap();
    let on_host = fs::metadata(&image).unwrap();
    assert_eq!(on_host.len(), 4096 * MIB);
    assert!(on_host.blocks() * 512 < MIB, "{} sectors", on_host.blocks());
    assert_eq!(debugfs(&image, "stats").matches("Inode not init").count(), 31);
    if is_root() {
        let mounted = Mounted::new(&image, "rw,noinit_itable");
        let room = rustix::fs::statvfs(mounted.0.path()).unwrap();
        assert!(room.f_bavail * room.f_frsize > 3072 * MIB && room.f_favail > 200_000);
        // More than one group's inodes, so Linux starts on a table that was never written.
        for n in 0..10_000 {
            fs::write(mounted.0.path().join(format!("indexed/new-{n}")), "new").unwrap();
        }
        fs::remove_file(mounted.0.path().join("indexed/file-250")).unwrap();
    }
    fsck(&image);
}

#[test]
fn disks_of_any_size_are_sound() {
    let dir = scratch();
    let image = dir.path().join("image");
    for bytes in [MIB, 128 * MIB, 128 * MIB + 4096, 1000 * MIB + 123, 100 << 30] {
        for layers in [vec![], vec![tar([file("a", "a")])]] {
            convert(&layers, &image, &disk(bytes)).unwrap();
            assert_eq!(fs::metadata(&image).unwrap().len(), bytes / 4096 * 4096);
            fsck(&image);
        }
    }
}

#[test]
fn deleted_data_is_gone_and_its_room_is_reused() {
    let secret = b"a secret of 16 b".repeat(1 << 15);
    let pair = |n| [file(format!("gone/{n}"), &*secret), file(format!("{n}"), noise(n, MIB / 2))];
    let layers = [
        tar((0..20).flat_map(pair).chain([file("replaced", &*secret)])),
        tar([file(".wh.gone", ""), file("replaced", noise(99, 8 * MIB))]),
    ];
    let dir = scratch();
    let image = dir.path().join("image");
    // The first is smaller than the lower layer alone.
    for bytes in [20 * MIB, 64 * MIB] {
        convert(&layers, &image, &disk(bytes)).unwrap();
        fsck(&image);
        assert!(!fs::read(&image).unwrap().chunks(16).any(|part| part == &secret[..16]));
        assert!(fs::metadata(&image).unwrap().blocks() * 512 < 19 * MIB);
        let view = view(&image);
        assert!(view.read("/replaced").unwrap() == noise(99, 8 * MIB));
        assert!((0..20).all(|n| view.read(&*format!("/{n}")).unwrap() == noise(n, MIB / 2)));
    }
}

#[test]
fn a_disk_that_is_too_small_is_told_the_size_that_works() {
    let dir = scratch();
    let image = dir.path().join("image");
    let many = tar((0..40_000).map(|n| file(n.to_string(), "")));
    for layers in [[tar([file("big", noise(1, 9 * MIB))])], [many]] {
        let error = convert(&layers, &image, &disk(8 * MIB)).unwrap_err();
        let Error::DoesNotFit { needed_bytes, .. } = error else { panic!("{error}") };
        assert!(error.to_string().contains(&format!("at least {} MiB", needed_bytes / MIB)));
        assert!(convert(&layers, &image, &disk(needed_bytes - MIB)).is_err());
        convert(&layers, &image, &disk(needed_bytes)).unwrap();
        fsck(&image);
    }
}
