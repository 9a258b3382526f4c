//! Tenants, events and figures, in what only a microVM can do.

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{Daemon, assert_fields, eventually, scratch, signal};

use crate::world::World;

const ACCESS: &str = "[tokens.red]\ntoken = 'a-token-for-red-runs'\nrole = 'run'\ntenant = 'red'\n\
    [tenants.red]\nsandboxes = 2\nmemory_mib = 512\n";

pub fn a_tenants_microvm_is_counted_while_it_runs(world: &World) {
    let (folder, tag) = (scratch(), world.python());
    std::fs::create_dir_all(folder.path().join("tenants")).unwrap();
    world.copy_snapshot(&tag, &folder.path().join("tenants/red"));
    let start = |more: &str| {
        let access = folder.path().join("access.toml");
        std::fs::write(&access, [ACCESS, more].concat()).unwrap();
        let daemon = Daemon::start(Daemon::command(folder.path()).arg("--access-file").arg(access));
        (daemon.bearing("a-token-for-red-runs"), daemon)
    };
    let (red, daemon) = start("");
    let request = json!({"snapshot_tag": tag});
    let id = red.post("/v1/sandboxes", request.clone()).json(201)[0]["id"].clone();
    let path = format!("/v1/sandboxes/{}", id.as_str().unwrap());
    red.post("/v1/sandboxes", request.clone()).refuses(403, "quota_exceeded", "memory_mib");

    // Whoever may run may prune its branches.
    let branch = red.post(&format!("{path}/branch"), json!({"tag": "mine"})).json(201);
    red.post(&format!("{path}/rollback"), json!({"tag": branch["tag"]})).json(200);
    red.delete("/v1/snapshots/mine").json(204);
    red.post(&format!("{path}/pause"), json!({})).json(200);

    drop(daemon);
    let (red, _daemon) = start("storage_mib = 1");
    let (paused, other) = (red.sandbox(id.as_str().unwrap()), red.fork(&tag));
    red.post("/v1/sandboxes", request).refuses(403, "quota_exceeded", "sandboxes is 2");
    paused.post("resume", json!({})).refuses(403, "quota_exceeded", "memory_mib");
    for verb in ["branch", "pause"] {
        other.post(verb, json!({})).refuses(403, "quota_exceeded", "storage_mib");
    }
    drop(other);
    paused.post("resume", json!({})).json(200);
    assert_eq!(paused.python("6 * 7"), "42");
}

pub fn forks_and_branches_are_timed_and_a_loss_is_told(world: &World) {
    let base = world.python();
    let daemon = Daemon::start(&mut Daemon::command(world.data_dir()));
    let sandbox = daemon.fork(&base);
    let tag = sandbox.branch();
    let metrics = daemon.get("/metrics").text;
    for (work, phases) in [
        ("fork", "open admit queue restore resume renew start outfit total"),
        ("branch", "queue capture pause store finish total"),
    ] {
        for phase in phases.split(' ') {
            let labels = format!("phase=\"{phase}\",rung=\"microvm\",tenant=\"\"");
            assert!(
                metrics.contains(&format!("_{work}_seconds_count{{{labels}}} 1\n")),
                "{metrics}"
            );
        }
    }

    let before = sandbox.get("usage").json(200);
    sandbox.python("held = b'x' * (16 << 20)");
    let after = sandbox.get("usage").json(200);
    let more = |field: &str| after[field].as_i64().unwrap() - before[field].as_i64().unwrap();
    assert!(more("cpu_ms") > 0 && more("memory_bytes") >= 12 << 20, "{before} {after}");

    sandbox.post("pause", json!({})).json(200);
    sandbox.get("usage").refuses(409, "sandbox_paused", sandbox.id());
    sandbox.post("resume", json!({})).json(200);
    let pid = sandbox.rollback(&tag)["pid"].as_u64().unwrap();
    sandbox.sh("echo '<2>its last words' > /dev/kmsg");
    signal(pid as u32, Signal::KILL);
    eventually("it is told", || daemon.get("/v1/events").text.contains("sandbox_lost"));
    let (events, lost) = (daemon.get("/v1/events").lines(), sandbox.get("").json(200));
    let kinds: Vec<_> = events.iter().map(|event| event["event"].as_str().unwrap()).collect();
    assert_eq!(
        kinds.join(" ").replace("sandbox_", ""),
        "created snapshot_created paused resumed rolled_back lost"
    );
    assert!(lost["console"].as_str().unwrap().contains("its last words"), "{lost}");
    assert_fields!(events[5], {"reason": lost["reason"], "console": lost["console"]});
    world.delete_snapshots(&[&tag]);
}
