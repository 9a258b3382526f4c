//! A tenant sees only its own, within its quota.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;
use warmfork_tests::{
    Api, Daemon, Finish, assert_fields, eventually, is_alive, limit_descriptors, scratch, tool,
    warmfork,
};

use crate::building::text;
use crate::command;

const TOKENS: &str = "
[tokens]
admin = {token = 'a-token-for-admin', role = 'admin'}
red = {token = 'a-token-for-red-builds', role = 'build', tenant = 'red'}
red-runs = {token = 'a-token-for-red-runs', role = 'run', tenant = 'red'}
blue = {token = 'a-token-for-blue-builds', role = 'build', tenant = 'blue'}
[tenants.blue]
[tenants.red]
";

fn grant(folder: &TempDir, reds_quota: &str) {
    std::fs::write(folder.path().join("access.toml"), [TOKENS, reds_quota].concat()).unwrap();
}

fn start(folder: &TempDir, flags: &[&str]) -> (Daemon, [Api; 3]) {
    start_with(folder, |serve| _ = serve.args(flags))
}

fn start_with(folder: &TempDir, adjust: impl FnOnce(&mut Command)) -> (Daemon, [Api; 3]) {
    let mut serve = command(&folder.path().join("data"));
    adjust(&mut serve);
    serve.arg("--access-file").arg(folder.path().join("access.toml"));
    let daemon = Daemon::start(&mut serve);
    let names = ["admin", "red-builds", "blue-builds"];
    let clients = names.map(|name| daemon.bearing(&format!("a-token-for-{name}")));
    (daemon, clients)
}

fn build(tenant: &Api, tag: &str) -> warmfork_tests::Reply {
    tenant.post("/v1/snapshots", json!({"tag": tag, "rung": "forkserver"}))
}

#[test]
fn nothing_of_one_tenant_shows_to_another() {
    let folder = scratch();
    grant(&folder, "");
    let (daemon, [admin, red, blue]) =
        start(&folder, &["--memory-budget-mib", "1536", "--queue-secs", "0"]);
    build(&red, "python").json(201);
    let key = "Idempotency-Key: the same";
    let sandbox =
        red.with(key).fork_with(json!({"snapshot_tag": "python", "labels": {"a": "b"}})).remove(0);
    red.post("/v1/workspaces", json!({"name": "desk", "snapshot_tag": "python"})).json(201);
    assert_eq!(red.put_bytes("/kv/page", b"red").status, 201);
    let pinned = red.post("/kv/snapshot", json!({"keys": ["page"]})).json(200)["snapshot"].clone();

    for other in [&blue, &admin] {
        for list in ["/v1/sandboxes", "/v1/snapshots", "/v1/workspaces"] {
            assert_eq!(other.get(list).json(200), json!([]));
        }
        for path in
            [&sandbox.path(), "/v1/snapshots/python/info", "/v1/workspaces/desk", "/kv/page"]
        {
            assert_eq!((other.get(path).status, red.get(path).status), (404, 200), "{path}");
        }
        assert_eq!(other.post(&format!("/kv/snapshot/{pinned}/fork"), json!({})).status, 404);
        let request = json!({"snapshot_tag": "python", "labels": {"a": "b"}});
        other.with(key).post("/v1/sandboxes", request).refuses(404, "snapshot_not_found", "python");
        assert_eq!(other.delete("/v1/sandboxes?label=a").json(200), json!({"deleted": []}));
        assert_eq!(other.get("/v1/events").text, "");
    }
    let shows_it = |api: &Api| {
        api.get("/metrics").text.contains(&format!("{}\",tenant=\"red\"", sandbox.id()))
    };
    assert_eq!([&red, &blue, &admin].map(shows_it), [true, false, true]);

    // Names are each tenant's own, and the host's memory is everyone's.
    build(&blue, "python").json(201);
    let blues = blue.fork("python");
    blue.post("/v1/sandboxes", json!({"snapshot_tag": "python"})).refuses(
        429,
        "overloaded",
        "budget",
    );
    let runner = daemon.bearing("a-token-for-red-runs");
    assert_eq!(runner.sandbox(sandbox.id()).python("6 * 7"), "42");
    runner.delete("/v1/snapshots/python").refuses(403, "permission_denied", "not a branch");

    blue.with("Warmfork-Tenant: red").get("/v1/sandboxes").refuses(
        403,
        "permission_denied",
        "admin",
    );
    admin.with("Warmfork-Tenant: ../red").get("/v1/sandboxes").refuses(
        404,
        "tenant_not_found",
        "../red",
    );
    let mut list =
        warmfork(folder.path(), &["ls", "--json", "--tenant", "blue", "--url", &daemon.url()]);
    let listed = list.env("WARMFORK_TOKEN", "a-token-for-admin").finish().ok();
    assert_eq!(serde_json::from_str::<Value>(&listed).unwrap(), json!([blues.info]));

    drop(daemon);
    assert!(!is_alive(sandbox.pid()) && !is_alive(blues.pid()));
    let (_daemon, [admin, red, _]) = start(&folder, &[]);
    assert_eq!(red.fork("python").python("6 * 7"), "42");
    assert_eq!(admin.get("/v1/snapshots").json(200), json!([]));
}

