//! What earlier versions stored, as a daemon shows it.

use std::fs;
use std::path::Path;

use serde_json::json;
use warmfork_tests::{Daemon, assert_fields, eventually, scratch, tool};

#[test]
fn a_daemon_takes_up_all_that_each_fixture_holds() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../snapshots/store/tests/fixtures");
    let fixtures: Vec<_> =
        fs::read_dir(fixtures).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        let folder = scratch();
        tool("cp", &["-rT", fixture.to_str().unwrap(), folder.path().to_str().unwrap()]);
        let daemon = Daemon::start(&mut Daemon::command(folder.path()));
        assert_fields!(daemon.get("/v1/snapshots/child/info").json(200), {"ancestors": ["root"], "durable": true});
        assert_fields!(daemon.get("/v1/sandboxes/sb-1").json(200), {
            "status": "paused", "snapshot_tag": "root", "created_at_unix": 7, "branch_count": 3,
            "memory_limit_mib": 128, "machine_id": "m",
        });
        assert_fields!(daemon.get("/v1/workspaces").json(200)[0], {
            "name": "desk", "id": "ws-sb-0", "status": "suspended", "last_active_unix": 6,
        });
        // Its state is not in the fixture, and it is not quietly started over.
        daemon.post("/v1/workspaces/desk/resume", json!({})).refuses(
            404,
            "snapshot_not_found",
            "ws-desk-state",
        );

        for path in
            ["workspaces/desk", "sandboxes/sb-1", "snapshots/root?cascade=true", "snapshots/packed"]
        {
            daemon.delete(&format!("/v1/{path}")).json(204);
        }
        eventually("no file is left", || {
            fs::read_dir(folder.path().join("blobs")).unwrap().count() == 0
        });
    }
}
