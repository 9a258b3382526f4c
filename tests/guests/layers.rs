//! What a branch stores, and what its children share.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::fs::statvfs;
use serde_json::json;
use warmfork_layers::{FlatDisk, Runs, Stack, sparse};
use warmfork_tests::{Finish, Sandbox, assert_fields, scaled, size, stored_bytes};

use crate::world::World;

const MIB: u64 = 1 << 20;

pub fn a_branch_stores_only_what_changed(world: &World) {
    let source = world.sandbox();
    source.python("kept, zeros = np.arange(1 << 20), np.ones(1 << 20); zeros[:] = 0");
    source.sh("head -c 1M /dev/zero > /srv/zeros; yes | head -c 2M > /srv/text; sync");
    let first = source.branch();
    source.python("kept[:1 << 17] += 1");
    let second = source.branch();

    let changed = |tag: &str, what: &str| world.info(tag)[what].as_u64().unwrap();
    assert!((8 * MIB..32 * MIB).contains(&changed(&first, "memory_changed_bytes")));
    assert!((3 * MIB..4 * MIB).contains(&changed(&first, "disk_changed_bytes")));
    assert!((MIB..8 * MIB).contains(&changed(&second, "memory_changed_bytes")));
    assert!(changed(&second, "disk_changed_bytes") < MIB / 4);
    for role in ["memory", "disk"] {
        let (base, layers) = (world.files(&world.python(), role), world.files(&first, role));
        assert_eq!((layers.len(), &layers[0]), (2, &base[0]));
        assert!(world.files(&second, role).starts_with(&layers));
        assert_eq!(layers[1].file_name().unwrap().len(), 64, "it is named by its digest");
        let layer = File::open(&layers[1]).unwrap();
        assert!(layer.metadata().unwrap().permissions().readonly());
        assert_eq!(
            sparse::for_each_run(&layer, |_, _| Ok(())).unwrap(),
            Runs::default(),
            "zeros in {role}"
        );
    }
    let child = world.daemon().fork(&second);
    assert_eq!(
        child.python("int(kept[0]), int(kept[-1]), bool(zeros.any())"),
        "(1, 1048575, False)"
    );
    child.sh("echo 3 > /proc/sys/vm/drop_caches; cmp -n 1M /srv/zeros /dev/zero; yes | cmp -n 2M /srv/text");
    world.delete_snapshots(&[&first, &second]);
}

pub fn children_of_layers_share_clean_pages(world: &World) {
    let source = world.sandbox();
    source.python("first = np.arange(1 << 20)");
    let lower = source.branch();
    source.python("second = np.arange(1 << 20)");
    let tag = source.branch();
    world.delete_snapshots(&[&lower]);
    // The first to touch a page may have to wait for it, and KVM then gives it a private copy.
    let children = world.daemon().fork_many(&tag, 3);
    for child in &children {
        assert_eq!(child.python("bool((first[::512] == second[::512]).all())"), "True");
    }
    let totals = fs::read_to_string(format!("/proc/{}/smaps_rollup", children[2].pid())).unwrap();
    let kib = |name: &str| -> u64 {
        let line = totals.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.split_whitespace().next().unwrap().parse().unwrap()
    };
    assert!(kib("Shared_Clean:") + kib("Shared_Dirty:") > 16 << 10, "{totals}");
    assert!(kib("Anonymous:") < 12 << 10, "{totals}");
    world.delete_snapshots(&[&tag]);
}

pub fn memory_above_the_hole_survives_a_diff(world: &World) {
    // Linux takes from above the hole first, so even the small size uses both sides.
    let ((memory_mib, filled_mib), tag) = (size((3200, 160), (4096, 3584)), world.tag("large"));
    let memory = memory_mib.to_string();
    world.warmfork(&["build", "--tag", &tag, "--memory", &memory, "--vcpus", "1"]).finish().ok();
    let python = |sandbox: &Sandbox, code: &str| {
        let reply =
            sandbox.post("eval", json!({"code": code, "timeout_secs": scaled(170)})).json(200);
        assert_fields!(reply, {"error": null});
        reply["result"].clone()
    };
    let source = world.daemon().fork(&tag);
    python(&source, &format!("import zlib; words = np.arange({filled_mib} << 17, dtype='u8')"));
    let filled = source.branch();
    python(&source, "words[::51200] += 1");
    let before = stored_bytes(world.data_dir());
    let reply = source.post("branch", json!({"mode": "diff"})).json(201);
    let one_percent = filled_mib * MIB / 100;
    let stored = reply["diff_physical_bytes"].as_u64().unwrap();
    assert!((one_percent..one_percent + 16 * MIB).contains(&stored), "{reply}");
    assert!(stored_bytes(world.data_dir()) <= before + stored + MIB);
    let (hash, changed) = (python(&source, "zlib.crc32(words)"), reply["tag"].as_str().unwrap());
    drop(source);
    assert_eq!(python(&world.daemon().fork(changed), "zlib.crc32(words)"), hash);
    world.delete_snapshots(&[changed, &filled, &tag]);
}

