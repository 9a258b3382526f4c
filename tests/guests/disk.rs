//! Each child's memory and disk are private, copy-on-write, and from one instant.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;

use rustix::process::Signal;
use warmfork_tests::{Daemon, Finish, eventually, signal, size};

use crate::world::World;

pub fn siblings_do_not_share_writes(world: &World) {
    let (daemon, tag) = (world.daemon(), &world.python());
    let hashes = || ["image", "disk"].map(|role| hash(&world.files(tag, role)[0]));
    let before = hashes();
    let (children, count) = (daemon.fork_many(tag, world.count(2, 8) as usize), size(200, 2000));
    for child in &children {
        child.python(&format!(
            "import os\nos.mkdir('/srv/data'); own = os.uname().nodename\n\
             for n in range({count}):\n    file = os.open(f'/srv/data/{{n}}', os.O_WRONLY | os.O_CREAT); os.write(file, f'{{own}} {{n}}'.encode()); os.close(file)\n\
             os.sync()"
        ));
    }
    for child in &children {
        let intact = child.python(&format!(
            "open('/proc/sys/vm/drop_caches', 'wb', 0).write(b'3')\n\
             def read(path): file = os.open(path, 0); text = os.read(file, 99); os.close(file); return text.decode()\n\
             sum(read(f'/srv/data/{{n}}') == f'{} {{n}}' for n in os.listdir('/srv/data'))",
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
    // A new daemon has no monitors standing by, which have overlays too.
    let daemon = Daemon::start(&mut Daemon::command(world.data_dir()));
    let children = daemon.fork_many(&tag, 2);
    children
        .iter()
        .for_each(|child| assert_eq!(child.python("numpy.zeros(2).tolist()"), "[0.0, 0.0]"));

    let memory = fs::metadata(&world.files(&tag, "memory")[0]).unwrap();
    let maps = fs::read_to_string(format!("/proc/{}/smaps", children[0].pid())).unwrap();
    let is_guest_memory =
        |line: &&str| line.split_whitespace().nth(4) == Some(&memory.ino().to_string());
    // Firecracker maps other memory over the little that a guest has freed since its fork.
    let starts = (0..).zip(maps.lines()).filter(|(_, line)| is_guest_memory(line));
    let mappings: Vec<Vec<_>> = starts.map(|(at, _)| maps.lines().skip(at).collect()).collect();
    assert!(mappings[0][0].contains(" rw-p "), "{}", mappings[0][0]);
    let kib = |name: &str| -> u64 {
        let of_one = |lines: &Vec<&str>| {
            let rest = lines.iter().find_map(|line| line.strip_prefix(name)).unwrap();
            rest.split_whitespace().next().unwrap().parse::<u64>().unwrap()
        };
        mappings.iter().map(of_one).sum()
    };
    assert!((480 << 10..=512 << 10).contains(&kib("Size:")), "{maps}");
    assert!(kib("Shared_Clean:") + kib("Shared_Dirty:") > kib("Anonymous:"), "{maps}");
    assert!(kib("Anonymous:") < 16 << 10, "{} KiB are private", kib("Anonymous:"));

    // The overlays have no names, and are the daemon's only files as long as the disk.
    let open_files = fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap();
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

pub fn a_killed_build_leaves_its_image_clean(world: &World) {
    let image = world.files(&world.python(), "image").remove(0);
    let (before, image_hash, tag) = (world.footprint(), hash(&image), world.tag("second"));
    let arguments = ["build", "--no-cache", "--tag", &tag, "--memory", "256", "--vcpus", "1"];
    let mut first = world.warmfork(&arguments).stderr(Stdio::null()).spawn().unwrap();
    // Its overlay is the one file with no name that it holds, and mounting the root writes to it.
    eventually("its guest writes", || {
        let files = fs::read_dir(format!("/proc/{}/fd", first.id())).unwrap().flatten();
        let mut files = files.filter_map(|entry| fs::metadata(entry.path()).ok());
        files.any(|file| file.nlink() == 0 && file.len() > 1 << 30 && file.blocks() > 0)
    });
    signal(first.id(), Signal::KILL);
    first.wait().unwrap();
    assert_eq!((world.listed(&tag), hash(&image)), (None, image_hash));

    world.warmfork(&arguments).finish().ok();
    assert_eq!(world.files(&tag, "image"), [image]);
    world.daemon().fork(&tag).sh("mount -o remount,ro /; e2fsck -fn /dev/vda");
    world.delete_snapshots(&[&tag]);
    world.await_nothing_since(&before);
}
