//! The host's side of each check.

use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, bail, ensure};
use warmfork::{Branch, BranchMode, Controller, Eval, Fork, Limits, Outcome, Sandbox};

const PROGRAM: &str = include_str!("guest.py");
const CALL_TIME: Duration = Duration::from_secs(300);
/// In case a Ctrl-C leaves a branch behind.
const BRANCH_LIFE: Duration = Duration::from_secs(3600);
const CLOCK_TOLERANCE_SECS: f64 = 0.5;
const PACE_TIME: Duration = Duration::from_secs(3);

pub struct Trial<'a> {
    controller: &'a Controller,
    tag: &'a str,
    made: Mutex<Made>,
}

#[derive(Default)]
struct Made {
    sandboxes: Vec<Sandbox>,
    branches: Vec<String>,
}

impl<'a> Trial<'a> {
    pub fn new(controller: &'a Controller, tag: &'a str) -> Self {
        Self { controller, tag, made: Mutex::default() }
    }

    pub async fn registers(&self) -> Result<String> {
        let source = self.source("held = Registers()").await?;
        let tag = self.branch(&source, BranchMode::Diff).await?;
        ask(&source, "held.check()").await?;
        ask(&self.fork(&tag).await?, "held.check()").await
    }

    pub async fn timers(&self) -> Result<String> {
        let source = self.source("clocks = Clocks()").await?;
        let child = self.fork(&self.branch(&source, BranchMode::Diff).await?).await?;
        ask(&child, "clocks.check_timers()").await
    }

    /// Each reading must lie between two of the host's, so a slow call fails nothing.
    pub async fn clocks(&self) -> Result<String> {
        let tag = self.branch(&self.source("").await?, BranchMode::Diff).await?;
        // A clock that only went on from the snapshot would be behind by this.
        tokio::time::sleep(Duration::from_secs(2)).await;
        let child = self.fork(&tag).await?;
        let wall = read_clock(&child, "time.time()").await?;
        let error = wall.start.max(-wall.end).max(0.0);
        ensure!(error < CLOCK_TOLERANCE_SECS, "a child's clock is {error:.3} s from the host's");
        let first = read_clock(&child, "time.monotonic()").await?;
        tokio::time::sleep(PACE_TIME).await;
        let second = read_clock(&child, "time.monotonic()").await?;
        let drift = (second.start - first.end).max(first.start - second.end).max(0.0);
        let is_steady = drift < PACE_TIME.as_secs_f64() / 100.0;
        ensure!(is_steady, "a child's clock drifted by {drift:.3} s in {PACE_TIME:?}");
        let precision = (second.end - second.start) * 1e3;
        Ok(format!("right after a fork, and steady; read to within {precision:.0} ms"))
    }

    /// The writers' work is a function of how far they get, so all three copies must end alike.
    pub async fn live_branch(&self) -> Result<String> {
        let source = self.source("writers = Writers()").await?;
        let live = self.branch(&source, BranchMode::Live).await?;
        source.pause().await?;
        source.resume().await?;
        let paused = ask(&source, "writers.stop()").await?.parse::<u64>()?;
        let child = self.fork(&live).await?;
        let rounds = paused.max(ask(&child, "writers.stop()").await?.parse()?);
        let finish = format!("writers.digest_after({rounds})");
        let (found, wanted) = (ask(&child, &finish).await?, ask(&source, &finish).await?);
        ensure!(found == wanted, "its memory differs from the paused copy's after {rounds} rounds");
        let (vcpus, mode) = (
            ask(&child, "len(writers.threads)").await?,
            self.controller.snapshots().detail(&live).await?.info.mode,
        );
        let how =
            if mode == Some(BranchMode::Live) { "" } else { " (this engine pauses for a branch)" };
        Ok(format!("equal to a paused copy, after {rounds} rounds of writes on {vcpus} vCPUs{how}"))
    }

    pub async fn clear(&self) {
        let made = std::mem::take(&mut *self.made());
        for sandbox in made.sandboxes {
            let _ = sandbox.delete().await;
        }
        for tag in made.branches {
            let _ = self.controller.snapshots().delete_force(&tag).await;
        }
    }

    async fn source(&self, code: &str) -> Result<Sandbox> {
        let source = self.fork(self.tag).await?;
        ask(&source, &format!("{PROGRAM}\n{code}")).await.map(|_| source)
    }

    async fn fork(&self, tag: &str) -> Result<Sandbox> {
        let sandbox = self.controller.fork(Fork::new(tag).ttl(BRANCH_LIFE)).await?.remove(0);
        self.made().sandboxes.push(sandbox.clone());
        Ok(sandbox)
    }

    async fn branch(&self, source: &Sandbox, mode: BranchMode) -> Result<String> {
        let tag = format!("selftest-{}", source.id());
        source.branch(Branch::new(&tag).mode(mode).ttl(BRANCH_LIFE)).await?;
        self.made().branches.push(tag.clone());
        Ok(tag)
    }

    fn made(&self) -> std::sync::MutexGuard<'_, Made> {
        crate::lock(&self.made)
    }
}

/// The least and the most that a guest's clock can be ahead of the host's, in seconds.
async fn read_clock(sandbox: &Sandbox, code: &str) -> Result<Range<f64>> {
    let now = || UNIX_EPOCH.elapsed().map(|time| time.as_secs_f64());
    let before = now()?;
    let seen: f64 = ask(sandbox, code).await?.parse()?;
    Ok(seen - now()?..seen - before)
}

/// The value of `code`, without the quotes of a string.
async fn ask(sandbox: &Sandbox, code: &str) -> Result<String> {
    let execution =
        sandbox.eval(Eval::cell(code).limits(Limits::default().timeout(CALL_TIME))).await?;
    match execution.outcome {
        outcome if outcome.is_success() => {
            Ok(execution.value.unwrap_or_default().trim_matches('\'').into())
        }
        Outcome::Raised(exception) => bail!("{}", exception.message),
        outcome => bail!("the guest's code ended as {outcome:?}"),
    }
}
