//! Every kind of entry, header and stream.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use tar::EntryType::{Block, Char, Fifo};
use warmfork_ext4::Options;

use crate::judges::{assert_holds, assert_like_umoci, debugfs, fsck, is_root, names, view};
use crate::layer::*;
use crate::{MIB, convert, noise, run, scratch, size};

#[test]
fn every_kind_of_entry_and_attribute() {
    let none = u32::MAX;
    let named = acl(&[
        (1, 7, none),
        (2, 5, 1234),
        (4, 4, none),
        (8, 6, 70_000),
        (16, 7, none),
        (32, 0, none),
    ]);
    let plain = acl(&[(1, 6, none), (4, 4, none), (32, 4, none)]);
    let mut entries = vec![
        folder("./").mode(0o711).owner(1, 2).xattr("user.root", "yes"),
        file("/absolute", "a").owner(70_000, 80_000),
        file("wide", "").pax("uid", "4000000000").pax("gid", "3000000000"),
        file("a/../dots/./and//slashes", "b").mode(0o6755),
        file(b"not\xff\xfeutf8 \n\"", "c"),
        file(format!("{0}/{0}/{0}", "n".repeat(255)), "d"),
        file("fraction", "").pax("mtime", "1600000000.123456789"),
        file("capable", "e").xattr("security.capability", CAPABILITY).owner(5, 5),
        file("large-xattr", "").xattr("user.big", noise(1, 3900)).xattr("user.small", "x"),
        (0..40).fold(file("many-xattrs", ""), |file, n| {
            file.xattr(&format!("{}.é{n}", ["user", "trusted"][n % 2]), noise(2, n as u64 + 1))
        }),
        file("acl", "").xattr("system.posix_acl_access", &named),
        file("acl-of-mode", "").xattr("system.posix_acl_access", &plain),
        folder("inherits").mode(0o3777).xattr("system.posix_acl_default", &named),
        device(Char, "dev/null", 1, 3),
        device(Block, "dev/wide", 4000, 1_000_000),
        entry(Fifo, "dev/fifo"),
        symlink("marked", "x").owner(7, 8).xattr("trusted.big", noise(3, 500)),
        hard_link("link-to-link", "marked"),
        hard_link("link-to-device", "/dev/null"),
    ];
    entries.extend([59, 60, 61, 4095].map(|n| symlink(format!("link{n}"), "t".repeat(n))));
    entries.extend([1, 4095, 4096, 4097, 65_537, MIB].map(|n| file(format!("f{n}"), noise(n, n))));
    assert_like_umoci(&[tar(entries)]);
}

#[test]
fn entries_go_through_linked_parents_and_change_types() {
    let lower = tar([
        folder("usr/lib"),
        file("usr/lib/old", "old"),
        symlink("lib", "usr/lib"),
        symlink("usr/absolute", "/lib"),
        symlink("usr/lib/up", "../.."),
        symlink("dangling", "not/yet"),
        symlink("was-link", "usr"),
        file("was-file", "x"),
        file("was-folder/inner", "x"),
    ]);
    let upper = tar([
        file("lib/one", "1"),
        file("usr/absolute/two", "2"),
        file("lib/up/three", "3"),
        file("dangling/four", "4"),
        hard_link("five", "lib/old"),
        file("lib/.wh.old", ""),
        folder("was-link"),
        folder("was-file"),
        symlink("was-folder", "usr"),
    ]);
    let dir = assert_like_umoci(&[lower, upper]);
    assert_eq!(names(&dir.path().join("image"), "/usr/lib"), "one two up");
}

#[test]
fn a_large_folder_has_a_hash_tree_of_two_levels() {
    let name = |n: usize| format!("big/é{n}{}", "x".repeat(if n < 9000 { 240 } else { n % 40 }));
    // More folders than a link count can hold, at full size.
    let dir = assert_like_umoci(&[tar((0..size(10_000, 66_000)).map(|n| folder(name(n))))]);
    assert!(debugfs(&dir.path().join("image"), "htree big").contains("Indirect levels: 1"));
}

