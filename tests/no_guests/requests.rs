//! The routes that need no guest, and wrong requests.

use serde_json::json;
use warmfork_tests::{JSON, assert_fields, tool};

use crate::daemon;

#[test]
fn health_version_and_metrics_are_forkds() {
    let (daemon, _folder) = daemon(|command, _| _ = command.env("FORKD_BRANCH_CONCURRENCY", "7"));
    assert_eq!(daemon.get("/healthz").json(200), json!({"ok": true}));
    assert_fields!(daemon.get("/version").json(200), {"api": "v1", "version": env!("CARGO_PKG_VERSION")});
    assert_eq!(daemon.get("/v1/snapshots").json(200), json!([]));
    let metrics = daemon.get("/metrics");
    assert_eq!(metrics.content_type, "text/plain; version=0.0.4");
    let build = concat!("forkd_build_info{version=\"", env!("CARGO_PKG_VERSION"), "\"} 1");
    let samples: Vec<_> = metrics.text.lines().filter(|line| !line.starts_with('#')).collect();
    let gauges =
        ["forkd_snapshots_total 0", "forkd_sandboxes_active 0", "forkd_branches_in_flight 0"];
    assert_eq!(samples, [&gauges[..], &["forkd_branch_concurrency_cap 7", build]].concat());
}

#[test]
fn every_route_in_the_openapi_document_exists() {
    let (daemon, _folder) = daemon(|_, _| {});
    let document = daemon.get("/openapi.json").json(200);
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.contains_key("/v1/sandboxes/{id}/eval"));
    for (path, methods) in paths {
        for method in methods.as_object().unwrap().keys() {
            let reply =
                daemon.send(&method.to_uppercase(), &path.replace(['{', '}'], ""), &[JSON], "{}");
            assert!(
                !["route_not_found", "method_not_allowed"]
                    .iter()
                    .any(|code| reply.text.contains(code)),
                "{method} {path}"
            );
        }
    }
    assert!(
        document["components"]["schemas"]["CreateSandboxes"]["properties"]["keep_seeds"]
            .is_object()
    );
}

