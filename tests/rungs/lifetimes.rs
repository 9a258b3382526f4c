//! Labels, times to live, retry keys, pools and admission, which are the same on every rung.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use warmfork_tests::{Api, Daemon, JSON, assert_fields, eventually, is_alive, scratch, size};

use crate::working::{ODD, escape};
use crate::{command, daemon, default_tag, shared_data_dir};

fn daemon_with(flags: &[&str]) -> (Daemon, String) {
    let tag = default_tag(&daemon(), "forkserver");
    (Daemon::start(command(&shared_data_dir()).args(flags)), tag)
}

fn names(listed: &Value, field: &str) -> Vec<String> {
    listed.as_array().unwrap().iter().map(|it| it[field].as_str().unwrap().into()).collect()
}

fn patch(api: &Api, path: &str, body: Value) -> warmfork_tests::Reply {
    api.send("PATCH", path, &[JSON], body.to_string())
}

#[test]
fn sandboxes_are_found_and_deleted_by_label_and_by_age() {
    let (daemon, tag) = daemon_with(&[]);
    let fork =
        |labels: Value| daemon.fork_with(json!({"snapshot_tag": tag, "labels": labels})).remove(0);
    let (one, two, bare) =
        (fork(json!({ODD: "x=y", "run": "1"})), fork(json!({"run": "2"})), fork(json!(null)));
    let listed =
        |query: &str| names(&daemon.get(&format!("/v1/sandboxes?{query}")).json(200), "id");
    assert_eq!(listed("label=run"), [one.id(), two.id()]);
    assert_eq!(listed(&format!("label=run&label={}", escape(&format!("{ODD}=x=y")))), [one.id()]);
    daemon.delete("/v1/sandboxes").refuses(400, "invalid_argument", "label");
    daemon.delete("/v1/sandboxes?label=run&lable=x").refuses(
        422,
        "invalid_field",
        "did you mean `label`",
    );
    assert_eq!(
        daemon.delete("/v1/sandboxes?label=run=2").json(200),
        json!({"deleted": [two.id()]})
    );
    patch(&daemon, &one.path(), json!({"labels": {"a=b": ""}})).refuses(
        400,
        "invalid_argument",
        "a=b",
    );

    // Its first time to live passes while a shorter-lived one is waited for.
    patch(&daemon, &one.path(), json!({"ttl_secs": 3})).json(200);
    patch(&daemon, &bare.path(), json!({"ttl_secs": 3})).json(200);
    assert!(
        patch(&daemon, &one.path(), json!({"ttl_secs": 600})).json(200)["expires_at_unix"].is_u64()
    );
    assert_fields!(patch(&daemon, &bare.path(), json!({"ttl_secs": null})).json(200), {"expires_at_unix": null});
    let brief = daemon.fork_with(json!({"snapshot_tag": tag, "ttl_secs": 4})).remove(0);
    eventually("it has expired", || !is_alive(brief.pid()));
    assert_eq!(listed(""), [one.id(), bare.id()]);
    assert_fields!(one.get("").json(200)["labels"], {"run": "1"});
}

#[test]
fn a_snapshots_labels_and_time_to_live_outlive_the_daemon() {
    let folder = scratch();
    let mut daemon = Daemon::start(&mut command(folder.path()));
    let build = |daemon: &Daemon, tag| {
        daemon.post("/v1/snapshots", json!({"tag": tag, "rung": "forkserver"})).json(201)
    };
    for tag in ["a", "b", "c"] {
        build(&daemon, tag);
    }
    patch(&daemon, "/v1/snapshots/a", json!({"labels": {"run": ODD}})).json(200);
    patch(&daemon, "/v1/snapshots/b", json!({"labels": {"run": "2"}, "ttl_secs": 2})).json(200);
    drop(daemon);
    daemon = Daemon::start(&mut command(folder.path()));
    let listed = |query: &str| daemon.get(&format!("/v1/snapshots?{query}")).json(200);
    eventually("b has expired", || names(&listed(""), "tag") == ["a", "c"]);
    assert_fields!(listed("label=run")[0], {"tag": "a", "labels": {"run": ODD}});
    assert_eq!(daemon.delete("/v1/snapshots?label=run").json(200), json!({"deleted": ["a"]}));
    assert_fields!(build(&daemon, "a"), {"labels": {}});
}

