//! A guest whose agent has been replaced harms only its own sandbox.

use serde_json::{Value, json};
use warmfork_tests::{Daemon, assert_fields, eventually, is_alive, private_kib, size};

use crate::working::processes::Process;
use crate::world::World;

const DOUBLE: &str = include_str!("../clients/agent_double.py");

pub fn an_agents_double_harms_only_its_own_sandbox(world: &World) {
    let (tag, before) = (world.python(), world.footprint());
    // It waits out a silent guest sooner than the lab's daemons do.
    let daemon = Daemon::start(Daemon::command(world.data_dir()).env("WARMFORK_TIME_SCALE", "2"));
    let neighbour = daemon.fork(&tag);
    neighbour.python("x = 'unharmed'");
    let memory = private_kib(daemon.pid());
    for way in &["garbage", "flood", "stall", "hang_up"][..size(2, 4)] {
        let sandbox = daemon.fork(&tag);
        Process::start(&sandbox, json!({"args": ["python3", "-c", DOUBLE, way]}));
        sandbox.sh("touch /tmp/go");
        let mut refusal = Value::Null;
        eventually("the agent is gone", || {
            assert_eq!(neighbour.python("x"), "'unharmed'");
            refusal = serde_json::from_str(&sandbox.post("ping", json!({})).text).unwrap();
            refusal["pong"] != true
        });
        if *way == "garbage" {
            assert_fields!(refusal, {"code": "sandbox_stopped"});
        } else {
            assert_fields!(refusal, {"code": "guest_unresponsive"});
            std::thread::scope(|scope| {
                let call =
                    json!({"args": ["cat"], "stdin": "x".repeat(1 << 20), "timeout_secs": 1});
                let call = scope.spawn(|| sandbox.post("exec", call));
                while !call.is_finished() {
                    assert_eq!(neighbour.python("x"), "'unharmed'");
                }
                assert_fields!(call.join().unwrap().json(200), {"outcome": "timeout"});
            });
        }
        let info = sandbox.get("").json(200);
        assert_fields!(info, {"status": "stopped"});
        let console = info["console"].as_str().unwrap();
        let expected = if *way == "flood" { "[2J" } else { "the double has taken over" };
        assert!(
            console.contains(expected) && !console.contains('\x1b') && console.len() <= 16 << 10,
            "{info}"
        );
        assert!(!is_alive(sandbox.pid()));
    }
    assert!(private_kib(daemon.pid()) < memory + (16 << 10));
    drop(neighbour);
    drop(daemon);
    world.await_nothing_since(&before);
}
