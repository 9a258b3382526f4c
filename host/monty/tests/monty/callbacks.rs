use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::sync::{Barrier, Notify};
use warmfork_snippet::{Ending, Snippet};

use crate::{raised, rejection, snippet, start, stdout};

/// `serve` gets a call's first argument. A result of `"fail"` becomes a bridge error.
fn served<F>(source: &str, serve: impl Fn(Value) -> F + Send + Sync + 'static) -> Snippet
where
    F: Future<Output = Value> + Send + 'static,
{
    let mut snippet = snippet(source);
    snippet.bridge = Arc::new(move |request| {
        let request: Value = serde_json::from_slice(&request).unwrap();
        let result = serve(request["args"][0].clone());
        Box::pin(async move {
            let reply = match result.await {
                result if result == "fail" => json!({"ok": false, "error": "bridge_error:Failed"}),
                result => json!({"ok": true, "result": result}),
            };
            reply.to_string().into_bytes()
        })
    });
    snippet
}

fn echoed(source: &str) -> Snippet {
    served(source, async |value| value)
}

fn unserved(source: &str) -> Snippet {
    served(source, async |value| panic!("a callback fired, with {value}"))
}

#[tokio::test]
async fn sixteen_calls_are_in_flight_together_and_the_rest_wait() {
    let barrier = Arc::new(Barrier::new(16));
    let source = "import asyncio\nprint(sum(await asyncio.gather(*(ask(i) for i in range(48)))))";
    let snippet = served(source, move |value| {
        let barrier = barrier.clone();
        async move {
            barrier.wait().await;
            value
        }
    });
    assert_eq!(stdout(&start().await.run(snippet).await.unwrap()), "1128\n");
}

#[tokio::test]
async fn a_slow_call_does_not_hold_up_another_task() {
    let released = Arc::new(Notify::new());
    let source = "import asyncio
async def steps():
    return [await ask(1), tell(2), await ask('release')]
print(await asyncio.gather(ask('slow'), steps()))";
    let snippet = served(source, move |value| {
        let released = released.clone();
        async move {
            match value.as_str() {
                Some("slow") => released.notified().await,
                Some("release") => released.notify_one(),
                _ => {}
            }
            value
        }
    });
    let ran = start().await.run(snippet).await.unwrap();
    assert_eq!(stdout(&ran), "['slow', [1, 2, 'release']]\n");
}

#[tokio::test]
async fn large_requests_and_replies_cross_without_deadlock() {
    let source = "import asyncio
print(sum(map(len, await asyncio.gather(*[ask('x' * 500_000) for _ in range(20)]))))";
    assert_eq!(stdout(&start().await.run(echoed(source)).await.unwrap()), "10000000\n");
}

#[tokio::test]
async fn bridge_errors_are_caught_in_tasks_and_around_them() {
    let source = "import asyncio
async def careful(value):
    try:
        return await ask(value)
    except RuntimeError as error:
        return str(error)
print(await asyncio.gather(careful('fail'), careful(1)))
try:
    await asyncio.gather(ask('fail'), ask(2))
except Exception: print('caught')
print(await ask(3))
await asyncio.gather(ask(4), ask('fail'))";
    let ran = start().await.run(echoed(source)).await.unwrap();
    assert_eq!(stdout(&ran), "['bridge_error:Failed', 1]\ncaught\n3\n", "{:?}", ran.ending);
    let error = raised(Ok(ran));
    assert_eq!((&*error.class, &*error.message), ("RuntimeError", "bridge_error:Failed"));
    assert_eq!(error.line, Some(12));
}

#[tokio::test]
async fn a_request_keeps_order_and_large_integers() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let mut snippet = snippet("tell(data, (1.0, None), z=True)");
    snippet.context =
        r#"{"vars": {"data": {"b": 36893488147419103232, "a": "é"}, "a b": 1}, "sync": ["tell"], "token": "t"}"#.into();
    let (answer, requests) = (snippet.bridge, seen.clone());
    snippet.bridge = Arc::new(move |request| {
        requests.lock().unwrap().push(String::from_utf8(request.clone()).unwrap());
        answer(request)
    });
    assert_eq!(start().await.run(snippet).await.unwrap().ending, Ending::Exited(0));
    let expected = r#"{"token":"t","helper":"tell","args":[{"b":36893488147419103232,"a":"é"},[1.0,null]],"kwargs":{"z":true}}"#;
    assert_eq!(*seen.lock().unwrap(), [expected]);
}

#[tokio::test]
async fn bad_or_unawaited_calls_never_fire() {
    let parent = start().await;
    assert_eq!(raised(parent.run(unserved("tell({1, 2})")).await).class, "TypeError");
    assert_eq!(raised(parent.run(unserved("await ask(float('nan'))")).await).class, "TypeError");
    let error = raised(parent.run(unserved("tell('x' * 2**20)")).await);
    assert_eq!(error.message, "bridge_error:RequestTooLarge (the limit is 1 MiB)");
    assert_eq!(parent.run(unserved("ask(1)")).await.unwrap().ending, Ending::Exited(0));
}

#[tokio::test]
async fn gaps_that_a_scan_can_see_are_rejected_before_any_callback() {
    let parent = start().await;
    for (gap, named) in [
        ("class A: pass", "classes"),
        ("try:\n    import random\nexcept ImportError:\n    pass", "random"),
        ("from collections import OrderedDict", "OrderedDict"),
        ("import asyncio as a\na.sleep", "sleep"),
        ("open('file')", "open"),
        ("x = [1, 2]\nx[0:1] = []", "slice"),
        ("a = {}\na | a", "`|`"),
        ("form = '%d'\nform % 3", "`%`"),
        ("callable(len)", "callable"),
        ("(5).bit_length()", "bit_length"),
        ("max({}, key={}.get)", "get"),
        ("def f():\n    yield 1", "yield"),
    ] {
        let reason = rejection(parent.run(unserved(&format!("tell(1)\n{gap}"))).await);
        assert!(reason.contains(named), "{reason}");
    }
}

#[tokio::test]
async fn a_gap_met_after_a_callback_is_a_result_that_names_monty() {
    let parent = start().await;
    let gap = "try:\n    sorted([1, 2], key=tell)\nexcept Exception:\n    pass";
    rejection(parent.run(unserved(gap)).await);
    let error = raised(parent.run(echoed(&format!("tell(1)\n{gap}"))).await);
    assert!(error.message.contains("Monty lacks"), "{error:?}");

    let own = "tell(1)\ntry:\n    1 + 'a'\nexcept TypeError:\n    print('handled')";
    assert_eq!(stdout(&parent.run(echoed(own)).await.unwrap()), "handled\n");
}
