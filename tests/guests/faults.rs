//! A result says whose fault a failure was.

use std::thread;

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{
    Daemon, Sandbox, assert_fields, children_of, eventually, is_alive, memory_limit, scratch,
    signal, tool,
};

use crate::world::{World, needs_root, text};

pub fn a_killed_vm_is_lost_and_never_an_exit_code(world: &World) {
    world.python();
    let before = world.footprint();
    let sandbox = world.sandbox();
    let reply = sandbox.during_a_long_command(|| signal(sandbox.pid(), Signal::KILL));
    reply.refuses(500, "sandbox_lost", "SIGKILL");
    assert_eq!(reply.json(500).get("exit_code"), None);
    sandbox.post("eval", json!({"code": "1"})).refuses(500, "sandbox_lost", sandbox.id());
    sandbox.post("ping", json!({})).refuses(500, "sandbox_lost", sandbox.id());
    assert_fields!(world.daemon().get(&sandbox.path()).json(200), {"status": "lost"});
    world.assert_nothing_since(&before);
    world.daemon().delete(&sandbox.path()).json(204);

    let deleted = world.sandbox();
    let reply = deleted.during_a_long_command(|| drop(world.daemon().delete(&deleted.path())));
    reply.refuses(404, "sandbox_not_found", "was deleted");
}

pub fn a_hung_monitor_is_lost_and_a_wedged_guest_is_not(world: &World) {
    // With the limits of real hardware, so that they pass in seconds.
    let daemon = Daemon::start(Daemon::command(world.data_dir()).env("WARMFORK_TIME_SCALE", "1"));
    let (hung, wedged) = (daemon.fork(&world.small()), daemon.fork(&world.small()));
    signal(hung.pid(), Signal::STOP);
    thread::scope(|scope| {
        let call = scope.spawn(|| hung.post("exec", json!({"args": ["true"], "timeout_secs": 0})));
        let freeze_the_agent =
            "cd /sys/fs/cgroup; mkdir ice; echo 1 > ice/cgroup.procs; echo 1 > ice/cgroup.freeze";
        let reply = wedged
            .post("exec", json!({"args": ["sh", "-ec", freeze_the_agent], "timeout_secs": 5}));
        assert_fields!(reply.json(200), {"outcome": "timeout"});
        call.join().unwrap().refuses(500, "sandbox_lost", "the monitor stopped answering");
    });
    assert!(!is_alive(hung.pid()) && !is_alive(wedged.pid()));
}

pub fn a_full_host_disk_is_not_blamed_on_the_code(world: &World) {
    needs_root();
    let (folder, tag) = (scratch(), world.small());
    // Overlays go in `run`, and snapshots stay where they are.
    let run = folder.path().join("run");
    std::fs::create_dir(&run).unwrap();
    for name in ["blobs", "catalog.db"] {
        std::os::unix::fs::symlink(world.data_dir().join(name), folder.path().join(name)).unwrap();
    }
    tool("mount", &["-t", "tmpfs", "-o", "size=1m", "small", text(&run)]);
    let daemon = Daemon::start(&mut Daemon::command(folder.path()));
    let reply = daemon
        .fork(&tag)
        .post("exec", json!({"args": ["sh", "-c", "yes | head -c 4M > /srv/big; sync /srv/big"]}));
    drop(daemon);
    tool("umount", &[text(&run)]);
    reply.refuses(500, "sandbox_lost", "No space left");
}

pub fn a_killed_server_or_launcher_loses_only_its_sandboxes(world: &World) {
    let daemon = Daemon::start(&mut Daemon::command(world.data_dir()));
    let is_lost = |sandbox: &Sandbox| daemon.get(&sandbox.path()).json(200)["status"] == "lost";
    let sandbox = daemon.fork(&world.small());
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", sandbox.pid())).unwrap();
    let launcher = stat.rsplit_once(") ").unwrap().1.split(' ').nth(1).unwrap().parse().unwrap();
    signal(launcher, Signal::KILL);
    eventually("the sandbox is lost", || is_lost(&sandbox) && !is_alive(launcher));

    let next = daemon.fork(&world.small());
    assert_eq!(next.python("6 * 7"), "42");
    for server in children_of(next.pid()) {
        signal(server, Signal::KILL);
        eventually("the sandbox is lost", || is_lost(&next));
        next.post("ping", json!({})).refuses(500, "sandbox_lost", "disk server");
    }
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
    eventually("its monitor is gone", || !is_alive(sandbox.pid()));
}

pub fn a_memory_limit_below_the_guests_size_works(world: &World) {
    let sandbox = world
        .daemon()
        .fork_with(json!({"snapshot_tag": world.python(), "memory_limit_mib": 128}))
        .remove(0);
    assert_fields!(sandbox.info, {"memory_limit_mib": 128});
    if rustix::process::geteuid().is_root() {
        assert_eq!(memory_limit(sandbox.pid()), 128 << 20);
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

pub fn a_second_daemons_sandboxes_end_with_it(world: &World) {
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
