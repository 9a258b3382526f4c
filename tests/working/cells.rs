use serde_json::json;
use warmfork_tests::{assert_fields, eventually, size};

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

    std::thread::scope(|scope| {
        let endless = scope.spawn(|| cell("open('/tmp/begun', 'w').close()\nwhile True: pass"));
        eventually("it runs", || sandbox.get("files/stat?path=/tmp/begun").status == 200);
        sandbox.post("interrupt", json!({})).json(204);
        assert_fields!(endless.join().unwrap(), {"outcome": "exception", "error": "KeyboardInterrupt: "});
    });
    assert_fields!(cell("count"), {"result": rounds.to_string()});
}
