//! Where sandboxes go, and what happens when there is little room.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use warmfork_tests::{Finish, JSON, assert_fields, eventually, size};

use crate::network::isolated;
use crate::world::*;

fn counts(sandboxes: &[Value]) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    field(sandboxes, "worker").into_iter().for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}

#[test]
fn the_worker_that_holds_the_whole_chain_is_chosen_and_downloads_nothing() {
    isolated(|| {
        let world = World::new();
        let [a, b, c] = world.three(&["--memory-budget-mib=4096"]);
        build_base(&a, "base");
        build_layer(&a, ("base", "middle"), 3);
        build_layer(&b, ("middle", "top"), 3);
        drop(c.pinned().fork("base"));
        let before = [&a, &b, &c].map(Worker::downloaded);

        let placement = c.post("/v1/placements", json!({"snapshot_tag": "top"})).json(200);
        let candidates = placement["workers"].as_array().unwrap();
        assert_eq!(field(candidates, "name"), ["b", "a", "c"]);
        assert_eq!(
            candidates
                .iter()
                .map(|it| it["missing_bytes"].as_u64().unwrap() >> 20)
                .collect::<Vec<_>>(),
            [0, 3, 6]
        );
        for asked in [&a, &b, &c] {
            let child = asked.fork_with(json!({"snapshot_tag": "top", "explain": true})).remove(0);
            assert_fields!(child.info, {"worker": "b"});
            let placement = child.info["placement"].as_str().unwrap();
            assert!(
                placement.starts_with("b cost") && placement.contains("lacking 3.0 MiB"),
                "{placement}"
            );
            check_layer(&child, "middle");
        }
        assert_eq!([&a, &b, &c].map(Worker::downloaded), before);
    })
}

#[test]
fn a_fan_out_is_spread_over_the_workers_that_can_run_it() {
    isolated(|| {
        let world = World::new();
        let flags = ["--memory-budget-mib=640", "--queue-secs=1"];
        let [a, b] = ["a", "b"].map(|name| world.worker(name, &flags));
        let strict = world.worker("strict", &["--min-isolation=container"]);
        build_base(&a, "base");
        let children = strict.fork_many("base", 8);
        let spread = counts(&listed(&b, "/v1/sandboxes"));
        assert!(
            spread.keys().eq(["a", "b"]) && spread.values().all(|count| *count <= 5),
            "{spread:?}"
        );
        children.iter().for_each(|child| assert_eq!(child.sh("hostname"), child.id()));

        let refused = b.post("/v1/sandboxes", json!({"snapshot_tag": "base", "n": 3}));
        refused.refuses(429, "overloaded", "strict: ");
        assert!(refused.header("retry-after").is_some());
        let wrong = json!({"snapshot_tag": "base", "n": 2, "ttl_secs": 0});
        b.post("/v1/sandboxes", wrong).refuses(400, "invalid_argument", "ttl_secs");
        assert_eq!(listed(&a, "/v1/sandboxes").len(), 8);

        sync(&a, "base");
        drop((children, a, b));
        strict.sees(1);
        strict.post("/v1/sandboxes", json!({"snapshot_tag": "base"})).refuses(
            409,
            "snapshot_incompatible",
            "no worker can run",
        );
    })
}

#[test]
fn a_burst_queues_and_leaks_no_slot() {
    isolated(|| {
        let (world, slots) = (World::new(), size(20, 100));
        let workers =
            world.three(&[&format!("--memory-budget-mib={}", slots * 128), "--queue-secs=30"]);
        build_base(&workers[0], "base");
        let (burst, request) = (3 * slots * 9 / 10, json!({"snapshot_tag": "base"}));
        let send = |index: usize| {
            let api = &*workers[index % 3];
            if index % 10 != 5 {
                return drop(api.post("/v1/sandboxes", request.clone()).json(201));
            }
            // It hangs up only its own half, so that it hears a reply that was on its way.
            let mut call = api.begin("POST", "/v1/sandboxes", &[JSON], request.to_string());
            std::thread::sleep(Duration::from_millis(fastrand::u64(1..30)));
            let (mut reply, _) = (String::new(), call.shutdown(std::net::Shutdown::Write));
            let _ = std::io::Read::read_to_string(&mut call, &mut reply);
            if !reply.is_empty() {
                let made: Value =
                    serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
                api.delete(&format!("/v1/sandboxes/{}", made[0]["id"].as_str().unwrap())).json(204);
            }
        };
        std::thread::scope(|scope| {
            (0..burst).for_each(|index| drop(scope.spawn(move || send(index))))
        });
        let kept = (0..burst).filter(|index| index % 10 != 5).count();
        eventually("the cancelled ones are gone", || {
            listed(&workers[0], "/v1/sandboxes").len() == kept
        });

        let mut rest = workers[1].fork_many("base", 3 * slots - kept);
        assert!(counts(&listed(&workers[2], "/v1/sandboxes")).into_values().eq([slots; 3]));
        std::thread::scope(|scope| {
            let queued = scope.spawn(|| send(2));
            std::thread::sleep(Duration::from_millis(300));
            assert!(!queued.is_finished());
            rest.pop();
        });
    })
}

#[test]
fn a_drained_worker_gets_no_new_work_and_names_what_cannot_move() {
    isolated(|| {
        let world = World::new();
        let [a, b] = ["a", "b"].map(|name| world.worker(name, &[]));
        build_base(&a, "base");
        let stays = b.fork("base");
        let drain = |more: &[&str]| {
            world
                .command(&b.data_dir, &["drain", "--url", &b.url(), "--token", ADMIN])
                .args(more)
                .finish()
        };
        drain(&["a"]).fails(1, &[stays.id(), "needs a microVM", "1 sandboxes and 0 uploads"]);
        assert_fields!(a.status(), {"status": "draining"});
        assert_fields!(a.fork("base").info, {"worker": "b"});
        assert_eq!(stays.sh("echo on"), "on");
        drain(&["b"]).ok();
        drain(&["a", "--undo"]).ok();
        assert_fields!(b.fork("base").info, {"worker": "a"});
        drain(&["c"]).fails(1, &["worker \"c\" not found"]);
        let checkpointed = json!({"snapshot_tag": "base", "checkpoint_secs": 5});
        b.post("/v1/sandboxes", checkpointed).refuses(
            503,
            "unavailable",
            "a checkpoint needs a microVM",
        );
    })
}
