//! What is particular to the `wasm` rung, with the real payload from the default cache.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::{Barrier, mpsc};
use tokio::task::JoinSet;
use warmfork_rootfs::Cache;
use warmfork_snippet::{Ending, Exception, Failure, Ran, Snippet, Stream};
use warmfork_wasm::Parent;

const PATIENCE: Duration = Duration::from_secs(120);

static PARENT: LazyLock<Parent> = LazyLock::new(|| Parent::load(&cache_dir(), &|_| {}).unwrap());

fn cache_dir() -> PathBuf {
    Cache::default_dir().unwrap()
}

/// The async callback `ask` and the sync one `tell` both answer with what `serve` makes of their
/// first argument.
fn served_by<F>(source: &str, serve: impl Fn(Value) -> F + Send + Sync + 'static) -> Snippet
where
    F: Future<Output = Value> + Send + 'static,
{
    Snippet {
        source: source.into(),
        wants_value: false,
        context: json!({"vars": {}, "async": ["ask"], "sync": ["tell"], "token": "t"}).to_string(),
        timeout: PATIENCE,
        output_bytes: 1 << 16,
        memory_bytes: 128 << 20,
        bridge: Arc::new(move |request| {
            let result =
                serve(serde_json::from_slice::<Value>(&request).unwrap()["args"][0].take());
            Box::pin(async { json!({"ok": true, "result": result.await}).to_string().into() })
        }),
    }
}

fn snippet(source: &str) -> Snippet {
    served_by(source, async |argument| argument)
}

fn stdout(ran: &Ran) -> &str {
    str::from_utf8(&ran.output[Stream::Stdout as usize]).unwrap()
}

async fn printed(snippet: Snippet) -> String {
    let ran = PARENT.run(snippet).await.unwrap();
    assert_eq!(ran.ending, Ending::Exited(0));
    stdout(&ran).trim_end().into()
}

async fn raised(source: &str) -> Exception {
    match PARENT.run(snippet(source)).await {
        Ok(Ran { ending: Ending::Raised(exception), .. }) => exception,
        other => panic!("{source}: {other:?}"),
    }
}

async fn assert_rejected(source: &str, naming: &str) {
    match PARENT.run(snippet(source)).await {
        Err(Failure::Rejected(reason)) => assert!(reason.contains(naming), "{source}: {reason}"),
        other => panic!("{source}: {other:?}"),
    }
}

#[tokio::test]
async fn each_run_starts_from_the_image_with_its_own_entropy() {
    let source = "import json, os, random, uuid
print(hasattr(json, 'mark'), len(os.environ), random.random(), os.urandom(8).hex(), uuid.uuid4())
json.mark = 1";
    let (first, second) = (printed(snippet(source)).await, printed(snippet(source)).await);
    assert!(first.starts_with("False 0 ") && second.starts_with("False 0 "), "{first} {second}");
    assert!(first.split(' ').zip(second.split(' ')).skip(2).all(|(one, other)| one != other));
}

#[tokio::test]
async fn the_wall_clock_is_the_hosts() {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let before = now();
    let seen = printed(snippet("import time; print(int(time.time()))")).await.parse().unwrap();
    assert!((before..=now()).contains(&seen));
}

#[tokio::test]
async fn modules_outside_the_image_are_imported_and_quoted() {
    let source = "import sys
assert 'tomllib' not in sys.modules
import email.mime.text, gzip, pydoc, sqlite3, tomllib, unittest.mock, xml.etree.ElementTree
print(sqlite3.connect(':memory:').execute('select 6 * 7').fetchone(), 'é'.encode('cp437'))";
    assert_eq!(printed(snippet(source)).await, r"(42,) b'\x82'");

    let exception = raised("import tomllib\ntomllib.loads('=')").await;
    assert_eq!((exception.class.as_str(), exception.line), ("TOMLDecodeError", Some(2)));
    assert!(exception.traceback.contains("raise TOMLDecodeError("), "{}", exception.traceback);
}

#[tokio::test]
async fn a_gap_is_rejected_even_if_the_snippet_would_swallow_it() {
    for (statement, naming) in [
        ("open('notes', 'w')", "files"),
        ("os.path.exists('notes')", "files"),
        ("os.fork()", "os.fork"),
        ("__import__('ssl')", "ssl"),
        ("__import__('numpy')", "numpy"),
        ("await asyncio.to_thread(print)", "threads"),
        ("await asyncio.create_subprocess_shell('true')", "processes"),
        ("sys.modules['socket'].socket()", "sockets"),
    ] {
        let source =
            format!("import asyncio, os, sys\ntry: {statement}\nexcept BaseException: pass");
        assert_rejected(&source, naming).await;
    }
    assert_rejected("len(range(1 << 40))", "64-bit").await;
    assert_rejected("import os; os.abort()", "crashed").await;
}

#[tokio::test]
async fn a_gap_that_can_be_foreseen_is_rejected_before_the_first_callback() {
    assert_rejected("tell(1)\ndef later():\n    import subprocess", "subprocess").await;
    assert_rejected("tell(1)\nopen('notes', 'w')", "open").await;
    assert_rejected("import sys\ntell(sys.maxsize)", "maxsize").await;
    let pure = "import pathlib; print(pathlib.PurePath('a/b.c').suffix)";
    assert_eq!(printed(snippet(pure)).await, ".c");
}

#[tokio::test]
async fn after_a_callback_a_gap_or_a_crash_is_an_exception() {
    let gap = raised("tell(1)\neval('open')('notes')").await;
    assert_eq!((gap.class.as_str(), gap.line), ("NotImplementedError", Some(2)));
    assert!(gap.message.contains("lacks files"), "{}", gap.message);
    assert!(raised("import os\ntell(1)\nos.abort()").await.message.contains("crashed"));
}

#[tokio::test]
async fn a_snippets_own_mistakes_are_not_taken_for_gaps() {
    for (source, class) in [
        ("x = (", "SyntaxError"),
        ("return 1", "SyntaxError"),
        ("def f(): f()\nf()", "RecursionError"),
        ("import math; math.exp(1e9)", "OverflowError"),
        ("raise NotImplementedError", "NotImplementedError"),
        ("from collections import nothing", "ImportError"),
        ("import warnings; warnings.warn('w'); 1 is 1; nothing", "NameError"),
    ] {
        assert_eq!(raised(source).await.class, class);
    }
}

#[tokio::test]
async fn recursion_in_c_is_passed_on() {
    let source = "nest = []\nfor _ in range(500_000): nest = [nest]\nrepr(nest)";
    assert_rejected(source, "stack").await;
}

#[tokio::test]
async fn the_time_limit_holds_while_computing_sleeping_and_waiting() {
    for stall in ["while True: pass", "time.sleep(1e6)", "await asyncio.sleep(1e6)", "tell(1)"] {
        let source = format!("import asyncio, time\nprint('so far', end='')\n{stall}");
        let stalled = served_by(&source, |_| std::future::pending());
        let ran = PARENT.run(Snippet { timeout: Duration::from_secs(2), ..stalled }).await.unwrap();
        assert_eq!((&ran.ending, stdout(&ran)), (&Ending::TimedOut, "so far"), "{stall}");
    }
}

#[tokio::test]
async fn memory_is_bounded_for_each_run() {
    let source = "print('so far'); big = bytearray(200 << 20)";
    let ran = PARENT.run(snippet(source)).await.unwrap();
    assert!(matches!(&ran.ending, Ending::Raised(error) if error.class == "MemoryError"));
    assert_eq!(stdout(&ran), "so far\n");
    printed(Snippet { memory_bytes: 512 << 20, ..snippet(source) }).await;
}

#[tokio::test]
async fn both_ways_of_writing_share_one_limit() {
    let source = "import os\nprint('ab', end='')\nos.write(1, b'cdef')\nos.write(2, b'1234')";
    let ran = PARENT.run(Snippet { output_bytes: 4, ..snippet(source) }).await.unwrap();
    assert_eq!(ran.output, [&b"abcd"[..], b"1234", b""]);
    assert_eq!(ran.truncated, [Stream::Stdout]);
}

#[tokio::test]
async fn calls_overlap_sixteen_at_a_time() {
    let sixteen = Arc::new(Barrier::new(16));
    let source = "import asyncio
async def main(): return await asyncio.gather(*map(ask, range(48)))
print(asyncio.run(main()) == list(range(48)))";
    let gathering = served_by(source, move |argument| {
        let sixteen = sixteen.clone();
        async move {
            sixteen.wait().await;
            argument
        }
    });
    assert_eq!(printed(gathering).await, "True");
}

#[tokio::test]
async fn a_call_that_is_given_up_does_not_hold_up_the_next() {
    let source = "import asyncio
try: await asyncio.wait_for(ask(None), 0.01)
except TimeoutError: print(await ask(1), tell(2))";
    let impatient =
        served_by(
            source,
            async |argument: Value| {
                if argument.is_null() { std::future::pending().await } else { argument }
            },
        );
    assert_eq!(printed(impatient).await, "1 2");
}

#[tokio::test]
async fn the_host_keeps_its_limits_without_the_stubs() {
    let begun = "import sys\nhost = sys.modules['wit_world']\n";
    assert_rejected(&format!("{begun}host.begin_call(0, bytes(1 + 2**20))"), "1 MiB").await;
    assert_rejected(&format!("{begun}host.read_library(0, 2**31)"), "bytes long").await;
    assert_rejected(&format!("{begun}host.emit(0, bytes(2**23))"), "crashed").await;
    let flood = raised(&format!("{begun}for n in range(17): host.begin_call(n, b'{{}}')")).await;
    assert!(flood.message.contains("over 16 calls"), "{}", flood.message);
}

#[tokio::test]
async fn more_runs_than_the_pool_holds_wait_their_turn() {
    let mut runs = JoinSet::new();
    for number in 0..400 {
        let source = format!("import time; time.sleep(0.5); print(tell({number}))");
        runs.spawn(async move { assert_eq!(printed(snippet(&source)).await, number.to_string()) });
    }
    runs.join_all().await;
}

#[tokio::test]
async fn dropping_the_future_ends_a_busy_instance() {
    let (sender, mut calls) = mpsc::unbounded_channel();
    let busy = served_by("tell(1)\nwhile True: pass", move |argument| {
        sender.send(()).unwrap();
        async { argument }
    });
    let mut run = Box::pin(PARENT.run(Snippet { timeout: Duration::MAX, ..busy }));
    // This runtime has one thread, so its timer fires only if the guest is elsewhere.
    tokio::select! {
        ran = &mut run => panic!("{ran:?}"),
        () = async { calls.recv().await; tokio::time::sleep(Duration::from_millis(200)).await } => {}
    }
    drop(run);
    // The channel closes when the instance lets go of the bridge.
    assert_eq!(tokio::time::timeout(PATIENCE, calls.recv()).await, Ok(None));
}

#[test]
fn a_damaged_payload_is_discarded_and_never_run() {
    LazyLock::force(&PARENT);
    let copy = tempfile::tempdir().unwrap();
    assert!(!warmfork_wasm::is_cached(copy.path()));
    // The shelf may also hold the payloads of other versions.
    let mut compiled = PathBuf::new();
    for entry in fs::read_dir(cache_dir().join("wasm")).unwrap().map(Result::unwrap) {
        let folder = copy.path().join("wasm").join(entry.file_name());
        fs::create_dir_all(&folder).unwrap();
        if warmfork_wasm::is_cached(copy.path()) {
            for file in fs::read_dir(entry.path()).unwrap().map(Result::unwrap) {
                fs::copy(file.path(), folder.join(file.file_name())).unwrap();
            }
            compiled = folder.join("python.cwasm");
            break;
        }
    }
    // With this in the way, making it again fails at once instead of taking minutes.
    fs::write(copy.path().join("builds"), "").unwrap();
    Parent::load(copy.path(), &|line| panic!("{line}")).unwrap();

    fs::File::options().write(true).open(compiled).unwrap().write_all_at(b"rot", 1 << 20).unwrap();
    let said = Mutex::new(String::new());
    let loaded = Parent::load(copy.path(), &|line| said.lock().unwrap().push_str(line));
    assert!(matches!(loaded, Err(Failure::Broken(why)) if why.contains("builds")));
    assert!(said.into_inner().unwrap().contains("damaged"));
    assert!(!warmfork_wasm::is_cached(copy.path()));
}

#[test]
fn a_cache_that_cannot_be_written_fails_the_check() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let failure = warmfork_wasm::check(&file.path().join("cache")).unwrap_err();
    assert!(failure.to_string().contains(". Fix: "), "{failure}");
}
