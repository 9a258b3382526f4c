use std::time::Duration;

use warmfork_snippet::{Ending, Failure, Snippet, Stream};

use crate::{raised, rejection, snippet, start, stdout};

#[tokio::test]
async fn an_error_is_placed_in_the_snippets_own_lines() {
    let source = "def f(): return {}['key']
try:
    1 / 0
except ZeroDivisionError:
    if tell:
        print('before')
f()";
    let ran = start().await.run(snippet(source)).await.unwrap();
    assert_eq!(stdout(&ran), "before\n");
    let error = raised(Ok(ran));
    assert_eq!((&*error.class, &*error.message, error.line), ("KeyError", "'key'", Some(7)));
    let frames = "line 7, in <module>\n    f()\n  File \"<string>\", line 1, in f\n";
    assert!(error.traceback.contains(frames), "{}", error.traceback);
}

#[tokio::test]
async fn the_snippets_own_errors_are_results() {
    let parent = start().await;
    for (source, class, line) in [
        ("x = 1\nx / 0", "ZeroDivisionError", 2),
        ("int('x')", "ValueError", 1),
        ("nothing", "NameError", 1),
        ("nothing()", "NameError", 1),
        ("raise TypeError('mine')", "TypeError", 1),
        ("raise NotImplementedError", "NotImplementedError", 1),
        ("import json\njson.loads('{')", "JSONDecodeError", 2),
        ("x = 1\ndef f(:\n", "SyntaxError", 2),
        ("x = 1\nbreak", "SyntaxError", 2),
        ("if x:\npass", "IndentationError", 2),
    ] {
        let error = raised(parent.run(snippet(source)).await);
        assert_eq!((&*error.class, error.line), (class, Some(line)), "{source}");
    }
}

#[tokio::test]
async fn errors_that_may_be_montys_are_rejected() {
    let parent = start().await;
    for source in ["1 + 'a'", "None.strip()", "def f(): f()\nf()", "sum(i for i in range(10**9))"] {
        rejection(parent.run(snippet(source)).await);
    }
}

#[tokio::test]
async fn only_a_last_expression_has_a_value() {
    let parent = start().await;
    for (source, value) in [("x = 'a'\nx, 1 # note", "('a', 1)"), ("None", "None"), ("x = 1", "")] {
        let ran = parent.run(Snippet { wants_value: true, ..snippet(source) }).await.unwrap();
        assert_eq!((ran.ending, &ran.output[2][..]), (Ending::Exited(0), value.as_bytes()));
    }
    assert_eq!(parent.run(snippet("'text'")).await.unwrap().output[2], b"");
}

#[tokio::test]
async fn streams_are_cut_only_past_the_limit() {
    let parent = start().await;
    let limited = |source| Snippet { output_bytes: 4, wants_value: true, ..snippet(source) };
    assert_eq!(parent.run(limited("print('abc')")).await.unwrap().truncated, []);
    let ran = parent.run(limited("print('abcd')\n123456")).await.unwrap();
    assert_eq!((stdout(&ran), &ran.output[2][..]), ("abcd", &b"1234"[..]));
    assert_eq!(ran.truncated, [Stream::Stdout, Stream::Value]);
}

#[tokio::test]
async fn endless_work_times_out_and_its_output_survives() {
    let parent = start().await;
    for work in ["while True: pass", "7 ** 20_000_000 * 7 ** 20_000_001 // 3 ** 20_000_000"] {
        let snippet = snippet(&format!("print('begun', end='')\n{work}"));
        let ran = parent.run(Snippet { timeout: Duration::from_secs(2), ..snippet }).await.unwrap();
        assert_eq!((&ran.ending, stdout(&ran)), (&Ending::TimedOut, "begun"));
        assert!(!ran.cpu_time.is_zero());
    }
}

#[tokio::test]
async fn a_hog_runs_out_of_memory_and_its_output_survives() {
    let parent = start().await;
    for hog in ["'x' * 10**10", "a = []\nwhile True: a.append('x' * 50_000)"] {
        let ran = parent.run(snippet(&format!("print('begun')\n{hog}"))).await.unwrap();
        assert_eq!((&ran.ending, stdout(&ran)), (&Ending::OutOfMemory, "begun\n"));
    }
}

#[tokio::test]
async fn depth_is_rejected_or_gives_a_result() {
    let parent = start().await;
    let nest = "a = []\nfor _ in range(200_000): a = [a]\n";
    let sources = [
        "(".repeat(100_000),
        "1+".repeat(100_000) + "1",
        "-".repeat(100_000) + "1",
        format!("{nest}print(a == [a])"),
        format!("{nest}tell(a)"),
        format!("{nest}import json\njson.dumps(a)"),
    ];
    for source in sources {
        match parent.run(snippet(&source)).await {
            Err(Failure::Rejected(_)) => {}
            Ok(ran) if matches!(ran.ending, Ending::Raised(_) | Ending::OutOfMemory) => {}
            other => panic!("{source:.80}: {other:?}"),
        }
    }
    let context = format!(r#"{{"vars": {{"a": {}}}}}"#, "[".repeat(100_000));
    rejection(parent.run(Snippet { context, ..snippet("a") }).await);
}
