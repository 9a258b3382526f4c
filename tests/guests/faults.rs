//! A result says whose fault a failure was.

use std::thread;

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{Daemon, Sandbox, assert_fields, eventually, is_alive, signal};

use crate::world::World;

fn during_a_long_command(sandbox: &Sandbox, disturb: impl FnOnce()) -> warmfork_tests::Reply {
    thread::scope(|scope| {
        let call = scope.spawn(|| {
            sandbox.post("exec", json!({"args": ["sh", "-c", "touch /tmp/begun; sleep 6000"]}))
        });
        eventually("the command runs", || {
            sandbox.exec(&["test", "-e", "/tmp/begun"])["exit_code"] == 0
        });
        disturb();
        call.join().unwrap()
    })
}

pub fn a_killed_vm_is_lost_and_never_an_exit_code(world: &World) {
    world.python();
    let before = world.footprint();
    let sandbox = world.sandbox();
    let reply = during_a_long_command(&sandbox, || signal(sandbox.pid(), Signal::KILL));
    reply.refuses(500, "sandbox_lost", "SIGKILL");
    assert_eq!(reply.json(500).get("exit_code"), None);
    sandbox.post("eval", json!({"code": "1"})).refuses(500, "sandbox_lost", sandbox.id());
    sandbox.post("ping", json!({})).refuses(500, "sandbox_lost", sandbox.id());
    assert_fields!(world.daemon().get(&sandbox.path()).json(200), {"status": "lost"});
    world.assert_nothing_since(&before);
    world.daemon().delete(&sandbox.path()).json(204);

    let deleted = world.sandbox();
    let reply = during_a_long_command(&deleted, || drop(world.daemon().delete(&deleted.path())));
    reply.refuses(404, "sandbox_not_found", "was deleted");
}

pub fn a_guest_out_of_memory_stays_reachable(world: &World) {
    let sandbox = world.daemon().fork(&world.small());
    sandbox.sh("for n in $(seq 16); do nice -n 15 sh -c 'while :; do :; done' & done");
    // `tail` keeps a line that never ends.
    assert_fields!(sandbox.exec(&["sh", "-c", "echo growing; tail /dev/zero"]), {
        "outcome": "out_of_memory", "stdout": "growing\n", "exit_code": -9,
    });
    assert_fields!(sandbox.post("ping", json!({})).json(200), {"pong": true});
    assert_eq!(sandbox.sh("pgrep -c -x sh"), "17");
    assert_eq!(sandbox.python("6 * 7"), "42");
    world.daemon().delete(&sandbox.path()).json(204);
    assert!(!is_alive(sandbox.pid()));
}

pub fn a_memory_limit_below_the_guests_size_works(world: &World) {
    let sandbox = world
        .daemon()
        .fork_with(json!({"snapshot_tag": world.python(), "memory_limit_mib": 128}))
        .remove(0);
    assert_fields!(sandbox.info, {"memory_limit_mib": 128});
    if rustix::process::geteuid().is_root() {
        let cgroup = std::fs::read_to_string(format!("/proc/{}/cgroup", sandbox.pid())).unwrap();
        let limit =
            format!("/sys/fs/cgroup{}/memory.max", cgroup.trim().strip_prefix("0::").unwrap());
        assert_eq!(std::fs::read_to_string(limit).unwrap().trim(), (128 << 20).to_string());
    }
    assert_eq!(sandbox.python("len(b'x' * (16 << 20))"), (16 << 20).to_string());
    assert_fields!(sandbox.eval("len(b'x' * (200 << 20))"), {"outcome": "out_of_memory", "interpreter_restarted": true});
    assert_eq!(sandbox.sh("echo alive"), "alive");
}

pub fn a_crash_or_a_shutdown_is_the_codes_doing(world: &World) {
    let endings = [("c", "guest_crashed"), ("o", "guest_shut_down"), ("b", "guest_shut_down")];
    for (key, outcome) in endings {
        let sandbox = world.sandbox();
        let reply =
            sandbox.exec(&["sh", "-c", &format!("echo {key} > /proc/sysrq-trigger; sleep 6000")]);
        assert_fields!(reply, {"outcome": outcome, "exit_code": 1});
        assert_fields!(world.daemon().get(&sandbox.path()).json(200), {"status": "stopped"});
        sandbox.post("exec", json!({"args": ["true"]})).refuses(
            409,
            "sandbox_stopped",
            "the guest",
        );
    }
}

pub fn a_killed_daemon_leaves_nothing(world: &World) {
    let tag = world.python();
    let before = world.footprint();
    for how in [Signal::TERM, Signal::KILL] {
        let daemon = Daemon::start(&mut Daemon::command(world.data_dir()));
        let sandbox = daemon.fork(&tag);
        assert!(!world.footprint().since(&before).is_empty());
        assert_eq!(daemon.stop(how).success(), how == Signal::TERM);
        eventually("all is gone", || {
            !is_alive(sandbox.pid()) && world.footprint().since(&before).is_empty()
        });
    }
}
