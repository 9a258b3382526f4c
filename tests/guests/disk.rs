//! Each child's memory and disk are private, copy-on-write, and from one instant.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use warmfork_tests::{Api, Daemon, size};

use crate::world::{World, skip_unless};

pub fn siblings_do_not_share_writes_on_ext4(world: &World) {
    check_private_disks(world.daemon(), &world.python());
}

pub fn siblings_do_not_share_writes_on_xfs(world: &World) {
    let xfs = std::env::var("WARMFORK_TEST_XFS_DIR");
    skip_unless(xfs.is_ok(), "WARMFORK_TEST_XFS_DIR names no folder with reflinks");
    let folder = tempfile::tempdir_in(xfs.unwrap()).unwrap();
    world.copy_snapshot(&world.python(), folder.path());
    check_private_disks(&Daemon::start(&mut Daemon::command(folder.path())), &world.python());
}

fn check_private_disks(daemon: &Api, tag: &str) {
    let files = daemon.get(&format!("/v1/snapshots/{tag}/info")).json(200)["files"].clone();
    let hashes = || ["image", "disk"].map(|role| hash(files[role].as_str().unwrap().as_ref()));
    let before = hashes();
    let (children, count) = (daemon.fork_many(tag, size(2, 8)), size(200, 2000));
    for child in &children {
        child.python(&format!(
            "import os\nos.mkdir('/srv/data'); own = os.uname().nodename\n\
             for n in range({count}):\n    with open(f'/srv/data/{{n}}', 'w') as file: file.write(f'{{own}} {{n}}')\n\
             os.sync()"
        ));
    }
    for child in &children {
        let intact = child.python(&format!(
            "open('/proc/sys/vm/drop_caches', 'wb', 0).write(b'3')\n\
             sum(open(f'/srv/data/{{n}}').read() == f'{} {{n}}' for n in os.listdir('/srv/data'))",
            child.id()
        ));
        assert_eq!(intact, count.to_string());
        child.sh("mount -o remount,ro /; e2fsck -fn /dev/vda");
    }
    assert_eq!(hashes(), before);
    assert_eq!(daemon.fork(tag).sh("ls /srv"), "");
}

fn hash(path: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    let add = |offset: u64, bytes: &[u8]| {
        (offset, bytes).hash(&mut hasher);
        Ok(())
    };
    warmfork_layers::sparse::for_each_run(&File::open(path).unwrap(), add).unwrap();
    hasher.finish()
}

pub fn a_fork_copies_neither_memory_nor_disk(world: &World) {
    let tag = world.python();
    let children = world.daemon().fork_many(&tag, 2);
    children
        .iter()
        .for_each(|child| assert_eq!(child.python("numpy.zeros(2).tolist()"), "[0.0, 0.0]"));

    let memory = fs::metadata(world.info(&tag)["files"]["memory"].as_str().unwrap()).unwrap();
    let maps = fs::read_to_string(format!("/proc/{}/smaps", children[0].pid())).unwrap();
    let is_guest_memory =
        |line: &&str| line.split_whitespace().nth(4) == Some(&memory.ino().to_string());
    let mapping: Vec<_> = maps.lines().skip_while(|line| !is_guest_memory(line)).collect();
    assert!(mapping[0].contains(" rw-p "), "{}", mapping[0]);
    let kib = |name: &str| -> u64 {
        mapping
            .iter()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next())
            .unwrap()
            .parse()
            .unwrap()
    };
    assert_eq!(kib("Size:"), 512 << 10);
    assert!(
        kib("Shared_Clean:") + kib("Shared_Dirty:") > kib("Anonymous:"),
        "{:#?}",
        &mapping[..20]
    );
    assert!(kib("Anonymous:") < 16 << 10, "{} KiB are private", kib("Anonymous:"));

    // The overlays have no names, and are the daemon's only files as long as the disk.
    let open_files = fs::read_dir(format!("/proc/{}/fd", world.daemon().pid())).unwrap();
    let open_files = open_files.filter_map(|entry| fs::metadata(entry.ok()?.path()).ok());
    let overlays: Vec<_> =
        open_files.filter(|file| file.nlink() == 0 && file.len() > 1 << 30).collect();
    assert_eq!(overlays.len(), 2);
    assert!(overlays.iter().all(|overlay| overlay.blocks() * 512 < 1 << 20), "{overlays:?}");
}

pub fn memory_and_disk_come_from_one_instant(world: &World) {
    let source = world.sandbox();
    source.sh("seq 50000 > /srv/synced; sync; seq 60000 > /srv/unsynced");
    let tag = source.branch();
    source.sh("rm /srv/*; sync");
    drop(source);
    let child = world.daemon().fork(&tag);
    child.sh("sync; echo 3 > /proc/sys/vm/drop_caches; seq 50000 | cmp /srv/synced; seq 60000 | cmp /srv/unsynced");
}
