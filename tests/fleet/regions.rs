//! A front over two fleets.

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{Api, Daemon};

use crate::network::isolated;
use crate::world::*;

#[test]
fn a_create_goes_by_region_snapshot_and_load_and_fails_over() {
    isolated(|| {
        let world = World::new();
        let [mut east, west] = ["east", "west"].map(|name| {
            let mut worker =
                world.unstarted(name, name, &["--memory-budget-mib=512", "--queue-secs=0"]);
            worker.start();
            worker
        });
        let regions =
            [&east, &west].map(|worker| format!("--region={}={}", worker.name, worker.url()));
        let start = || {
            Daemon::start(
                world.command(world.folder(), &["front", "--bind=127.0.0.1:0"]).args(&regions),
            )
        };
        let daemon = start();
        daemon.get("/v1/sandboxes").refuses(401, "unauthorized", "missing");
        let front = daemon.bearing(ADMIN);
        let [from_east, from_west] =
            ["east", "west"].map(|name| front.with(&format!("Warmfork-Region: {name}")));
        [&from_east, &from_west].iter().for_each(|api| drop(build_base(api, "both")));
        build_base(&west, "western");
        let mut made = Vec::new();
        let mut region_of = |api: &Api, tag: &str| {
            let reply = api.post("/v1/sandboxes", json!({"snapshot_tag": tag}));
            made.push(reply.json(201)[0]["id"].as_str().unwrap().to_owned());
            assert_eq!(reply.json(201)[0]["worker"], reply.header("warmfork-region").unwrap());
            reply.header("warmfork-region").unwrap().to_owned()
        };
        assert_eq!(region_of(&from_east, "western"), "west");
        assert_eq!(region_of(&from_west, "both"), "west");
        assert_eq!(region_of(&front, "both"), "east");
        (0..3).for_each(|_| assert_eq!(region_of(&from_east, "both"), "east"));
        assert_eq!(region_of(&from_east, "both"), "west");
        front.post("/v1/sandboxes", json!({"snapshot_tag": "both", "n": 2})).refuses(
            429,
            "overloaded",
            "no room",
        );
        front.post("/v1/sandboxes", json!({"snapshot_tag": "none"})).refuses(
            404,
            "snapshot_not_found",
            "none",
        );
        front.with("Warmfork-Region: north").get("/version").refuses(
            400,
            "invalid_argument",
            "east",
        );

        // Another front finds them too.
        let other = start();
        assert_eq!(listed(&other.bearing(ADMIN), "/v1/sandboxes").len(), 7);
        for sandbox in [&made[0], &made[2]].map(|id| other.bearing(ADMIN).sandbox(id)) {
            assert_eq!(sandbox.sh("hostname"), sandbox.id());
        }
        east.stop(Signal::INT);
        assert_eq!(from_east.fork("both").info["worker"], "west");
        front.get(&format!("/v1/sandboxes/{}", made[3])).refuses(502, "region_unreachable", "east");
    })
}
