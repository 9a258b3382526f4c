//! Runs tests on each engine, and counts them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Instant;

use serde_json::{Value, json};

use crate::world::{Skip, World};
use crate::{Test, power, slow};

const ENGINES: [&str; 2] = ["builtin", "firecracker"];

enum Verdict {
    Passed,
    Failed(String),
    Skipped(&'static str),
}

/// For each engine: passed, failed and skipped.
type Counts = [[usize; 3]; ENGINES.len()];

/// Each test comes with whether it runs on XFS.
pub fn run_all<'a>(tests: impl Iterator<Item = (&'a Test, bool)>) -> ExitCode {
    if let Some(note) = power::note() {
        let (counts, cuts) = serde_json::from_value(note).unwrap();
        return summarise(cut_power(counts, cuts));
    }
    let lists: Vec<String> = std::env::args().skip(1).collect();
    let (left_out, filters): (Vec<_>, Vec<_>) =
        lists.iter().flat_map(|list| list.split(',')).partition(|it| it.starts_with('!'));
    let is_chosen = |name: &str| {
        (filters.is_empty() || filters.iter().any(|it| name.contains(it)))
            && !left_out.iter().any(|it| name.contains(&it[1..]))
    };
    let required = std::env::var("WARMFORK_REQUIRE_ENGINES").unwrap_or_default();
    let required: Vec<_> =
        required.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    assert!(
        required.iter().all(|name| ENGINES.contains(name)),
        "no such engine among {required:?}"
    );
    let judge_on = |world: &World, function: &str, test: &mut dyn FnMut()| match world.absence() {
        Some(reason) if required.contains(&world.engine) => {
            Verdict::Failed(format!(": it is required, and {reason}"))
        }
        Some(reason) => Verdict::Skipped(reason),
        None => judge(|| {
            if filters.is_empty() {
                slow::skip_if_slow(function);
            }
            test()
        }),
    };

    let (worlds, mut counts) = (World::for_engines(ENGINES), Counts::default());
    for ((function, test), is_on_xfs) in tests {
        for world in &worlds {
            let name =
                format!("{function}{} [{}]", if is_on_xfs { " on xfs" } else { "" }, world.engine);
            if is_chosen(&name) {
                let started = Instant::now();
                let verdict = judge_on(world, function, &mut || {
                    test(if is_on_xfs { world.on_xfs() } else { world })
                });
                println!(
                    "test {name} ... {} ({} s)",
                    count(&mut counts, world.engine, verdict),
                    started.elapsed().as_secs()
                );
            }
        }
    }
    let mut cuts = Vec::new();
    for world in worlds.iter().filter(|it| is_chosen(&format!("{} [{}]", power::NAME, it.engine))) {
        match judge_on(world, power::NAME, &mut || cuts.extend(power::plan(world))) {
            Verdict::Passed => {}
            verdict => report_power(&mut counts, world.engine, verdict),
        }
    }
    summarise(cut_power(counts, cuts))
}

/// It returns only in the process that finds no cut left to make.
fn cut_power(mut counts: Counts, mut cuts: Vec<Value>) -> Counts {
    while let Some(cut) = cuts.first_mut() {
        let (engine, is_made) =
            (cut["engine"].as_str().unwrap().to_owned(), !cut["facts"].is_null());
        let verdict = judge(|| if is_made { power::after(cut) } else { power::before(cut) });
        match verdict {
            Verdict::Passed if !is_made => power::cut(&json!([counts, cuts])),
            Verdict::Passed => drop(cuts.remove(0)),
            _ => cuts.retain(|cut| cut["engine"] != engine),
        }
        if cuts.iter().all(|cut| cut["engine"] != engine) {
            report_power(&mut counts, &engine, verdict);
        }
    }
    counts
}

fn report_power(counts: &mut Counts, engine: &str, verdict: Verdict) {
    println!("test {} [{engine}] ... {}", power::NAME, count(counts, engine, verdict));
}

fn judge(test: impl FnOnce()) -> Verdict {
    match catch_unwind(AssertUnwindSafe(test)).map_err(|panic| panic.downcast::<Skip>()) {
        Ok(()) => Verdict::Passed,
        Err(Ok(skip)) => Verdict::Skipped(skip.0),
        Err(Err(_)) => Verdict::Failed(String::new()),
    }
}

/// Returns the words for it.
fn count(counts: &mut Counts, engine: &str, verdict: Verdict) -> String {
    let (column, words) = match verdict {
        Verdict::Passed => (0, "ok".into()),
        Verdict::Failed(reason) => (1, format!("FAILED{reason}")),
        Verdict::Skipped(reason) => (2, format!("SKIPPED: {reason}")),
    };
    counts[ENGINES.iter().position(|known| *known == engine).unwrap()][column] += 1;
    words
}

fn summarise(counts: Counts) -> ExitCode {
    for (engine, [passed, failed, skipped]) in ENGINES.iter().zip(counts) {
        println!(
            "on the {engine} engine, {passed} passed, {failed} failed and {skipped} were skipped"
        );
    }
    let [passed, failed, skipped] =
        [0, 1, 2].map(|column| counts.iter().map(|it| it[column]).sum::<usize>());
    println!("{passed} passed, {failed} failed, {skipped} skipped");
    ExitCode::from(u8::from(failed > 0))
}
