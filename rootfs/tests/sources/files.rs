//! Folders, tarballs and ext4 files.

use std::fs;

use warmfork_rootfs::ImageConfig;

use crate::bench::{Bench, read};

/// Its `manifest.json` must not make it a saved image.
fn with_tree() -> Bench {
    let bench = Bench::empty();
    bench.sh("mkdir -p tree/etc; echo one > tree/etc/motd; echo '[1]' > tree/manifest.json");
    bench
}

#[test]
fn a_folder_and_each_kind_of_tarball_are_converted_once() {
    let bench = with_tree();
    bench
        .sh("tar -C tree -cf a .; tar -C tree --format=v7 -cf v7 .; gzip -k a; zstd -q a; xz -k a");
    for source in ["./tree", "./a", "./v7", "./a.gz", "./a.zst", "./a.xz"] {
        let image = bench.image(source).unwrap();
        assert_eq!(read(&image.path, "/etc/motd").unwrap(), b"one\n");
        assert_eq!(image.config, ImageConfig::default());
        assert!(fs::metadata(&image.path).unwrap().permissions().readonly());
        assert!(bench.said().contains("Converting"));
        assert_eq!(bench.image(source).unwrap().path, image.path);
        assert_eq!(bench.said(), "");
    }
}

#[test]
fn a_change_that_keeps_the_size_and_the_mtime_is_noticed() {
    let bench = with_tree();
    for word in ["one", "two", "six"] {
        bench.sh(&format!(
            "echo {word} > tree/etc/motd; tar -C tree -cf a .; touch -d @0 a tree/etc/motd"
        ));
        for source in ["./tree", "./a"] {
            assert_eq!(
                read(&bench.image(source).unwrap().path, "/etc/motd").unwrap()[..3],
                *word.as_bytes()
            );
        }
    }
}

#[test]
fn each_disk_size_is_an_image_of_its_own() {
    let mut bench = with_tree();
    for bytes in [64 << 20, 96 << 20] {
        bench.options.disk_bytes = Some(bytes);
        assert_eq!(fs::metadata(bench.image("./tree").unwrap().path).unwrap().len(), bytes);
    }
}

#[test]
fn an_ext4_file_is_used_where_it_is() {
    let bench = with_tree();
    bench.sh("mke2fs -q -t ext4 -d tree disk 8M");
    assert_eq!(bench.image("./disk").unwrap().path, bench.path("disk"));
    assert!(!bench.cache.dir().exists());
}

#[test]
fn other_files_are_refused_for_what_they_are() {
    let bench = with_tree();
    bench.sh(
        "mkfifo pipe; touch empty; mke2fs -q -t ext4 disk 8M; gzip -k disk; truncate -s 4M disk",
    );
    bench.sh("cp /bin/busybox tree; tar -C tree -cf - busybox | head -c 1500000 > cut");
    for (source, why) in [
        ("./absent", "No such file"),
        ("./pipe", "pipe"),
        ("./empty", "is empty"),
        ("./disk", "truncated"),
        ("./disk.gz", "Decompress it"),
        ("./cut", "cut short"),
        ("oci-archive:disk", "not a tar archive"),
        (".", "cache is inside"),
    ] {
        bench.assert_refused(source, why);
    }
}