#[test]
fn what_gnu_tar_writes_in_each_format() {
    let dir = scratch();
    let (tree, image) = (dir.path().join("tree"), dir.path().join("image"));
    let long = "l".repeat(200);
    fs::create_dir_all(tree.join(&long)).unwrap();
    std::os::unix::fs::symlink(&long, tree.join("link")).unwrap();
    // So many extents need a tree of two levels.
    let sparse = File::create(tree.join(&long).join("sparse")).unwrap();
    (0..1400).for_each(|n| sparse.write_all_at(&noise(n, 100), n * 135_000 + 9000).unwrap());
    sparse.set_len(190_000_001).unwrap();
    run(Command::new("find").arg(&tree).args("-exec touch -hd @1000000 {} +".split(' ')));
    for format in ["-Hgnu", "--sparse-version=0.0", "--sparse-version=0.1", "--sparse-version=1.0"]
    {
        let mut gnu_tar = Command::new("tar");
        let pax = (format != "-Hgnu").then_some("-Hposix");
        run(gnu_tar.args(pax).args([format, "-Scf", "../layer", "."]).current_dir(&tree));
        convert(&[fs::read(dir.path().join("layer")).unwrap()], &image, &Options::default())
            .unwrap();
        fsck(&image);
        if is_root() {
            assert_holds(&image, &tree, i64::MAX);
        }
    }
}

#[test]
fn every_compression_gives_the_same_bytes() {
    let plain = tar([file("a", noise(1, MIB)), file("b", "b")]);
    let (head, tail) = plain.split_at(70_001);
    let skippable = b"\x5a\x2a\x4d\x18\x03\0\0\0abc".to_vec();
    let dir = scratch();
    fs::write(dir.path().join("layer"), &plain).unwrap();
    run(Command::new("xz").args(["-0", "layer"]).current_dir(&dir));
    let image_of = |layer: Vec<u8>| {
        let options = Options { disk_bytes: Some(8 * MIB), ..Options::default() };
        convert(&[layer], &dir.path().join("image"), &options).unwrap();
        fs::read(dir.path().join("image")).unwrap()
    };
    let expected = image_of(plain.clone());
    for (what, layer) in [
        ("gzip", [gzip(head), gzip(tail)].concat()),
        (
            "zstd",
            [skippable.clone(), zstd(head), skippable.clone(), zstd(tail), skippable].concat(),
        ),
        ("xz", fs::read(dir.path().join("layer.xz")).unwrap()),
        ("as `umoci insert` ends it", plain[..plain.len() - 1024 - 511].to_vec()),
    ] {
        assert!(image_of(layer) == expected, "{what}");
    }
}

#[test]
fn links_to_markers_work_and_no_marker_remains() {
    let layer = tar([
        file(".wh..wh.plnk/12.34", "kept"),
        hard_link("aufs", ".wh..wh.plnk/12.34"),
        file(".wh.gone", ""),
        hard_link("empty", ".wh.gone"),
    ]);
    let dir = scratch();
    let image = dir.path().join("image");
    convert(&[layer], &image, &Options::default()).unwrap();
    fsck(&image);
    assert_eq!(names(&image, "/"), "aufs empty");
    assert_eq!(view(&image).read("/aufs").unwrap(), b"kept");
}

#[test]
fn a_time_that_ext4_view_cannot_read_becomes_the_nearest_that_it_can() {
    let dir = scratch();
    let image = dir.path().join("image");
    for (time, seconds) in [("-1000.25", 0), ("3000000000", i32::MAX.into())] {
        convert(&[tar([file("x", "").pax("mtime", time)])], &image, &Options::default()).unwrap();
        assert_eq!(view(&image).metadata("/x").unwrap().modified().seconds(), seconds);
    }
}
