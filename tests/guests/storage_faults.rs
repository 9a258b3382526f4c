//! A branch that fails loses nothing, and a snapshot that cannot run says why.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::process::Signal;
use serde_json::json;
use warmfork_layers::Runs;
use warmfork_snapshots::{Base, Captured, Change, Machine, Naming, Store};
use warmfork_tests::{Daemon, assert_fields, eventually, is_alive, scaled, watch_growth};

use crate::world::{World, needs_the_lab};

const APPENDER: &str = "\
import mmap, os, threading, time
block, log = mmap.mmap(-1, 4096), os.open('/srv/log', os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
def append():
    while is_running: os.write(log, block); time.sleep(0.05)
is_running, thread = True, threading.Thread(target=append)
thread.start()";

pub fn a_full_disk_fails_only_the_branch(world: &World) {
    needs_the_lab();
    let (daemon, source, tag) = (world.daemon(), world.sandbox(), world.tag("too-large"));
    source.python("x = 'old'");
    let old = source.branch_with(json!({"durable": true}));
    source.python("x = 'new'; large = np.arange(3 << 20); open('/srv/note', 'w').write('new')");
    source.sh("sync");
    // It needs new space all the time, also while a branch has taken the last of it.
    source.python(APPENDER);
    let filler = fill(world.data_dir(), 12 << 20);
    let unwaited = source.post("branch", json!({"tag": tag, "mode": "live", "wait": false}));
    let synced = daemon.post(&format!("/v1/snapshots/{tag}/sync"), json!({}));
    let other = world.tag("also-too-large");
    let failed = [source.post("branch", json!({"tag": other})), source.post("pause", json!({}))];
    drop(filler);
    source.python("is_running = False; thread.join()");

    failed.iter().for_each(|reply| reply.refuses(507, "storage_full", "No space left"));
    assert_eq!(world.listed(&other), None);
    if world.engine == "firecracker" {
        // It answers before it has stored anything.
        assert_fields!(unwaited.json(202), {"status": "writing"});
        synced.refuses(409, "snapshot_damaged", "No space left");
        assert_fields!(world.listed(&tag).unwrap(), {"status": "failed", "bootable": false});
    } else {
        unwaited.refuses(507, "storage_full", "No space left");
    }
    assert_eq!([source.python("x"), daemon.fork(&old).python("x")], ["'new'", "'old'"]);

    // What the failed ones would have held is in the next.
    source.branch_with(json!({"tag": tag}));
    let child = daemon.fork(&tag);
    assert_eq!(
        child.python("x, bool((large[::512] == np.arange(0, 3 << 20, 512)).all())"),
        "('new', True)"
    );
    assert_eq!(child.sh("echo 3 > /proc/sys/vm/drop_caches; cat /srv/note"), "new");

    // With no space at all, a tag can still be deleted.
    world.info(&tag);
    drop((source, child));
    let _filler = fill(world.data_dir(), 0);
    world.delete_snapshots(&[&tag, &old]);
}

/// A file that takes all of a filesystem's space but `left` bytes.
pub fn fill(folder: &Path, left: u64) -> File {
    let (filler, free) = (tempfile::tempfile_in(folder).unwrap(), statvfs(folder).unwrap());
    let mut filled = 0;
    for step in [free.f_bavail / 8 * free.f_frsize, 64 << 20, 1 << 20, 4096] {
        while fallocate(&filler, FallocateFlags::empty(), filled, step).is_ok() {
            filled += step;
        }
        filler.set_len(filled).unwrap();
    }
    filler.set_len(filled - left).and_then(|()| filler.sync_all()).unwrap();
    filler
}

pub fn a_daemon_killed_in_a_branch_leaves_whole_tags(world: &World) {
    let (root, half) = (world.python(), world.tag("half"));
    let (before, doomed) =
        (world.footprint(), Daemon::start(&mut Daemon::command(world.data_dir())));
    let source = doomed.fork(&root);
    source.python("x = 'old'");
    let old = source.branch_with(json!({"durable": true}));
    source.python("large = np.arange(6 << 20)");
    let other = doomed.fork(&old);
    other.python("x = 'recent'; large = np.arange(3 << 20)");

    let body = json!({"tag": half}).to_string();
    // Answered, but not yet hashed or synced, if the kill is quick.
    let recent = other.branch();
    let grown = watch_growth(world.data_dir());
    let _request = doomed.begin(
        "POST",
        &format!("{}/branch", source.path()),
        &["Content-Type: application/json"],
        &body,
    );
    // With no rest between looks, or the branch would end first.
    let deadline = Instant::now() + Duration::from_secs(scaled(30));
    while grown() < 1 << 20 {
        assert!(is_alive(source.pid()) && Instant::now() < deadline, "the branch wrote nothing");
    }
    doomed.stop(Signal::KILL);

    let next = Daemon::start(&mut Daemon::command(world.data_dir()));
    assert_eq!(world.listed(&half), None);
    eventually("it is durable", || world.listed(&recent).unwrap()["durable"] == true);
    assert_eq!([&old, &recent].map(|tag| next.fork(tag).python("x")), ["'old'", "'recent'"]);
    drop(next);
    world.delete_snapshots(&[&old, &recent]);
    world.await_nothing_since(&before);
}

pub fn a_mismatch_is_named_before_launch(world: &World) {
    let (root, tag) = (world.python(), world.tag("foreign"));
    let store = Store::open(world.data_dir()).unwrap();
    let base = std::sync::Arc::new(store.snapshot(&root).unwrap());
    type Alteration = fn(&mut Machine);
    let changes: [(Alteration, &str); 4] = [
        (|machine| machine.engine_version = "9.9.9".into(), "9.9.9"),
        (|machine| machine.cpu.vendor = "OtherVendor".into(), "OtherVendor"),
        (|machine| machine.cpu.features.fill(u32::MAX), "this CPU lacks"),
        (|machine| machine.agent_protocol = 99, "protocol 99"),
    ];
    let sandbox = world.sandbox();
    for (change, cause) in changes {
        let mut machine = base.summary.machine.clone();
        change(&mut machine);
        let (state, origin) = (store.draft(0).unwrap(), base.summary.origin.clone());
        state.file().write_all_at(&fs::read(base.contents.state.path()).unwrap(), 0).unwrap();
        let [memory, disk] =
            [(); 2].map(|()| Change { draft: store.draft(0).unwrap(), runs: Runs::default() });
        let captured =
            Captured { origin, machine, base: Base::Snapshot(base.clone()), state, memory, disk };
        store.publish(&Naming::durable(&tag), captured).unwrap();

        let before = world.footprint();
        let fork = world.daemon().post("/v1/sandboxes", json!({"snapshot_tag": tag}));
        for reply in [fork, sandbox.post("rollback", json!({"tag": tag}))] {
            reply.refuses(409, "snapshot_incompatible", cause);
        }
        world.assert_nothing_since(&before);
        world.delete_snapshots(&[&tag]);
    }
    assert_eq!(sandbox.python("6 * 7"), "42");
}
