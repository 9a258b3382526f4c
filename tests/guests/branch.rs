//! Branching a running sandbox.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rustix::process::Signal;
use serde_json::{Value, json};
use warmfork_tests::{
    Api, Daemon, Finish, assert_fields, eventually, memory_limit, scaled, signal, size,
};

use crate::world::{World, assert_all_differ};

pub fn every_mode_and_option_is_forkds(world: &World) {
    let (daemon, source) = (world.daemon(), world.sandbox());
    let live = if world.engine == "builtin" { "live" } else { "diff" };
    let cases = [
        (json!({"diff": false, "live": false, "parent_tag": null}), "full", false),
        (json!({"mode": "full", "measure_diff": true}), "full", true),
        (json!({"diff": true, "durable": true}), "diff", true),
        (json!({"mode": "live"}), live, true),
    ];
    for (n, (request, mode, is_measured)) in cases.into_iter().enumerate() {
        source.python(&format!("n = {n}"));
        let reply = source.post("branch", request.clone()).json(201);
        assert_fields!(reply, {"status": "ready", "bootable": true, "mode": mode, "branched_from": source.id()});
        assert_eq!(reply["pause_ms"], reply["pause_us"].as_u64().unwrap() / 1000);
        for field in ["diff_ms", "diff_physical_bytes", "diff_logical_bytes"] {
            assert_eq!(reply[field].is_u64(), is_measured, "{field} in {reply}");
        }
        assert!(request["durable"].is_null() || reply["durable"] == true, "{reply}");
        let says_it_took_a_diff =
            reply["warning"].as_str().is_some_and(|text| text.contains("diff"));
        assert_eq!(says_it_took_a_diff, request["mode"] == "live" && mode == "diff", "{reply}");
        let tag = reply["tag"].as_str().unwrap();
        assert!(tag.starts_with(&format!("branch-{}-", source.id())) && tag.len() <= 64, "{tag}");
        assert_eq!(daemon.fork(tag).python("n"), n.to_string());
        world.delete_snapshots(&[tag]);
    }

    // The instant lies before the answer, though the writing may not.
    let tag = world.tag("unwaited");
    let reply = source.post("branch", json!({"tag": tag, "live": true, "wait": false})).json(202);
    source.python("n = 'later'");
    assert_fields!(reply, {"status": "writing", "bootable": false, "durable": false, "mode": live});
    assert!(world.listed(&tag).is_some());
    assert_fields!(world.info(&tag), {"status": "ready", "durable": true});
    assert_eq!(daemon.fork(&tag).python("n"), "3");
    assert_fields!(daemon.get(&source.path()).json(200), {"branch_count": 5});

    let refused = |request, cause: &str| {
        source.post("branch", request).refuses(400, "invalid_argument", cause)
    };
    refused(json!({"parent_tag": world.python()}), "needs the mode `diff`");
    refused(json!({"parent_tag": tag, "mode": "diff"}), &world.python());
    // In forkd's order: the options, then the tag's being taken, then the sandbox.
    refused(json!({"tag": tag, "wait": false}), "needs the mode `live`");
    daemon.post("/v1/sandboxes/none/branch", json!({"tag": tag})).refuses(
        409,
        "snapshot_exists",
        &tag,
    );
    world.delete_snapshots(&[&tag]);
}

pub fn the_interpreter_and_its_processes_survive(world: &World) {
    let source = world.sandbox();
    let state = "(items, os.getpid(), job.pid, job.poll())";
    source.python(
        "import os, subprocess\nitems = [1, 2, 3]\njob = subprocess.Popen(['sleep', '6000'])",
    );
    let (before, tag) = (source.python(state), source.branch_with(json!({"mode": "diff"})));
    assert!(before.ends_with("None)"), "{before}");
    for sandbox in [&world.daemon().fork(&tag), &source] {
        let reply = sandbox.eval(state);
        assert_eq!(
            (reply["result"].as_str(), reply.get("interpreter_restarted")),
            (Some(&*before), None)
        );
    }
    world.delete_snapshots(&[&tag]);
}

/// Each pass writes its number to every page of 56 MiB, and then past the page cache to the disk.
const REWRITER: &str = "\
import mmap, os, threading, time
pages = np.zeros(7 << 20, 'u8')[::512]
block, disk = mmap.mmap(-1, 4096), os.open('/srv/pass', os.O_RDWR | os.O_CREAT | os.O_DIRECT)
def rewrite():
    while is_running:
        pages[:] += 1
        block[:8] = pages[:1].tobytes()
        os.pwrite(disk, block, 4096 * (int(pages[0]) % 64))
def is_whole():
    global is_running
    is_running = False; thread.join()
    last, read = int(pages[0]), mmap.mmap(-1, 4096)
    on_disk = lambda n: os.preadv(disk, [read], 4096 * (n % 64)) and int.from_bytes(read[:8], 'little')
    return bool((pages == last).all()) and all(on_disk(n) == n for n in range(max(1, last - 63), last + 1))
