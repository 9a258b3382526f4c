//! Rollback, pause and resume, which keep a sandbox's id.

use std::collections::BTreeMap;
use std::thread;

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{Daemon, assert_fields, eventually, is_alive, signal};

use crate::world::World;

pub fn a_rollback_keeps_the_id(world: &World) {
    let sandbox = world.sandbox();
    let state = || {
        let on_disk = sandbox.sh(
            "sync; echo 1 > /proc/sys/vm/drop_caches; cat /srv/* /etc/hostname /etc/machine-id",
        );
        (sandbox.python("x"), on_disk)
    };
    sandbox.python("x = 'good'; open('/srv/kept', 'w').write('good ')");
    let (tag, good) = (sandbox.branch(), state());
    assert!(good.1.contains(sandbox.id()));
    sandbox.python(
        "x = 'bad'; open('/srv/kept', 'w').write('bad '); open('/srv/new', 'w').write('new ')",
    );
    let bad = state();

    sandbox.post("rollback", json!({"tag": "nonesuch"})).refuses(
        404,
        "snapshot_not_found",
        "nonesuch",
    );
    assert_eq!(state(), bad);
    let cut = sandbox.during_a_long_command(|| {
        assert_fields!(sandbox.rollback(&tag), {"id": sandbox.id(), "snapshot_tag": tag, "status": "running"});
    });
    cut.refuses(409, "call_interrupted", "rolled back");
    assert!(!is_alive(sandbox.pid()));
    assert_eq!(state(), good);

    // It also brings back a guest that its code has crashed, and each time draws new numbers.
    let drawn = sandbox.python("np.random.random()");
    assert_fields!(sandbox.exec(&["sh", "-c", "echo c > /proc/sysrq-trigger"]), {"outcome": "guest_crashed"});
    sandbox.post("branch", json!({})).refuses(409, "sandbox_stopped", "crashed");
    sandbox.rollback(&tag);
    world.delete_snapshots(&[&tag]);
    assert_eq!(state(), good);
    assert_ne!(sandbox.python("np.random.random()"), drawn);
}

pub fn a_pause_frees_the_vm_and_a_resume_goes_on(world: &World) {
    let (daemon, sandbox) = (world.daemon(), world.sandbox());
    let change =
        |verb: &str| daemon.send("POST", &format!("{}/{verb}", sandbox.path()), &[], "").json(200);
    let next = sandbox.python(
        "import random, time; random.seed(1); expected = random.random(); random.seed(1); expected",
    );
    let snapshots = daemon.get("/v1/snapshots").json(200).as_array().unwrap().len();
    let cut = sandbox.during_a_long_command(
        || assert_fields!(change("pause"), {"status": "paused", "pid": null}),
    );
    cut.refuses(409, "call_interrupted", "paused");
    assert!(!is_alive(sandbox.pid()));
    assert_fields!(change("pause"), {"status": "paused"});
    for verb in ["ping", "eval", "branch"] {
        sandbox.post(verb, json!({"code": "1"})).refuses(409, "sandbox_paused", sandbox.id());
    }
    assert_eq!(daemon.get("/v1/snapshots").json(200).as_array().unwrap().len(), snapshots);

    let host_time = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let resumed = change("resume");
    assert_fields!(resumed, {"id": sandbox.id(), "status": "running", "machine_id": sandbox.info["machine_id"]});
    assert_eq!(change("resume"), resumed);
    assert_eq!(sandbox.python(&format!("time.time() > {host_time}")), "True");
    assert_eq!(sandbox.python("random.random()"), next);
    assert_eq!(sandbox.sh("pgrep -c -x sleep"), "1");
}

pub fn files_survive_rounds_of_pauses_and_a_restart(world: &World) {
    let (tag, rounds) = (world.python(), world.count(3, 25));
    let start = || Daemon::start(&mut Daemon::command(world.data_dir()));
    let mut daemon = start();
    let (mut sandbox, mut model) = (daemon.fork(&tag), BTreeMap::new());
    sandbox.python("import os; os.chdir('/srv')");
    for round in 0..rounds {
        let mut code = String::new();
        for name in ["kept", "moved", "gone"].map(|kind| format!("{kind}{round:02}")) {
            code += &format!("open('{name}', 'w').write('{name} text')\n");
            model.insert(name.clone(), format!("{name} text"));
        }
        if let Some(last) = u32::checked_sub(round, 1) {
            code += &format!(
                "os.rename('moved{last:02}', 'new{last:02}'); os.remove('gone{last:02}')\n"
            );
            let text = model.remove(&format!("moved{last:02}")).unwrap();
            model.insert(format!("new{last:02}"), text);
            model.remove(&format!("gone{last:02}"));
        }
        // Some rounds leave their changes in the guest's page cache.
        sandbox.python(&(code + if round % 2 == 0 { "os.sync()" } else { "" }));
        sandbox.post("pause", json!({})).json(200);
        if round == rounds / 2 {
            daemon.stop(Signal::KILL);
            daemon = start();
            sandbox = daemon.sandbox(sandbox.id());
            assert_fields!(sandbox.info, {"status": "paused", "snapshot_tag": tag, "engine": world.engine});
        }
        sandbox.post("resume", json!({})).json(200);
        let found = sandbox.python(
            "os.sync(); open('/proc/sys/vm/drop_caches', 'wb', 0).write(b'3')\n\
             {name: open(name).read() for name in sorted(os.listdir())}",
        );
        assert_eq!(found, format!("{model:?}").replace('"', "'"), "round {round}");
    }
    sandbox.sh("mount -o remount,ro /; e2fsck -fn /dev/vda");
}

pub fn a_sandbox_is_deleted_in_any_state(world: &World) {
    let (daemon, tag) = (world.daemon(), world.python());
    let before = world.footprint();
    let delete_twice = |path: &str| {
        daemon.delete(path).json(204);
        daemon.delete(path).refuses(404, "sandbox_not_found", "not found");
    };
    let paused = daemon.fork(&tag);
    paused.post("pause", json!({})).json(200);
    delete_twice(&paused.path());
    let failed = daemon.fork(&tag);
    signal(failed.pid(), Signal::KILL);
    eventually("it is lost", || daemon.get(&failed.path()).json(200)["status"] == "lost");
    delete_twice(&failed.path());

    for verb in ["branch", "pause"] {
        let busy = daemon.fork(&tag);
        signal(busy.pid(), Signal::STOP);
        thread::scope(|scope| {
            let stuck = scope.spawn(|| busy.post(verb, json!({})));
            eventually("it has begun", || daemon.get("/metrics").text.contains("in_flight 1\n"));
            delete_twice(&busy.path());
            stuck.join().unwrap().refuses(404, "sandbox_not_found", busy.id());
        });
    }
    world.await_nothing_since(&before);
}