#[test]
fn a_create_whose_reply_was_lost_is_sent_again() {
    let (daemon, tag) = daemon_with(&[]);
    let (headers, body) =
        ([JSON, "Idempotency-Key: one"], json!({"snapshot_tag": tag, "n": 10}).to_string());
    let send = |body: &str| daemon.send("POST", "/v1/sandboxes", &headers, body);
    send(r#"{"snapshot_tag": "nonesuch"}"#).refuses(404, "snapshot_not_found", "nonesuch");
    let lost = daemon.begin("POST", "/v1/sandboxes", &headers, &body);
    let replies: Vec<_> = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(|| send(&body))).map(|it| it.join().unwrap())
    })
    .into();
    drop(lost);
    let all = names(&daemon.get("/v1/sandboxes").json(200), "id");
    assert_eq!(all.len(), 10);
    let again = send(&format!("{{\"n\":10,  \"snapshot_tag\":\"{tag}\"}}"));
    assert_eq!(again.header("idempotent-replayed"), Some("true"));
    for reply in replies.iter().chain([&again]) {
        assert_eq!(
            BTreeSet::from_iter(names(&reply.json(201), "id")),
            BTreeSet::from_iter(all.clone())
        );
    }
    send(&body.replace("10", "9")).refuses(409, "idempotency_conflict", "another body");

    let path = format!("/v1/sandboxes/{}/processes", all[0]);
    let start = || {
        daemon
            .send("POST", &path, &[JSON, "Idempotency-Key: two"], r#"{"args": ["true"]}"#)
            .json(201)
    };
    assert_eq!(start(), start());
    assert_eq!(daemon.get(&path).json(200).as_array().unwrap().len(), 1);
}

#[test]
fn what_is_misspelt_or_cannot_be_had_is_never_ignored() {
    let (daemon, tag) = daemon_with(&[]);
    let create = |mut request: Value| {
        request["snapshot_tag"] = tag.clone().into();
        daemon.post("/v1/sandboxes", request)
    };
    let forkds = create(
        json!({"prewarm": true, "live_fork": true, "hugepages": false, "env": {"any": "name"}}),
    );
    assert_eq!((forkds.status, forkds.header("warning")), (201, None));
    let warned = create(json!({"limits": {"proceses": 9}, "名\n\"": 1}));
    let sandbox = daemon.sandbox(warned.json(201)[0]["id"].as_str().unwrap());
    let warnings: Vec<_> = warned.headers.iter().filter(|(name, _)| name == "warning").collect();
    assert_eq!(warnings.len(), 2);
    assert!(
        warnings
            .iter()
            .any(|(_, text)| text.contains("`limits.proceses`: did you mean `processes`?"))
    );
    sandbox.post("cells", json!({"code": "1", "timeout": 1})).refuses(
        422,
        "invalid_field",
        "`timeout`: did you mean `timeout_secs`",
    );
    sandbox
        .post("processes", json!({"args": ["sh"], "pty": {"rows": 1, "cols": 1, "x": 1}}))
        .refuses(422, "invalid_field", "pty.x");
    assert_eq!(sandbox.get("processes").json(200), json!([]));
    sandbox.post("interrupt", json!({"x": 1})).refuses(422, "invalid_field", "`x`");

    let unnamed = create(json!({"per_child_netns": true})).json(201)[0].clone();
    assert!(unnamed["netns"].is_null() && unnamed["warning"].to_string().contains("microVM"));
    create(json!({"memory_mib": 4096})).refuses(400, "invalid_argument", "has 512");
    assert_fields!(create(json!({"memory_mib": 128})).json(201)[0], {"memory_limit_mib": 128});
    create(json!({"limits": {"cpu_millicores": 500}})).refuses(
        503,
        "unavailable",
        "cpu_millicores needs a microVM",
    );
    create(json!({"idle_pause_secs": 5})).refuses(503, "unavailable", "needs a microVM");
    create(json!({"vcpus": 1})).refuses(503, "unavailable", "vcpus needs a microVM");
    create(json!({"vcpus": 0})).refuses(400, "invalid_argument", "vcpus");
    create(json!({"network": {"allow": ["10.0.0.0/33"]}})).refuses(
        400,
        "invalid_argument",
        "10.0.0.0/33",
    );
    let few = daemon.fork_with(json!({"snapshot_tag": tag, "limits": {"processes": 12}})).remove(0);
    assert_eq!(
        few.python("import resource; resource.getrlimit(resource.RLIMIT_NPROC)"),
        "(12, 12)"
    );
    assert!(
        few.exec(&["sh", "-c", "for i in $(seq 20); do sleep 1 & done"])["stderr"]
            .to_string()
            .contains("fork")
    );
}

#[test]
fn a_pool_hands_out_fresh_sandboxes_and_follows_demand() {
    let (daemon, tag) = daemon_with(&["--pool", "default-forkserver=2"]);
    let pool = || daemon.get("/v1/pools").json(200)[0].clone();
    eventually("it is full", || pool()["ready"] == 2);
    assert_eq!(daemon.get("/v1/sandboxes").json(200), json!([]));
    let taken = daemon.fork_with(json!({"snapshot_tag": tag, "n": 5, "env": {"WHO": ODD}}));
    assert_eq!(taken.iter().filter(|it| it.info["pooled"] == true).count(), 2);
    assert_fields!(pool(), {"hits": 2, "misses": 3, "target": 2});
    for sandbox in &taken {
        assert_eq!(sandbox.sh("hostname; echo \"$WHO\""), format!("{}\n{ODD}", sandbox.id()));
        assert_eq!(
            sandbox.python("import os; len(os.environ['WHO'])"),
            ODD.chars().count().to_string()
        );
    }
    assert_eq!(
        taken.iter().map(|it| it.python("np.random.random()")).collect::<BTreeSet<_>>().len(),
        5
    );
    eventually("it is full again", || pool()["ready"] == 2);
    assert_fields!(daemon.fork_with(json!({"snapshot_tag": tag, "keep_seeds": true}))[0].info, {"pooled": false});

    let resize =
        |body: Value| daemon.send("PUT", &format!("/v1/pools/{tag}"), &[JSON], body.to_string());
    resize(json!({"min": 1, "max": 4})).json(200);
    eventually("it has grown with demand", || pool()["ready"] == 4);
    if size(false, true) {
        std::thread::sleep(std::time::Duration::from_secs(60));
        eventually("it has shrunk without", || pool()["ready"] == 1);
    }
    resize(json!({"min": 0})).json(200);
    eventually("it is empty", || pool()["ready"] == 0);
    resize(json!({"min": 2, "max": 1})).refuses(400, "invalid_argument", "max");
    daemon.delete(&format!("/v1/pools/{tag}")).json(204);
    daemon.delete(&format!("/v1/pools/{tag}")).refuses(404, "pool_not_found", &tag);
}