is_running, thread = True, threading.Thread(target=rewrite)
thread.start()
while pages[-1] < 2: time.sleep(0.05)";

pub fn a_guest_that_never_settles_is_one_instant(world: &World) {
    // The limit has no room for a second copy of what the guest rewrites.
    let request = json!({"snapshot_tag": world.python(), "memory_limit_mib": 116});
    let source = world.daemon().fork_with(request).remove(0);
    source.python(REWRITER);
    let tags: Vec<_> = (0..2).map(|_| source.branch_with(json!({"mode": "live"}))).collect();
    assert_eq!(source.python("is_whole()"), "True");
    if rustix::process::geteuid().is_root() {
        assert_eq!(memory_limit(source.pid()), 116 << 20);
    }
    for tag in &tags {
        assert_eq!(world.daemon().fork(tag).python("is_whole()"), "True");
        world.delete_snapshots(&[tag]);
    }
}

pub fn a_stream_survives_many_branches(world: &World) {
    let daemon: &Api = world.daemon();
    let (source, is_done) = (daemon.fork(&world.small()), AtomicBool::new(false));
    let counter =
        r#"$| = 1; until (-e "/tmp/stop") { print ++$n, "\n"; select undef, undef, undef, 0.1 }"#;
    thread::scope(|scope| {
        let request = json!({"args": ["perl", "-e", counter], "timeout_secs": scaled(3600)});
        let stream = scope.spawn(|| source.post("exec", request).json(200));
        let short_calls = scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                assert_fields!(source.exec(&["echo", "short"]), {"stdout": "short\n"});
                thread::sleep(std::time::Duration::from_millis(scaled(100)));
            }
        });
        let branches = scope.spawn(|| {
            for _ in 0..size(5, 100) {
                let tag = source.branch_with(json!({"mode": "diff"}));
                assert_fields!(daemon.fork(&tag).post("ping", json!({})).json(200), {"pong": true});
                daemon.delete(&format!("/v1/snapshots/{tag}")).json(204);
            }
        });
        let branched = branches.join();
        is_done.store(true, Ordering::Relaxed);
        source.sh("touch /tmp/stop");
        let stream = stream.join().unwrap();
        assert!(branched.is_ok() && short_calls.join().is_ok());
        assert_fields!(stream, {"exit_code": 0});
        let lines: Vec<_> = stream["stdout"].as_str().unwrap().lines().collect();
        assert!(
            !lines.is_empty() && (1..).zip(&lines).all(|(n, line)| n.to_string() == *line),
            "{stream}"
        );
    });
}

pub fn branches_of_a_busy_sandbox_take_turns(world: &World) {
    let mut command = Daemon::command(world.data_dir());
    let daemon = Daemon::start(command.env("WARMFORK_BRANCH_CONCURRENCY", "3"));
    let source = daemon.fork(&world.python());
    let tags = ["a", "b", "c"].map(|name| world.tag(name));
    let branch = |tag: &str| source.post("branch", json!({"tag": tag}));
    let in_flight = |count: usize| {
        let listed = || daemon.get("/v1/snapshots").json(200).as_array().unwrap().clone();
        eventually("they wait", || {
            listed().iter().filter(|it| it["status"] == "writing").count() == count
        });
    };
    // A stopped monitor keeps the first branch under way.
    signal(source.pid(), Signal::STOP);
    let replies: Vec<Value> = thread::scope(|scope| {
        let mut waiting: Vec<_> = tags[..2].iter().map(|tag| scope.spawn(|| branch(tag))).collect();
        in_flight(2);
        branch(&tags[0]).refuses(409, "snapshot_writing", &tags[0]);
        let early_fork = daemon.post("/v1/sandboxes", json!({"snapshot_tag": tags[0]}));
        early_fork.refuses(409, "snapshot_writing", &tags[0]);
        waiting.push(scope.spawn(|| branch(&tags[2])));
        in_flight(3);
        assert!(daemon.get("/metrics").text.contains("\nforkd_branches_in_flight 3\n"));
        branch(&tags[0]).refuses(503, "too_many_branches", "3 branches");
        branch("../up").refuses(400, "invalid_argument", "not a tag");
        signal(source.pid(), Signal::CONT);
        waiting.into_iter().map(|reply| reply.join().unwrap().json(201)).collect()
    });
    assert_all_differ(replies.iter().map(|reply| reply["based_on"].to_string()));
    assert_eq!(daemon.fork(&tags[2]).python("6 * 7"), "42");
    world.delete_snapshots(&tags.each_ref().map(String::as_str));
}

pub fn the_tree_search_example_solves_its_task(world: &World) {
    let (tag, before) = (world.python(), world.footprint());
    let mut search = Command::new("python3");
    search.arg("../examples/tree_search.py").args(["--url", &world.daemon().url(), "--tag", &tag]);
    let output = search.finish().ok();
    assert!(output.lines().last().unwrap().starts_with("solved: "), "{output}");
    assert!(output.contains("pruned"), "{output}");
    world.await_nothing_since(&before);
}
