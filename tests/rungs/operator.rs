//! `POST /graph/sandbox`, and approved snapshots.

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{
    Daemon, Finish, assert_fields, eventually, parents, scratch, signal, warmfork,
};

use crate::command;

#[test]
fn status_warm_and_reap_follow_the_pool() {
    let folder = scratch();
    let daemon = Daemon::start(command(folder.path()).args(["--max-parents", "1"]));
    let operate = |body| daemon.post("/graph/sandbox", body);
    let status = daemon.send("POST", "/graph/sandbox", &[], "").json(200);
    assert_fields!(status, {"action": "status", "status": "ok", "rewards": {}, "pool": {"warm_parents": 0, "max_parents": 2, "by_kind": {}}});
    assert!(
        status["warm_rungs"].to_string().starts_with(r#"["container","forkserver","m"#),
        "{status}"
    );

    let warm = |rung: &str| operate(json!({"action": "warm", "rung": rung}));
    assert_fields!(warm("monty").json(200), {"action": "warm", "rung": "monty", "already_warm": false});
    for rung in ["forkserver", "container", "wasm"] {
        warm(rung).json(200);
    }
    assert_fields!(warm("forkserver").json(200), {"already_warm": true});
    // The parent of a sandbox is a third, and `container` was used longest ago.
    drop(daemon.fork("default-forkserver"));
    assert_fields!(warm("monty").json(200)["pool"], {"by_kind": {"forkserver": 2, "monty": 1, "wasm": 1}});
    assert_fields!(operate(json!({"action": "reap"})).json(200), {"reaped_parent_count": 0, "reaped_workspace_count": 0});

    eventually("only the pool's parents are left", || parents(folder.path()).len() == 3);
    parents(folder.path()).into_iter().for_each(|(_, pid)| signal(pid, Signal::KILL));
    eventually("the dead are reaped", || {
        operate(json!({"action": "reap"})).json(200)["pool"]["by_kind"] == json!({"wasm": 1})
    });
    assert_fields!(daemon.post("/v1/run", json!({"code": "print(np.e > 2)"})).json(200), {"stdout": "True\n"});
    let rewards = operate(json!({})).json(200)["rewards"].clone();
    assert!(
        rewards.as_object().unwrap().len() == 1 && rewards["forkserver"].as_f64() > Some(0.6),
        "{rewards}"
    );

    warm("local").refuses(400, "invalid_argument", "not a rung");
    operate(json!({"action": "warm"})).refuses(400, "invalid_argument", "needs a `rung`");
    operate(json!({"action": "run"})).refuses(400, "invalid_argument", "not an action");
    operate(json!({"code": "print(1)"})).refuses(422, "invalid_field", "code");
}

#[test]
fn an_unexpected_failure_is_told_only_to_the_log() {
    let folder = scratch();
    let cache = folder.path().join("a file, and no folder");
    let daemon =
        Daemon::start(command(&folder.path().join("data")).env("WARMFORK_CACHE_DIR", &cache));
    std::fs::write(&cache, "").unwrap();
    let reply = daemon.post("/graph/sandbox", json!({"action": "warm", "rung": "forkserver"}));
    let failure = reply.json(500);
    assert_fields!(failure, {"code": "operation_failed", "error_class": "internal"});
    assert!(!reply.text.contains("no folder"));
    let id = failure["correlation_id"].as_str().unwrap();
    eventually("it is logged", || {
        daemon.log().lines().any(|line| line.contains(id) && line.contains("no folder"))
    });
}

#[test]
fn only_approved_snapshots_are_forked() {
    let folder = scratch();
    for tag in ["good", "other"] {
        let build = ["build", "--min-isolation", "process", "--rung", "forkserver", "--tag", tag];
        warmfork(folder.path(), &build).args(["--preload", "xml.dom"]).finish().ok();
    }
    let daemon = Daemon::start(command(folder.path()).args(["--approved-snapshot", "good"]));
    let forks_of = |tag: &str| {
        [
            daemon.post("/v1/sandboxes", json!({"snapshot_tag": tag})),
            daemon.post("/v1/workspaces", json!({"snapshot_tag": tag, "name": "w"})),
            daemon.post("/v1/run", json!({"snapshot_tag": tag, "code": ""})),
        ]
    };
    forks_of("other")
        .iter()
        .for_each(|reply| reply.refuses(403, "snapshot_not_approved", "other is not approved"));
    assert_eq!(forks_of("good").map(|reply| reply.status), [201, 201, 200]);
    daemon.delete("/v1/workspaces/w").json(204);
    let run = |rung: &str| {
        daemon.post("/v1/run", json!({"rung": rung, "code": "print(xml.dom.__name__)"}))
    };
    assert_fields!(run("forkserver").json(200), {"stdout": "xml.dom\n"});
    run("container").refuses(503, "unavailable", "no approved snapshot");

    daemon.delete("/v1/snapshots/good").json(204);
    daemon.post("/v1/snapshots/other/compact", json!({"to": "good"})).json(200);
    forks_of("good")
        .iter()
        .for_each(|reply| reply.refuses(403, "snapshot_not_approved", "has been replaced"));
}
