//! The shapes of forkd's routes, with real sandboxes behind them.

use serde_json::json;
use warmfork_tests::{assert_fields, eventually, is_alive, size};

use crate::world::{World, assert_all_differ};

pub fn sandboxes_are_listed_and_deleted(world: &World) {
    let (daemon, tag) = (world.daemon(), world.python());
    let before = world.footprint();
    let options = json!({
        "snapshot_tag": tag, "n": 2, "per_child_netns": false, "memory_limit_mib": null,
        "prewarm": true, "live_fork": true, "hugepages": true, "unknown": 1,
    });
    let children = daemon.fork_with(options);
    assert_fields!(children[0].info, {
        "snapshot_tag": tag, "guest_addr": "10.42.0.2:8888", "has_branched": false, "branch_count": 0,
        "netns": null, "memory_limit_mib": null, "last_branch_memory_path": null,
        "rung": "microvm", "engine": world.engine, "status": "running",
    });
    assert_eq!(daemon.get("/v1/sandboxes").json(200), json!([children[0].info, children[1].info]));
    assert_eq!(daemon.get(&children[1].path()).json(200), children[1].info);
    assert!(daemon.get("/metrics").text.contains("\nforkd_sandboxes_active 2\n"));

    let pong = daemon.send("POST", &format!("{}/ping", children[0].path()), &[], "").json(200);
    assert_fields!(pong, {"pong": true, "pid": 1, "agent_lang": "python", "warmup_ready": false});
    assert_eq!(
        format!("'{}'", pong["numpy_version"].as_str().unwrap()),
        children[0].python("np.__version__")
    );

    for child in &children {
        daemon.delete(&child.path()).json(204);
        eventually("its monitor is gone", || !is_alive(child.pid()));
        daemon.delete(&child.path()).refuses(
            404,
            "sandbox_not_found",
            &format!("sandbox {} not found", child.id()),
        );
    }
    world.await_nothing_since(&before);
}

pub fn snapshots_are_described_and_deleted(world: &World) {
    world.python();
    let before = world.footprint();
    let (daemon, source) = (world.daemon(), world.sandbox());
    let tag = source.branch();
    assert_fields!(daemon.get(&source.path()).json(200), {"has_branched": true, "branch_count": 1});
    let info = world.info(&tag);
    assert_fields!(info, {
        "tag": tag, "branched_from": source.id(), "memory_logical_bytes": 512 << 20, "chain_depth": 0,
        "ancestors": [], "dependents": [], "engine": world.engine,
    });
    assert!((1..256 << 20).contains(&info["memory_physical_bytes"].as_u64().unwrap()), "{info}");
    assert!(info["vmstate_bytes"].as_u64() > Some(0) && info["host_kernel"].is_string(), "{info}");
    let listed = world.listed(&tag).unwrap();
    assert_fields!(listed, {"status": "ready", "bootable": true, "dir": info["dir"]});

    // A sandbox outlives its tag, and the space comes back when it has gone too.
    let child = daemon.fork(&tag);
    daemon.delete(&format!("/v1/snapshots/{tag}")).json(204);
    daemon.post("/v1/sandboxes", json!({"snapshot_tag": tag})).refuses(
        404,
        "snapshot_not_found",
        &tag,
    );
    assert_eq!(child.sh("echo 3 > /proc/sys/vm/drop_caches; head -c 4 /etc/passwd"), "root");
    drop((child, source));
    world.await_nothing_since(&before);
}

pub fn many_sandboxes_come_from_one_request(world: &World) {
    let children = world.daemon().fork_many(&world.python(), size(10, 50));
    assert_all_differ(children.iter().map(|child| child.python("np.random.random()")));
}

pub fn a_client_that_leaves_a_create_leaks_nothing(world: &World) {
    let request = json!({"snapshot_tag": world.python(), "n": 1000}).to_string();
    let before = world.footprint();
    let connection = world.daemon().begin(
        "POST",
        "/v1/sandboxes",
        &["Content-Type: application/json"],
        &request,
    );
    eventually("the first children start", || !world.footprint().since(&before).is_empty());
    drop(connection);
    world.await_nothing_since(&before);
    assert_eq!(world.daemon().get("/v1/sandboxes").json(200), json!([]));
}
