use serde_json::{Value, json};
use warmfork_tests::{Finish, Sandbox, assert_fields, eventually, output_of, scaled, size};

use super::ODD;
use crate::building::Workshop;

pub struct Process<'a>(pub &'a Sandbox, pub String);

impl<'a> Process<'a> {
    #[track_caller]
    pub fn start(sandbox: &'a Sandbox, request: Value) -> Self {
        Self(sandbox, format!("processes/{}", sandbox.post("processes", request).json(201)["id"]))
    }

    pub fn events(&self, query: &str) -> Vec<Value> {
        self.0.get(&format!("{}/output?{query}", self.1)).lines()
    }

    pub fn await_output(&self, wanted: &str) {
        eventually(wanted, || output_of(&self.events(""), "stdout").contains(wanted));
    }

    #[track_caller]
    pub fn write(&self, query: &str, text: &str) {
        self.0
            .api()
            .send("POST", &format!("{}/{}/stdin?{query}", self.0.path(), self.1), &[], text)
            .json(204);
    }

    pub fn wait(&self) -> Value {
        self.0.get(&format!("{}?wait_secs={}", self.1, scaled(60))).json(200)
    }
}

pub fn a_command_takes_a_user_a_folder_and_input(shop: &Workshop) {
    let sandbox = shop.sandbox();
    let script = "cat; pwd; echo \"$0\" >&2; id -u";
    let (user, uid) = if shop.is_microvm() { ("nobody", 65534) } else { ("root", 0) };
    if !shop.is_microvm() {
        let refused = sandbox.post("exec", json!({"args": ["id"], "user": "nobody"})).json(200);
        assert_fields!(refused, {"outcome": "not_started", "stdout": ""});
        assert!(refused["error"].to_string().contains("the only user"), "{refused}");
    }
    let request =
        json!({"args": ["sh", "-c", script, ODD], "stdin": ODD, "workdir": "usr", "user": user});
    let stdout = format!("{ODD}/usr\n{uid}\n");
    assert_fields!(sandbox.post("exec", request).json(200), {"stdout": stdout, "stderr": format!("{ODD}\n")});
    assert_fields!(sandbox.post("exec", json!({"args": ["od", "-An", "-tx1"], "stdin_base64": "AP8="})).json(200), {"stdout": " 00 ff\n"});
    let lost = sandbox.post("exec", json!({"args": ["true"], "workdir": "/nonesuch"})).json(200);
    assert!(lost["outcome"] == "not_started" && lost["error"].to_string().contains("/nonesuch"));

    // The first line arrives while the command still waits for its reader.
    let script = "echo one; until [ -e /tmp/go ]; do sleep 0.1; done; echo two >&2; exit 3";
    let request = json!({"args": ["sh", "-c", script], "stream": true, "timeout_secs": scaled(60)});
    let mut conversation = shop.api.converse(&format!("{}/exec", sandbox.path()), request);
    assert_eq!(output_of(&[conversation.event()], "stdout"), "one\n");
    sandbox.sh("touch /tmp/go");
    assert_eq!(output_of(&[conversation.event()], "stderr"), "two\n");
    assert_fields!(conversation.event(), {"event": "result", "exit_code": 3, "stdout": "one\n"});
}

