use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};
use warmfork_tests::{
    Api, Daemon, JSON, assert_fields, eventually, is_alive, scaled, signal, size,
};

use super::{Site, delete_sandboxes, listed};
use crate::working::network::{echoed, run_outside, serve_echo};
use crate::working::processes::Process;

pub fn sandboxes_outlive_a_kill_and_an_upgrade(site: &Site) {
    let first = site.start();
    let (idle, secret) = (site.idle(), format!("secret-{}", fastrand::u64(..)));
    let crowd = first.fork_many(site.tag, size(1, 19));
    let rich = json!({
        "snapshot_tag": site.tag, "labels": {"kind": "rich"}, "ttl_secs": 90_000, "ports": [7000],
        "env": {"KEY": {"value": secret, "secret": true}}, "limits": {"processes": 99},
    });
    let create =
        |api: &Api| api.with("Idempotency-Key: once").post("/v1/sandboxes", rich.clone()).json(201);
    let rich = first.sandbox(create(&first)[0]["id"].as_str().unwrap());
    for sandbox in crowd.iter().chain([&rich]) {
        sandbox.python(&format!("x = '{}'", sandbox.id()));
    }
    serve_echo(&rich, "127.0.0.1", "7000");
    let cat = Process::start(&rich, json!({"args": ["cat"], "stdin": true}));
    cat.write("", "one\n");
    let address = rich.post("ports", json!({"port": 7000})).json(201)["address"].clone();
    let relabel = json!({"labels": {"kind": "changed"}}).to_string();
    first.send("PATCH", &rich.path(), &[JSON], relabel).json(200);
    let ended = first.fork(site.tag);
    signal(ended.pid(), Signal::KILL);
    eventually("it is lost", || ended.get("").json(200)["status"] == "lost");

    // A build and a pool belong to nobody, and so go with the daemon.
    let recipe =
        format!("base = '{}'\n[[step]]\nrun = 'echo $((6 * 7))-begun; sleep 6000'", site.tag);
    let build = first.post("/v1/builds", json!({"tag": "unfinished", "recipe": recipe})).json(202);
    let log = format!("/v1/builds/{}/log", build["id"].as_str().unwrap());
    eventually("the build runs", || first.get(&log).text.contains("42-begun"));

    let (before, mut pids) = (listed(&first, "/v1/sandboxes"), site.parents());
    pids.extend(before.iter().filter_map(|info| Some(info["pid"].as_u64()? as u32)));
    let mut daemon = first;
    for (how, heard) in [(Signal::KILL, "one\ntwo\n"), (Signal::TERM, "one\ntwo\ntwo\n")] {
        let (route, pool) = (format!("/v1/pools/{}", site.tag), json!({"min": 1}).to_string());
        daemon.send("PUT", &route, &[JSON], pool).json(200);
        eventually("the pool is full", || daemon.get("/v1/pools").json(200)[0]["ready"] == 1);
        assert_eq!(daemon.stop(how).success(), how == Signal::TERM);
        daemon = site.start();
        assert_fields!(create(&daemon)[0], {"id": rich.id()});
        let after = listed(&daemon, "/v1/sandboxes");
        assert_eq!(after.len(), before.len());
        for (old, new) in before.iter().zip(&after) {
            assert_eq!(lasting(new), lasting(old));
            let id = new["id"].as_str().unwrap();
            match id == ended.id() {
                true => call(&daemon, id, "1").refuses(500, "sandbox_lost", id),
                false => {
                    assert_fields!(call(&daemon, id, "x").json(200), {"result": format!("'{id}'")})
                }
            }
        }
        let rich = std::mem::ManuallyDrop::new(daemon.sandbox(rich.id()));
        let cat = Process(&rich, cat.1.clone());
        cat.write("", "two\n");
        cat.await_output(heard);
        assert_eq!(echoed(address.as_str().unwrap(), b"echo").unwrap(), b"echo");
        assert_eq!(rich.sh("echo $KEY"), secret);
        assert_eq!(events(&daemon, "sandbox_adopted").len(), before.len() - 1);
    }
    let catalog = ["catalog.db", "catalog.db-wal"].map(|name| site.data_dir.join(name));
    let holds = |text: &str| Command::new("grep").args(["-qsF", text]).args(&catalog).status();
    assert_eq!([rich.id(), &secret].map(|text| holds(text).unwrap().success()), [true, false]);
    daemon.get("/v1/snapshots/unfinished/info").refuses(404, "snapshot_not_found", "unfinished");
    delete_sandboxes(&daemon);
    site.await_idle(&idle, &pids);
}

pub fn a_network_is_restored(site: &Site) {
    run_outside(site.data_dir, site.tag, "python3", &["clients/restarted.py"]);
}

