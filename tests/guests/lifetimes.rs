//! What only a microVM has: idle pauses, secrets, limits, and streams across branches.

use std::process::Command;

use serde_json::{Value, json};
use warmfork_tests::{
    Daemon, Finish, JSON, Sandbox, assert_fields, eventually, output_of, scaled, size, tool,
};

use crate::working::network::{echoed, serve_echo};
use crate::working::processes::Process;
use crate::world::{World, needs_root};

fn fork(world: &World, mut request: Value) -> Sandbox {
    request["snapshot_tag"] = world.python().into();
    world.daemon().fork_with(request).remove(0)
}

fn status(sandbox: &Sandbox) -> Value {
    sandbox.get("").json(200)["status"].clone()
}

pub fn an_idle_sandbox_pauses_after_its_work_and_wakes_on_demand(world: &World) {
    let (idle, job) = size((2, 6), (5, 20));
    let sandbox = fork(world, json!({"ports": [7000]}));
    let server = format!(
        "import socket, threading\nserver = socket.create_server(('', 7000))\n\
         threading.Thread(target=lambda: server.accept()[0].sendall(b'awake')).start()\n\
         import subprocess; kept = {job}"
    );
    sandbox.python(&server);
    sandbox.sh(&format!("(sleep {job}; touch /tmp/done) >/dev/null 2>&1 &"));
    let change = json!({"idle_pause_secs": idle, "labels": {"a": "b"}}).to_string();
    sandbox
        .api()
        .send("PATCH", &sandbox.path(), &["Content-Type: application/json"], &change)
        .json(200);
    eventually("it has paused", || status(&sandbox) == "paused");

    // Another daemon takes up all that it was granted.
    let other = Daemon::start(&mut Daemon::command(world.data_dir()));
    assert_fields!(other.get(&sandbox.path()).json(200), {"status": "paused", "idle_pause_secs": idle, "labels": {"a": "b"}});
    drop(other);
    assert_fields!(sandbox.exec(&["cat", "/tmp/done"]), {"exit_code": 0});
    eventually("it has paused again", || status(&sandbox) == "paused");
    assert_eq!(
        echoed(sandbox.info["ports"][0]["address"].as_str().unwrap(), b"").unwrap(),
        b"awake"
    );
    assert_eq!(sandbox.python("kept"), job.to_string());
}

pub fn a_secret_is_branched_only_by_leave(world: &World) {
    let sandbox = fork(world, json!({"env": {"TOKEN": {"value": "dummy", "secret": true}}}));
    assert_eq!(sandbox.sh("echo $TOKEN"), "dummy");
    assert!(!sandbox.info.to_string().contains("dummy"));
    sandbox.post("branch", json!({})).refuses(409, "secrets_in_sandbox", "allow_secrets");
    let tag = sandbox.branch_with(json!({"allow_secrets": true, "labels": {"run": world.engine}}));
    eventually("it is logged", || world.daemon().log().contains(&format!("allow_secrets: {tag}")));
    let child = world.daemon().fork(&tag);
    child.post("branch", json!({})).refuses(409, "secrets_in_sandbox", child.id());
    let other = world.sandbox();
    assert_fields!(other.rollback(&tag), {"has_secrets": true});
    let deleted = world.daemon().delete(&format!("/v1/snapshots?label=run={}", world.engine));
    assert_eq!(deleted.json(200), json!({"deleted": [tag]}));
}

pub fn limits_hold_and_children_inherit_them(world: &World) {
    needs_root();
    let limits = json!({"cpu_millicores": 900, "disk_bytes_per_sec": 64 << 20, "disk_ops_per_sec": 5000, "disk_mib": 4, "processes": 12});
    let source = fork(world, json!({"limits": limits}));
    let tag = source.branch();
    let child = world.daemon().fork(&tag);
    assert_fields!(child.info, {"limits": limits});
    let cgroup = std::fs::read_to_string(format!("/proc/{}/cgroup", child.pid())).unwrap();
    let cgroup = cgroup.lines().find_map(|line| line.strip_prefix("0::")).unwrap();
    let quota = std::fs::read_to_string(format!("/sys/fs/cgroup{cgroup}/cpu.max")).unwrap();
    let quota: Vec<u64> = quota.split_whitespace().map(|word| word.parse().unwrap()).collect();
    assert_eq!(quota[0] * 1000 / quota[1], 900);

    let put = |name: &str, mib: usize| {
        child.api().put_bytes(&format!("{}/files?path=/{name}", child.path()), &vec![1; mib << 20])
    };
    put("small", 1).json(200);
    put("large", 4).refuses(507, "sandbox_disk_full", "No space");
    let crowd = child.exec(&["sh", "-c", "for i in $(seq 20); do sleep 600 & done"]);
    assert!(crowd["stderr"].to_string().contains("fork"), "{crowd}");
    world.delete_snapshots(&[&tag]);
}

pub fn a_limited_disk_is_no_faster_than_its_limits(world: &World) {
    // Each is six seconds' worth. A slow host only adds to that.
    for (limits, blocks) in [
        (json!({"disk_bytes_per_sec": 256 << 10}), "bs=64k count=24"),
        (json!({"disk_ops_per_sec": 10}), "bs=4k count=60"),
    ] {
        let sandbox = fork(world, json!({"limits": limits}));
        let begun = std::time::Instant::now();
        sandbox.sh(&format!("dd if=/dev/zero of=/written oflag=direct {blocks}"));
        assert!(begun.elapsed().as_secs() >= 4, "{limits} let it through in {:?}", begun.elapsed());
    }
}

