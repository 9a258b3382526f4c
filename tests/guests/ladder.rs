//! The `microvm` rung on the ladder: callbacks over vsock, across branches and pauses.

use serde_json::json;
use warmfork_tests::{Daemon, Sandbox, assert_fields, eventually, scaled};

use crate::conformance::Subject;
use crate::world::World;

/// Runs one test of the suite that every rung passes.
pub fn conform(world: &World, test: fn(&Subject)) {
    test(&Subject { api: world.daemon(), rung: "microvm", tag: Some(world.python()) });
}

fn converse(world: &World, sandbox: &Sandbox, code: &str) -> warmfork_tests::Conversation {
    let request = json!({"code": code, "sync_callbacks": ["ask"], "timeout_secs": scaled(60)});
    world.daemon().converse(&format!("{}/eval", sandbox.path()), request)
}

pub fn a_callback_fires_once_across_a_branch_or_a_pause(world: &World) {
    let code = "got = None\ntry: got = ask()\nexcept RuntimeError as error: got = str(error)\ngot";
    let assert_is_told_and_can_call = |sandbox: &Sandbox| {
        eventually("its callback fails", || sandbox.python("got") == "'bridge_error:Disconnected'");
        let (result, calls) = converse(world, sandbox, code).serve(|_| json!({"result": "new"}));
        assert_eq!((&result["result"], calls.len()), (&json!("'new'"), 1));
    };
    let source = world.sandbox();
    let mut waiting = converse(world, &source, code);
    let (call, tag) = (waiting.call(), source.branch());
    assert_is_told_and_can_call(&world.daemon().fork(&tag));
    waiting.answer(&call, "old");
    assert_fields!(waiting.result(), {"result": "'old'"});

    let mut waiting = converse(world, &source, code);
    waiting.call();
    source.post("pause", json!({})).json(200);
    assert_fields!(waiting.event(), {"event": "error", "code": "call_interrupted"});
    source.post("resume", json!({})).json(200);
    assert_is_told_and_can_call(&source);
    world.delete_snapshots(&[&tag]);
}

pub fn the_floor_keeps_snippets_in_microvms_and_layers_add_modules(world: &World) {
    let (tag, mut command) = (world.python(), Daemon::command(world.data_dir()));
    command.env("WARMFORK_ENGINE", world.engine).args(["--approved-snapshot", &tag]);
    let daemon = Daemon::start(&mut command);
    let run = |body| daemon.post("/v1/run", body);
    let code =
        "import sys\nprint([name for name in ('colorsys', 'xml.dom') if name in sys.modules])";
    for preload in [&[][..], &["xml.dom"], &["colorsys", "xml.dom"]] {
        let result =
            run(json!({"code": code, "preload": preload, "min_isolation": "process"})).json(200);
        assert_fields!(result, {"stdout": format!("{preload:?}\n").replace('"', "'"), "rung": "microvm"});
    }
    run(json!({"code": "1", "rung": "monty"})).refuses(
        503,
        "unavailable",
        "below the isolation floor",
    );
    run(json!({"code": "1", "preload": ["nonesuch"]})).refuses(422, "build_failed", "nonesuch");

    let sandbox = daemon.fork(&tag);
    let branch = sandbox.branch();
    sandbox.post("rollback", json!({"tag": branch})).refuses(403, "snapshot_not_approved", &branch);
    world.delete_snapshots(&[&branch]);
    daemon.post("/v1/workspaces", json!({"name": "approved", "snapshot_tag": tag})).json(201);
    for verb in ["suspend", "resume"] {
        daemon.post(&format!("/v1/workspaces/approved/{verb}"), json!({})).json(200);
    }
    daemon.delete("/v1/workspaces/approved").json(204);
}
