//! Growing an ext4 file.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::bench::{Bench, read};

const GROWN: u64 = 20 << 30;

#[test]
fn every_kind_of_filesystem_grows_sparse_and_clean() {
    let mut bench = Bench::empty();
    bench.sh("mkdir tree; echo hello > tree/motd");
    let converted = bench.image("./tree").unwrap();
    let like_the_default = "-O ^has_journal,^resize_inode,^64bit,sparse_super2 -E num_backup_sb=0";
    let make = "mke2fs -q -t ext4 -b 4096 -d tree";
    bench.sh(&format!(
        "{make} usual 64M; {make} {like_the_default} default 4G; {make} -O ^metadata_csum old 64M
         {make} -E nodiscard,lazy_itable_init=1 lazy 300M
         cp usual mounted; debugfs -w -R 'ssv lastcheck 20000101' mounted
         debugfs -w -R 'ssv mtime 20200101' mounted; cp {:?} converted",
        converted.path
    ));
    bench.options.disk_bytes = Some(GROWN);
    for name in ["usual", "default", "old", "lazy", "mounted", "converted"] {
        let before = fs::metadata(bench.path(name)).unwrap().modified().unwrap();
        let image = bench.image(&format!("./{name}")).unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(fs::metadata(bench.path(name)).unwrap().modified().unwrap(), before);
        assert_eq!(read(&image.path, "/motd").unwrap(), b"hello\n");
        let taken = fs::metadata(&image.path).unwrap().blocks() * 512;
        assert!(taken < 8 << 20, "{name} takes {taken} bytes");

        let layout = bench.sh(&format!("e2fsck -fn {0:?} >&2; dumpe2fs {0:?}", image.path));
        assert!(
            layout.contains(&format!("Block count:              {}\n", GROWN / 4096)),
            "{name}"
        );
        let marks = if name == "old" { 0 } else { layout.matches(": (Blocks ").count() };
        assert_eq!(layout.matches("ITABLE_ZEROED").count(), marks, "{name}");
    }
}

#[test]
fn a_copy_is_reused_until_its_original_changes() {
    let bench = Bench::empty();
    let resized = |mib: u64| bench.cache.resized(&bench.path("disk"), mib << 20, &|_| {});
    bench.sh("mke2fs -q -t ext4 disk 16M");
    let first = resized(32).unwrap();
    assert_eq!(resized(32).unwrap(), first);
    assert_eq!(resized(16).unwrap(), bench.path("disk"));
    let message = resized(8).unwrap_err().to_string();
    assert!(message.contains("8 MiB is too small") && message.contains("--disk 16"), "{message}");

    bench.sh("debugfs -w -R 'mkdir new' disk");
    assert_ne!(resized(32).unwrap(), first);
    assert!(bench.cache.prune().unwrap() > 0);
}
