//! Black-box benchmarks over forkd's REST API: warmfork on each engine, beside any forkd server.
//!
//! Every target gets the same requests and has its answers checked. Guests have 512 MiB and two
//! vCPUs, with Python and numpy loaded. No child is started before its request, but
//! in `pool`. *The answer* is
//! that of `numpy.zeros(5).tolist()`.
//!
//! | Measure | From, to |
//! |---|---|
//! | `first` | a create request, to the new child's answer |
//! | `restore`, `resume`, `renew` | warmfork only: those phases of `first`, by its metrics. `wholerestore` is of its second fork, for which no monitor stands by |
//! | `floor` | `restore` plus `eval` |
//! | `eval` | the same call to that child again, to its answer |
//! | `exec` | a request to run `true` in that child, to the reply |
//! | `delete` | the request to delete that child, to the reply |
//! | `fan25` | one create request for 25, to the last of 25 answers, asked for at once |
//! | `memory` | the host's growth per child, from before `fan25` until it has settled after it |
//! | `fan10`, `fan100`, `fan1000` | those two for so many children, who are asked over at most 100 connections |
//! | `cpu` | all CPU time of the host from before `first` until it has settled after `delete` |
//! | `cpu25`, `faults25` | all CPU time and page faults of the host for each child, from before `fan25` until it has settled after their deletes |
//! | `idle` | the host's growth from before a server's first fork until after its eighth delete |
//! | `pause` | the `pause_ms` of a diff branch, 64 MiB dirty, checked against a guest's heartbeat |
//! | `branch` | the request for such a branch, to the answer of the new snapshot's first child |
//! | `dirty` | warmfork only: `pause` with 16 and with 256 MiB dirty, in a quiet guest and in a busy one that rewrites them without end |
//! | `pool` | warmfork only: `first` with an empty pool, and with one of one ready child, in turns |
//! | `tree` | warmfork only: `first` for the root and the leaf of a chain 100 deep, and the store's growth over the bytes that differ from link to link |
//!
//! - In one run the first four are each the median of seven children. One child before them is
//!   not counted: it pays for what a server does only once. With several runs the targets take
//!   turns, and the report gives the median, the least and the most.
//! - Connections are opened beforehand and kept alive, with `TCP_NODELAY`.
//! - Before each timed create or branch the host is left to go idle, so that nobody is charged for the
//!   teardown of what came before.
//! - `memory` is the sum of the anonymous, shared, slab, stack, page table (nested ones too),
//!   vmalloc and per-CPU lines of `/proc/meminfo`. Being host-wide, it counts the daemon, any other
//!   process that serves the children, the kernel, and files on tmpfs, where the data folder is.
//! - `exits` are KVM's count of VM exits, and `faults` are the host's page faults, each over the
//!   span of `first`. `exits` needs root, and debugfs mounted.
//! - `heartbeat` is the longest gap that a thread in the guest, waking every 2 ms, saw during the
//!   `pause` branch. If it is far from `pause_ms`, the benchmark fails. `branch` is timed on another
//!   source, which has no such thread.
//!
//! The host's counters mean something only for a peer on this host.

mod api;
mod branches;
mod crowd;
mod host;
mod http;
pub mod ladder;
mod measures;
mod options;
mod pools;
mod report;
mod target;
mod tree;
mod upload;

use std::path::Path;

use anyhow::{Context, Result};
use clap::ValueEnum;

pub use host::stop;
use measures::Measure;
pub use options::Options;
use report::Report;
pub use target::use_firecracker;
use target::{Engine, Target};

/// Sets the targets up, and takes the measures. One that fails is a problem in the report.
fn run(options: &Options, warmfork: &Path) -> Result<Report> {
    let targets = start_targets(options, warmfork)?;
    let mut usual = Measure::value_variants().to_vec();
    usual.retain(|measure| !matches!(measure, Measure::Fan100 | Measure::Fan1000));
    let wanted = if options.measures.is_empty() { &usual } else { &options.measures };
    let mut report = Report::new(targets.iter().map(|target| target.name), options.runs);
    for run in 1..=options.runs {
        for target in &targets {
            eprintln!("bench: measuring {}, run {run} of {}", target.name, options.runs);
            measures::take(target, wanted, &mut report, run == 1);
        }
    }
    Ok(report)
}

fn start_targets(options: &Options, warmfork: &Path) -> Result<Vec<Target>> {
    let mut targets = Vec::new();
    if let (Some(url), Some(tag)) = (&options.peer_url, &options.peer_tag) {
        let peer = Target::peer(url, tag, options.peer_start.as_deref());
        targets.push(peer.context("cannot use the peer")?);
    }
    for engine in options.chosen_engines() {
        let failure = || format!("cannot start warmfork on {}", engine.name());
        let target =
            Target::warmfork(warmfork, engine, &options.data_parent).with_context(failure)?;
        let large = options.large.map(|memory_mib| target.enlarged(warmfork, engine, memory_mib));
        targets.extend([target].into_iter().chain(large.transpose().with_context(failure)?));
    }
    Ok(targets)
}
