//! Running commands.

use std::thread;

use serde_json::json;
use warmfork_tests::{assert_fields, eventually, scaled};

use crate::world::World;

pub fn statuses_and_output_are_forkds(world: &World) {
    let sandbox = world.sandbox();
    let sh = |script| sandbox.exec(&["sh", "-c", script]);
    assert_fields!(sh("echo out; echo err >&2; exit 3"), {
        "stdout": "out\n", "stderr": "err\n", "exit_code": 3,
        "outcome": "exited", "timed_out": false, "truncated": false, "rung": "microvm",
    });
    assert_fields!(sh("kill -TERM $$"), {"exit_code": -15, "outcome": "signaled"});
    assert_fields!(sh(r"printf 'a\377b'; cat"), {"stdout": "a\u{fffd}b", "exit_code": 0});
    assert_fields!(sandbox.exec(&["echo", "$HOME; `id` \"é\"", ""]), {"stdout": "$HOME; `id` \"é\" \n"});
    for (program, cause) in [("nonesuch", "No such file"), ("/etc/passwd", "Permission denied")] {
        let reply = sandbox.exec(&[program]);
        assert_fields!(reply, {"stdout": "", "stderr": "", "exit_code": 1, "outcome": "not_started"});
        assert!(reply["error"].as_str().unwrap().contains(cause), "{reply}");
    }
}

pub fn the_guest_looks_like_a_container(world: &World) {
    let sandbox = world.sandbox();
    let mounts = sandbox.sh("cut -d' ' -f2,3 /proc/mounts");
    for mount in [
        "/ ext4",
        "/proc proc",
        "/sys sysfs",
        "/dev/pts devpts",
        "/dev/shm tmpfs",
        "/dev/mqueue mqueue",
    ] {
        assert!(mounts.lines().any(|line| line == mount), "no {mount} in {mounts}");
    }
    assert_eq!(
        sandbox.sh("id -u; pwd; echo link > /dev/stdout; echo fd | cat /dev/fd/0"),
        "0\n/\nlink\nfd"
    );
    assert_eq!(sandbox.sh("ls /proc/self/fd | xargs"), "0 1 2 3");
    let names = sandbox.sh("env | cut -d= -f1 | sort | xargs");
    assert_eq!(names, "HOME HOSTNAME LANG PATH PWD WARMFORK_SANDBOX_ID");
    assert_eq!(sandbox.python("import os; os.isatty(os.openpty()[1])"), "True");

    let orphan = sandbox.sh("sleep 0.2 > /dev/null 2>&1 & echo $!");
    eventually("the orphan is reaped", || {
        sandbox.exec(&["test", "-e", &format!("/proc/{orphan}")])["exit_code"] == 1
    });
}

pub fn a_timeout_kills_the_whole_tree(world: &World) {
    let sandbox = world.sandbox();
    let serve = "import _socket as s, time; server = s.socket(); server.bind(('127.0.0.1', 8000)); server.listen()";
    let script =
        format!("setsid python3 -Suc \"{serve}; print('serving'); time.sleep(600)\" & wait");
    let reply =
        sandbox.post("exec", json!({"args": ["sh", "-c", script], "timeout_secs": scaled(2)}));
    assert_fields!(reply.json(200), {"timed_out": true, "outcome": "timeout", "exit_code": 1, "stdout": "serving\n"});
    assert_eq!(sandbox.python(&format!("{serve}; 'free'")), "'free'");
    assert_eq!(sandbox.exec(&["pgrep", "-f", "[-]Suc"])["stdout"], "");
    let at_once = sandbox.post("exec", json!({"args": ["sleep", "9"], "timeout_secs": 0}));
    assert_fields!(at_once.json(200), {"timed_out": true});
}

pub fn a_background_job_holds_nothing_up(world: &World) {
    let sandbox = world.sandbox();
    // It keeps both pipes, and outlives any time limit here. Later it writes to them.
    let job = "(until [ -e /tmp/go ]; do sleep 0.2; done; seq 50000; touch /tmp/wrote; exec sleep 6000) & echo $!";
    let pid = sandbox.sh(job);
    assert_eq!(sandbox.sh("touch /tmp/go; echo next"), "next");
    eventually("the job has written", || {
        sandbox.exec(&["test", "-e", "/tmp/wrote"])["exit_code"] == 0
    });
    sandbox.sh(&format!("kill -0 {pid}"));
}

pub fn output_is_capped_and_says_so(world: &World) {
    let sandbox = world.sandbox();
    let flood = sandbox.exec(&["sh", "-c", "yes | head -c 3000000; echo end >&2"]);
    assert_fields!(flood, {"truncated": true, "truncated_fields": ["stdout"], "stderr": "end\n", "exit_code": 0});
    assert_eq!(flood["stdout"], "y\n".repeat(1 << 19));
    let capped = |verb, mut request: serde_json::Value| {
        request["max_output_bytes"] = 4.into();
        sandbox.post(verb, request).json(200)
    };
    assert_fields!(capped("exec", json!({"args": ["echo", "abc"]})), {"stdout": "abc\n", "truncated": false});
    assert_fields!(capped("eval", json!({"code": "print('abcdef') or 123456"})), {
        "stdout": "abcd", "result": "1234", "truncated_fields": ["stdout", "result"],
    });
    let large = format!("len('{}')", "x".repeat(1 << 20));
    assert_eq!(sandbox.python(&large), (1 << 20).to_string());
}

pub fn calls_overlap_and_survive_a_snapshot(world: &World) {
    let source = world.sandbox();
    let counter = "touch /tmp/counting; n=0; until [ -e /tmp/stop ]; do echo $n; n=$((n+1)); sleep 0.05; done; echo $n";
    let waiter = "import os, time\nopen('/tmp/waiting', 'w')\nwhile not os.path.exists('/tmp/stop'): time.sleep(0.1)\n'woken'";
    let tag = thread::scope(|scope| {
        let (counted, waited) =
            (scope.spawn(|| source.sh(counter)), scope.spawn(|| source.python(waiter)));
        eventually("both calls run", || {
            source.exec(&["cat", "/tmp/counting", "/tmp/waiting"])["exit_code"] == 0
        });
        let tag = source.branch();
        source.sh("sleep 0.3; touch /tmp/stop");
        let counted = counted.join().unwrap();
        assert!(counted.lines().count() > 2, "{counted}");
        assert!(
            counted.lines().enumerate().all(|(index, line)| line == index.to_string()),
            "{counted}"
        );
        assert_eq!(waited.join().unwrap(), "'woken'");
        tag
    });
    // The child has the same calls running, and none of their output.
    let child = world.daemon().fork(&tag);
    assert_eq!(
        child.sh("pgrep -fc '[c]ounting' > /dev/null; touch /tmp/stop; sleep 0.3; echo own"),
        "own"
    );
    assert_eq!(child.python("os.path.exists('/tmp/waiting')"), "True");
}

pub fn cpu_time_tells_work_from_waiting(world: &World) {
    let sandbox = world.sandbox();
    let cpu_ms = |reply: serde_json::Value| reply["cpu_ms"].as_f64().unwrap();
    // `ulimit -t` and `process_time` count what is reported, so these hold on a host of any speed.
    assert!(cpu_ms(sandbox.exec(&["sh", "-c", "ulimit -t 2; while :; do :; done"])) >= 1900.0);
    let spin = "import time\nend = time.process_time() + 1\nwhile time.process_time() < end: pass";
    assert!(cpu_ms(sandbox.eval(spin)) >= 950.0);
    assert!(cpu_ms(sandbox.eval("time.sleep(2)")) < 950.0);
}
