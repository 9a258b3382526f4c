//! Children that start before their worker has their snapshot.

use std::fs;
use std::mem::ManuallyDrop;

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{Daemon, Sandbox, assert_fields, eventually, servers, size};

use crate::workers::{Fleet, Witness, busybox, figure, lease};
use crate::world::{World, needs_root};

const COLD: &str = "echo 3 > /proc/sys/vm/drop_caches; md5sum /cold";

/// Its downloads wait until a branch needs them.
fn unhurried(fleet: &Fleet, name: &str) -> Daemon {
    Daemon::start(fleet.command(name, &fleet.address).env("WARMFORK_TIME_SCALE", "1000"))
}

fn fork_on(worker: &Daemon, name: &str, tag: &str) -> Sandbox {
    worker.with(&format!("Warmfork-Worker: {name}")).fork(tag)
}

/// Makes `top`, which is durable and has a file that no page holds. Gives that file's sum.
fn add_top(worker: &Daemon) -> String {
    let source = worker.fork("base");
    source.sh("head -c 5000000 /dev/urandom > /cold; sync");
    let sum = source.sh(COLD);
    source.sh("echo 3 > /proc/sys/vm/drop_caches");
    source.branch_with(json!({"tag": "top", "mode": "diff", "durable": true}));
    sum
}

pub fn a_child_answers_before_its_download_and_later_ones_share_pages(world: &World) {
    needs_root();
    let fleet = Fleet::new();
    fleet.seed("a", world, &size(busybox as fn(&World) -> String, World::python)(world));
    let a = fleet.worker("a", &fleet.address);
    a.post("/v1/snapshots/base/sync", json!({})).json(200);
    let (whole, b) = (figure(&a, "a", "bytes_to_store"), unhurried(&fleet, "b"));
    let _witness = Witness([&a, &b]);

    let first = fork_on(&b, "b", "base");
    match size(true, false) {
        true => assert_eq!(first.sh("echo $((6 * 7))"), "42"),
        false => assert_eq!(first.python("numpy.zeros(2).tolist()"), "[0.0, 0.0]"),
    }
    let fetched = figure(&b, "b", "bytes_from_peers");
    println!("a first result took {fetched} of {whole} bytes");
    // Busybox has little that a first result does not need.
    assert!(fetched > 0 && size(2, 4) * fetched <= whole, "{fetched} of {whole}");
    assert_eq!(figure(&b, "b", "bytes_from_store"), 0);
    let pagers = || servers(&fleet.data_dir("b"), "pages-").len();
    assert_eq!(pagers(), 1);

    first.sh("echo early > /mark");
    first.branch_with(json!({"tag": "next", "mode": "diff", "parent_tag": "base"}));
    assert_eq!(fork_on(&a, "a", "next").sh("cat /mark"), "early");
    let (before, later) = (figure(&b, "b", "bytes_from_peers"), fork_on(&b, "b", "base"));
    assert_eq!(later.sh("echo later"), "later");
    let mappings = fs::read_to_string(format!("/proc/{}/maps", later.pid())).unwrap();
    assert!(mappings.contains("/blobs/") || mappings.contains("/memory"), "{mappings}");
    assert_eq!((pagers(), figure(&b, "b", "bytes_from_peers")), (1, before));
    assert_eq!(first.sh("cat /mark"), "early");
    eventually("its working set is stored", || fleet.objects("/working-set") > 0);
}

pub fn an_early_child_outlasts_its_tag_and_the_store(world: &World) {
    needs_root();
    let fleet = Fleet::new();
    fleet.seed("a", world, &busybox(world));
    let a = fleet.worker("a", &fleet.address);
    let sum = add_top(&a);
    let whole = figure(&a, "a", "bytes_to_store");
    drop(a);

    // No successor could go on with its download, so a kill loses it, and a restart waits.
    let b = unhurried(&fleet, "b");
    let killed = ManuallyDrop::new(b.fork("top"));
    b.stop(Signal::KILL);
    let b = unhurried(&fleet, "b");
    b.post(&format!("{}/ping", killed.path()), json!({})).refuses(500, "sandbox_lost", "");
    let kept = ManuallyDrop::new(b.fork("top"));
    assert_eq!(kept.sh("echo on"), "on");
    b.stop(Signal::TERM);
    let b = unhurried(&fleet, "b");
    assert_eq!(b.sandbox(kept.id()).sh(COLD), sum);
    drop(b);

    // With no call made, it has what the first child on the other worker asked for.
    assert!(fleet.objects("/working-set") > 0);
    let c = unhurried(&fleet, "c");
    let child = c.fork("top");
    let at_the_start = figure(&c, "c", "bytes_from_store");
    assert_eq!(child.sh("echo on"), "on");
    let since = figure(&c, "c", "bytes_from_store") - at_the_start;
    assert!(
        10 * since < at_the_start && 2 * at_the_start < whole,
        "{at_the_start}, {since}, {whole}"
    );

    let files = fleet.objects("/table");
    ["top", "base"]
        .iter()
        .for_each(|tag| drop(c.delete(&format!("/v1/snapshots/{tag}")).json(204)));
    eventually("the files that it has are collected", || fleet.objects("/table") < files);
    fleet.set_store_away(true);
    std::thread::scope(|scope| {
        let read = scope.spawn(|| child.sh(COLD));
        std::thread::sleep(lease() / 4);
        assert!(!read.is_finished());
        fleet.set_store_away(false);
        assert_eq!(read.join().unwrap(), sum);
    });
    assert_fields!(child.post("branch", json!({"tag": "heir", "durable": true})).json(201), {"durable": true});
    assert_eq!(c.fork("heir").sh(COLD), sum);
}