pub fn reflinks_and_fiemap_spare_the_copying_and_the_reading(world: &World) {
    let used =
        || statvfs(world.data_dir()).map(|it| (it.f_blocks - it.f_bfree) * it.f_frsize).unwrap();
    let (source, tag) = (world.sandbox(), world.tag("cloned"));
    source.sh("yes | head -c 4M > /srv/text; sync");
    let branch = source.branch_with(json!({"durable": true}));
    drop(source);
    let before = used();
    let path = format!("/v1/snapshots/{branch}/compact");
    let copy = world.daemon().post(&path, json!({"to": tag})).json(200);
    let held = copy["memory_changed_bytes"].as_u64().unwrap();
    assert!(used() < before + held / 2, "{} of {held} bytes were copied", used() - before);
    world.daemon().fork(&tag).sh("echo 3 > /proc/sys/vm/drop_caches; yes | cmp -n 4M /srv/text");
    world.delete_snapshots(&[&tag, &branch]);

    // The plain disk that Firecracker gets without FUSE.
    let file = || tempfile::tempfile_in(world.data_dir()).unwrap();
    let image = File::open(&world.files(&world.python(), "image")[0]).unwrap();
    let (live, bytes_read) = (file(), || {
        let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    });
    let mut disk =
        FlatDisk::create(live.try_clone().unwrap(), Stack::flat(image.into()).unwrap(), file())
            .unwrap();
    let before = bytes_read();
    live.write_all_at(b"changed", 5 * 4096).unwrap();
    disk.hold(file()).unwrap();
    live.write_all_at(b"too late", 9 * 4096).unwrap();
    assert_eq!(disk.export(&file()).unwrap(), Runs::of_blocks([5]));
    assert!(bytes_read() - before < 4 * MIB, "{} bytes were read", bytes_read() - before);
}

/// What each of some pages and disk blocks is filled with.
type Model = [[u8; 16]; 2];

const SET_UP: &str = "\
import mmap, os
memory, block = mmap.mmap(-1, 16 << 12, mmap.MAP_PRIVATE), mmap.mmap(-1, 4096)
disk = os.open('/srv/blocks', os.O_RDWR | os.O_CREAT | os.O_DIRECT)
os.ftruncate(disk, 16 << 12)
def write(side, at, byte):
    block[:] = bytes([byte]) * 4096
    if side: os.pwrite(disk, block, at << 12)
    else: memory[at << 12:at + 1 << 12] = block
def read():
    on_disk = [os.preadv(disk, [block], at << 12) and block[:] for at in range(16)]
    in_memory = [memory[at << 12:at + 1 << 12] for at in range(16)]
    return [[page[0] if page == page[:1] * 4096 else -1 for page in side] for side in (in_memory, on_disk)]";

pub fn random_steps_agree_with_a_model(world: &World) {
    let mut random = fastrand::Rng::with_seed(3);
    let mut sandboxes = vec![(world.sandbox(), Model::default())];
    sandboxes[0].0.python(SET_UP);
    let mut tags = vec![(sandboxes[0].0.branch(), Model::default())];
    for step in 0..size(12, 40) {
        let (which, (tag, tagged)) =
            (random.usize(..sandboxes.len()), random.choice(&tags).unwrap().clone());
        let (sandbox, model) = &mut sandboxes[which];
        let (side, at, byte) = (random.usize(..2), random.usize(..16), random.u8(..3));
        model[side][at] = byte;
        sandbox.python(&format!("write({side}, {at}, {byte})"));
        match random.u8(..6) {
            0 | 1 => tags.push((sandbox.branch(), *model)),
            2 => *model = (sandbox.rollback(&tag), tagged).1,
            3 => {
                sandboxes.truncate(2);
                sandboxes.push((world.daemon().fork(&tag), tagged));
            }
            4 if tags.len() > 1 => {
                world.delete_snapshots(&[&tag]);
                tags.retain(|(kept, _)| *kept != tag);
            }
            _ => drop(["pause", "resume"].map(|verb| sandbox.post(verb, json!({})).json(200))),
        }
        for (sandbox, model) in &sandboxes {
            assert_eq!(sandbox.python("read()"), format!("{model:?}"), "after step {step}");
        }
    }
    tags.iter().for_each(|(tag, _)| world.delete_snapshots(&[tag]));
}