pub fn a_background_process_is_found_again_and_replayed(shop: &Workshop) {
    let sandbox = shop.sandbox();
    let script = "echo begun; while read line; do echo \"$line\" >&2; done; exit 7";
    let echo = Process::start(&sandbox, json!({"args": ["sh", "-c", script], "stdin": true}));
    echo.await_output("begun\n");
    drop(shop.api.begin(
        "GET",
        &format!("{}/{}/output?follow=true", sandbox.path(), echo.1),
        &[],
        "",
    ));
    assert_fields!(sandbox.get("processes").json(200)[0], {"args": ["sh", "-c", script], "status": "running", "exit_code": null});
    echo.write("close=true", "one\ntwo\n");
    assert_fields!(echo.wait(), {"status": "ended", "outcome": "exited", "exit_code": 7, "output_end": 14});
    let replayed = echo.events("offset=4");
    assert_eq!(
        [output_of(&replayed, "stdout"), output_of(&replayed, "stderr")],
        ["n\n", "one\ntwo\n"]
    );
    assert_fields!(replayed.last().unwrap(), {"event": "process", "exit_code": 7});
    shop.api.send("POST", &format!("{}/{}/stdin", sandbox.path(), echo.1), &[], "x").refuses(
        409,
        "input_closed",
        "input",
    );

    // With no reader only the end is kept. One that follows loses nothing.
    let count = size(30_000, 300_000);
    let numbers: String = (1..=count).map(|number| format!("{number}\n")).collect();
    let counter = |first: &str| {
        let script = format!("{first} seq {count}");
        Process::start(
            &sandbox,
            json!({"args": ["sh", "-c", script], "stdin": true, "max_output_bytes": 4096}),
        )
    };
    let unread = counter("");
    assert_fields!(unread.wait(), {"output_start": numbers.len() - 4096});
    assert_eq!(output_of(&unread.events(""), "stdout"), numbers[numbers.len() - 4096..]);
    let followed = counter("echo ready; read go;");
    let mut conversation =
        shop.api.follow(&format!("{}/{}/output?follow=true", sandbox.path(), followed.1));
    assert_eq!(output_of(&[conversation.event()], "stdout"), "ready\n");
    followed.write("", "\n");
    let rest =
        std::iter::repeat_with(|| conversation.event()).take_while(|it| it["event"] == "output");
    assert!(output_of(&rest.collect::<Vec<_>>(), "stdout") == numbers);

    // One that holds its output loses nothing to a reader who comes late.
    let request =
        json!({"args": ["seq", count.to_string()], "max_output_bytes": 4096, "hold_output": true});
    let held = Process::start(&sandbox, request);
    eventually("it has no room", || {
        sandbox.get(&held.1).json(200)["output_end"].as_u64() > Some(4096)
    });
    assert!(output_of(&held.events("follow=true"), "stdout") == numbers);

    let sleeper = |extra: Value| {
        let mut request = json!({"args": ["sh", "-c", "setsid sleep 7001 & echo up; sleep 7002"]});
        request.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        Process::start(&sandbox, request)
    };
    let sleepers = || {
        sandbox.sh(
            "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' '\\n' | grep -c -x '700[12]' || true",
        )
    };
    assert_fields!(sleeper(json!({"timeout_secs": 1})).wait(), {"outcome": "timeout"});
    let signaled = sleeper(json!({}));
    signaled.await_output("up");
    eventually("both sleep", || sleepers() == "2");
    sandbox.post(&format!("{}/signal", signaled.1), json!({"signal": "SIGTERM"})).json(204);
    assert_fields!(signaled.wait(), {"outcome": "signaled", "exit_code": -15});
    eventually("only the other session is left", || sleepers() == "1");
    shop.api.delete(&format!("{}/{}", sandbox.path(), signaled.1)).json(204);
    eventually("none is left", || sleepers() == "0");
    let leader = Process::start(&sandbox, json!({"args": ["sh", "-c", "sleep 7001 &"]}));
    assert_fields!(leader.wait(), {"exit_code": 0});
    eventually("its group lives on", || sleepers() == "1");
    sandbox.post(&format!("{}/signal", leader.1), json!({"signal": "TERM"})).json(204);
    eventually("its group has ended", || sleepers() == "0");
    sandbox.get(&signaled.1).refuses(404, "process_not_found", "not found");
    sandbox.post("processes", json!({"args": ["nonesuch"]})).refuses(
        422,
        "not_started",
        "nonesuch",
    );
}

pub fn a_terminal_is_resized_and_interrupted(shop: &Workshop) {
    let sandbox = shop.sandbox();
    let shell = Process::start(&sandbox, json!({"args": ["sh"], "pty": {"rows": 24, "cols": 80}}));
    shell.write("", "stty size; echo $TERM\n");
    shell.await_output("24 80\r\nxterm-256color");
    sandbox.post(&format!("{}/resize", shell.1), json!({"rows": 50, "cols": 132})).json(204);
    shell.write("", "sh -c 'stty size; exec sleep 6000'\n");
    shell.await_output("50 132");
    shell.write("", "\x03");
    shell.write("", "exit $?\n");
    assert_fields!(shell.wait(), {"exit_code": 130, "pty": true});
    let cat = Process::start(&sandbox, json!({"args": ["cat"], "pty": {"rows": 24, "cols": 80}}));
    cat.write("close=true", "half a line");
    assert_fields!(cat.wait(), {"exit_code": 0});

    let driver = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/terminal.py");
    let mut command = std::process::Command::new("python3");
    command.args([driver, &warmfork_tests::variable("WARMFORK_BIN"), sandbox.id()]);
    command.env("WARMFORK_URL", shop.api.url()).finish().ok();
    let piped = shop.client(&["shell", sandbox.id(), "sh", "-c", "cat; echo out; exit 4"]).finish();
    assert_eq!((piped.status, piped.stdout.as_str()), (Some(4), "out\n"));
    let flood = shop.client(&["shell", sandbox.id(), "head", "-c", "3000000", "/dev/zero"]);
    assert_eq!({ flood }.finish().ok().len(), 3_000_000);
    let in_pipeline = |line: &str| {
        let mut command = std::process::Command::new("sh");
        command.args(["-c", line, &warmfork_tests::variable("WARMFORK_BIN"), sandbox.id()]);
        command.env("WARMFORK_URL", shop.api.url()).finish().ok()
    };
    assert_eq!(in_pipeline(r#""$0" shell "$1" yes | head -1"#), "y\n");
    assert_eq!(in_pipeline(r#"echo in | "$0" exec -i "$1" cat"#), "in\n");
}