pub fn streams_go_on_through_branches(world: &World) {
    let source = fork(world, json!({"ports": [7000]}));
    serve_echo(&source, "127.0.0.1", "7000");
    let address = source.info["ports"][0]["address"].as_str().unwrap();
    let script = "n=0; until [ -e /tmp/stop ]; do n=$((n + 1)); echo $n; sleep 0.2; done";
    let counter = Process::start(&source, json!({"args": ["sh", "-c", script]}));
    let is_unbroken = |text: String| {
        text.lines().zip(1..).all(|(line, number)| line == number.to_string()) && !text.is_empty()
    };
    std::thread::scope(|scope| {
        let mut conversation =
            source.api().follow(&format!("{}/{}/output?follow=true", source.path(), counter.1));
        let follower = scope.spawn(move || {
            std::iter::repeat_with(|| conversation.event())
                .take_while(|it| it["event"] == "output")
                .collect::<Vec<_>>()
        });
        for _ in 0..size(2, 20) {
            let bytes = crate::working::noise(200_000);
            let traffic = scope.spawn(move || assert!(echoed(address, &bytes).unwrap() == bytes));
            let tag = source.branch_with(json!({"ttl_secs": scaled(600)}));
            traffic.join().unwrap();
            let child = world.daemon().fork(&tag);
            child.sh("touch /tmp/stop");
            assert!(is_unbroken(output_of(
                &Process(&child, counter.1.clone()).events("follow=true"),
                "stdout"
            )));
            world.delete_snapshots(&[&tag]);
        }
        source.sh("touch /tmp/stop");
        assert!(is_unbroken(output_of(&follower.join().unwrap(), "stdout")));
    });
}

pub fn forkds_recipes_reach_a_guest_in_its_namespace(world: &World) {
    needs_root();
    let sandbox = fork(world, json!({"per_child_netns": true}));
    serve_echo(&sandbox, "0.0.0.0", "7000");
    let namespace = sandbox.info["netns"].as_str().unwrap().to_owned();
    let host = sandbox.info["guest_addr"].as_str().unwrap().split(':').next().unwrap();
    let dial = format!(
        "import socket; s = socket.create_connection(('{host}', 7000)); s.send(b'x'); print(s.recv(1))"
    );
    assert_eq!(tool("ip", &["netns", "exec", &namespace, "python3", "-c", &dial]), "b'x'\n");
    drop(sandbox);
    Command::new("ip")
        .args(["netns", "exec", &namespace, "true"])
        .finish()
        .fails(255, &[&namespace]);
}

pub fn a_pool_gives_renewed_guests(world: &World) {
    let (daemon, tag) = (world.daemon(), world.python());
    let (before, route) = (world.footprint(), format!("/v1/pools/{tag}"));
    daemon.send("PUT", &route, &["Content-Type: application/json"], r#"{"min": 2}"#).json(200);
    eventually("it is full", || daemon.get("/v1/pools").json(200)[0]["ready"] == 2);
    let taken = daemon.fork_with(json!({"snapshot_tag": tag, "n": 2, "env": {"WHO": "me"}}));
    daemon.delete(&route).json(204);
    for sandbox in &taken {
        assert_fields!(sandbox.info, {"pooled": true});
        assert_eq!(sandbox.sh("echo $WHO $(hostname)"), format!("me {}", sandbox.id()));
    }
    crate::world::assert_all_differ(taken.iter().map(|it| it.python("np.random.random()")));
    drop(taken);
    world.await_nothing_since(&before);
}

pub fn creates_are_sized_admitted_and_sent_again(world: &World) {
    let (tag, mut serve) = (world.python(), Daemon::command(world.data_dir()));
    let daemon = Daemon::start(serve.args(["--memory-budget-mib", "1024", "--queue-secs", "1"]));
    let create = |key: &str, mut request: Value| {
        request["snapshot_tag"] = tag.clone().into();
        let headers = [JSON, &format!("Idempotency-Key: {key}")];
        daemon.send("POST", "/v1/sandboxes", &headers, request.to_string())
    };
    create("a", json!({"memory_mib": 4096})).refuses(400, "invalid_argument", "has 512");
    create("a", json!({"vcpus": 3})).refuses(400, "invalid_argument", "has 2");

    let request = json!({"n": 2, "vcpus": 1, "ttl_secs": scaled(600)});
    let made = create("a", request.clone()).json(201);
    assert_fields!(made[0]["limits"], {"cpu_millicores": 1000});
    assert_eq!(create("a", request).json(201), made);
    create("a", json!({"n": 1})).refuses(409, "idempotency_conflict", "another body");
    let refused = create("b", json!({}));
    refused.refuses(429, "overloaded", "budget");
    assert!(refused.header("retry-after").is_some());

    let [kept, brief] = [0, 1].map(|n| daemon.sandbox(made[n]["id"].as_str().unwrap()));
    for (sandbox, ttl) in [(&kept, scaled(1)), (&brief, scaled(1)), (&kept, scaled(600))] {
        let change = json!({"ttl_secs": ttl}).to_string();
        daemon.send("PATCH", &sandbox.path(), &[JSON], change).json(200);
    }
    eventually("the other has expired", || brief.get("").status == 404);
    assert_eq!(kept.python("6 * 7"), "42");
    eventually("its place is free", || create("b", json!({})).status == 201);
}
