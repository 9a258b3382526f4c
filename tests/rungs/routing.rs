//! Which rung a snippet gets, also when rungs are missing or break.

use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::{Value, json};
use warmfork_tests::{Daemon, assert_fields, parents, scratch};

use crate::{command, daemon, shared_data_dir};

#[test]
fn a_snippet_gets_the_cheapest_rung_that_can_run_it() {
    let daemon = daemon();
    let cases = [
        (json!({"code": "print(6 * 7)"}), "monty", None),
        (json!({"code": "class A: n = 42\nprint(A.n)"}), "wasm", None),
        (
            json!({"code": "print(A.n)", "tool_sources": [{"source": "class A: n = 42"}]}),
            "wasm",
            None,
        ),
        (json!({"code": "import decimal\nprint(decimal.Decimal(42))"}), "wasm", Some("monty")),
        (json!({"code": "import numpy\nprint(numpy.int8(42))"}), "forkserver", None),
        (
            json!({"code": "import subprocess\nsubprocess.run(['echo', '42'])"}),
            "forkserver",
            Some("wasm"),
        ),
        (json!({"code": "print(6 * 7)", "min_isolation": "container"}), "container", None),
    ];
    for (request, rung, passed_by) in cases {
        let result = daemon.post("/v1/run", request).json(200);
        assert_fields!(result, {"stdout": "42\n", "rung": rung, "label": passed_by.map(|_| "sandbox_escalated")});
        assert!(passed_by.is_none_or(|rung| result["passed_by"][rung].is_string()), "{result}");
    }
    // The snippet's own fault is a result, and no other rung is tried.
    assert_fields!(daemon.post("/v1/run", json!({"code": "1 / 0"})).json(200), {"rung": "monty", "passed_by": {}, "outcome": "exception"});
}

#[test]
fn a_callback_fires_once_whichever_rung_lacks_something() {
    let daemon = daemon();
    let run = |code: &str| {
        daemon
            .converse("/v1/run", json!({"code": code, "sync_callbacks": ["charge"]}))
            .serve(|_| json!({"result": "%d"}))
    };
    let (foreseen, calls) = run("charge()\nimport subprocess\nprint(42)");
    assert_eq!(
        (&foreseen["stdout"], &foreseen["rung"], calls.len()),
        (&json!("42\n"), &json!("forkserver"), 1)
    );
    let (unforeseen, calls) = run("print(charge() % 7)");
    assert_eq!(
        (&unforeseen["outcome"], &unforeseen["rung"], calls.len()),
        (&json!("exception"), &json!("monty"), 1)
    );
}

#[test]
fn a_rung_that_breaks_in_a_run_aborts_it_and_then_recovers() {
    let folder = scratch();
    let daemon = Daemon::start(&mut command(folder.path()));
    let cases = [
        ("monty", "", "process"),
        ("forkserver", "import numpy\n", "process"),
        ("container", "", "container"),
    ];
    for (rung, prelude, floor) in cases {
        let request = json!({"code": format!("{prelude}charge()"), "sync_callbacks": ["charge"], "min_isolation": floor});
        let mut conversation = daemon.converse("/v1/run", request.clone());
        conversation.call();
        for (_, pid) in parents(folder.path()).into_iter().filter(|(of, _)| of == rung) {
            let _ = rustix::process::kill_process(
                rustix::process::Pid::from_raw(pid as i32).unwrap(),
                Signal::KILL,
            );
        }
        assert_fields!(conversation.event(), {"event": "error", "code": "sandbox_lost"});
        assert!(
            daemon.post("/graph/sandbox", json!({})).json(200)["rewards"][rung].as_f64()
                < Some(0.4)
        );
        let (result, calls) = daemon.converse("/v1/run", request).serve(|_| json!({}));
        assert_eq!(
            (&result["rung"], &result["error"], calls.len()),
            (&json!(rung), &Value::Null, 1)
        );
    }
}

