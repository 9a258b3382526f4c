//! What is particular to the `monty` rung, with the real worker.

mod callbacks;
mod differential;
mod endings;
mod filter;
mod processes;

// The worker's own, so that `filter` needs no second build of Monty.
#[expect(dead_code)]
#[path = "../../worker/src/confine.rs"]
mod confine;
#[expect(dead_code)]
#[path = "../../worker/src/kill_timer.rs"]
mod kill_timer;

use std::sync::Arc;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use warmfork_monty::Parent;
use warmfork_snippet::{Ending, Exception, Failure, Ran, Snippet};

const PATIENCE: Duration = Duration::from_secs(60);

fn boot_time() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap()
}

async fn start() -> Parent {
    Parent::start(boot_time() + Duration::from_secs(3600)).await.unwrap()
}

fn snippet(source: &str) -> Snippet {
    Snippet {
        source: source.into(),
        wants_value: false,
        context: r#"{"vars": {}, "async": ["ask"], "sync": ["tell"], "token": "t"}"#.into(),
        timeout: PATIENCE,
        output_bytes: 1 << 16,
        memory_bytes: 64 << 20,
        bridge: Arc::new(|_| Box::pin(async { br#"{"ok": true, "result": null}"#.to_vec() })),
    }
}

fn stdout(ran: &Ran) -> &str {
    str::from_utf8(&ran.output[0]).unwrap()
}

#[track_caller]
fn raised(result: Result<Ran, Failure>) -> Exception {
    match result {
        Ok(Ran { ending: Ending::Raised(exception), .. }) => exception,
        other => panic!("nothing was raised: {other:?}"),
    }
}

#[track_caller]
fn rejection(result: Result<Ran, Failure>) -> String {
    match result {
        Err(Failure::Rejected(reason)) => reason,
        other => panic!("it was not rejected: {other:?}"),
    }
}
