use serde_json::json;
use warmfork_tests::{assert_fields, eventually, scaled, size};

use crate::building::Workshop;

pub fn every_cell_gets_one_reply_and_keeps_its_variables(shop: &Workshop) {
    let sandbox = shop.sandbox();
    let cell = |code: &str| sandbox.post("cells", json!({"code": code})).json(200);
    let setup = "import sys\nclass Picture:\n  def _repr_png_(self): return b'png'\n\
        class Page:\n  def _repr_html_(self): return '<b>'\ncount = 0\nprint(1); print(2, file=sys.stderr)";
    assert_fields!(cell(setup), {"stdout": "1\n", "stderr": "2\n", "result": null, "images": [], "exception": null});
    let picture = json!({"mime": "image/png", "data": "cG5n"});
    let rounds = size(2, if shop.is_microvm() { 20 } else { 333 });
    for round in 1..=rounds {
        assert_fields!(cell("count += 1\ncount"), {"result": round.to_string()});
        assert_fields!(cell("display(Picture(), Page(), 5)\nPicture()"), {"images": [picture, picture], "html": ["<b>"], "stdout": "5\n"});
        let failed = cell("display(Picture())\n1 / 0");
        assert_fields!(failed, {"images": [picture], "exception": {"name": "ZeroDivisionError", "message": "division by zero", "line": 2}});
        assert!(failed["traceback"].as_str().unwrap().starts_with("Traceback"));
        if round % 100 == 1 {
            assert_fields!(sandbox.post("cells", json!({"code": "while True: pass", "timeout_secs": 1})).json(200), {"outcome": "timeout"});
        }
    }
    let cut = sandbox
        .post("cells", json!({"code": "display(Picture(), Picture())", "max_output_bytes": 70}));
    assert_fields!(cut.json(200), {"images": [picture], "truncated_fields": ["displays"]});

    let interrupted = |code: &str| {
        let code = format!("import os, time\nopen('/tmp/begun', 'w').close()\n{code}");
        std::thread::scope(|scope| {
            let running = scope.spawn(|| cell(&code));
            eventually("it runs", || sandbox.get("files/stat?path=/tmp/begun").status == 200);
            sandbox.sh("rm /tmp/begun");
            sandbox.post("interrupt", json!({})).json(204);
            running.join().unwrap()
        })
    };
    // The last is deaf for longer than a timeout would wait, as a long call into C is.
    let deaf = format!(
        "import signal as s; old = s.pthread_sigmask(s.SIG_BLOCK, s.valid_signals())\n\
         while not s.sigpending(): time.sleep(0.01)\n\
         time.sleep({}); s.pthread_sigmask(s.SIG_SETMASK, old)",
        scaled(1) + 2
    );
    for code in ["while True: pass", "os.system('sleep 6000'); time.sleep(6000)", &deaf] {
        assert_fields!(interrupted(code), {"outcome": "exception", "error": "KeyboardInterrupt: "});
    }

    // Code that has caught one interruption is still open to the next, and to its timeout.
    let stubborn = "import time\ntry: open('/tmp/1', 'w'); time.sleep(6000)\n\
        except KeyboardInterrupt: open('/tmp/2', 'w')\nwhile True: pass";
    for (marks, seconds, outcome) in [(2, 6000, "exception"), (1, 3 + scaled(1), "timeout")] {
        let request = json!({"code": stubborn, "timeout_secs": seconds});
        let reply = std::thread::scope(|scope| {
            let running = scope.spawn(|| sandbox.post("cells", request).json(200));
            for mark in 1..=marks {
                let route = format!("files/stat?path=/tmp/{mark}");
                eventually("it is there", || sandbox.get(&route).status == 200);
                sandbox.post("interrupt", json!({})).json(204);
            }
            running.join().unwrap()
        });
        assert_fields!(reply, {"outcome": outcome});
        sandbox.sh("rm /tmp/1 /tmp/2");
    }
    assert_fields!(cell("count"), {"result": rounds.to_string()});

    cell("def halve(x):\n    return x // 0");
    let report = cell("halve(count)")["traceback"].as_str().unwrap().to_owned();
    let frames: Vec<_> = report.lines().filter_map(|line| line.split('"').nth(1)).collect();
    assert!(frames.len() == 2 && frames[0] != frames[1], "{report}");
    assert!(report.contains("halve(count)") && report.contains("return x // 0"), "{report}");
}
