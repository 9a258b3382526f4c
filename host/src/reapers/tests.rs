//! Each reaper on real parents, with the clock that the other two see still inside the cap.

use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::*;
use crate::guest::Identity;
use crate::namespaces::Purpose;
use crate::{Config, Eval, Fork, Isolation, Limits, Rung, lock};

const PROCESS_RUNGS: [Rung; 3] = [Rung::Monty, Rung::ForkServer, Rung::Container];

/// A controller whose clock is ahead of the kernel's by the seconds last set.
async fn controller(folder: &Path) -> (Controller, impl Fn(i64) + use<>) {
    let ahead = Arc::new(std::sync::Mutex::new(0_i64));
    let (mut config, seen) = (Config::new(folder).unwrap(), ahead.clone());
    (config.clock, config.min_isolation) =
        (Clock::ahead_by(move || *lock(&seen)), Some(Isolation::Process));
    (Controller::start(config).await.unwrap(), move |seconds| *lock(&ahead) = seconds)
}

fn labels(folder: &Path) -> Vec<(std::path::PathBuf, Value)> {
    let paths =
        std::fs::read_dir(folder.join("parents")).unwrap().flatten().map(|entry| entry.path());
    paths
        .filter_map(|path| {
            Some((path.clone(), serde_json::from_slice(&std::fs::read(path).ok()?).ok()?))
        })
        .collect()
}

async fn eventually(what: &str, holds: impl Fn() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.expect(what);
}

/// The parent, with no lease on it, and its pid.
async fn warm(controller: &Controller, rung: Rung, folder: &Path) -> (crate::ParentHandle, Pid) {
    let lease =
        controller.rung(rung).parent_with(&Default::default(), Duration::ZERO).await.unwrap();
    eventually("the parents of probes and builds are gone", || labels(folder).len() == 1).await;
    let (_, label) = labels(folder).remove(0);
    assert_eq!((&label["rung"], &label["max_age_secs"]), (&rung.as_str().into(), &3600.into()));
    (lease.clone(), Pid::from_raw(label["pid"].as_i64().unwrap() as i32).unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parent_expires_by_itself_even_if_it_is_stopped() {
    let folder = tempfile::tempdir().unwrap();
    let (controller, _) = controller(folder.path()).await;
    for rung in PROCESS_RUNGS {
        drop(warm(&controller, rung, folder.path()).await);
        controller.registry().drain();
        // To this clock the parent is new, and to the kernel's it has seconds left.
        let mut config = controller.0.config.clone();
        config.clock = Clock::ahead_by(|| 8 - 3600);
        let due = Clock::default().now() + Duration::from_secs(8);
        let late = Controller::open(config).await.unwrap();
        let (parent, pid) = warm(&late, rung, folder.path()).await;
        kill_process(pid, Signal::STOP).unwrap();
        eventually("the kernel kills it", || !parent.is_alive()).await;
        assert!(Clock::default().now() >= due && late.registry().stats().warm_parents == 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_registry_closes_a_parent_that_never_looks_idle() {
    let folder = tempfile::tempdir().unwrap();
    let (controller, set_ahead) = controller(folder.path()).await;
    for rung in PROCESS_RUNGS {
        set_ahead(0);
        let (parent, _) = warm(&controller, rung, folder.path()).await;
        let _lease = controller.registry().acquire(&parent.spec().key()).unwrap();
        std::fs::remove_file(labels(folder.path()).remove(0).0).unwrap();
        set_ahead(3400);
        assert!(controller.reap().await == Reaped::default() && parent.is_alive());
        set_ahead(3601);
        assert_eq!(
            controller.reap().await,
            Reaped { parents: vec![parent.spec().key()], ..Reaped::default() }
        );
        eventually("it ends", || !parent.is_alive()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn another_controller_sweeps_away_an_old_parent_and_no_other_process() {
    let folder = tempfile::tempdir().unwrap();
    let ((owner, _), (sweeper, set_ahead)) =
        (controller(folder.path()).await, controller(folder.path()).await);
    for rung in PROCESS_RUNGS {
        let (parent, _) = warm(&owner, rung, folder.path()).await;
        let (path, label) = labels(folder.path()).remove(0);
        let orphans = async |seconds, field: &str, value: Value| {
            let mut changed = label.clone();
            changed[field] = value;
            std::fs::write(&path, changed.to_string()).unwrap();
            set_ahead(seconds);
            sweeper.reap().await.orphans
        };
        assert_eq!(orphans(3400, "rung", label["rung"].clone()).await, 0);
        assert_eq!(orphans(3602, "started_secs", Value::Null).await, 0);
        // As if its pid had been given to another process: the label goes, and that process stays.
        assert_eq!(orphans(3602, "start_ticks", 1.into()).await, 1);
        assert!(owner.rung(rung).run_forked(&parent, "1", &Default::default()).await.is_ok());
        orphans(3602, "rung", label["rung"].clone()).await;
        eventually("it is killed", || !parent.is_alive()).await;
        assert!(labels(folder.path()).is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snippets_child_has_its_own_timer_and_a_sandbox_has_no_cap() {
    let folder = tempfile::tempdir().unwrap();
    let (controller, set_ahead) = controller(folder.path()).await;
    let tag = controller.default_snapshot_on(Rung::ForkServer, |_| {}).await.unwrap();
    let (core, snapshot) = (&controller.0, controller.snapshots().load(&tag).await.unwrap());
    let parent = core.start_parent(&snapshot, Vec::new(), Purpose::Snippets).await.unwrap();
    let child = core
        .start_in_namespaces(&parent, &Identity::named("timed".into()), 64 << 20)
        .await
        .unwrap();
    let mut program = Eval::cell("1").program;
    program.sandbox_expires_in = Some(Duration::from_secs(1));
    let limits = Limits::default().for_agent(Duration::ZERO).unwrap();
    let _ = child
        .run(warmfork_protocol::Request::Eval { program, limits }, limits.timeout, None, None)
        .await;
    eventually("the child ends itself", || child.enclosure.stop().is_some()).await;
    assert!(parent.is_alive());

    let sandbox = controller.fork(Fork::new(tag)).await.unwrap().remove(0);
    set_ahead(100_000);
    assert_eq!(controller.reap().await.parents.len(), 1);
    assert_eq!(sandbox.eval(Eval::cell("6 * 7")).await.unwrap().value.as_deref(), Some("42"));
    controller.shut_down().await;
}
