//! `/v1` on the `forkserver` and `container` rungs.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{Daemon, assert_fields, eventually, is_alive, scratch, signal, tool};

use crate::{LINUX_RUNGS, command, daemon, default_tag};

#[test]
fn a_snapshot_is_built_forked_used_and_deleted() {
    let folder = scratch();
    let mut daemon = Daemon::start(&mut command(folder.path()));
    for rung in LINUX_RUNGS {
        let build = |module: &str| {
            daemon.post(
                "/v1/snapshots",
                json!({"tag": rung, "rung": rung, "packages": ["crun", "jq"], "preload": [module]}),
            )
        };
        build("nonesuch").refuses(422, "build_failed", "No module named 'nonesuch'");
        assert_fields!(build("xml.dom").json(201), {"rung": rung, "engine": null, "status": "ready", "durable": true});
    }
    // A snapshot outlives its daemon.
    drop(daemon);
    daemon = Daemon::start(&mut command(folder.path()));
    for rung in LINUX_RUNGS {
        let children = daemon.fork_many(rung, 3);
        let (first, second) = (&children[0], &children[1]);
        assert_fields!(first.info, {"rung": rung, "engine": null, "status": "running"});
        assert_fields!(first.post("ping", json!({})).json(200), {"pong": true, "rung": rung});
        assert_fields!(first.exec(&["sh", "-c", "echo 42 | jq .; echo no >&2; exit 3"]), {"stdout": "42\n", "stderr": "no\n", "exit_code": 3, "rung": rung});
        assert_fields!(first.exec(&["nonesuch"]), {"outcome": "not_started"});
        assert_eq!(
            first.sh("hostname; cat /etc/machine-id; id -u"),
            format!("{}\n{}\n0", first.id(), first.info["machine_id"].as_str().unwrap())
        );
        assert_eq!(first.python("kept = xml.dom.__name__; open('/root/f', 'w').write(kept)"), "7");
        assert_eq!(
            (
                first.python("kept"),
                first.sh("cat /root/f; rm -r /usr/share/doc; mkdir /usr/share/doc")
            ),
            ("'xml.dom'".into(), "xml.dom".into())
        );
        assert_fields!(second.eval("kept"), {"error": "NameError: name 'kept' is not defined"});
        assert_eq!(second.sh("ls /root /usr/share/doc/jq | grep -c -x -e f -e copyright"), "1");

        let draw = "import random; random.random(), np.random.random()";
        assert_eq!(
            children.iter().map(|child| child.python(draw)).collect::<BTreeSet<_>>().len(),
            3
        );
        let twins = daemon.fork_with(json!({"snapshot_tag": rung, "n": 2, "keep_seeds": true}));
        assert_eq!(twins[0].python(draw), twins[1].python(draw));

        daemon.delete(&format!("/v1/snapshots/{rung}")).json(204);
        assert_eq!(second.python("6 * 7"), "42");
        daemon.delete(&first.path()).json(204);
        assert!(!is_alive(first.pid()) && is_alive(second.pid()));
    }
}

#[test]
fn a_large_fork_fits_under_a_services_usual_limit_on_descriptors() {
    let mut limited = std::process::Command::new("sh");
    let serve = "ulimit -Sn 256 && exec \"$0\" serve --bind 127.0.0.1:0 --min-isolation process";
    limited.args(["-c", serve, &warmfork_tests::variable("WARMFORK_BIN")]);
    let daemon = Daemon::start(limited.env("WARMFORK_DATA_DIR", crate::shared_data_dir()));
    let children =
        daemon.fork_many(&default_tag(&daemon, "forkserver"), warmfork_tests::size(200, 1000));
    assert_eq!(children.last().unwrap().python("6 * 7"), "42");
}

#[test]
fn what_needs_a_microvm_says_so() {
    let daemon = daemon();
    for rung in LINUX_RUNGS {
        let tag = default_tag(&daemon, rung);
        let sandbox = daemon.fork(&tag);
        let name = format!("needs-{rung}");
        daemon.post("/v1/workspaces", json!({"name": name, "snapshot_tag": tag})).json(201);
        let mut refusals = Vec::from(
            ["branch", "rollback"].map(|verb| sandbox.post(verb, json!({"tag": "free"}))),
        );
        refusals.extend(["pause", "resume"].map(|verb| sandbox.post(verb, json!({}))));
        refusals.push(daemon.post(&format!("/v1/workspaces/{name}/suspend"), json!({})));
        refusals.push(
            daemon.post("/v1/sandboxes", json!({"snapshot_tag": tag, "min_isolation": "microvm"})),
        );
        for refusal in refusals {
            refusal.refuses(503, "unavailable", rung);
            assert_fields!(refusal.json(503), {"needs": "microvm"});
        }
        daemon.delete(&format!("/v1/workspaces/{name}")).json(204);
        assert_eq!(sandbox.python("6 * 7"), "42");
    }
}

