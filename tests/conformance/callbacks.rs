//! Callbacks of a remote caller.

use serde_json::{Value, json};
use warmfork_tests::{assert_fields, eventually};

use super::Subject;

pub fn calls_carry_json_both_ways(subject: &Subject) {
    let code = "print(await ask('é\\n', [1.5, None], deep={'k': True}))\nprint(tell(6) * 7)\n\
                try:\n    await ask('fail')\nexcept RuntimeError as error:\n    print(error)\n\
                try:\n    tell('leak')\nexcept RuntimeError as error:\n    print(error)";
    let conversation =
        subject.converse(json!({"code": code, "callbacks": ["ask"], "sync_callbacks": ["tell"]}));
    let (result, calls) = conversation.serve(|call| match call["args"][0].as_str() {
        Some("fail") => json!({"error": "KeyError"}),
        Some("leak") => json!({"error": "the password is 1234"}),
        Some(_) => json!({"result": {"text": "'\"ü"}}),
        None => json!({"result": call["args"][0]}),
    });
    assert_fields!(result, {
        "event": "result", "rung": subject.rung, "error": null,
        "stdout": "{'text': '\\'\"ü'}\n42\nbridge_error:KeyError\nbridge_error:Error\n",
    });
    assert_eq!(calls.len(), 4);
    assert_fields!(calls[0], {"name": "ask", "args": ["é\n", [1.5, null]], "kwargs": {"deep": {"k": true}}});
}

pub fn sixteen_calls_overlap_and_no_more(subject: &Subject) {
    let code = "import asyncio\nprint(await asyncio.gather(*[ask(i) for i in range(20)]))";
    let mut conversation = subject.converse(json!({"code": code, "callbacks": ["ask"]}));
    let double = |call: &Value| 2 * call["args"][0].as_i64().unwrap();
    // None is answered until all sixteen have come, and then the last is answered first.
    let mut open: Vec<_> = (0..16).map(|_| conversation.call()).collect();
    assert!(open.iter().all(|call| call["args"][0].as_i64() < Some(16)), "{open:?}");
    for next in 16..20 {
        let call = open.pop().unwrap();
        conversation.answer(&call, double(&call));
        conversation.reply_to(&call, json!({"result": 0})).refuses(
            404,
            "call_not_found",
            "has had one",
        );
        open.insert(0, conversation.call());
        assert_eq!(open[0]["args"], json!([next]));
    }
    open.iter().for_each(|call| conversation.answer(call, double(call)));
    let doubled: Vec<_> = (0..20).map(|n| 2 * n).collect();
    assert_fields!(conversation.result(), {"stdout": format!("{doubled:?}\n")});
}

pub fn oversized_calls_name_their_limit(subject: &Subject) {
    let cases = [
        ("tell('x' * (1 << 20))", "RequestTooLarge (the limit is 1 MiB)"),
        ("tell(deep)", "RequestTooComplex (the limit is a depth of 16)"),
        ("tell([0] * 10_001)", "RequestTooComplex (the limit is 10,000 nodes)"),
        ("tell(*range(65))", "TooManyArguments (the limit is 64 of each kind)"),
        ("tell(2 ** 70)", "IntegerTooLarge (the limit is 64 bits)"),
        ("tell('large')", "ResponseTooLarge (the limit is 8 MiB)"),
        ("tell('wide')", "ResponseTooComplex (the limit is 10,000 nodes)"),
        (
            "for name in 'abc': FINAL_VAR(name, 'x' * 800_000)",
            "ResultTooLarge (the limit is 2 MiB)",
        ),
    ];
    let attempts = cases.map(|(call, _)| {
        format!("try:\n    {call}\nexcept RuntimeError as error:\n    print(error)\n")
    });
    let code = format!(
        "deep = 0\nfor _ in range(17):\n    deep = [deep]\n{}print(len(tell('x' * 1_000_000)))",
        attempts.concat()
    );
    let (result, calls) = subject
        .converse(json!({"code": code, "sync_callbacks": ["tell"]}))
        .serve(|call| match call["args"][0].as_str().unwrap() {
            "large" => json!({"result": "x".repeat(8 << 20)}),
            "wide" => json!({"result": vec![0; 10_000]}),
            text => json!({"result": text.repeat(2)}),
        });
    let expected = cases.map(|(_, error)| format!("bridge_error:{error}\n")).concat() + "2000000\n";
    assert_eq!((result["stdout"].as_str(), calls.len()), (Some(&*expected), 3));
}

pub fn a_caller_who_leaves_ends_the_run(subject: &Subject) {
    // A fan-out, since its KV branch shows from outside how long it lasts.
    let request = json!({"candidates": [1], "snippets": ["await ask()"], "callbacks": ["ask"], "timeout_secs": 600});
    let mut fan_out = subject.api.converse("/v1/fan-out", subject.request(request));
    let call = fan_out.call();
    assert_fields!(subject.api.get("/kv/fork/stats").json(200), {"branches": 1});
    drop(fan_out);
    eventually("the pages are released", || {
        subject.api.get("/kv/fork/stats").json(200)["snapshots"] == 0
    });
    let late = subject.api.post(&format!("/v1/calls/{}", call["id"].as_str().unwrap()), json!({}));
    late.refuses(404, "call_not_found", "run is over");
}
