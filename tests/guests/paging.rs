//! Memory that another process serves: through userfaultfd, or as a FUSE file.

use std::fs;

use rustix::process::Signal;
use serde_json::json;
use warmfork_layers::Runs;
use warmfork_tests::{Finish, assert_fields, eventually, is_alive, servers, signal};

use crate::jail::assert_unprivileged;
use crate::world::{World, needs_root};

const FIRST_CALL: &str = "int(warm[::512].sum())";
const SUM: &str = "1073217536";

/// It has 8 MiB that its first child's first call touches, and 8 MiB that nothing has.
fn compressed(world: &World) -> String {
    needs_root();
    let make = || {
        let (source, tag) = (world.sandbox(), world.tag("compressed"));
        source.python("warm, cold = np.arange(1 << 20), np.arange(1 << 20)");
        let plain = source.branch();
        world.warmfork(&["compact", &plain, &tag, "--compress"]).finish().ok();
        world.delete_snapshots(&[&plain]);
        assert_eq!(world.daemon().fork(&tag).python(FIRST_CALL), SUM);
        tag
    };
    world.snapshot("compressed", make).0
}

fn await_no_pagers(world: &World) {
    eventually("those of deleted children are gone", || {
        servers(world.data_dir(), "pages-").is_empty()
    });
}

pub fn compressed_memory_is_fetched_working_set_first(world: &World) {
    let tag = compressed(world);
    let (info, plain) = (world.info(&tag), world.info(&world.python()));
    assert_fields!(info, {"compressed": true});
    assert!(
        info["memory_physical_bytes"].as_u64() < plain["memory_physical_bytes"].as_u64(),
        "{info}"
    );
    eventually("the working set is recorded", || !world.files(&tag, "working_set").is_empty());
    let pages = Runs::decode(&fs::read(&world.files(&tag, "working_set")[0]).unwrap()).unwrap();
    assert!((8 << 20..24 << 20).contains(&pages.bytes()), "{}", pages.bytes());

    await_no_pagers(world);
    // This child has yet to touch those pages, and has them all the same.
    let (before, child) = (world.footprint(), world.daemon().fork(&tag));
    let totals = fs::read_to_string(format!("/proc/{}/smaps_rollup", child.pid())).unwrap();
    let private = totals.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
    let private: u64 = private.trim().trim_end_matches(" kB").parse().unwrap();
    assert!((pages.bytes()..64 << 20).contains(&(private << 10)), "{totals}");
    assert_unprivileged(servers(world.data_dir(), "pages-")[0]);
    assert_eq!([child.python(FIRST_CALL), child.python("int(cold[::512].sum())")], [SUM; 2]);

    // Pages that were only read are no change.
    child.python("cold[0] = 1");
    let branch = child.branch();
    assert!(world.info(&branch)["memory_changed_bytes"].as_u64() < Some(8 << 20));
    assert_eq!(world.daemon().fork(&branch).python("int(cold[0]), int(cold[-1])"), "(1, 1048575)");
    drop(child);
    world.delete_snapshots(&[&branch]);
    world.await_nothing_since(&before);
}

pub fn a_dead_handler_fails_its_child(world: &World) {
    let tag = compressed(world);
    eventually("the working set is recorded", || !world.files(&tag, "working_set").is_empty());
    let before = world.footprint();
    for (how, reason) in [(Signal::KILL, "SIGKILL"), (Signal::STOP, "no longer answered")] {
        await_no_pagers(world);
        let child = world.daemon().fork(&tag);
        let [handler] = servers(world.data_dir(), "pages-")[..] else { panic!("one handler") };
        signal(handler, how);
        let reply = child.post("eval", json!({"code": "cold.sum()"}));
        reply.refuses(500, "sandbox_lost", "the page-fault handler stopped");
        reply.refuses(500, "sandbox_lost", reason);
        assert_fields!(world.daemon().get(&child.path()).json(200), {"status": "lost"});
        assert!(!is_alive(child.pid()) && !is_alive(handler));
    }
    world.await_nothing_since(&before);
}

/// Firecracker's children of one branch share a server. The built-in engine needs none.
pub fn a_dead_memory_server_fails_only_its_children(world: &World) {
    needs_root();
    let (source, others) = (world.sandbox(), servers(world.data_dir(), "memory-"));
    let tag = source.branch();
    let children = world.daemon().fork_many(&tag, 2);
    let mut started = servers(world.data_dir(), "memory-");
    started.retain(|server| !others.contains(server));
    assert_eq!(started.len(), usize::from(world.engine == "firecracker"));
    for server in started {
        assert_unprivileged(server);
        signal(server, Signal::KILL);
        for child in &children {
            eventually("it is lost", || {
                world.daemon().get(&child.path()).json(200)["status"] == "lost"
            });
            child.post("ping", json!({})).refuses(500, "sandbox_lost", "the memory server stopped");
        }
    }
    assert_eq!(
        [source, world.daemon().fork(&tag)].map(|sandbox| sandbox.python("6 * 7")),
        ["42"; 2]
    );
    world.delete_snapshots(&[&tag]);
}
