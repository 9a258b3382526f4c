//! A child wakes with the right time, however old its snapshot is.

use std::time::{Duration, Instant, UNIX_EPOCH};

use serde_json::json;
use warmfork_tests::{Sandbox, assert_fields, scratch, size, tool};

use crate::world::{World, bare_rootfs, default_kernel, text};

const TIMER_SECONDS: f64 = 30.0;

/// A guest with both CPUs busy, a timer pending, and a thread that watches monotonic time.
fn busy_snapshot(world: &World) -> (String, Instant) {
    world.snapshot("busy", || {
        let parent = world.sandbox();
        parent.python("import threading, time");
        parent
            .sh("for cpu in 0 1; do taskset -c $cpu nice -n 19 sh -c 'while :; do :; done' & done");
        parent.python(&format!(
            "steps_back, fired, started = [], [], time.monotonic()\n\
             def watch(last=started):\n\
             \x20   while not fired:\n\
             \x20       time.sleep(0.05); now = time.monotonic()\n\
             \x20       steps_back.extend([last - now] * (now < last)); last = now\n\
             def wait():\n\
             \x20   time.sleep({TIMER_SECONDS}); fired.append(time.monotonic() - started)\n\
             threads = [threading.Thread(target=job) for job in (watch, wait)]\n\
             for thread in threads: thread.start()"
        ));
        let tag = parent.branch();
        assert_eq!(parent.python("steps_back"), "[]");
        assert_clock_is_right(&parent, &["date", "+%s.%N"]);
        tag
    })
}

fn age(taken: Instant, seconds: u64) {
    std::thread::sleep(Duration::from_secs(seconds).saturating_sub(taken.elapsed()));
}

/// The guest's time must lie within 500 ms of the host's, at some moment of the call.
#[track_caller]
fn assert_clock_is_right(sandbox: &Sandbox, argv: &[&str]) {
    // The second call is the shorter, and so the stricter.
    for _ in 0..2 {
        let before = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        let reply = sandbox.exec(argv);
        let after = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        let guest: f64 = reply["stdout"].as_str().unwrap().trim().parse().expect("a time");
        assert!(
            before - 0.5 <= guest && guest <= after + 0.5,
            "{guest} is not in {before}..{after}"
        );
    }
}

pub fn a_busy_guest_runs_on_after_its_snapshot(world: &World) {
    assert_fields!(world.info(&busy_snapshot(world).0), {"status": "ready", "vcpus": 2});
}

pub fn an_old_busy_snapshot_wakes_with_its_timer(world: &World) {
    let (tag, taken) = busy_snapshot(world);
    age(taken, size(40, 600));
    let woken = Instant::now();
    let child = world.daemon().fork(&tag);
    assert_eq!(child.python("fired"), "[]", "the timer fired at once");
    let used: f64 = child.python("time.monotonic() - started").parse().unwrap();
    let fired_after: f64 = child.python("threads[1].join(); fired[0]").parse().unwrap();
    assert!(
        woken.elapsed().as_secs_f64() >= TIMER_SECONDS - used,
        "it fired early, by the host's clock"
    );
    assert!((TIMER_SECONDS..TIMER_SECONDS + 5.0).contains(&fired_after), "{fired_after}");
    assert_eq!(child.python("steps_back"), "[]");
    assert_clock_is_right(&child, &["date", "+%s.%N"]);
    let log = child.sh("dmesg");
    assert!(log.contains("Linux version"), "{log}");
    for complaint in ["detected stall", "soft lockup", "kthread starved", "as unstable"] {
        assert!(!log.contains(complaint), "{log}");
    }
}

pub fn a_new_certificate_is_accepted_at_once(world: &World) {
    let (tag, taken) = world.snapshot("small", || world.small());
    age(taken, size(5, 60));
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -days 1 \
        -subj /CN=localhost -addext subjectAltName=DNS:localhost";
    let pem = tool("openssl", &request.split(' ').collect::<Vec<_>>());
    let handshake = format!(
        "import socket, threading\nopen('/tmp/new.pem', 'w').write({pem:?})\n\
         server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)\n\
         server.load_cert_chain('/tmp/new.pem'); client.load_verify_locations('/tmp/new.pem')\n\
         listener = server.wrap_socket(socket.create_server(('127.0.0.1', 0)), server_side=True)\n\
         threading.Thread(target=lambda: listener.accept()[0].send(b'hello')).start()\n\
         client.wrap_socket(socket.create_connection(listener.getsockname()), server_hostname='localhost').recv(5)"
    );
    assert_eq!(world.daemon().fork(&tag).python(&handshake), "b'hello'");
}

/// This is also forkd's way to make a snapshot: from a kernel and a root filesystem.
pub fn the_clock_is_right_in_an_image_with_no_shell(world: &World) {
    let (folder, tag) = (scratch(), format!("bare-{}", world.engine));
    let rootfs = bare_rootfs(folder.path(), &["/usr/bin/stat"]);
    let request = json!({
        "tag": tag, "kernel": text(&default_kernel()), "rootfs": text(&rootfs), "rw": true,
        "tap": "forkd-tap0", "boot_wait_secs": 10, "engine": world.engine, "memory_mib": 128,
    });
    let created = world.daemon().post("/v1/snapshots", request.clone()).json(201);
    assert_fields!(created, {"tag": tag, "status": "ready", "bootable": true, "engine": world.engine});
    assert!(created["warning"].as_str().unwrap().contains("tap"));
    world.daemon().post("/v1/snapshots", request).refuses(400, "snapshot_exists", &tag);
    drop(folder);
    age(Instant::now(), 2);

    let child = world.daemon().fork(&tag);
    // The kernel stamps a file of /proc when it is first looked at.
    assert_clock_is_right(&child, &["stat", "-c", "%.6Y", "/proc/self/stat"]);
    assert_fields!(child.post("ping", json!({})).json(200), {"numpy_version": "not-installed"});
    assert_fields!(child.exec(&["sh"]), {"outcome": "not_started"});
    assert!(child.eval("1")["error"].as_str().unwrap().contains("no Python"));
}
