//! MicroVMs on two workers. `tests/fleet` has all that needs no guest.

use std::mem::ManuallyDrop;

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{assert_fields, eventually, is_alive, scaled};

use crate::workers::{Fleet, Link, Witness, busybox, lease};
use crate::world::World;

pub fn a_branch_is_forked_on_another_worker_and_outlives_its_own(world: &World) {
    let fleet = Fleet::new();
    fleet.seed("a", world, &busybox(world));
    let [a, b] = ["a", "b"].map(|name| fleet.worker(name, &fleet.address));
    let source =
        b.fork_with(json!({"snapshot_tag": "base", "limits": {"processes": 50}})).remove(0);
    assert_fields!(source.info, {"worker": "a", "engine": world.engine});
    source.sh("echo disk > /on-disk; echo memory > /dev/shm/in-memory");
    source.branch_with(json!({"tag": "step", "mode": "diff", "parent_tag": "base"}));
    source.post("branch", json!({"tag": "base"})).refuses(409, "snapshot_exists", "base");
    b.delete("/v1/snapshots/base").refuses(409, "snapshot_has_dependents", "step");

    let child = a.with("Warmfork-Worker: b").fork("step");
    assert_fields!(child.info, {"worker": "b", "limits": source.info["limits"]});
    assert_eq!(child.sh("cat /on-disk /dev/shm/in-memory; echo later >> /on-disk"), "disk\nmemory");
    let branch = json!({"tag": "next", "mode": "diff", "parent_tag": "step", "durable": true});
    assert_fields!(child.post("branch", branch).json(201), {"durable": true, "parent_tag": "step"});
    assert_fields!(a.get("/v1/snapshots/next/info").json(200), {"ancestors": ["base", "step"]});
    let orphan = child.path();
    std::mem::forget(child);

    // Its last layers can now come only from the store.
    drop(b);
    let source = a.sandbox(ManuallyDrop::new(source).id());
    source.rollback("next");
    assert_eq!(source.sh("cat /on-disk /dev/shm/in-memory"), "disk\nlater\nmemory");
    a.post(&format!("{orphan}/ping"), json!({})).refuses(500, "sandbox_lost", "left the fleet");
    a.delete("/v1/snapshots/base?cascade=true").json(204);
    assert_eq!(a.get("/v1/snapshots").json(200), json!([]));
}

