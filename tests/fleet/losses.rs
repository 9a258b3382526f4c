//! Workers and etcd that die, restart or are cut off.

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{assert_fields, eventually, is_alive, signal};

use crate::network::isolated;
use crate::world::*;

#[test]
fn rollouts_on_a_dead_worker_are_lost_and_the_rest_finish() {
    isolated(|| {
        let world = World::new();
        let [a, mut b, c] = world.three(&["--lease-secs=8", "--memory-budget-mib=3072"]);
        build_base(&b, "base");
        sync(&a, "base");
        let rollouts =
            a.fork_with(json!({"snapshot_tag": "base", "n": 64, "labels": {"run": "1"}}));
        let is_doomed = |index: usize| rollouts[index].info["worker"] == "b";
        let replies: Vec<_> = std::thread::scope(|scope| {
            let script = json!({"args": ["sh", "-c", "mkfifo /tmp/go; cat /tmp/go"]});
            let calls: Vec<_> = rollouts
                .iter()
                .map(|it| (it, script.clone()))
                .map(|(it, script)| scope.spawn(move || it.post("exec", script)))
                .collect();
            for rollout in &rollouts {
                eventually("it has begun", || {
                    rollout.exec(&["test", "-p", "/tmp/go"])["exit_code"] == 0
                });
            }
            b.stop(Signal::KILL);
            let spared = rollouts.iter().filter(|it| it.info["worker"] != "b");
            spared.for_each(|rollout| drop(rollout.sh("echo done > /tmp/go")));
            calls.into_iter().map(|call| call.join().unwrap()).collect()
        });
        let lost = (0..64).filter(|index| is_doomed(*index)).count();
        assert!((16..=24).contains(&lost), "{lost}");
        for (index, reply) in replies.iter().enumerate() {
            match is_doomed(index) {
                true => reply.refuses(500, "sandbox_lost", "its worker, b, left the fleet"),
                false => assert_fields!(reply.json(200), {"stdout": "done\n"}),
            }
        }
        let statuses = |api: &Worker| {
            let all = field(&listed(api, "/v1/sandboxes"), "status");
            (all.len(), all.iter().filter(|status| *status == "lost").count())
        };
        assert_eq!(statuses(&c), (64, lost));
        assert_ne!(c.fork("base").info["worker"], "b");

        // Its keeper still has them, but they have been reported as lost.
        b.start();
        for rollout in rollouts.iter().filter(|it| it.info["worker"] == "b") {
            assert!(!is_alive(rollout.pid()));
            assert_fields!(b.sandbox(rollout.id()).info, {"status": "lost"});
        }
        assert_eq!(
            a.delete("/v1/sandboxes?label=run").json(200)["deleted"].as_array().unwrap().len(),
            64 - lost
        );
        assert_eq!(statuses(&b), (0, 0));
    })
}

#[test]
fn a_worker_that_was_cut_off_gives_up_what_was_reported_as_lost() {
    isolated(|| {
        let world = World::new();
        let [a, b, c] = world.three(&[SHORT_LEASE]);
        build_base(&b, "base");
        sync(&a, "base");
        let [asked, deleted, unasked] = [(); 3].map(|()| b.pinned().fork("base"));
        unasked.sh("echo kept > /tmp/mark");
        let (far, also_far) = (a.sandbox(asked.id()), c.sandbox(asked.id()));
        let reply = far.during_a_long_command(|| b.host.set_cut_off(true));
        reply.refuses(500, "sandbox_lost", "its worker, b,");
        c.delete(&deleted.path()).json(204);
        c.delete("/v1/snapshots/base").json(204);
        assert!(is_alive(asked.pid()));

        b.host.set_cut_off(false);
        a.sees(3);
        c.sees(3);
        also_far.post("ping", json!({})).refuses(500, "sandbox_lost", "its worker, b,");
        b.get(&deleted.path()).refuses(404, "sandbox_not_found", deleted.id());
        assert!(!is_alive(asked.pid()) && !is_alive(deleted.pid()));
        assert_eq!(a.sandbox(unasked.id()).sh("cat /tmp/mark"), "kept");
        b.pinned().post("/v1/sandboxes", json!({"snapshot_tag": "base"})).refuses(
            404,
            "snapshot_not_found",
            "base",
        );
    })
}

#[test]
fn sandboxes_go_on_through_an_upgrade_and_without_etcd() {
    isolated(|| {
        let mut world = World::new();
        let [a, mut b, c] = world.three(&[SHORT_LEASE]);
        build_base(&b, "base");
        sync(&b, "base");
        let own = b.pinned().fork("base");
        own.sh("echo kept > /tmp/mark");
        b.stop(Signal::TERM);
        b.start();
        let far = a.sandbox(own.id());
        assert_eq!(far.sh("cat /tmp/mark"), "kept");

        world.etcd.kill();
        // For longer than a lease.
        std::thread::sleep(std::time::Duration::from_secs(7));
        let ping = c.post(&format!("{}/ping", own.path()), json!({}));
        assert_eq!((far.sh("cat /tmp/mark"), ping.status), ("kept".into(), 200));
        assert_eq!(field(&listed(&c, "/v1/sandboxes"), "status"), ["running"]);
        a.post("/v1/sandboxes", json!({"snapshot_tag": "base"})).refuses(
            503,
            "unavailable",
            "cannot reach etcd",
        );

        world.etcd.start();
        assert_eq!(c.pinned().fork("base").sh("echo new"), "new");
        assert_eq!(far.sh("cat /tmp/mark"), "kept");
        let d = world.worker("d", &[]);
        a.sees(4);
        signal(own.pid(), Signal::KILL);
        eventually("its own worker says that it is lost", || {
            d.get(&own.path()).json(200)["status"] == "lost"
        });
    })
}

#[test]
fn the_first_worker_back_from_an_outage_gives_the_others_time() {
    isolated(|| {
        let world = World::new();
        let [a, b] = ["a", "b"].map(|name| world.worker(name, &[SHORT_LEASE]));
        build_base(&b, "base");
        let own = b.pinned().fork("base");
        [&a, &b].iter().for_each(|worker| worker.host.set_cut_off(true));
        std::thread::sleep(std::time::Duration::from_secs(8));
        a.host.set_cut_off(false);
        eventually("it has rejoined", || a.log().contains("has rejoined"));
        a.sees(1);
        std::thread::scope(|scope| {
            let (api, id) = (&*a, own.id());
            let call =
                scope.spawn(move || api.post(&format!("/v1/sandboxes/{id}/ping"), json!({})));
            std::thread::sleep(std::time::Duration::from_millis(500));
            b.host.set_cut_off(false);
            call.join().unwrap().json(200);
        });
    })
}
