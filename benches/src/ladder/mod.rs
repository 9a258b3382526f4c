//! A warm run to its result on each rung, over REST, beside the ways that Python starts without one.
//!
//! The `forkserver` and `container` rungs, and what they are compared with, have numpy and pandas
//! loaded and compute with both. The others print a product. Every answer is checked.
//!
//! Each subject is timed in two ways: with a rest before each run, and back to back, where the cost
//! of making and ending children shows. Subjects take turns, and a figure is the median of all turns.

mod baselines;
mod calls;

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::{Value, json};

use crate::Options;
use crate::api::Client;
use crate::measures::timed;
use crate::report::{line_up, median};
use crate::target::{Engine, Target};

const SCIENCE: &str =
    "import numpy, pandas\nprint(int(numpy.arange(4).sum()) * len(pandas.__name__) + 6)";
const PLAIN: &str = "print(6 * 7)";
const ANSWER: &str = "42\n";
const TURNS: u32 = 5;
const REST: Duration = Duration::from_millis(30);
const CYCLES: &str = "a loop of create, eval and delete on forkserver";
/// A loop is timed as a whole, so that the work that each cycle leaves to the next is counted.
const CYCLES_IN_A_RUN: usize = 50;
/// Each rung, a baseline, and the most that it may take of that.
const GOALS: [(&str, &str, f64); 6] = [
    (CYCLES, baselines::BARE_FORKS, 5.0),
    ("forkserver", baselines::COLD_SCIENCE, 0.02),
    ("forkserver", baselines::MULTIPROCESSING, 1.0),
    ("container", baselines::COLD_CONTAINER, 0.05),
    ("wasm", baselines::COLD_PLAIN, 0.5),
    ("monty", baselines::COLD_PLAIN, 0.1),
];

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum Rung {
    Monty,
    Wasm,
    Forkserver,
    Container,
    Microvm,
}

/// Something to time, which gives the milliseconds of one checked run.
struct Subject<'a> {
    name: String,
    runs_in_a_turn: usize,
    run: Box<dyn FnMut() -> Result<f64> + 'a>,
}

/// Returns the report as a table, and as JSON.
pub fn run(options: &Options, rungs: &[Rung], warmfork: &Path) -> Result<(String, Value)> {
    let lower = Target::serve("lower rungs", warmfork, &options.data_parent)?;
    let engines = if rungs.contains(&Rung::Microvm) { Engine::installed() } else { Vec::new() };
    let start = |engine| Target::warmfork(warmfork, engine, &options.data_parent);
    let microvms = engines.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    let mut requests: Vec<_> = microvms
        .iter()
        .map(|it| {
            (format!("microvm, {}", it.name), it, json!({"snapshot_tag": it.tag, "code": PLAIN}))
        })
        .collect();
    let mut subjects = Vec::new();
    for rung in rungs.iter().filter(|rung| **rung != Rung::Microvm) {
        let name = rung.to_possible_value().context("a rung has a name")?.get_name().to_owned();
        let mut request = json!({"rung": name, "code": PLAIN});
        if matches!(rung, Rung::Forkserver | Rung::Container) {
            eprintln!("bench: building a snapshot on {name}");
            let build = json!({"tag": name, "rung": name, "packages": ["python3-pandas"], "preload": ["pandas"]});
            Client::connect(&lower)?.call("POST", "/v1/snapshots", Some(build))?;
            request = json!({"snapshot_tag": name, "code": SCIENCE});
        }
        for (_, baseline, _) in GOALS.iter().filter(|(of, ..)| *of == name) {
            if !subjects.iter().any(|subject: &Subject| subject.name == *baseline) {
                subjects.push(baselines::subject(baseline, &options.python, &lower)?);
            }
        }
        requests.push((name, &lower, request));
    }
    for (name, target, request) in &requests {
        let (mut client, runs_in_a_turn) =
            (Client::connect(target)?, if target.tag.is_empty() { 40 } else { 2 });
        let run = move || {
            let (reply, ms) = timed(|| client.call("POST", "/v1/run", Some(request.clone())))?;
            ensure!(reply["stdout"] == ANSWER, "{name} gave {reply}");
            Ok(ms)
        };
        subjects.push(Subject { name: name.clone(), runs_in_a_turn, run: Box::new(run) });
    }

    if rungs.contains(&Rung::Forkserver) {
        subjects.push(baselines::subject(baselines::BARE_FORKS, &options.python, &lower)?);
        subjects.push(cycles(&lower)?);
    }

    let times = take_turns(&mut subjects, TURNS * options.runs)?;
    drop(subjects);
    let costs = requests
        .iter()
        .map(|(name, target, request)| Ok((name.clone(), calls::costs(target, request)?)));
    Ok(report(&times, &costs.collect::<Result<_>>()?))
}