pub fn a_sandbox_is_restored_once_and_drained_whole(world: &World) {
    let fleet = Fleet::new();
    fleet.seed("a", world, &busybox(world));
    let links = [(); 2].map(|()| Link::to(&fleet.address));
    let (a, b) = (fleet.worker("a", &links[0].address), fleet.worker("b", &links[1].address));
    let _witness = Witness([&a, &b]);
    let request = json!({"snapshot_tag": "base", "checkpoint_secs": scaled(1), "labels": {"agent": "1"}, "ports": [80]});
    let own = ManuallyDrop::new(a.fork_with(request).remove(0));
    let sandbox = b.sandbox(own.id());
    sandbox.sh("echo disk > /on-disk; echo memory > /dev/shm/in-memory; sleep 6000 >/dev/null 2>&1 & echo $! > /pid");
    let read = "cat /on-disk /dev/shm/in-memory; kill -0 $(cat /pid); hostname";
    let state = sandbox.sh(read);
    let checkpoint = format!("/v1/snapshots/checkpoint-{}/info", own.id());
    eventually("a checkpoint is durable", || b.get(&checkpoint).text.contains(r#""durable":true"#));
    let first = b.get(&checkpoint).json(200)["digest"].clone();
    eventually("the next is", || {
        let now = b.get(&checkpoint).json(200);
        now["durable"] == true && now["digest"] != first
    });

    // With etcd away for all, it runs on.
    links.iter().for_each(|link| link.set_cut(true));
    std::thread::sleep(lease());
    assert_eq!((sandbox.sh(read), is_alive(own.pid())), (state.clone(), true));
    sandbox.sh("echo undone >> /on-disk");

    links[1].set_cut(false);
    let on_b = b.with("Warmfork-Worker: b");
    eventually("it is restored, unasked", || on_b.get("/v1/sandboxes").text.contains("running"));
    assert!(!is_alive(own.pid()));
    a.post(&format!("{}/resume", own.path()), json!({})).refuses(503, "unavailable", "cut off");
    let restored = sandbox.get("").json(200);
    assert_fields!(restored, {"worker": "b", "labels": {"agent": "1"}, "machine_id": own.info["machine_id"]});
    assert_fields!(restored["restored"], {"lost_worker": "a", "count": 1});
    assert_eq!((sandbox.sh(read), &restored["ports"][0]["port"]), (state.clone(), &json!(80)));

    links[0].set_cut(false);
    let on_a = a.with("Warmfork-Worker: a");
    eventually("the old copy is ended", || on_a.get("/v1/sandboxes").json(200) == json!([]));
    eventually("both are workers", || {
        b.get("/v1/workers").json(200).as_array().unwrap().len() == 2
    });
    let paused = on_b.fork("base");
    paused.sh("echo kept > /mark");
    paused.post("pause", json!({})).json(200);
    let secretive = on_b
        .fork_with(json!({"snapshot_tag": "base", "env": {"KEY": {"value": "v", "secret": true}}}));
    sandbox.sh("echo latest >> /dev/shm/in-memory");

    let drained = a.post("/v1/workers/b/drain", json!({})).json(200);
    assert_fields!(drained, {"moved": [own.id(), paused.id()], "uploads": 0});
    assert!(drained["left"][secretive[0].id()].as_str().unwrap().contains("secrets"));
    assert_fields!(sandbox.get("").json(200), {"worker": "a", "status": "running", "restored": restored["restored"]});
    assert_eq!(sandbox.sh(read), state.replace("memory", "memory\nlatest"));
    assert_fields!(paused.get("").json(200), {"worker": "a", "status": "paused"});
    paused.post("resume", json!({})).json(200);
    assert_eq!(paused.sh("cat /mark"), "kept");
    drop(sandbox);
    eventually("no checkpoint is left", || !a.get("/v1/snapshots").text.contains("checkpoint"));
}

pub fn a_killed_workers_sandboxes_are_restored_as_they_were(world: &World) {
    let fleet = Fleet::new();
    fleet.seed("a", world, &busybox(world));
    let [a, b] = ["a", "b"].map(|name| fleet.worker(name, &fleet.address));
    let request = json!({"snapshot_tag": "base", "checkpoint_secs": scaled(1), "n": 2});
    let own = ManuallyDrop::new(a.with("Warmfork-Worker: a").fork_with(request));
    let [running, paused] = [0, 1].map(|index| b.sandbox(own[index].id()));
    let checkpoint = |index: usize| {
        let info = b.get(&format!("/v1/snapshots/checkpoint-{}/info", own[index].id()));
        info.text.contains(r#""durable":true"#).then(|| info.json(200)["digest"].clone())
    };
    eventually("each has a checkpoint", || checkpoint(0).and(checkpoint(1)).is_some());
    paused.sh("echo last > /dev/shm/mark");
    paused.post("pause", json!({})).json(200);
    // By the second of the other's, the paused one has had its turn.
    for _ in 0..3 {
        let before = checkpoint(0);
        eventually("the next is durable", || checkpoint(0).is_some_and(|it| Some(it) != before));
    }

    a.stop(Signal::KILL);
    let on_b = b.with("Warmfork-Worker: b");
    eventually("both are restored", || {
        let text = on_b.get("/v1/sandboxes").text;
        text.contains(r#""running""#) && text.matches("lost_worker").count() == 2
    });
    assert_fields!(paused.get("").json(200), {"worker": "b", "status": "paused"});
    assert!(is_alive(own[0].pid()));
    let a = fleet.worker("a", &fleet.address);
    assert!(!is_alive(own[0].pid()));
    assert!(!a.with("Warmfork-Worker: a").get("/v1/events").text.contains("sandbox_adopted"));
    paused.post("resume", json!({})).json(200);
    assert_eq!([paused.sh("cat /dev/shm/mark"), running.sh("hostname")], ["last", running.id()]);
}
