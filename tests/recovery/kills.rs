use std::time::{Duration, Instant};

use rustix::process::Signal;
use warmfork_tests::{Daemon, Finish, signal, size};

use super::operations::{Operation, clear};
use super::{Idle, Site};

#[derive(Debug, Clone, Copy)]
pub enum Kill<'a> {
    Never,
    AtStep(&'a str),
    After(Duration),
}

pub struct Trials<'a> {
    site: &'a Site<'a>,
    idle: Idle,
    daemon: Option<Daemon>,
    /// What it returns is held from before the operation until the next daemon has started.
    pub hinder: &'a dyn Fn() -> Option<std::fs::File>,
}

pub struct Outcome {
    pub steps: Vec<String>,
    pub took: Duration,
    pub was_killed: bool,
    pub was_answered: bool,
}

impl<'a> Trials<'a> {
    pub fn new(site: &'a Site) -> Self {
        let daemon = Some(site.start());
        Self { site, idle: site.idle(), daemon, hinder: &|| None }
    }

    fn kill_at(&mut self, operation: Operation, step: &str) {
        assert!(self.run(operation, Kill::AtStep(step)).was_killed, "{operation:?} has no {step}");
    }

    /// One daemon prepares the operation, the next does it and is killed, and a third is checked.
    pub fn run(&mut self, operation: Operation, kill: Kill) -> Outcome {
        println!("{operation:?}, killed {kill:?}");
        let (site, daemon) = (self.site, self.daemon.take().unwrap());
        let source = operation.prepare(site, &daemon);
        let mut pids = site.parents();
        assert!(daemon.stop(Signal::TERM).success());

        let hindrance = (self.hinder)();
        let outcome = attempt(site, operation, &source, kill);
        pids.extend(site.parents());
        let daemon = self.daemon.insert(site.start());
        drop(hindrance);
        operation.check(site, daemon, &source, outcome.was_answered);
        clear(site, daemon);
        site.await_idle(&self.idle, &pids);
        outcome
    }
}

/// By a daemon of its own, which has ended when this returns.
pub fn attempt(site: &Site, operation: Operation, source: &str, kill: Kill) -> Outcome {
    let mut command = site.command();
    command.env("RUST_LOG", "info,step=trace");
    if let Kill::AtStep(step) = kill {
        command.env("WARMFORK_DIE_AT", step);
    }
    let (doomed, started) = (Daemon::start(&mut command), Instant::now());
    let was_answered = std::thread::scope(|scope| {
        let call = scope.spawn(|| operation.send(site, &doomed, source));
        if let Kill::After(delay) = kill {
            std::thread::sleep(delay);
            signal(doomed.pid(), Signal::KILL);
        }
        call.join().unwrap()
    });
    let took = started.elapsed();
    // It first finishes its work in the background, which has steps too.
    let (status, log) = doomed.stop_and_read(Signal::TERM);
    let mut steps: Vec<String> = Vec::new();
    for rest in log.split_once("listening on").unwrap().1.split("step=\"").skip(1) {
        let step = rest.split('"').next().unwrap().to_owned();
        steps.extend(Some(step).filter(|step| !steps.contains(step)));
    }
    Outcome { steps, took, was_killed: !status.success(), was_answered }
}

pub fn a_kill_at_any_step_loses_and_leaks_nothing(site: &Site) {
    let mut trials = Trials::new(site);
    if site.is_microvm && size(true, false) {
        // Those at which the guest stands still, has switched overlays, or has forgotten its changes.
        let mut steps = trials.run(Operation::Branch, Kill::Never).steps;
        steps.retain(|it| ["capture.paused", "capture.saved", "branch.committed"].contains(&&**it));
        assert!(steps.len() >= 2, "{steps:?}");
        return steps.iter().for_each(|step| trials.kill_at(Operation::Branch, step));
    }
    for &operation in Operation::all(site) {
        let whole = trials.run(operation, Kill::Never);
        assert!(
            whole.was_answered && !whole.was_killed && whole.steps.len() >= 2,
            "{:?}",
            whole.steps
        );
        whole.steps.iter().for_each(|step| trials.kill_at(operation, step));
    }
    drop(trials);

    let daemon = site.start();
    let source = Operation::Create.prepare(site, &daemon);
    daemon.stop(Signal::KILL);
    for step in ["adopt.taken", "adopt.recorded"] {
        assert_eq!(site.command().env("WARMFORK_DIE_AT", step).finish().status, None);
    }
    Operation::Collect.check(site, &site.start(), &source, true);
}

pub fn a_kill_at_any_moment_loses_and_leaks_nothing(site: &Site) {
    let (mut trials, operations) = (Trials::new(site), Operation::all(site));
    let (count, operations) = match site.is_microvm {
        true => size((1, &operations[1..2]), (24, operations)),
        false => (size(12, 200), operations),
    };
    let spans: Vec<_> = operations.iter().map(|it| trials.run(*it, Kill::Never).took).collect();
    for (operation, span) in operations.iter().zip(spans).cycle().take(count) {
        trials.run(*operation, Kill::After(span.mul_f64(fastrand::f64())));
    }
}