fn cycles(target: &Target) -> Result<Subject<'_>> {
    let mut client = Client::connect(target)?;
    let mut cycle = move |_| {
        let id = client.create("forkserver", 1)?.remove(0);
        let route = format!("/v1/sandboxes/{id}/eval");
        let reply = client.call("POST", &route, Some(json!({"code": SCIENCE})))?;
        ensure!(reply["stdout"] == ANSWER, "a sandbox gave {reply}");
        client.delete(&id)
    };
    let run = move || {
        let ((), ms) = timed(|| (0..CYCLES_IN_A_RUN).try_for_each(&mut cycle))?;
        Ok(ms / CYCLES_IN_A_RUN as f64)
    };
    Ok(Subject { name: CYCLES.into(), runs_in_a_turn: 1, run: Box::new(run) })
}

/// Each subject's median after a rest, and back to back.
fn take_turns(subjects: &mut [Subject], turns: u32) -> Result<BTreeMap<String, [f64; 2]>> {
    let mut times: BTreeMap<String, [Vec<f64>; 2]> = BTreeMap::new();
    for turn in 1..=turns {
        eprintln!("bench: turn {turn} of {turns}");
        for Subject { name, runs_in_a_turn, run } in &mut *subjects {
            // The pool may have let its parent go while the others ran.
            run()?;
            for (rest, samples) in
                [REST, Duration::ZERO].into_iter().zip(times.entry(name.clone()).or_default())
            {
                for _ in 0..*runs_in_a_turn {
                    sleep(rest);
                    samples.push(run()?);
                }
            }
        }
    }
    Ok(times.into_iter().map(|(name, samples)| (name, samples.map(|it| median(&it)))).collect())
}

fn report(
    times: &BTreeMap<String, [f64; 2]>,
    costs: &BTreeMap<String, [f64; 2]>,
) -> (String, Value) {
    let ratios = GOALS.iter().filter_map(|(rung, baseline, goal)| {
        let (ours, theirs) = (times.get(*rung)?, times.get(*baseline)?);
        Some((
            format!("{rung} over {baseline} (at most {goal})"),
            [0, 1].map(|way| ours[way] / theirs[way]),
        ))
    });
    let ratios: BTreeMap<_, _> = ratios.collect();
    let table = |heading: [&str; 3], figures: &BTreeMap<String, [f64; 2]>| {
        let rows = figures
            .iter()
            .map(|(name, [a, b])| vec![name.clone(), format!("{a:.3}"), format!("{b:.3}")]);
        line_up(&[heading.map(Into::into).to_vec()].into_iter().chain(rows).collect::<Vec<_>>())
    };
    let tables = [
        table(["a run, in ms", "rested", "back to back"], times),
        table(["ratio", "rested", "back to back"], &ratios),
        table(["a callback, in ms", "in the daemon", "over REST"], costs),
    ];
    (tables.join("\n"), json!({"run_ms": times, "ratios": ratios, "callback_ms": costs}))
}
