//! Volumes, on two workers.

use std::mem::ManuallyDrop;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};
use warmfork_tests::{
    Api, Daemon, Finish, Sandbox, assert_fields, eventually, example, is_alive, scaled,
};

use crate::clients::installed;
use crate::workers::{Fleet, Link, Witness, busybox, figure, lease};
use crate::world::World;

/// Keeps a file open, and adds to it each line that is written to `/pipe`.
const HOLDER: &str =
    "mkfifo /pipe; (exec 3>>/data/held; while true; do cat /pipe >&3; done) >/dev/null 2>&1 &";

fn with_volume(name: &str) -> Value {
    json!({"snapshot_tag": "base", "volumes": [{"name": name, "path": "/data"}]})
}

fn mount(api: &Api, name: &str) -> Sandbox {
    api.fork_with(with_volume(name)).remove(0)
}

fn on(worker: &Daemon, name: &str) -> Api {
    worker.with(&format!("Warmfork-Worker: {name}"))
}

fn create(api: &Api, request: Value) -> Value {
    api.post("/v1/volumes", request).json(201)
}

/// A command that adds a line to a file, and syncs it.
fn synced(file: &str, line: &str) -> String {
    format!("echo {line} | dd of=/data/{file} oflag=append conv=notrunc,fsync 2>/dev/null")
}

#[track_caller]
fn write_to_held(sandbox: &Sandbox, line: &str) {
    sandbox.sh(&format!("echo {line} > /pipe"));
    eventually("the open file takes it", || sandbox.sh("cat /data/held").ends_with(line));
}

pub fn a_volume_outlives_its_sandbox_and_is_forked(world: &World) {
    let fleet = Fleet::new();
    fleet.seed("a", world, &busybox(world));
    let [a, b] = ["a", "b"].map(|name| fleet.worker(name, &fleet.address));
    let _witness = Witness([&a, &b]);
    create(&b, json!({"name": "home", "size_mib": 1024}));
    a.post("/v1/sandboxes", with_volume("none")).refuses(404, "volume_not_found", "none");
    let first = mount(&on(&a, "a"), "home");
    assert_fields!(first.info, {"volumes": [{"name": "home", "path": "/data"}]});
    assert_eq!(first.sh("ls -A /data"), "");
    let fill = "cd /data; head -c 1000000 /dev/urandom > noise; ln noise hard; ln -s noise soft; chown 7:8 noise; chmod 640 noise";
    let describe = "cd /data; md5sum soft; stat -c '%h %u %g %a' noise";
    let state = first.sh(&format!("{fill}; {describe}"));
    a.post("/v1/sandboxes", with_volume("home")).refuses(409, "volume_in_use", first.id());
    b.delete("/v1/volumes/home").refuses(409, "volume_in_use", first.id());
    let copy = b.post("/v1/volumes/home/fork", json!({"name": "copy"})).json(201);
    assert_fields!(copy, {"forked_from": "home", "sandbox": null, "size_mib": 1024});

    first.sh(HOLDER);
    write_to_held(&first, "before");
    let child = on(&a, "a").fork(&first.branch());
    assert_eq!(
        child.sh("ls -A /data; touch /data/astray 2>/dev/null || echo refused; sync"),
        "refused"
    );
    first.post("pause", json!({})).json(200);
    first.post("resume", json!({})).json(200);
    write_to_held(&first, "after");
    drop((first, child));
    assert_fields!(b.get("/v1/volumes/home").json(200), {"sandbox": null});

    let fork = mount(&on(&b, "b"), "copy");
    assert_eq!(fork.sh(describe), state);
    assert!(figure(&b, "b", "bytes_from_peers") > 1_000_000);
    assert_eq!(fork.sh("rm /data/hard; ls /data"), "noise\nsoft");
    let second = mount(&on(&b, "b"), "home");
    assert_eq!([second.sh(describe), second.sh("cat /data/held")], [&state, "before\nafter"]);
    drop((second, fork));

    let objects = fleet.objects("/blocks/");
    b.delete("/v1/volumes/home").json(204);
    eventually("what only it had is collected", || fleet.objects("/blocks/") < objects);
    drop(_witness);
    drop(b);
    assert_eq!(mount(&a, "copy").sh(describe), state.replace("\n2 ", "\n1 "));
    a.delete("/v1/volumes/copy").json(204);
    eventually("all is collected", || fleet.objects("/blocks/") == 0);
}

pub fn the_manuals_volume_is_forked(world: &World) {
    let fleet = Fleet::new();
    fleet.seed("a", world, &busybox(world));
    let worker = fleet.worker("a", &fleet.address);
    let shown = example("docs/volumes.md", "fork_volume").replace("\"python\"", "\"base\"");
    let mut python = Command::new(installed("sdk/bin/python"));
    python.args(["-c", &format!("import warmfork\nclient = warmfork.Client()\n{shown}")]);
    python.env("PYTHONPATH", "../sdk/python/src").env("WARMFORK_URL", worker.url()).finish().ok();
    assert_eq!(mount(&worker, "trial").sh("cat /data/note"), "kept");
}

