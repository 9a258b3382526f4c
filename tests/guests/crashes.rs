//! What only a microVM has to carry from one daemon to the next.

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{
    Finish, assert_fields, eventually, is_alive, memory_limit, servers, signal, size, warmfork,
};

use crate::recovery::kills::{Kill, Trials};
use crate::recovery::operations::Operation;
use crate::recovery::{Site, delete_sandboxes};
use crate::storage_faults::fill;
use crate::world::{World, needs_root, needs_the_lab};

pub fn served_memory_and_deleted_tags_are_adopted(world: &World) {
    needs_root();
    world.at_site(|site| {
        let first = site.start();
        let (idle, source) = (site.idle(), first.fork(site.tag));
        source.python("cold = np.arange(1 << 20); open('/srv/cold', 'wb').write(cold)");
        source.branch_with(json!({"tag": "layered"}));
        warmfork(site.data_dir, &["compact", "layered", "packed", "--compress"]).finish().ok();
        let mut children = first.fork_many("layered", 2);
        children
            .extend(first.fork_with(json!({"snapshot_tag": "packed", "memory_limit_mib": 256})));
        first.delete("/v1/snapshots/packed").json(204);
        let helpers =
            [servers(site.data_dir, "pages-"), servers(site.data_dir, "memory-")].concat();
        assert_eq!(helpers.len(), if world.engine == "firecracker" { 2 } else { 1 });
        first.stop(Signal::KILL);
        // With no daemon, another process takes the last tag that names their files.
        warmfork(site.data_dir, &["rmi", "layered"]).finish().ok();

        let second = site.start();
        assert!(helpers.iter().all(|pid| is_alive(*pid)));
        let children: Vec<_> = children.iter().map(|it| second.sandbox(it.id())).collect();
        assert_eq!(memory_limit(children[2].pid()), 256 << 20);
        let whole = "int(cold[::512].sum()), open('/srv/cold', 'rb').read() == cold.tobytes()";
        assert_eq!(children[0].python(whole), "(1073217536, True)");
        for child in &children[1..] {
            child.branch_with(json!({"tag": "again"}));
            assert_eq!(second.fork("again").python(whole), "(1073217536, True)");
            second.delete("/v1/snapshots/again").json(204);
        }
        signal(helpers[0], Signal::KILL);
        eventually("it is lost", || children[2].get("").json(200)["status"] == "lost");
        children[2].post("ping", json!({})).refuses(500, "sandbox_lost", "page-fault handler");
        delete_sandboxes(&second);
        site.await_idle(&idle, &helpers);
    });
}

pub fn a_reused_pid_is_never_signalled(world: &World) {
    needs_the_lab();
    world.at_site(|site| {
        let first = site.start();
        let sandbox = first.fork(site.tag);
        first.stop(Signal::KILL);
        signal(sandbox.pid(), Signal::KILL);
        eventually("it is reaped", || {
            !std::fs::exists(format!("/proc/{}", sandbox.pid())).unwrap()
        });
        let mut heir = None;
        eventually("another process has its pid", || {
            std::fs::write("/proc/sys/kernel/ns_last_pid", (sandbox.pid() - 1).to_string())
                .unwrap();
            let mut sleeper = Command::new("sleep").arg("6000").spawn().unwrap();
            match sleeper.id() == sandbox.pid() {
                true => heir = Some(sleeper),
                false => drop(sleeper.kill().and_then(|()| sleeper.wait())),
            }
            heir.is_some()
        });
        let (second, mut heir) = (site.start(), heir.unwrap());
        assert_fields!(second.sandbox(sandbox.id()).info, {"status": "lost"});
        drop(second);
        assert_eq!(heir.try_wait().unwrap(), None);
        heir.kill().and_then(|()| heir.wait()).unwrap();
    });
}

pub fn a_kill_on_a_full_disk_loses_and_leaks_nothing(world: &World) {
    needs_the_lab();
    world.at_site(|site: &Site| {
        let (mut trials, hinder) = (Trials::new(site), || Some(fill(site.data_dir, 1 << 20)));
        trials.hinder = &hinder;
        for &operation in &Operation::BASIC[..size(1, Operation::BASIC.len())] {
            let failed = trials.run(operation, Kill::Never);
            assert!(
                !failed.was_answered || !matches!(operation, Operation::Branch | Operation::Build)
            );
            let steps = failed.steps.iter().rev().map(|step| Kill::AtStep(step));
            for kill in steps.chain([Kill::After(failed.took / 2)]).take(size(1, usize::MAX)) {
                trials.run(operation, kill);
            }
        }
    });
}
