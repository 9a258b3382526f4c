use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet};
use warmfork_monty::Parent;
use warmfork_snippet::{Failure, Ran, Snippet};

use crate::{PATIENCE, boot_time, raised, snippet, start, stdout};

fn read(pid: u32, file: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

fn has_ended(pid: u32) -> bool {
    let status = read(pid, "status");
    status.is_empty() || status.contains("State:\tZ")
}

async fn until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Starts a snippet that waits for a callback for ever, and finds its process.
async fn stuck_run(
    parent: &Arc<Parent>,
    timeout: Duration,
) -> (JoinHandle<Result<Ran, Failure>>, u32) {
    let called = Arc::new(Notify::new());
    let mut snippet = Snippet { timeout, output_bytes: 12_345, ..snippet("tell(1)") };
    let (notifier, runner) = (called.clone(), parent.clone());
    snippet.bridge = Arc::new(move |_| {
        notifier.notify_one();
        Box::pin(std::future::pending())
    });
    let run = tokio::spawn(async move { runner.run(snippet).await });
    called.notified().await;
    let is_child = |pid: &u32| read(*pid, "status").contains(&format!("PPid:\t{}\n", parent.pid()));
    // Only the child with this job has a file size limit of its output and the header.
    let child = (fs::read_dir("/proc").unwrap())
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .find(|pid| is_child(pid) && read(*pid, "limits").contains(" 12353 "));
    (run, child.unwrap())
}

#[tokio::test]
async fn a_child_is_confined_and_dies_with_its_future() {
    let parent = Arc::new(start().await);
    let (run, child) = stuck_run(&parent, PATIENCE * 10).await;
    let status = read(child, "status");
    for line in ["NoNewPrivs:\t1\n", "Seccomp:\t2\n", "CapEff:\t0000000000000000\n"] {
        assert!(status.contains(line), "{status}");
    }
    run.abort();
    until(|| has_ended(child)).await;
    assert!(parent.is_alive());
}

#[tokio::test]
async fn the_parent_inherits_no_variable_and_no_descriptor() {
    let (_reader, _writer) = rustix::pipe::pipe().unwrap();
    let parent = start().await;
    assert_eq!(fs::read(format!("/proc/{}/environ", parent.pid())).unwrap(), b"");
    for entry in fs::read_dir(format!("/proc/{}/fd", parent.pid())).unwrap() {
        let target = fs::read_link(entry.unwrap().path()).unwrap_or_default();
        assert!(!target.to_string_lossy().starts_with("pipe:"));
    }
}

#[tokio::test]
async fn a_child_kills_itself_when_the_host_stalls() {
    let parent = Arc::new(start().await);
    let (_run, child) = stuck_run(&parent, Duration::from_secs(3)).await;
    // This blocks the runtime's only thread, and so the host's own timeout.
    let deadline = Instant::now() + PATIENCE;
    while !has_ended(child) {
        assert!(Instant::now() < deadline, "the child lives on");
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[tokio::test]
async fn the_parent_expires_by_itself_with_its_children() {
    let parent = Arc::new(Parent::start(boot_time() + Duration::from_secs(5)).await.unwrap());
    let (run, child) = stuck_run(&parent, PATIENCE).await;
    assert!(matches!(run.await.unwrap(), Err(Failure::Broken(_))));
    assert!(!parent.is_alive());
    until(|| has_ended(child) && has_ended(parent.pid())).await;
}

#[tokio::test]
async fn closing_ends_runs_and_dropping_reaps() {
    let parent = Arc::new(start().await);
    let (run, child) = stuck_run(&parent, PATIENCE).await;
    parent.close();
    parent.close();
    assert!(!parent.is_alive());
    assert!(matches!(run.await.unwrap(), Err(Failure::Broken(_))));
    assert!(matches!(parent.run(snippet("1")).await, Err(Failure::Broken(_))));
    let entry = format!("/proc/{}", parent.pid());
    drop(parent);
    until(|| has_ended(child) && !Path::new(&entry).exists()).await;
}

#[tokio::test]
async fn a_crash_after_a_callback_is_a_result_and_the_next_run_works() {
    let parent = Arc::new(start().await);
    let (run, child) = stuck_run(&parent, PATIENCE).await;
    kill_process(Pid::from_raw(child as i32).unwrap(), Signal::KILL).unwrap();
    assert!(raised(run.await.unwrap()).message.contains("crashed"));
    assert_eq!(stdout(&parent.run(snippet("print(1)")).await.unwrap()), "1\n");
}

#[tokio::test]
async fn concurrent_runs_keep_to_themselves() {
    let parent = Arc::new(start().await);
    let mut runs = JoinSet::new();
    for index in 0..100 {
        let parent = parent.clone();
        runs.spawn(async move {
            let ran = parent.run(snippet(&format!("x = {index}\ntell(x)\nprint(x)"))).await;
            assert_eq!(stdout(&ran.unwrap()), format!("{index}\n"));
        });
    }
    runs.join_all().await;
    assert_eq!(raised(parent.run(snippet("x")).await).class, "NameError");
}
