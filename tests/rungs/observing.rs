//! Events, usage, histograms and logs.

use std::io::Read;

use rustix::process::Signal;
use serde_json::{Value, json};
use warmfork_tests::{Daemon, assert_fields, eventually, scratch, signal};

use crate::{LINUX_RUNGS, command, daemon, default_tag, shared_data_dir};

#[test]
fn events_are_followed_and_read_again() {
    let folder = scratch();
    let daemon = Daemon::start(&mut command(folder.path()));
    let mut follower = daemon.follow("/v1/events?follow=true");
    // The second changes nothing.
    (0..2).for_each(|_| drop(default_tag(&daemon, "forkserver")));
    let [deleted, lost] = [(); 2].map(|()| daemon.fork("default-forkserver"));
    let ids = [&deleted, &lost].map(|it| it.id().to_owned());
    drop(deleted);
    signal(lost.pid(), Signal::KILL);

    let heard = [(); 5].map(|()| follower.event());
    assert_fields!(heard[0], {"event": "snapshot_created", "subject": "default-forkserver"});
    assert_fields!(heard[2], {"event": "sandbox_created", "subject": ids[1]});
    assert_fields!(heard[3], {"event": "sandbox_deleted", "subject": ids[0]});
    assert_fields!(heard[4], {"event": "sandbox_lost", "subject": ids[1], "reason": lost.get("").json(200)["reason"]});
    assert_eq!(daemon.get("/v1/events").lines(), heard);
    assert_eq!(
        daemon.get(&format!("/v1/events?after={}", heard[2]["sequence"])).lines(),
        heard[3..]
    );
    daemon.delete("/v1/snapshots/default-forkserver").json(204);
    assert_fields!(follower.event(), {"event": "snapshot_deleted"});
}

#[test]
fn a_stop_finishes_a_call_and_breaks_off_a_follower() {
    // Its sandbox waits for another daemon, until this is deleted.
    let folder = scratch();
    let daemon = Daemon::start(&mut command(folder.path()));
    let sandbox = daemon.fork(&default_tag(&daemon, "forkserver"));
    let mut follower = daemon.begin("GET", "/v1/events?follow=true", &[], "");
    follower.read_exact(&mut [0]).unwrap();
    let waits = "mkfifo /tmp/go; cat /tmp/go";
    std::thread::scope(|scope| {
        let call = scope.spawn(|| sandbox.sh(waits));
        eventually("it waits", || sandbox.get("files/stat?path=/tmp/go").status == 200);
        signal(daemon.pid(), Signal::TERM);
        let mut rest = Vec::new();
        follower.read_to_end(&mut rest).unwrap();
        assert!(!rest.ends_with(b"0\r\n\r\n"), "it would seem to be whole");
        std::fs::write(format!("/proc/{}/root/tmp/go", sandbox.pid()), "finished").unwrap();
        assert_eq!(call.join().unwrap(), "finished");
    });
}

#[test]
fn usage_is_each_sandboxs_own_and_forks_are_timed() {
    let daemon = daemon();
    for rung in LINUX_RUNGS {
        let pair = daemon.fork_many(&default_tag(&daemon, rung), 2);
        // The time is that of a process that has ended, and whose name could mislead.
        let burn = "import time\nopen('/proc/self/comm', 'w').write(') 1 2 3')\n\
            while time.process_time() < 0.5: pass";
        assert_fields!(pair[0].exec(&["python3", "-c", burn]), {"exit_code": 0});
        pair[0].python("open('/proc/self/comm', 'w').write(') 1 2 3'); held = b'x' * (64 << 20)");
        let [busy, idle] = [0, 1].map(|n| pair[n].get("usage").json(200));
        let more = |field: &str| busy[field].as_i64().unwrap() - idle[field].as_i64().unwrap();
        assert!(more("cpu_ms") >= 450, "{busy} {idle}");
        assert!((60..90).contains(&(more("memory_bytes") >> 20)), "{busy} {idle}");

        let metrics = daemon.get("/metrics").text;
        for (phase, count) in
            [("open", 1), ("admit", 1), ("parent", 1), ("start", 2), ("outfit", 2), ("total", 1)]
        {
            let labels = format!("phase=\"{phase}\",rung=\"{rung}\",tenant=\"\"");
            assert!(
                metrics.contains(&format!("warmfork_fork_seconds_count{{{labels}}} {count}\n")),
                "{metrics}"
            );
        }
        for name in ["cpu_seconds_total", "memory_bytes"] {
            assert!(
                metrics.contains(&format!("warmfork_sandbox_{name}{{sandbox=\"{}\"", pair[1].id()))
            );
        }
    }
}

#[test]
fn a_json_log_has_request_ids_and_no_secret() {
    const SECRET: &str = "a-secret-that-must-not-show";
    let (folder, tag) = (scratch(), default_tag(&daemon(), "forkserver"));
    let [token, audit] = ["token", "audit"].map(|name| folder.path().join(name));
    std::fs::write(&token, SECRET).unwrap();
    let mut serve = command(&shared_data_dir());
    serve.args(["--log-format", "json", "--token-file"]).arg(token).arg("--audit-log").arg(&audit);
    let daemon = Daemon::start(serve.env("RUST_LOG", "trace"));
    let api = daemon.bearing(SECRET).with("X-Request-Id: mine-7");

    let secret = json!({"value": SECRET, "secret": true});
    let key = |headers: Value| json!({"credentials": [{"domain": "api.test", "headers": headers}]});
    let mut said = daemon.bearing(&format!("{SECRET}0")).get("/version").text;
    for (mut request, status) in [
        (json!({"env": {"TOKEN": secret}}), 201),
        (json!({"env": {format!("TOKEN={SECRET}"): secret}}), 400),
        (
            json!({"network": {"credentials": [{"domain": format!("u:{SECRET}@a.test"), "headers": {}}]}}),
            400,
        ),
        (json!({"env": {"TOKEN": {"value": format!("{SECRET}\0"), "secret": true}}}), 400),
        (json!({"env": {"TOKEN": {"value": SECRET, "secret": SECRET}}}), 422),
        (json!({"env": format!("TOKEN={SECRET}")}), 422),
        (json!({"network": key(json!({"Authorization": SECRET}))}), 201),
        (json!({"network": key(json!({"Authorization": format!("{SECRET}\n")}))}), 400),
        (json!({"network": key(json!({format!("Authorization: {SECRET}"): ""}))}), 400),
        (json!({"network": key(json!(format!("Authorization: {SECRET}")))}), 422),
    ] {
        request["snapshot_tag"] = tag.clone().into();
        said += &api.post("/v1/sandboxes", request).json(status).to_string();
    }
    said.extend(["/v1/sandboxes", "/v1/events", "/metrics"].map(|path| api.get(path).text));

    let of_the_request = |line: &str| {
        let line: Value = serde_json::from_str(line).unwrap();
        line["span"]["id"] == "mine-7" && line["message"] == "sandbox_created"
    };
    eventually("both are logged", || {
        daemon.log().lines().filter(|it| of_the_request(it)).count() == 2
    });
    for text in [said, daemon.log(), std::fs::read_to_string(audit).unwrap()] {
        assert!(!text.contains(SECRET), "{text}");
    }
}
