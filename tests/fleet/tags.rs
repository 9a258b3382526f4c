//! A tag names one snapshot, at every worker.

use serde_json::json;
use warmfork_tests::{Finish, JSON, assert_fields, eventually};

use crate::network::isolated;
use crate::world::*;

#[test]
fn a_tag_is_made_changed_replaced_and_deleted_anywhere() {
    isolated(|| {
        let world = World::new();
        let [a, b, c] = world.three(&[SHORT_LEASE]);
        build_base(&a, "base");
        build_layer(&b, ("base", "top"), 1);
        let request = json!({"tag": "top", "image": busybox(), "rung": "forkserver"});
        c.post("/v1/snapshots", request).refuses(400, "snapshot_exists", "top");
        assert_fields!(c.get("/v1/snapshots/top/info").json(200), {"based_on": "base", "status": "ready"});
        c.send("PATCH", "/v1/snapshots/top", &[JSON], r#"{"labels": {"run": "1"}}"#).json(200);
        assert_eq!(field(&listed(&a, "/v1/snapshots?label=run"), "tag"), ["top"]);
        assert_eq!(c.downloaded(), [0, 0]);

        let old = c.pinned().fork("top");
        build_layer(&a, ("base", "top"), 1);
        let sums = [&a, &b, &c].map(|worker| worker.pinned().fork("top").sh("cat /top.md5"));
        assert!(sums.iter().all(|sum| *sum == sums[0] && *sum != old.sh("cat /top.md5")));

        b.send("PATCH", "/v1/snapshots/top", &[JSON], r#"{"ttl_secs": 1}"#).json(200);
        eventually("it has expired", || field(&listed(&c, "/v1/snapshots"), "tag") == ["base"]);
        b.delete("/v1/snapshots/base").json(204);
        for worker in [&a, &c] {
            let create = worker.pinned().post("/v1/sandboxes", json!({"snapshot_tag": "base"}));
            create.refuses(404, "snapshot_not_found", "base");
        }
        check_layer(&old, "top");
        eventually("the store is empty", || world.store.files("main").is_empty());
        for worker in [&a, &b, &c] {
            let own = || world.command(&worker.data_dir, &["snapshots", "--json"]).finish().ok();
            eventually("no copy is left", || own().trim() == "[]");
        }
    })
}

#[test]
fn a_worker_that_joins_publishes_its_tags_and_loses_none() {
    isolated(|| {
        let world = World::new();
        let a = world.worker("a", &[]);
        build_base(&a, "taken");
        let mut b = world.unstarted("main", "b", &[]);
        for tag in ["taken", "own"] {
            let (image, step) = (busybox(), format!("echo {tag} > /mark"));
            let build = [
                "build",
                "--rung=forkserver",
                "--language=none",
                "--tag",
                tag,
                "--image",
                &image,
                "--run",
                &step,
            ];
            world.command(&b.data_dir, &build).finish().ok();
        }
        b.start();
        eventually("all are listed", || listed(&a, "/v1/snapshots").len() == 3);
        let tags = field(&listed(&a, "/v1/snapshots"), "tag");
        assert_eq!(tags[..2], ["own", "taken"]);
        assert!(b.log().contains(&format!(
            "another snapshot named taken, so this worker's is now {}",
            tags[2]
        )));
        let mark =
            |worker: &Worker, tag: &str| worker.pinned().fork(tag).sh("cat /mark || echo none");
        assert_eq!(
            [mark(&a, "own"), mark(&a, &tags[2]), mark(&b, "taken")],
            ["own", "taken", "none"]
        );
    })
}