#[test]
fn malformed_requests_get_forkds_statuses_with_a_code() {
    let (daemon, _folder) = daemon(|_, _| {});
    let create = |headers: &[&str], body: &str| daemon.send("POST", "/v1/sandboxes", headers, body);
    create(&[JSON], "{").refuses(400, "invalid_json", "EOF");
    create(&[JSON], "").refuses(400, "invalid_json", "EOF");
    create(&[], "{}").refuses(415, "unsupported_media_type", "application/json");
    create(&[JSON], "{}").refuses(422, "invalid_field", "snapshot_tag");
    create(&[JSON], r#"{"snapshot_tag": "t", "n": null}"#).refuses(422, "invalid_field", "n: ");
    create(&[JSON], r#"{"snapshot_tag": "t", "n": -1}"#).refuses(422, "invalid_field", "n: ");
    create(&[JSON], &" ".repeat((2 << 20) + 1)).refuses(413, "body_too_large", "2 MiB");
    daemon.get("/v2/things").refuses(404, "route_not_found", "/v2/things");
    daemon.get("/v1/snapshots/tag").refuses(405, "method_not_allowed", "GET");
    daemon.get("/v1/sandboxes/%FF").refuses(400, "invalid_argument", "UTF-8");
    daemon.delete("/v1/snapshots/t?force=maybe").refuses(400, "invalid_argument", "force");
}

#[test]
fn wrong_values_name_their_cause() {
    let (daemon, _folder) = daemon(|_, _| {});
    let create = |body| daemon.post("/v1/sandboxes", body);
    for n in [0, 1001] {
        create(json!({"snapshot_tag": "t", "n": n})).refuses(
            400,
            "invalid_argument",
            "from 1 to 1000",
        );
    }
    for tag in ["", "../up", "a b", &"x".repeat(65)] {
        create(json!({"snapshot_tag": tag})).refuses(400, "invalid_argument", "not a tag");
    }
    create(json!({"snapshot_tag": "t", "memory_limit_mib": 0})).refuses(
        400,
        "invalid_argument",
        "memory_limit_mib",
    );
    create(json!({"snapshot_tag": "t"})).refuses(404, "snapshot_not_found", "snapshot t not found");
    daemon.delete("/v1/snapshots/t").refuses(404, "snapshot_not_found", "snapshot t not found");
    daemon.delete("/v1/snapshots/t?cascade=true&force=true").refuses(
        400,
        "invalid_argument",
        "not both",
    );
    daemon.post("/v1/sandboxes/s/exec", json!({"args": []})).refuses(
        404,
        "sandbox_not_found",
        "sandbox s not found",
    );
}

#[test]
fn conflicting_branch_options_are_named_before_the_sandbox_is_looked_for() {
    let (daemon, _folder) = daemon(|_, _| {});
    let branch = |body| daemon.post("/v1/sandboxes/s/branch", body);
    let conflicts = [
        (json!({"tag": "a b", "mode": "diff", "diff": true}), "not a tag"),
        (json!({"mode": "diff", "diff": true}), "`mode`"),
        (json!({"mode": "full", "live": true}), "`mode`"),
        (json!({"diff": true, "live": true}), "`diff` or `live`"),
        (json!({"diff": true, "measure_diff": true}), "measure_diff"),
        (json!({"mode": "live", "measure_diff": true}), "measure_diff"),
        (json!({"mode": "diff", "wait": false}), "`live`"),
        (json!({"mode": "live", "wait": false, "durable": true}), "`durable`"),
    ];
    for (body, cause) in conflicts {
        branch(body).refuses(400, "invalid_argument", cause);
    }
    branch(json!({"mode": "quick"})).refuses(422, "invalid_field", "quick");
    branch(json!({"wait": null})).refuses(422, "invalid_field", "wait");
    branch(json!({"tag": null, "mode": null, "parent_tag": "p"})).refuses(
        404,
        "sandbox_not_found",
        "s",
    );
}

#[test]
fn lineage_and_workspace_routes_name_what_is_wrong() {
    let (daemon, _folder) = daemon(|_, _| {});
    let compact = |to: &str| daemon.post("/v1/snapshots/t/compact", json!({"to": to}));
    compact("t").refuses(400, "invalid_argument", "another tag");
    compact(".paused-x").refuses(400, "invalid_argument", "not a tag");
    compact("u").refuses(404, "snapshot_not_found", "snapshot t not found");
    daemon.post("/v1/snapshots/t/sync", json!({})).refuses(404, "snapshot_not_found", "snapshot t");

    let create = |name: &str, tag: &str| {
        daemon.post("/v1/workspaces", json!({"name": name, "snapshot_tag": tag}))
    };
    create("a/b", "t").refuses(400, "invalid_argument", "not a workspace name");
    create("w", "a/b").refuses(400, "invalid_argument", "not a tag");
    create("w", "t").refuses(404, "snapshot_not_found", "snapshot t not found");
    let path = "/v1/workspaces/w";
    let [suspend, resume] =
        ["suspend", "resume"].map(|verb| daemon.post(&format!("{path}/{verb}"), json!({})));
    for reply in [daemon.get(path), daemon.delete(path), suspend, resume] {
        reply.refuses(404, "workspace_not_found", "workspace w not found");
    }
    assert_eq!(["/v1/workspaces", "/v1/snapshots"].map(|path| daemon.get(path).text), ["[]"; 2]);
}

#[test]
fn a_bad_kernel_or_root_filesystem_is_named_before_anything_starts() {
    let (daemon, folder) = daemon(|_, _| {});
    let cache = warmfork_rootfs::Cache::at(warmfork_rootfs::Cache::default_dir().unwrap());
    let kernel = cache.default_kernel(&|_| {}).unwrap().elf;
    let rootfs = folder.path().join("empty.ext4");
    tool("mke2fs", &["-q", "-t", "ext4", rootfs.to_str().unwrap(), "4M"]);
    let wrong = [
        ("kernel", json!("/no/kernel"), "/no/kernel"),
        ("kernel", json!(rootfs), "as a kernel"),
        ("rootfs", json!("/no/rootfs"), "/no/rootfs"),
        ("rootfs", json!(kernel), "as a root filesystem"),
        ("boot_wait_secs", json!(61), "boot_wait_secs"),
        ("engine", json!("qemu"), "not an engine"),
        ("vcpus", json!(0), "vCPUs"),
        ("memory_mib", json!(1), "memory"),
        ("preload", json!(["os; rm"]), "not the name of a Python module"),
    ];
    for (field, value, cause) in wrong {
        let mut request = json!({"tag": "t", "kernel": kernel, "rootfs": rootfs});
        request[field] = value;
        daemon.post("/v1/snapshots", request).refuses(400, "invalid_argument", cause);
    }
}
