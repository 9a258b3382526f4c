//! Running Python in the warm interpreter.

use std::thread;

use serde_json::json;
use warmfork_tests::{assert_fields, eventually, scaled};

use crate::world::World;

pub fn expressions_answer_as_in_forkd(world: &World) {
    let sandbox = world.sandbox();
    let values = [
        ("2+2", "4"),
        ("'a'", "'a'"),
        ("None", "None"),
        ("  np is numpy\n", "True"),
        ("'é\\0'", "'é\\x00'"),
    ];
    for (code, value) in values {
        let reply = sandbox.eval(code);
        assert_fields!(reply, {"result": value, "error": null, "exit_code": 0, "rung": "microvm"});
        assert_eq!(
            reply.get("stdout"),
            None,
            "an empty one would hide the result from some clients"
        );
    }
    assert_fields!(sandbox.eval("1/0"), {
        "result": null, "error": "ZeroDivisionError: division by zero", "exit_code": 1, "outcome": "exception",
    });
    assert_fields!(sandbox.eval("1 +"), {"error": "SyntaxError: invalid syntax (<string>, line 1)"});
    assert_fields!(sandbox.eval("os"), {"error": "NameError: name 'os' is not defined"});
    assert_fields!(sandbox.eval("print(42)"), {"result": "None", "stdout": "42\n"});
}

pub fn statements_keep_their_names_and_print(world: &World) {
    let sandbox = world.sandbox();
    assert_fields!(sandbox.eval("import os, sys\r\nx = 6\r\n"), {"result": null, "error": null, "exit_code": 0});
    let mixed = "print('a', end=' ', flush=True); os.system('echo b'); print('c', file=sys.stderr); print('d', end='')\nx * 7";
    assert_fields!(sandbox.eval(mixed), {"stdout": "a b\nd", "stderr": "c\n", "result": "42"});

    let failed = sandbox.eval("def f():\n    raise KeyError('k')\nprint('before')\nf()");
    assert_fields!(failed, {"error": "KeyError: 'k'", "stdout": "before\n"});
    let traceback = failed["traceback"].as_str().unwrap();
    assert!(traceback.contains("line 2, in f") && !traceback.contains("runner.py"), "{traceback}");

    assert_fields!(sandbox.eval("sys.exit(3)"), {"exit_code": 3, "outcome": "exited", "error": "SystemExit: 3"});
    assert_eq!(
        sandbox.python(
            "import pickle\nclass Point: pass\ntype(pickle.loads(pickle.dumps(Point()))) is Point"
        ),
        "True"
    );
    assert_eq!(
        sandbox.python("child = os.fork() or sys.exit(3)\nos.waitpid(child, 0)[1] >> 8"),
        "3"
    );
    sandbox.python(
        "import asyncio\nawait asyncio.sleep(0)\ntask = asyncio.create_task(asyncio.sleep(0.1, 5))",
    );
    assert_eq!(sandbox.python("await task"), "5");
    assert_eq!(sandbox.python("x"), "6");
}

pub fn a_timeout_keeps_the_names(world: &World) {
    let sandbox = world.sandbox();
    sandbox.python("import time; kept = 1");
    for endless in ["while True: pass", "time.sleep(6000)"] {
        let reply = sandbox.post(
            "eval",
            json!({"code": format!("print('so far')\n{endless}"), "timeout_secs": 2}),
        );
        assert_fields!(reply.json(200), {"timed_out": true, "stdout": "so far\n", "exit_code": 1, "result": null});
        let next = sandbox.eval("kept");
        assert_eq!((&next["result"], next.get("interpreter_restarted")), (&json!("1"), None));
    }
}

pub fn a_dead_interpreter_is_replaced_and_reported(world: &World) {
    let sandbox = world.sandbox();
    let stubborn = "import signal; kept = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\nwhile True: pass";
    let reply = sandbox.post("eval", json!({"code": stubborn, "timeout_secs": 1})).json(200);
    assert_fields!(reply, {"timed_out": true, "interpreter_restarted": true});
    assert_eq!(sandbox.python("'kept' in globals(), int(np.ones(2).sum())"), "(False, 2)");
    let crash = sandbox.eval("import os; print('last words'); os.abort()");
    assert_fields!(crash, {"outcome": "signaled", "exit_code": -6, "stdout": "last words\n", "interpreter_restarted": true});
}

pub fn calls_run_side_by_side(world: &World) {
    let sandbox = world.sandbox();
    sandbox.python("import threading; go, waiting = threading.Event(), False");
    thread::scope(|scope| {
        let first = scope.spawn(|| sandbox.eval("waiting = True; go.wait(); print('first')"));
        eventually("the first call waits", || sandbox.python("waiting") == "True");
        let spinner = sandbox
            .post("eval", json!({"code": "while True: pass", "timeout_secs": scaled(1) / 5 + 1}));
        assert_fields!(spinner.json(200), {"timed_out": true});
        assert_fields!(sandbox.eval("print('second'); go.set(); 2"), {"stdout": "second\n", "result": "2"});
        assert_fields!(first.join().unwrap(), {"stdout": "first\n", "error": null});
    });
}
