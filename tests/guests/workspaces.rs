//! forkd's workspaces.

use rustix::process::Signal;
use serde_json::{Value, json};
use warmfork_tests::{Api, Daemon, Sandbox, assert_fields, eventually, is_alive};

use crate::world::World;

fn sandbox_of(daemon: &Api, workspace: &Value) -> Sandbox {
    assert_fields!(workspace, {"status": "running"});
    daemon.sandbox(workspace["live_sandbox_id"].as_str().unwrap())
}

pub fn every_route_is_forkds(world: &World) {
    let (daemon, tag, name) = (world.daemon(), world.python(), world.tag("desk"));
    let (before, path, state) =
        (world.footprint(), format!("/v1/workspaces/{name}"), format!("ws-{name}-state"));
    let change = |verb: &str, body| daemon.post(&format!("{path}/{verb}"), body);
    let request = json!({"name": name, "snapshot_tag": tag, "per_child_netns": true, "memory_limit_mib": 256});
    let created = daemon.post("/v1/workspaces", request.clone()).json(201);
    let mut sandbox = sandbox_of(daemon, &created);
    assert_fields!(created, {"name": name, "source_snapshot_tag": tag, "id": format!("ws-{}", &sandbox.id()[..16])});
    assert_eq!(created.get("current_state_tag"), None);
    assert_eq!(daemon.get("/v1/workspaces").json(200), json!([created]));
    daemon.post("/v1/workspaces", request).refuses(409, "workspace_exists", &name);
    change("resume", json!({})).refuses(400, "invalid_argument", "already running");

    // A snapshot of the caller's own is never overwritten.
    sandbox.branch_with(json!({"tag": state}));
    change("suspend", json!({})).refuses(409, "snapshot_exists", &state);
    world.delete_snapshots(&[&state]);

    for (round, diff) in [false, true].into_iter().enumerate() {
        sandbox.python(&format!("rounds = {round}; open('/srv/log', 'a').write('{round}')"));
        let suspended = change("suspend", json!({"diff": diff})).json(200);
        assert_fields!(suspended, {"status": "suspended", "current_state_tag": state, "id": created["id"]});
        assert_eq!(
            (suspended.get("live_sandbox_id"), daemon.get(&path).json(200)),
            (None, suspended.clone())
        );
        assert_eq!(daemon.get(&sandbox.path()).status, 404);
        eventually("its monitor is gone", || !is_alive(sandbox.pid()));
        assert_eq!(world.info(&state)["diff_ms"].is_u64(), diff);
        change("suspend", json!({})).refuses(400, "invalid_argument", "not running");

        let resumed =
            sandbox_of(daemon, &daemon.send("POST", &format!("{path}/resume"), &[], "").json(200));
        assert_ne!(resumed.id(), sandbox.id());
        assert_fields!(resumed.info, {"snapshot_tag": state, "memory_limit_mib": 256});
        assert_eq!(resumed.python("rounds"), round.to_string());
        sandbox = resumed;
    }
    assert_eq!(sandbox.sh("cat /srv/log"), "01");
    daemon.delete(&path).json(204);
    daemon.get(&path).refuses(404, "workspace_not_found", &format!("workspace {name} not found"));
    assert!(world.listed(&state).is_none() && world.listed(&tag).is_some());
    world.await_nothing_since(&before);
}

pub fn a_restart_keeps_their_state(world: &World) {
    // The longest name, whose state tag has to be shortened.
    let (tag, name) = (world.python(), format!("{:x<64}", world.engine));
    let path = format!("/v1/workspaces/{name}");
    let resume = |daemon: &Api| {
        sandbox_of(daemon, &daemon.post(&format!("{path}/resume"), json!({})).json(200))
    };
    let first = Daemon::start(Daemon::command(world.data_dir()).args(["--keep-secs", "0"]));
    let sandbox = sandbox_of(
        &first,
        &first.post("/v1/workspaces", json!({"name": name, "snapshot_tag": tag})).json(201),
    );
    sandbox.python("x = 'suspended'");
    first.post(&format!("{path}/suspend"), json!({})).json(200);
    let sandbox = resume(&first);
    sandbox.python("x = 'never suspended'");
    first.stop(Signal::KILL);

    let second = Daemon::start(&mut Daemon::command(world.data_dir()));
    assert_fields!(second.get(&path).json(200), {"status": "stale"});
    assert_eq!(resume(&second).python("x"), "'suspended'");
    second.delete(&path).json(204);
}
