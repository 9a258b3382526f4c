//! What goes into a snippet, and what comes out.

use serde_json::json;
use warmfork_tests::{assert_fields, size};

use super::Subject;

pub fn variables_and_tools_go_in_and_only_reports_come_out(subject: &Subject) {
    let code = "\u{feff}text = '''a\r\n  b'''\r\nprint(context, depth, repr(text), data['é'])\r\n\
                FINAL_VAR('first', [1, None])\nFINAL_VAR('product', data['n'] * await seven())\nprint('after')";
    let tools = json!([{"name": "a", "source": "base = 3"}, {"name": "b", "source": "async def seven():\n    return base + 4"}]);
    let result = subject.run(
        json!({"code": code, "vars": {"data": {"n": 6, "é": "'\"\\"}}, "tool_sources": tools}),
    );
    assert_fields!(result, {
        "stdout": "None 0 'a\\n  b' '\"\\\nafter\n", "error": null, "outcome": "exited", "label": null, "answer": 42,
        "reported": {"first": [1, null], "product": 42, "__FINAL__": "product"},
    });
    assert_eq!(subject.prints(""), "");
}

pub fn a_failure_keeps_what_was_printed(subject: &Subject) {
    let code = "print('so far', end='')\nFINAL_VAR('kept', 1)\nraise ValueError('x' * 5000)";
    let result = subject.run(json!({"code": code, "tool_sources": [{"source": "a = 1\nb = 2"}]}));
    let error = result["error"].as_str().unwrap();
    assert!(
        error.starts_with("execution_error:ValueError: xxx")
            && error.ends_with("x (line 3)")
            && error.len() < 600,
        "{error}"
    );
    assert_fields!(result, {"stdout": format!("so far\n{error}"), "answer": 1, "outcome": "exception", "label": "model_generated_bad_code"});

    let broken = subject.run(json!({"code": "print(1)\ndef f(:\n    pass"}));
    let error = broken["error"].as_str().unwrap();
    assert!(
        error.starts_with("execution_error:SyntaxError") && error.ends_with("(line 2)"),
        "{error}"
    );
    assert_eq!(broken["stdout"], error);
}

pub fn output_is_cut_between_characters(subject: &Subject) {
    let cut = subject.run(json!({"code": "print('a' + 'é' * 300_000)"}));
    let expected = format!("a{}\n[output truncated]", "é".repeat((512 << 9) - 1));
    assert!(cut["stdout"] == expected && cut["truncated"] == true && cut["error"].is_null());

    let escaped = subject.post(json!({"code": "print('\\x01' * 600_000)"}));
    assert!(escaped.text.len() <= 2 << 20, "{} bytes", escaped.text.len());
    assert!(escaped.json(200)["stdout"].as_str().unwrap().ends_with("\u{1}\n[output truncated]"));
}

pub fn the_declared_capabilities_hold(subject: &Subject) {
    let needs = [
        ("class A:\n    n = 42\nprint(A().n)", subject.rung != "monty"),
        (
            "import fractions, statistics\nprint(statistics.mean([fractions.Fraction(42)]))",
            subject.rung != "monty",
        ),
        ("import numpy\nprint(numpy.arange(7).sum() * 2)", subject.is_linux()),
    ];
    for (code, is_declared) in needs {
        match is_declared {
            true => assert_eq!(subject.prints(code), "42\n"),
            false => subject.post(json!({"code": code})).refuses(503, "unavailable", subject.rung),
        }
    }
    if subject.rung != "monty" {
        let draw = || subject.prints("import random\nprint(random.random())");
        assert_ne!(draw(), draw());
    }
}

pub fn a_fan_out_shares_one_retrieval(subject: &Subject) {
    let candidates = json!([{"b": 1, "a": "é"}, {"id": 2}]);
    let pages = [r#"{"a":"é","b":1}"#, r#"{"id":2}"#];
    let snippet = "key = kv_page_keys[0]\nbefore = kv_get(key)\nkv_put(key, f'mine {branch_index}')\n\
                   candidates.append(0)\nFINAL_VAR('out', [before, kv_get(key), len(candidates), kv_branch_id, scale])";
    let most = if subject.rung == "microvm" { size(3, 100) } else { 100 };
    for count in [1, 10.min(most), most] {
        let request = json!({"query": "q", "retriever": "search", "snippets": vec![snippet; count], "extra_vars": {"scale": 2}, "max_concurrency": 4});
        let (result, calls) = subject
            .api
            .converse("/v1/fan-out", subject.request(request))
            .serve(|_| json!({"result": candidates}));
        assert_eq!((calls.len(), &calls[0]["args"]), (1, &json!(["q"])));
        assert_fields!(result, {"retrieval_calls": 1, "candidate_count": 2, "sandbox": subject.rung, "degraded": false});
        assert_fields!(result["kv_fork_stats"], {"shared_bytes": pages.concat().len(), "branches": count, "overlay_bytes": 0});
        assert_eq!(result["branches"].as_array().unwrap().len(), count);
        for index in 0..count {
            let output =
                json!([pages[0], format!("mine {index}"), 3, result["kv_branch_ids"][index], 2]);
            assert_fields!(result["branches"][index], {"index": index, "ok": true, "output": output});
        }
    }
    assert_fields!(subject.api.get("/kv/fork/stats").json(200), {"snapshots": 0, "branches": 0, "resident_fork_bytes": 0});
}
