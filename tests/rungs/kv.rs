//! The KV store's routes, and a fan-out's use of it.

use serde_json::json;
use warmfork_tests::assert_fields;

use crate::daemon;

#[test]
fn pages_are_held_once_under_opaque_keys() {
    let daemon = daemon();
    let put = |key: &str, page: &str| daemon.send("PUT", &format!("/kv/{key}"), &[], page).status;
    assert_eq!(
        [
            put("a%2F..%20%C3%A9", "same"),
            put("a%2F..%20%C3%A9", "same"),
            put("snapshot", "same"),
            put("empty", "")
        ],
        [201, 200, 201, 201]
    );
    let page = daemon.get("/kv/snapshot");
    assert_eq!(
        (page.text.as_str(), page.content_type.as_str()),
        ("same", "application/octet-stream")
    );
    daemon.get("/kv/other").refuses(404, "kv_not_found", "key");
    assert_eq!(
        ["empty", "other"].map(|key| daemon.send("HEAD", &format!("/kv/{key}"), &[], "").status),
        [200, 404]
    );
    assert_eq!(
        daemon.get("/kv/a%2F..%20%C3%A9/exists").json(200),
        json!({"hash": "a/.. é", "exists": true})
    );
    assert_fields!(daemon.get("/kv/other/exists").json(200), {"exists": false});
    let stats = json!({
        "unique_blocks": 2, "total_refs": 3, "resident_bytes": 4, "logical_bytes": 8,
        "dedup_savings_bytes": 4, "dedup_hits": 2, "get_hits": 2, "get_misses": 2,
    });
    assert_eq!(daemon.get("/kv/stats").json(200), stats);
    daemon.send("PUT", "/kv/large", &[], "x".repeat((16 << 20) + 1)).refuses(
        400,
        "invalid_argument",
        "16777216",
    );
    daemon.send("PUT", &format!("/kv/{}", "k".repeat(1025)), &[], "").refuses(
        400,
        "invalid_argument",
        "1024",
    );
}

#[test]
fn branches_share_a_snapshot_and_keep_their_writes() {
    let daemon = daemon();
    let put = |path: &str, page: &str| daemon.send("PUT", path, &[], page).status;
    put("/kv/page", "0123456789");
    let pinned =
        daemon.post("/kv/snapshot", json!({"keys": ["page", "unknown", "page"]})).json(200);
    assert_fields!(pinned, {"pages": 1});
    let snapshot = format!("/kv/snapshot/{}", pinned["snapshot"]);
    put("/kv/page", "changed later");
    let fork = |_| {
        format!(
            "/kv/branch/{}",
            daemon.send("POST", &format!("{snapshot}/fork"), &[], "").json(200)["branch"]
        )
    };
    let branches = [0; 4].map(fork);
    let stats = || daemon.get("/kv/fork/stats").json(200);
    assert_fields!(stats(), {"snapshots": 1, "branches": 4, "shared_pages": 1, "shared_bytes": 10, "overlay_bytes": 0});

    let pages = branches.clone().map(|branch| branch + "/page");
    assert_eq!([put(&pages[0], "longer first"), put(&pages[0], "own")], [201, 200]);
    assert_eq!(
        [&pages[0], &pages[1], "/kv/page"].map(|path| daemon.get(path).text),
        ["own", "0123456789", "changed later"]
    );
    daemon.get(&format!("{}/unknown", branches[0])).refuses(404, "kv_not_found", "key");
    assert_fields!(stats(), {"shared_bytes": 10, "overlay_pages": 1, "overlay_bytes": 3, "resident_fork_bytes": 13});
    let large = "x".repeat(16 << 20);
    assert_eq!(
        [0, 1, 2, 3].map(|key| put(&format!("{}/{key}", branches[1]), &large)),
        [201, 201, 201, 507]
    );

    daemon.delete(&snapshot).refuses(409, "snapshot_has_dependents", "4 branches");
    for path in branches.iter().chain([&snapshot]) {
        assert_eq!([daemon.delete(path).status, daemon.delete(path).status], [204, 404]);
    }
    assert_eq!(
        [daemon.post(&format!("{snapshot}/fork"), json!({})).status, put(&pages[0], "")],
        [404, 404]
    );
    assert_fields!(stats(), {"snapshots": 0, "resident_fork_bytes": 0});
}

#[test]
fn a_fan_outs_branches_fail_alone_and_each_gets_the_rung_that_it_needs() {
    let daemon = daemon();
    daemon.send("PUT", "/kv/doc", &[], "text");
    let snippets = [
        "FINAL_VAR('a', kv_get('doc')); FINAL_VAR('b', docs)",
        "print('so far'); raise KeyError('a secret')",
        "import numpy\nkv_put('raw', '/w==', base64=True)\nFINAL_VAR('out', [kv_get('raw', True), kv_get('none')])",
        "pass",
    ];
    let request = json!({"snippets": snippets, "candidates": [7], "candidate_var": "docs", "kv_page_keys": ["doc"]});
    let result = daemon.post("/v1/fan-out", request).json(200);
    assert_fields!(result["branches"][0], {"output": {"a": "text", "b": [7]}, "rung": "monty"});
    assert_fields!(result["branches"][1], {"ok": false, "error": "execution_error:KeyError", "output": null});
    assert_fields!(result["branches"][2], {"output": ["/w==", null], "rung": "forkserver"});
    assert_fields!(result["branches"][3], {"ok": true, "output": null});
    assert_fields!(result["kv_fork_stats"], {"shared_bytes": 4});
    assert_fields!(daemon.get("/kv/raw/exists").json(200), {"exists": false});
}

#[test]
fn a_fan_out_runs_on_copies_when_it_shares_nothing_and_not_at_all_without_a_rung() {
    let daemon = daemon();
    let fan_out = |mut request: serde_json::Value| {
        (request["snippets"], request["candidates"]) =
            (json!(["FINAL_VAR('out', candidates)"]), json!([1]));
        daemon.post("/v1/fan-out", request)
    };
    for (keys, fallback) in
        [(json!([]), json!(null)), (json!(["unknown"]), json!("no_derivable_pages"))]
    {
        let result = fan_out(json!({"kv_page_keys": keys, "preferred": "wasm"})).json(200);
        assert_fields!(result, {"sandbox": "wasm", "kv_snapshot_id": null, "kv_branch_ids": [], "kv_fallback": fallback});
        assert_fields!(result["branches"][0], {"output": [1]});
    }
    assert_fields!(fan_out(json!({"preferred": "monty", "min_isolation": "container"})).json(200), {"sandbox": "container"});
    let degraded = fan_out(json!({"rung": "monty", "min_isolation": "container"})).json(200);
    assert_fields!(degraded, {"degraded": true, "sandbox": null, "branches": [], "retrieval_calls": 1});
    assert!(degraded["error"].as_str().unwrap().contains("below the isolation floor"));
    fan_out(json!({"preferred": "local"})).refuses(400, "invalid_argument", "not a rung");
    let many = json!({"snippets": ["print(len(candidates))"], "candidates": (0..6000).collect::<Vec<_>>()});
    let result = daemon.post("/v1/fan-out", many).json(200);
    assert_eq!(
        (&result["kv_fallback"], &result["branches"][0]["stdout"]),
        (&json!("too_many_pages"), &json!("6000\n"))
    );
    fan_out(json!({"retriever": "r"})).refuses(400, "invalid_argument", "either");
    assert_fields!(daemon.post("/graph/sandbox", json!({})).json(200), {"page_sharing": {"forked": 1, "no_derivable_pages": 1, "too_many_pages": 1}});
}