#[test]
fn a_sandbox_outlives_what_its_code_does() {
    let daemon = daemon();
    for rung in LINUX_RUNGS {
        let sandbox = daemon
            .fork_with(json!({"snapshot_tag": default_tag(&daemon, rung), "memory_limit_mib": 128}))
            .remove(0);
        let briefly = |script: &str| {
            sandbox
                .post("exec", json!({"args": ["bash", "-c", script], "timeout_secs": 1}))
                .json(200)
        };
        sandbox.sh("setsid sleep 1111 &");
        assert_fields!(briefly("(setsid sleep 2222 &); echo begun; sleep 99"), {"outcome": "timeout", "stdout": "begun\n"});
        assert_fields!(briefly("f() { f | f & }; f; while :; do :; done"), {"outcome": "timeout"});
        assert_eq!(sandbox.sh("pgrep -ax 'sleep|bash' | cut -d' ' -f2-"), "sleep 1111");

        // Each is under the limit, so only their sum is over it.
        let hog = "python3 -c 'import time; held = b\"x\" * (60 << 20); time.sleep(99)'";
        assert_fields!(sandbox.exec(&["bash", "-c", &format!("{hog} & {hog} & {hog} & wait -n; s=$?; pkill -f time.sleep; exit $s")]), {"outcome": "out_of_memory"});
        assert!(
            sandbox.sh("head -c 200M /dev/zero 2>&1 >/big || rm /big").contains("No space left")
        );

        sandbox.python("kept = 1");
        let endless =
            sandbox.post("eval", json!({"code": "while True: pass", "timeout_secs": 1})).json(200);
        assert!(
            endless["outcome"] == "timeout" && endless["cpu_ms"].as_f64() > Some(0.0),
            "{endless}"
        );
        assert_eq!(sandbox.python("kept"), "1");
        assert_fields!(sandbox.eval("import os; os._exit(7)"), {"exit_code": 7, "interpreter_restarted": true});
        assert_eq!(sandbox.python("int(np.arange(4).sum())"), "6");

        let garbled = sandbox.eval("import os, time; os.write(4, b'\\xff' * 64); time.sleep(99)");
        assert!(garbled["error"].as_str().unwrap().contains("the limit is 1 MiB"), "{garbled}");
    }
}

#[test]
fn eval_serves_callbacks_for_the_length_of_its_call() {
    let daemon = daemon();
    for rung in LINUX_RUNGS {
        let sandbox = daemon.fork(&default_tag(&daemon, rung));
        let eval = |code: &str| {
            let conversation = daemon.converse(
                &format!("{}/eval", sandbox.path()),
                json!({"code": code, "callbacks": ["ask"]}),
            );
            conversation.serve(|call| json!({"result": call["args"]})).0
        };
        assert_fields!(eval("async def twice(): return await ask(np.int8(1)) + await ask(2)\nawait twice()"), {"result": "[1, 2]"});
        assert_fields!(sandbox.eval("await twice()"), {"error": "RuntimeError: bridge_error:Disconnected"});
        assert_fields!(eval("FINAL_VAR('a', await twice())"), {"reported": {"a": [1, 2], "__FINAL__": "a"}});
    }
}

#[test]
fn a_sandbox_that_the_host_ends_is_lost_and_a_killed_daemon_that_keeps_none_leaves_nothing() {
    let folder = scratch();
    let daemon = Daemon::start(command(folder.path()).args(["--keep-secs", "0"]));
    let mut pids = Vec::new();
    let mut kept = Vec::new();
    for rung in LINUX_RUNGS {
        let tag = default_tag(&daemon, rung);
        let sandbox = daemon.fork(&tag);
        sandbox.during_a_long_command(|| signal(sandbox.pid(), Signal::KILL)).refuses(
            500,
            "sandbox_lost",
            "agent",
        );
        assert_fields!(daemon.get(&sandbox.path()).json(200), {"status": "lost"});
        kept.push(daemon.fork(&tag));
        pids.extend(kept.iter().map(|sandbox| sandbox.pid()));
    }
    pids.extend(warmfork_tests::parents(folder.path()).iter().map(|(_, pid)| pid));
    assert!(pids.iter().filter(|pid| is_alive(**pid)).count() >= 4);
    daemon.stop(Signal::KILL);
    eventually("all have ended", || !pids.iter().any(|pid| is_alive(*pid)));
    let _next = Daemon::start(&mut command(folder.path()));
    assert_eq!(warmfork_tests::parents(folder.path()), []);
}

#[test]
fn an_image_without_python_runs_commands() {
    let (folder, daemon) = (scratch(), daemon());
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    std::fs::create_dir(path("root")).unwrap();
    for file in tool("ldd", &["/bin/echo"])
        .split_whitespace()
        .filter(|word| word.starts_with('/'))
        .chain(["/bin/echo"])
    {
        tool("cp", &["--parents", "--dereference", file, &path("root")]);
    }
    // A link where a mount point must be would lead a mount out of the image.
    std::os::unix::fs::symlink("/var", path("root/tmp")).unwrap();
    tool("mke2fs", &["-q", "-t", "ext4", "-d", &path("root"), &path("bare.ext4"), "16M"]);
    let kernel = warmfork_rootfs::Cache::at(warmfork_rootfs::Cache::default_dir().unwrap())
        .default_kernel(&|_| {})
        .unwrap()
        .elf;
    let request =
        json!({"tag": "bare", "rung": "forkserver", "rootfs": path("bare.ext4"), "kernel": kernel});
    assert_fields!(daemon.post("/v1/snapshots", request).json(201), {"warning": "`kernel` is not used: this rung runs on the host's"});
    let sandbox = daemon.fork("bare");
    assert_fields!(sandbox.exec(&["echo", "hi"]), {"stdout": "hi\n"});
    assert_fields!(sandbox.eval("1"), {"outcome": "not_started"});
}