#[test]
fn nothing_runs_below_the_floor_when_the_rungs_above_it_are_missing_or_broken() {
    let folder = scratch();
    let broken = folder.path().join("broken");
    std::fs::copy("/bin/false", &broken).unwrap();
    std::fs::set_permissions(&broken, PermissionsExt::from_mode(0o755)).unwrap();
    let lower = crate::default_tag(&daemon(), "forkserver");
    for runtime in [folder.path().join("missing"), broken] {
        let mut command = command(&shared_data_dir());
        let daemon = Daemon::start(
            command.env("WARMFORK_MIN_ISOLATION", "container").env("WARMFORK_OCI_RUNTIME", runtime),
        );
        let status = daemon.post("/graph/sandbox", json!({})).json(200);
        assert_fields!(status["rungs"]["container"], {"available": false});
        let mut requests = vec![
            json!({"rung": "monty"}),
            json!({"rung": "container"}),
            json!({"snapshot_tag": lower}),
            json!({"rung": "wasm", "min_isolation": "process"}),
        ];
        // With KVM, these rightly go up to a microVM.
        if status["rungs"]["microvm"]["available"] == false {
            requests.extend([json!({}), json!({"min_isolation": "process"})]);
        }
        for mut request in requests {
            (request["code"], request["sync_callbacks"]) = (json!("charge()"), json!(["charge"]));
            let (refusal, calls) = daemon.converse("/v1/run", request).serve(|_| json!({}));
            assert_fields!(refusal, {"code": "unavailable", "needs": "container"});
            assert!(calls.is_empty());
        }
        daemon.post("/v1/sandboxes", json!({"snapshot_tag": lower})).refuses(
            503,
            "unavailable",
            "below the isolation floor",
        );
        daemon.post("/v1/snapshots", json!({"tag": "t", "rung": "forkserver"})).refuses(
            503,
            "unavailable",
            "below the isolation floor",
        );
        daemon.post("/graph/sandbox", json!({"action": "warm", "rung": "monty"})).refuses(
            503,
            "unavailable",
            "below the isolation floor",
        );
    }
}

#[test]
fn a_rung_that_cannot_be_set_up_is_passed_over_for_a_stronger_one() {
    let (folder, closed) =
        (scratch(), std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let cache = warmfork_rootfs::Cache::default_dir().unwrap();
    crate::default_tag(&daemon(), "forkserver");
    for shelf in ["images", "folders"] {
        std::os::unix::fs::symlink(cache.join(shelf), folder.path().join(shelf)).unwrap();
    }
    let mut command = command(&shared_data_dir());
    command
        .env("WARMFORK_CACHE_DIR", folder.path())
        .env("WARMFORK_WASM_WHEEL_URL", format!("http://{closed}/wheel"));
    let daemon = Daemon::start(&mut command);
    assert_fields!(daemon.post("/v1/run", json!({"code": "class A: pass"})).json(200), {"rung": "forkserver", "error": null});
    let wasm = daemon.post("/graph/sandbox", json!({})).json(200)["rungs"]["wasm"].clone();
    assert!(
        wasm["available"] == false && wasm["reason"].as_str().unwrap().contains("cannot download"),
        "{wasm}"
    );
}

#[test]
fn bad_requests_name_their_limit() {
    let daemon = daemon();
    let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!([inner]));
    let cases = [
        (json!({"code": "#".repeat((2 << 20) + 1)}), "2097152"),
        (json!({"code": "(".repeat(100_000)}), "200 levels"),
        (json!({"code": "(".repeat(300) + &")".repeat(300), "rung": "monty"}), "200 levels"),
        (json!({"code": "", "vars": {"v": "x".repeat(16 << 20)}}), "16777216"),
        (json!({"code": "", "vars": {"v": vec![0; 10_000]}}), "10,000 nodes"),
        (json!({"code": "", "vars": {"v": nested(17)}}), "a depth of 16"),
        (json!({"code": "", "vars": {"v": nested(200)}}), "a depth of 16"),
        (json!({"code": "", "vars": {"a b": 1}}), "cannot name a variable"),
        (json!({"code": "", "callbacks": ["import os"]}), "cannot name a callback"),
        (json!({"code": "", "preload": ["os; rm"]}), "not the name of a Python module"),
        (json!({"code": "", "timeout_secs": 601}), "from 1 to 600"),
        (json!({"code": "", "memory_mib": 1}), "from 64"),
        (json!({"code": "", "rung": "local"}), "not a rung"),
        (json!({"code": "", "variables": {}}), "`variables` is not a field"),
    ];
    for (request, limit) in cases {
        daemon.post("/v1/run", request).refuses(400, "invalid_argument", limit);
    }
    daemon.post("/v1/run", json!({"code": " ".repeat(21 << 20)})).refuses(
        413,
        "body_too_large",
        "20 MiB",
    );
    let wide = r#"{"code": "", "vars": {"n": 1180591620717411303424}}"#;
    daemon.send("POST", "/v1/run", &["Content-Type: application/json"], wide).refuses(
        400,
        "invalid_argument",
        "64 bits",
    );
    // Python's own limits end these, on whichever rung gets that far.
    for code in
        ["1".to_owned() + &"+1".repeat(300_000), "print(1)\0".into(), "def f(): f()\nf()".into()]
    {
        let result = daemon.post("/v1/run", json!({"code": code})).json(200);
        assert_eq!(result["outcome"], "exception", "{result}");
    }
}