pub fn no_synced_write_is_lost_and_a_former_owner_is_refused(world: &World) {
    let fleet = Fleet::new();
    fleet.seed("a", world, &busybox(world));
    let link = Link::to(&fleet.address);
    let (a, b) = (fleet.worker("a", &link.address), fleet.worker("b", &fleet.address));
    let _witness = Witness([&a, &b]);
    ["restored", "taken"]
        .iter()
        .for_each(|name| drop(create(&a, json!({"name": name, "size_mib": 64}))));
    let mut request = with_volume("restored");
    request["checkpoint_secs"] = scaled(3).into();
    let agent = ManuallyDrop::new(on(&a, "a").fork_with(request).remove(0));
    let zombie = ManuallyDrop::new(mount(&on(&a, "a"), "taken"));
    zombie.sh(&synced("log", "first"));
    agent.sh(&format!("echo memory > /dev/shm/mark; {}", synced("log", "before")));
    let checkpoint = format!("/v1/snapshots/checkpoint-{}/info", agent.id());
    eventually("a checkpoint is durable", || b.get(&checkpoint).text.contains(r#""durable":true"#));
    agent.sh(&synced("log", "after"));

    link.set_cut(true);
    zombie.sh(&format!("({} && touch /was-synced) >/dev/null 2>&1 &", synced("log", "zombie")));
    eventually("it is restored", || on(&b, "b").get("/v1/sandboxes").text.contains("running"));
    let agent = b.sandbox(agent.id());
    assert_eq!(agent.sh("cat /dev/shm/mark /data/log"), "memory\nbefore\nafter");
    let heir = mount(&on(&b, "b"), "taken");
    assert_eq!(heir.sh(&format!("{}; cat /data/log", synced("log", "heir"))), "first\nheir");
    assert_eq!(zombie.sh("test -e /was-synced || echo waiting"), "waiting");

    link.set_cut(false);
    eventually("its writes are refused", || a.log().contains("volume taken is no longer"));
    eventually("it is ended", || !is_alive(zombie.pid()));
    assert_fields!(a.get("/v1/volumes/taken").json(200), {"sandbox": heir.id()});
    drop(heir);
    eventually("both are workers", || {
        b.get("/v1/workers").json(200).as_array().unwrap().len() == 2
    });
    assert_eq!(mount(&on(&a, "a"), "taken").sh("cat /data/log"), "first\nheir");

    // Nothing of a killed worker is needed.
    agent.sh(&synced("log", "last"));
    a.post("/v1/volumes/restored/fork", json!({"name": "sample"})).json(201);
    create(
        &a,
        json!({"name": "loose", "size_mib": 64, "mode": "async", "max_loss_secs": scaled(1)}),
    );
    let mut both = with_volume("sample");
    both["volumes"].as_array_mut().unwrap().push(json!({"name": "loose", "path": "/data2"}));
    let doomed = ManuallyDrop::new(on(&b, "b").fork_with(both.clone()).remove(0));
    doomed.sh(&synced("../data2/log", "in-time"));
    std::thread::sleep(std::time::Duration::from_secs(scaled(1)));
    doomed.sh(&synced("log", "killed"));
    drop((_witness, agent));
    b.stop(Signal::KILL);
    warmfork_tests::signal(doomed.pid(), Signal::KILL);
    eventually("its lease has ended", || {
        a.get("/v1/workers").json(200).as_array().unwrap().len() == 1
    });
    let found = a.fork_with(both)[0].sh("cat /data/log /data2/log");
    assert_eq!(found, "before\nafter\nlast\nkilled\nin-time");
    drop(fleet.worker("b", &fleet.address));
}

pub fn open_files_outlast_the_store_a_restart_and_a_drain(world: &World) {
    let fleet = Fleet::new();
    fleet.seed("a", world, &busybox(world));
    let a = fleet.worker("a", &fleet.address);
    create(&a, json!({"name": "strict", "size_mib": 64}));
    create(
        &a,
        json!({"name": "loose", "size_mib": 64, "mode": "async", "max_loss_secs": scaled(1)}),
    );
    let mut request = with_volume("strict");
    request["volumes"].as_array_mut().unwrap().push(json!({"name": "loose", "path": "/data2"}));
    let sandbox = ManuallyDrop::new(a.fork_with(request).remove(0));
    sandbox.sh(HOLDER);
    write_to_held(&sandbox, "one");
    a.post("/v1/snapshots/base/sync", json!({})).json(200);
    a.post("/v1/volumes/loose/fork", json!({"name": "unused"})).json(201);

    fleet.set_store_away(true);
    let in_background = |file: &str, mark: &str| {
        sandbox.sh(&format!("({} && touch /{mark}) >/dev/null 2>&1 &", synced(file, mark)));
    };
    sandbox.sh(&synced("../data2/log", "within"));
    in_background("log", "strict");
    std::thread::sleep(lease().min(std::time::Duration::from_secs(scaled(1))));
    in_background("../data2/log", "overdue");
    std::thread::sleep(lease() / 10);
    assert_eq!(sandbox.sh("ls /strict /overdue 2>/dev/null || echo waiting"), "waiting");
    fleet.set_store_away(false);
    eventually("both are synced", || {
        sandbox.exec(&["ls", "/strict", "/overdue"])["exit_code"] == 0
    });

    sandbox.sh(&synced("../data2/log", "last"));
    a.stop(Signal::TERM);
    let [a, b] = ["a", "b"].map(|name| fleet.worker(name, &fleet.address));
    let (_witness, sandbox) = (Witness([&a, &b]), b.sandbox(sandbox.id()));
    write_to_held(&sandbox, "two");
    assert_fields!(a.post("/v1/workers/a/drain", json!({})).json(200), {"moved": [sandbox.id()]});
    write_to_held(&sandbox, "three");
    assert!(![a.log(), b.log()].concat().contains("mounted anew"));

    // A rollback leaves volumes as they are. This is more than is held back at once.
    let tag = sandbox.branch();
    let sum = sandbox.sh("yes 0123456789 | head -c 20000000 > /data/large; md5sum /data/large");
    sandbox.rollback(&tag);
    assert_eq!(sandbox.sh("cat /data/held /data2/log"), "one\ntwo\nthree\nwithin\noverdue\nlast");
    assert_eq!(sandbox.sh("md5sum /data/large"), sum);
}