#[test]
fn a_quota_holds_under_a_race_and_is_given_back() {
    let folder = scratch();
    grant(&folder, "sandboxes = 3\nmemory_mib = 1280");
    let (_daemon, [_, red, blue]) = start(&folder, &[]);
    build(&red, "python").json(201);
    let small = json!({"snapshot_tag": "python", "memory_limit_mib": 128});
    let create = |request: &Value| red.post("/v1/sandboxes", request.clone());
    create(&json!({"snapshot_tag": "python", "n": 3})).refuses(
        403,
        "quota_exceeded",
        "memory_mib is 1280",
    );

    let mut statuses = std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(|| create(&small).status)).map(|it| it.join().unwrap())
    });
    statuses.sort();
    assert_eq!(statuses, [201, 201, 201, 403, 403, 403, 403, 403]);
    let snippet = json!({"code": "print(1)", "rung": "monty"});
    red.post("/v1/run", snippet.clone()).refuses(403, "quota_exceeded", "sandboxes is 3");
    build(&red, "more").refuses(403, "quota_exceeded", "sandboxes is 3");
    blue.post("/v1/run", snippet.clone()).json(200);

    let first = red.get("/v1/sandboxes").json(200)[0]["id"].as_str().unwrap().to_owned();
    drop(red.sandbox(&first));
    assert_fields!(red.post("/v1/run", snippet).json(200), {"stdout": "1\n"});
    create(&json!({"snapshot_tag": "nonesuch"})).refuses(404, "snapshot_not_found", "nonesuch");
    create(&small).json(201);

    grant(&folder, "storage_mib = 1");
    eventually("the new quota holds", || create(&small).status == 201);
    build(&red, "more").refuses(403, "quota_exceeded", "storage_mib is 1");
}

#[test]
fn what_a_tenant_cannot_see_does_not_use_up_its_quota() {
    let folder = scratch();
    grant(&folder, "sandboxes = 1");
    let (daemon, [_, red, _]) = start(&folder, &[]);
    // This builds the default snapshot.
    red.post("/v1/run", json!({"code": "1", "rung": "forkserver"})).json(200);

    let blobs = folder.path().join("data/tenants/red/blobs");
    let used: u64 = tool("du", &["-sm", text(&blobs)]).split('\t').next().unwrap().parse().unwrap();
    grant(&folder, &format!("storage_mib = {}", used + 4));
    eventually("it is read", || daemon.log().contains("reloaded the tokens"));
    let step = "[[step]]\nrun = 'head -c 8M /dev/urandom > /large'\n";
    let recipe = format!("base = 'default-forkserver'\n{step}{step}");
    let started = red.post("/v1/builds", json!({"tag": "large", "recipe": recipe})).json(202);
    let log =
        red.get(&format!("/v1/builds/{}/log?follow=true", started["id"].as_str().unwrap())).text;
    assert!(log.contains("failed: the quota of storage_mib"), "{log}");
    eventually("its first step is gone", || build(&red, "small").status == 201);
}

#[test]
fn a_tenants_sandboxes_are_adopted_and_still_count() {
    let folder = scratch();
    grant(&folder, "sandboxes = 1");
    let (first, [_, red, _]) = start(&folder, &[]);
    build(&red, "python").json(201);
    let sandbox = red.fork("python");
    sandbox.python("x = 'kept'");
    assert!(first.stop(Signal::TERM).success());

    let (_second, [admin, red, blue]) = start(&folder, &[]);
    assert_eq!([admin, blue].map(|other| other.get(&sandbox.path()).status), [404; 2]);
    let one_more = red.post("/v1/sandboxes", json!({"snapshot_tag": "python"}));
    one_more.refuses(403, "quota_exceeded", "sandboxes is 1");
    assert_eq!(red.sandbox(sandbox.id()).python("x"), "'kept'");
}

#[test]
fn creates_that_race_share_one_limit_on_descriptors() {
    let (folder, room) = (scratch(), 12);
    grant(&folder, "");
    let start = || start_with(&folder, |serve| limit_descriptors(serve, 128 + 2 * 32 + 8 * room));
    let (first, [_, red, blue]) = start();
    let request = json!({"snapshot_tag": "python", "n": room});
    [&red, &blue].iter().for_each(|tenant| drop(build(tenant, "python").json(201)));
    let mut statuses = std::thread::scope(|scope| {
        [&red, &blue, &red, &blue]
            .map(|tenant| scope.spawn(|| tenant.post("/v1/sandboxes", request.clone()).status))
            .map(|create| create.join().unwrap())
    });
    statuses.sort();
    assert_eq!(statuses, [201, 429, 429, 429]);
    assert!(first.stop(Signal::TERM).success());

    let (_second, [_, red, blue]) = start();
    let listed = [red, blue].map(|tenant| tenant.get("/v1/sandboxes").json(200));
    let all = listed.iter().flat_map(|list| list.as_array().unwrap());
    assert_eq!(all.filter(|info| info["status"] == "running").count() as u64, room);
}

#[test]
fn a_struck_tenant_is_still_managed_and_a_damaged_one_stops_no_other() {
    let folder = scratch();
    grant(&folder, "[tenants.struck]");
    let (first, [admin, ..]) = start(&folder, &[]);
    let struck = admin.with("Warmfork-Tenant: struck");
    build(&struck, "python").json(201);
    let sandbox = struck.fork("python");
    eventually("it is logged", || first.log().contains(&format!("created {}", sandbox.id())));
    assert!(first.stop(Signal::TERM).success());
    grant(&folder, "");
    let catalog = folder.path().join("data/tenants/blue/catalog.db");
    std::fs::write(&catalog, "no database".repeat(500)).unwrap();
    let _ = std::fs::remove_file(catalog.with_extension("db-wal"));

    let (second, [admin, red, blue]) = start(&folder, &[]);
    blue.get("/v1/sandboxes").refuses(503, "unavailable", "tenant blue");
    assert!(second.log().contains("cannot start tenant blue"));
    red.get("/v1/sandboxes").json(200);
    admin.with("Warmfork-Tenant: struck").delete(&sandbox.path()).json(204);
    assert!(!is_alive(sandbox.pid()));
}
