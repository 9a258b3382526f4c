//! Takes the measures that the crate's documentation defines.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};

use crate::api::{Client, Unsupported};
use crate::host;
use crate::report::{Figure, Report, median};
use crate::target::Target;

const QUESTION: &str = "numpy.zeros(5).tolist()";
const ANSWER: &str = "[0.0, 0.0, 0.0, 0.0, 0.0]";
const SINGLE_CHILDREN: usize = 7;
const FAN: usize = 25;

/// 64 MiB of them, so that no page is zero or like another.
const DIRTY_WORDS: u64 = 8 << 20;

/// Reads both clocks: an engine may stop the monotonic one, and set the time when it resumes.
/// forkd evaluates one expression, with fresh globals, so state is kept on the numpy module.
const START_HEARTBEAT: &str = r#"exec('''
import threading, time, numpy
def beat():
    last = time.monotonic(), time.time()
    while True:
        time.sleep(0.002)
        now = time.monotonic(), time.time()
        numpy.bench_gap = max(numpy.bench_gap, now[0] - last[0], now[1] - last[1])
        last = now
numpy.bench_gap = 0.0
threading.Thread(target=beat, daemon=True).start()
''', {})"#;
const RESET_HEARTBEAT: &str = "setattr(numpy, 'bench_gap', 0.0)";
const READ_HEARTBEAT_MS: &str = "numpy.bench_gap * 1000";

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum Measure {
    First,
    Eval,
    Exec,
    Delete,
    Fan25,
    Memory,
    Pause,
    Branch,
}

/// One run on one target. Measures that come from the same children are taken together.
pub fn take(target: &Target, wanted: &[Measure], report: &mut Report) {
    use Measure::*;
    type Experiment = fn(&mut Trial) -> Result<()>;
    let experiments: [(&str, &[Measure], Experiment); 4] = [
        ("single children", &[First, Eval, Exec, Delete], single_children),
        ("fan25", &[Fan25, Memory], fan_out),
        ("pause", &[Pause], pause),
        ("branch", &[Branch], branch),
    ];
    let mut warm = false;
    for (name, measures, experiment) in experiments {
        if !measures.iter().any(|measure| wanted.contains(measure)) {
            continue;
        }
        let mut trial = Trial {
            target,
            sandboxes: Vec::new(),
            snapshot: None,
            figures: Vec::new(),
            settled: true,
        };
        let warmed = if warm { Ok(()) } else { single_child(&mut trial).map(drop) };
        warm = true;
        let outcome = warmed.and_then(|()| experiment(&mut trial));
        match outcome.and(trial.clean_up()) {
            Ok(()) => {}
            Err(error) if error.is::<Unsupported>() => {
                report.note(format!("{}: {error}", target.name))
            }
            Err(error) => report.problems.push(format!("{}, {name}: {error:#}", target.name)),
        }
        if !trial.settled {
            report.note(format!("{}, {name}: the host did not go idle", target.name));
        }
        for (figure, value) in trial.figures {
            if wanted.contains(&figure.measure()) {
                report.record(target.name, figure, value);
            }
        }
    }
}

/// One experiment's figures, and what it has made and must remove even if it fails.
struct Trial<'a> {
    target: &'a Target,
    sandboxes: Vec<String>,
    snapshot: Option<String>,
    figures: Vec<(Figure, f64)>,
    settled: bool,
}

impl Trial<'_> {
    fn settle(&mut self) -> Result<()> {
        self.settled &= host::settle()?;
        Ok(())
    }

    fn create(&mut self, client: &mut Client, tag: &str, count: usize) -> Result<Vec<String>> {
        let ids = client.create(tag, count)?;
        self.sandboxes.extend(ids.iter().cloned());
        Ok(ids)
    }

    fn first_answer(&mut self, client: &mut Client, tag: &str) -> Result<String> {
        let id = self.create(client, tag, 1)?.remove(0);
        client.expect(&id, QUESTION, ANSWER)?;
        Ok(id)
    }

    fn dirty_source(&mut self, client: &mut Client) -> Result<String> {
        let id = self.first_answer(client, &self.target.tag)?;
        let dirty =
            format!("setattr(numpy, 'bench_dirty', numpy.arange({DIRTY_WORDS}, dtype='u8'))");
        client.expect(&id, &dirty, "None")?;
        Ok(id)
    }

    /// Gives the new snapshot's tag, and the pause that the server reports.
    fn branch(&mut self, client: &mut Client, source: &str) -> Result<(String, f64)> {
        let tag = format!("bench-{:x}", SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
        let pause = client.branch(source, &tag)?;
        self.snapshot = Some(tag.clone());
        Ok((tag, pause))
    }

    fn clean_up(&mut self) -> Result<()> {
        let mut client = Client::connect(self.target)?;
        let mut outcome = Ok(());
        for id in &self.sandboxes {
            outcome = outcome.and(client.delete(id));
        }
        outcome.and(self.snapshot.iter().try_for_each(|tag| client.delete_snapshot(tag)))
    }
}

fn timed<T>(step: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((step()?, start.elapsed().as_secs_f64() * 1000.0))
}

fn single_children(trial: &mut Trial) -> Result<()> {
    let mut samples = Vec::new();
    for _ in 0..SINGLE_CHILDREN {
        samples.extend(single_child(trial)?);
    }
    samples.sort_by_key(|&(figure, _)| figure);
    for alike in samples.chunk_by(|a, b| a.0 == b.0) {
        let values: Vec<_> = alike.iter().map(|&(_, value)| value).collect();
        trial.figures.push((alike[0].0, median(&values)));
    }
    Ok(())
}

fn single_child(trial: &mut Trial) -> Result<Vec<(Figure, f64)>> {
    let target = trial.target;
    let mut client = Client::connect(target)?;
    trial.settle()?;
    let (exits_before, faults_before) = (host::vm_exits(), host::page_faults()?);
    let (id, first) = timed(|| trial.first_answer(&mut client, &target.tag))?;
    let exits =
        host::vm_exits().zip(exits_before).and_then(|(now, before)| now.checked_sub(before));
    let faults = host::page_faults()? - faults_before;

    let ((), eval) = timed(|| client.expect(&id, QUESTION, ANSWER))?;
    let ((), exec) = timed(|| client.exec(&id, "true"))?;
    let ((), delete) = timed(|| client.delete(&id))?;
    trial.sandboxes.pop();

    let mut figures = vec![
        (Figure::First, first),
        (Figure::Eval, eval),
        (Figure::Exec, exec),
        (Figure::Delete, delete),
        (Figure::Faults, faults as f64),
    ];
    figures.extend(exits.map(|exits| (Figure::Exits, exits as f64)));
    Ok(figures)
}

fn fan_out(trial: &mut Trial) -> Result<()> {
    let target = trial.target;
    let mut clients = (0..FAN).map(|_| Client::connect(target)).collect::<Result<Vec<_>>>()?;
    trial.settle()?;
    let before = host::memory_kib()?;
    let ((), all_answered) = timed(|| {
        let ids = trial.create(&mut clients[0], &target.tag, FAN)?;
        thread::scope(|scope| {
            let ask = |(client, id): (&mut Client, &String)| client.expect(id, QUESTION, ANSWER);
            let calls: Vec<_> =
                clients.iter_mut().zip(&ids).map(|pair| scope.spawn(move || ask(pair))).collect();
            calls.into_iter().try_for_each(|call| call.join().expect("a call does not panic"))
        })
    })?;
    // Work that a server puts off until after the answers is counted too. Twenty-five idle guests
    // may well keep a host from going quiet, so that is not remarked on.
    host::settle()?;
    let growth_mib = (host::memory_kib()? as f64 - before as f64) / 1024.0;
    trial
        .figures
        .extend([(Figure::Fan25, all_answered), (Figure::Memory, growth_mib / FAN as f64)]);
    Ok(())
}

fn pause(trial: &mut Trial) -> Result<()> {
    let mut client = Client::connect(trial.target)?;
    let source = trial.dirty_source(&mut client)?;
    trial.settle()?;
    // After settling, because the heartbeat keeps the host from going idle.
    client.expect(&source, START_HEARTBEAT, "None")?;
    let let_it_beat = || thread::sleep(Duration::from_millis(100));
    let_it_beat();
    client.expect(&source, RESET_HEARTBEAT, "None")?;
    let (_, reported) = trial.branch(&mut client, &source)?;
    let_it_beat();
    let gap: f64 = client.eval(&source, READ_HEARTBEAT_MS)?.parse().context("the heartbeat")?;
    trial.figures.extend([(Figure::Pause, reported), (Figure::Heartbeat, gap)]);
    ensure!(agree(reported, gap), "pause_ms is {reported}, but the guest saw a gap of {gap:.1} ms");
    Ok(())
}

/// The gap also holds one beat, and the guest's wait for a CPU on either side of the pause.
fn agree(reported_ms: f64, gap_ms: f64) -> bool {
    gap_ms > 0.0 && (gap_ms - reported_ms).abs() <= 0.25 * reported_ms + 25.0
}

fn branch(trial: &mut Trial) -> Result<()> {
    let mut client = Client::connect(trial.target)?;
    let source = trial.dirty_source(&mut client)?;
    trial.settle()?;
    let (child, answered) = timed(|| {
        let (tag, _) = trial.branch(&mut client, &source)?;
        trial.first_answer(&mut client, &tag)
    })?;
    let sum = DIRTY_WORDS * (DIRTY_WORDS - 1) / 2;
    for id in [child, source] {
        client.expect(&id, "int(numpy.bench_dirty.sum())", &sum.to_string())?;
    }
    trial.figures.push((Figure::Branch, answered));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::agree;

    #[test]
    fn a_pause_that_the_heartbeat_does_not_bear_out_is_refused() {
        assert!(agree(250.0, 270.0) && agree(3.0, 9.0));
        assert!(!agree(5.0, 250.0), "understated");
        assert!(!agree(250.0, 4.0), "unseen");
        assert!(!agree(3.0, 0.0), "no heartbeat");
    }
}
