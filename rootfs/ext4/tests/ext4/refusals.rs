//! Bad input is named, and leaves nothing behind.

use std::fs;
use std::io::{self, Read};

use warmfork_ext4::Options;

use crate::layer::*;
use crate::{MIB, convert_streams, noise, scratch};

#[track_caller]
fn refused_with(options: Options, layer: impl Read + Send, words: &[&str]) {
    let dir = scratch();
    let lower = tar([file("etc/passwd", ""), symlink("up", "etc/../.."), symlink("loop", "loop")]);
    let layers: [Box<dyn Read + Send>; 2] = [Box::new(&lower[..]), Box::new(layer)];
    let error = convert_streams(layers, &dir.path().join("image"), &options).unwrap_err();
    let message = error.to_string();
    for word in words.iter().chain(&["layer number-2"]) {
        assert!(message.contains(word), "{message:?} lacks {word:?}");
    }
    assert!(error.is_bad_input(), "{message}");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[track_caller]
fn refused(layer: &[u8], words: &[&str]) {
    refused_with(Options::default(), layer, words)
}

#[test]
fn an_entry_that_leaves_the_root() {
    for path in ["../out", "/../out", "etc/../../out", "../.wh.out", ".wh..."] {
        refused(&tar([file(path, "")]), &[path, "leaves the root by `..`"]);
    }
    for path in ["up/out", "up/.wh.out"] {
        refused(&tar([file(path, "")]), &[path, "leaves the root through", "etc/../.."]);
    }
    for target in ["../out", "up/out"] {
        refused(&tar([hard_link("hard", target)]), &["\"hard\"", "leaves the root through"]);
    }
}

#[test]
fn an_entry_that_no_filesystem_or_no_ext4_can_hold() {
    for (entry, words) in [
        (hard_link("x", "missing"), "not in the image"),
        (hard_link("x", "etc"), "is a folder"),
        (file("etc/passwd/x", ""), "\"passwd\" in its path is not a folder"),
        (file("loop/x", ""), "loop of links"),
        (symlink(".", "x"), "root can only be a folder"),
        (file("etc/.wh..", ""), "names no file"),
        (file("x".repeat(256), ""), "over 255 bytes"),
        (symlink("x", "t".repeat(4096)), "over 4095 bytes"),
        (file("x", "").xattr("user.big", [1; 5000]), "4 KiB of extended attributes"),
        (file("x", "").xattr("system.posix_acl_access", "junk"), "ACL"),
        (file("x", "").pax("uid", "4294967296"), "too large"),
        (file("x", "ab").pax("GNU.sparse.size", "9").pax("GNU.sparse.map", "8,2"), "map of holes"),
    ] {
        refused(&tar([entry]), &[words]);
    }
}

#[test]
fn a_cut_stream() {
    let plain = tar([file("first", noise(1, MIB + 1)), file("second", "x").xattr("user.a", "b")]);
    refused(&plain[..5000], &["\"first\"", "cut short"]);
    // In a header, in padding, in PAX records, and between them and their entry.
    for end in [100, MIB + 600, MIB + 1540, MIB + 2048] {
        refused(&plain[..end as usize], &["cut short"]);
    }
    for packed in [gzip(&plain), zstd(&plain)] {
        refused(&packed[..packed.len() * 3 / 4], &["\"first\"", "cut short"]);
        refused(&packed[..packed.len() - 1], &["cut short"]);
    }
}

#[test]
fn a_damaged_stream() {
    let plain = tar([file("a", noise(1, 9000))]);
    refused(&noise(1, 9000), &["not a tar archive"]);
    refused(&[&[0; 512], &plain[..]].concat(), &["header is blank"]);
    let mut packed = gzip(&plain);
    packed[5000] ^= 1;
    refused(&packed, &["damaged"]);
}

#[test]
fn the_callers_error_at_the_very_end_wins() {
    struct WrongDigest;
    impl Read for WrongDigest {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::new(io::ErrorKind::InvalidData, "its digest is wrong"))
        }
    }
    let plain = [tar([file("a", "a")]), vec![0; 8 << 20]].concat();
    for layer in [gzip(&plain), zstd(&plain), plain, noise(1, 8 * MIB)] {
        refused_with(Options::default(), layer.chain(WrongDigest), &["its digest is wrong"]);
    }
}

#[test]
fn an_archive_that_expands_past_a_limit() {
    let bytes = || Options { max_unpacked_bytes: MIB, ..Options::default() };
    let limit = "limit of 1048576 bytes";
    refused_with(bytes(), &gzip(&tar([file("bomb", vec![0; 2 << 20])]))[..], &["bomb", limit]);
    let holes = file("holes", "").pax("GNU.sparse.size", "2000000").pax("GNU.sparse.map", "0,0");
    refused_with(bytes(), &tar([holes])[..], &["holes", limit]);
    refused_with(bytes(), io::repeat(0), &[limit]);

    let entries = || Options { max_entries: 10, ..Options::default() };
    let many = tar((0..9).map(|n| file(format!("file{n}"), "")));
    refused_with(entries(), &many[..], &["file6", "limit of 10 entries"]);
    refused_with(entries(), &tar([file("a/".repeat(9), "")])[..], &["limit of 10 entries"]);
    refused(&tar([file("x", "").pax("comment", vec![b'x'; 5 << 20])]), &["limit of 4194304"]);
}