#[test]
fn a_burst_queues_and_real_overload_is_told_to_retry() {
    let (daemon, tag) = daemon_with(&[
        "--memory-budget-mib",
        "1024",
        "--queue-secs",
        "600",
        "--pool",
        "default-forkserver=2",
    ]);
    eventually("the pool has all the budget", || {
        daemon.get("/v1/pools").json(200)[0]["ready"] == 2
    });
    daemon.post("/v1/sandboxes", json!({"snapshot_tag": tag, "n": 3})).refuses(
        400,
        "invalid_argument",
        "whole budget",
    );
    assert_fields!(daemon.get("/v1/pools").json(200)[0], {"ready": 2, "hits": 0});
    let request = json!({"snapshot_tag": tag, "memory_limit_mib": 256});
    std::thread::scope(|scope| {
        for number in 0..size(20, 200) {
            let (daemon, request) = (&daemon, &request);
            scope.spawn(move || {
                if number % 10 == 0 {
                    let brief = json!({"snapshot_tag": request["snapshot_tag"], "memory_limit_mib": 256, "ttl_secs": 1});
                    return drop(daemon.begin("POST", "/v1/sandboxes", &[JSON], brief.to_string()));
                }
                let sandbox = daemon.fork_with(request.clone()).remove(0);
                assert!(daemon.get("/v1/sandboxes").json(200).as_array().unwrap().len() <= 4);
                assert_eq!(sandbox.python("6 * 7"), "42");
            });
        }
    });
    assert_eq!(daemon.fork_many(&tag, 2).len(), 2, "no place has leaked");

    for (flag, mib, cause) in [
        ("--memory-budget-mib", "512", "budget"),
        ("--min-free-memory-mib", "999999999", "available"),
    ] {
        let (daemon, tag) = daemon_with(&[flag, mib, "--queue-secs", "1"]);
        let create = || daemon.post("/v1/sandboxes", json!({"snapshot_tag": tag}));
        let refused = (create(), create()).1;
        refused.refuses(429, "overloaded", cause);
        assert!(refused.header("retry-after").unwrap().parse::<u32>().unwrap() > 0);
    }
    let (daemon, tag) = daemon_with(&["--min-free-disk-mib", "999999999999"]);
    daemon.post("/v1/sandboxes", json!({"snapshot_tag": tag})).refuses(
        507,
        "storage_full",
        "MiB free",
    );
    daemon.post("/v1/snapshots", json!({"tag": "more"})).refuses(507, "storage_full", "MiB free");
}

#[test]
fn a_client_that_does_not_read_holds_the_guest_back() {
    let (daemon, tag) = daemon_with(&[]);
    let sandbox = daemon.fork(&tag);
    sandbox.sh("truncate -s 100G /tmp/endless");
    let flood = sandbox.post("processes", json!({"args": ["yes"]})).json(201);
    let routes =
        ["files?path=/tmp/endless".into(), format!("processes/{}/output?follow=true", flood["id"])];
    let _unread = routes
        .map(|route: String| daemon.begin("GET", &format!("{}/{route}", sandbox.path()), &[], ""));
    // Once the sockets between are full, the daemon takes nothing more from the guest.
    let resident = || std::fs::read_to_string(format!("/proc/{}/statm", daemon.pid())).unwrap();
    let cpu_time = || {
        std::fs::read_to_string(format!("/proc/{}/stat", daemon.pid()))
            .unwrap()
            .split(' ')
            .skip(13)
            .take(2)
            .collect::<Vec<_>>()
            .join(" ")
    };
    eventually("the daemon is at rest", || {
        let before = (resident(), cpu_time());
        std::thread::sleep(std::time::Duration::from_millis(500));
        before == (resident(), cpu_time())
    });
    assert_eq!(sandbox.python("6 * 7"), "42");
    drop(_unread);
    eventually("the reader has ended", || {
        sandbox.sh("ls -l /proc/[0-9]*/fd 2>/dev/null | grep -c endless || true") == "0"
    });
}