pub fn what_is_not_adopted_is_reported_as_lost(site: &Site) {
    let first = Daemon::start(site.command().env("WARMFORK_KEEP_SECS", "1"));
    let (idle, abandoned) = (site.idle(), first.fork(site.tag));
    let short = first.fork_with(json!({"snapshot_tag": site.tag, "ttl_secs": 90_000})).remove(0);
    // A delete waits for the roster, which a create does not.
    drop(first.fork(site.tag));
    let mut pids =
        [site.parents(), vec![abandoned.pid(), short.pid(), site.keeper().unwrap()]].concat();
    assert_eq!(first.stop(Signal::KILL).signal(), Some(9));
    eventually("all have ended", || !pids.iter().any(|pid| is_alive(*pid)));

    let second = site.start();
    assert_eq!(listed(&second, "/v1/sandboxes").len(), 2);
    assert_eq!(events(&second, "sandbox_lost").len(), 2);
    call(&second, abandoned.id(), "1").refuses(500, "sandbox_lost", "no other adopted it in time");
    // One dies while there is no daemon, and the time of another runs out.
    let killed = second.fork(site.tag);
    let brief = json!({"snapshot_tag": site.tag, "ttl_secs": scaled(1)});
    pids.extend([killed.pid(), second.fork_with(brief).leak()[0].pid()]);
    pids.extend(site.parents());
    second.stop(Signal::KILL);
    signal(killed.pid(), Signal::KILL);

    let third = site.start();
    eventually("one has expired", || listed(&third, "/v1/sandboxes").len() == 3);
    let cause = if site.is_microvm { "SIGKILL" } else { "agent" };
    call(&third, killed.id(), "1").refuses(500, "sandbox_lost", cause);
    assert_fields!(third.get(&short.path()).json(200), {"status": "lost", "expires_at_unix": short.info["expires_at_unix"]});
    if site.is_microvm {
        let revived = third.sandbox(abandoned.id());
        revived.rollback(site.tag);
        assert_eq!(revived.sh("hostname"), abandoned.id());
    }
    delete_sandboxes(&third);
    site.await_idle(&idle, &pids);
}

pub fn custody_passes_between_keepers_and_daemons(site: &Site) {
    let first = site.start();
    let sandbox = first.fork(site.tag);
    sandbox.python("x = 'kept'");
    let keeper = site.keeper().unwrap();
    let status = std::fs::read_to_string(format!("/proc/{keeper}/status")).unwrap();
    assert!(status.contains("Seccomp:\t2") && status.contains("CapEff:\t0000000000000000"));
    signal(keeper, Signal::KILL);
    eventually("it is replaced", || first.log().contains("a new keeper holds"));

    // A second daemon takes nothing from the first.
    let beside = site.start();
    assert!(
        beside.log().contains("another daemon serves")
            && listed(&beside, "/v1/sandboxes").is_empty()
    );
    drop(beside);
    first.stop(Signal::KILL);
    // Nor does one that fails to start.
    let refused = site.command().args(["--pool", "nonesuch=1"]).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("cannot keep a pool"), "{refused:?}");

    // A successor waits for the request that the last daemon is finishing, and sees what it did.
    let second = site.start();
    let (verb, body) = match site.is_microvm {
        true => {
            second.post(&format!("{}/pause", sandbox.path()), json!({})).json(200);
            ("resume", "{}")
        }
        false => ("eval", r#"{"code": "1"}"#),
    };
    let mut slow = TcpStream::connect(&second.address).unwrap();
    let head = format!(
        "Content-Type: application/json\r\nContent-Length: {}\r\nExpect: 100-continue",
        body.len()
    );
    write!(slow, "POST {}/{verb} HTTP/1.1\r\n{head}\r\n\r\n", sandbox.path()).unwrap();
    slow.read_exact(&mut [0; 25]).unwrap();
    signal(second.pid(), Signal::TERM);
    eventually("it is stopping", || second.log().contains("finishing the requests"));
    let is_awaited = || {
        let owning = std::fs::metadata(site.data_dir.join("keeper/owning")).unwrap().ino();
        let locks = std::fs::read_to_string("/proc/locks").unwrap();
        locks.lines().any(|line| line.contains("->") && line.contains(&format!(":{owning} ")))
    };
    // One that is given up on takes nothing with it.
    let mut impatient = site.command().stderr(Stdio::null()).spawn().unwrap();
    eventually("it waits", is_awaited);
    signal(impatient.id(), Signal::TERM);
    assert!(!impatient.wait().unwrap().success());
    let third = std::thread::scope(|scope| {
        let (third, mut reply) = (scope.spawn(|| site.start()), String::new());
        eventually("it waits", is_awaited);
        slow.write_all(body.as_bytes()).and_then(|()| slow.read_to_string(&mut reply)).unwrap();
        assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
        third.join().unwrap()
    });
    assert_fields!(call(&third, sandbox.id(), "x").json(200), {"result": "'kept'"});
    let pid = third.get(&sandbox.path()).json(200)["pid"].as_u64().unwrap() as u32;

    // Ctrl-C leaves nothing.
    assert!(third.stop(Signal::INT).success());
    assert!(!is_alive(pid) && site.keeper().is_none());
    assert!(listed(&site.start(), "/v1/sandboxes").is_empty());
}

fn call(api: &Api, id: &str, code: &str) -> warmfork_tests::Reply {
    api.post(&format!("/v1/sandboxes/{id}/eval"), json!({"code": code, "timeout_secs": scaled(60)}))
}

/// One that has ended has no process to name.
fn lasting(info: &Value) -> Value {
    let mut info = info.clone();
    if info["status"] == "lost" {
        info["pid"].take();
    }
    info
}

fn events(api: &Api, kind: &str) -> Vec<Value> {
    api.get("/v1/events").lines().into_iter().filter(|event| event["event"] == kind).collect()
}
