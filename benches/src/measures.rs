//! Takes the measures that the crate's documentation defines.

use std::thread;
use std::time::{Instant, SystemTime};

use anyhow::{Result, ensure};

use crate::api::{Client, Unsupported};
use crate::report::{Figure, Report, median};
use crate::target::{PEER, Target};
use crate::{branches, host, pools, tree};

const QUESTION: &str = "numpy.zeros(5).tolist()";
const ANSWER: &str = "[0.0, 0.0, 0.0, 0.0, 0.0]";
pub const SINGLE_CHILDREN: usize = 7;
const MOST_CONNECTIONS: usize = 100;

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum Measure {
    First,
    Eval,
    Exec,
    Delete,
    Fan25,
    Memory,
    Fan10,
    Fan100,
    Fan1000,
    Pause,
    Branch,
    Dirty,
    Tree,
    Pool,
}

/// One run on one target. Measures that come from the same children are taken together.
pub fn take(target: &Target, wanted: &[Measure], report: &mut Report, is_first_run: bool) {
    use Measure::*;
    type Experiment = fn(&mut Trial) -> Result<()>;
    let experiments: [(&str, &[Measure], Experiment); 10] = [
        ("single children", &[First, Eval, Exec, Delete], single_children),
        ("fan25", &[Fan25, Memory], whole_lives_of_25),
        ("fan10", &[Fan10], |it| fan_out(it, 10, [Figure::Fan10, Figure::Memory10])),
        ("fan100", &[Fan100], |it| fan_out(it, 100, [Figure::Fan100, Figure::Memory100])),
        ("fan1000", &[Fan1000], |it| fan_out(it, 1000, [Figure::Fan1000, Figure::Memory1000])),
        ("pause", &[Pause], branches::pause),
        ("branch", &[Branch], branches::branch),
        ("dirty", &[Dirty], branches::pause_by_dirty_size),
        ("tree", &[Tree], tree::deep_chain),
        ("pool", &[Pool], pools::first_from_a_pool),
    ];
    let mut warm = false;
    for (name, measures, experiment) in experiments {
        let is_ours_alone = matches!(measures, [Dirty | Tree | Pool]);
        if !measures.iter().any(|measure| wanted.contains(measure))
            || is_ours_alone && target.name == PEER
        {
            continue;
        }
        let mut trial = Trial {
            target,
            sandboxes: Vec::new(),
            snapshots: Vec::new(),
            figures: Vec::new(),
            settled: true,
            untouched_kib: None,
        };
        let warmed = if warm { Ok(()) } else { trial.warm_up(is_first_run) };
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
                eprintln!("bench: {figure:?} {value:.2}");
                report.record(target.name, figure, value);
            }
        }
    }
}

/// One experiment's figures, and what it has made and must remove even if it fails.
pub struct Trial<'a> {
    pub target: &'a Target,
    sandboxes: Vec<String>,
    snapshots: Vec<String>,
    pub figures: Vec<(Figure, f64)>,
    settled: bool,
    /// The host's memory before the target's very first fork.
    untouched_kib: Option<u64>,
}

impl Trial<'_> {
    fn warm_up(&mut self, is_first_run: bool) -> Result<()> {
        self.settle()?;
        self.untouched_kib = is_first_run.then(host::memory_kib).transpose()?;
        let figures = single_child(self)?;
        let first = figures.iter().find(|&&(figure, _)| is_first_run && figure == Figure::First);
        self.figures.extend(first.map(|&(_, time)| (Figure::FirstCold, time)));
        Ok(())
    }

    pub fn settle(&mut self) -> Result<()> {
        self.settled &= host::settle()?;
        Ok(())
    }

    fn create(&mut self, client: &mut Client, tag: &str, count: usize) -> Result<Vec<String>> {
        let ids = client.create(tag, count)?;
        self.sandboxes.extend(ids.iter().cloned());
        Ok(ids)
    }

    pub fn first_answer(&mut self, client: &mut Client, tag: &str) -> Result<String> {
        let id = self.create(client, tag, 1)?.remove(0);
        client.expect(&id, QUESTION, ANSWER)?;
        Ok(id)
    }

    /// Gives the new snapshot's tag, and the pause that the server reports.
    pub fn branch(&mut self, client: &mut Client, source: &str) -> Result<(String, f64)> {
        let tag = format!("bench-{:x}", SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
        let pause = client.branch(source, &tag)?;
        self.snapshots.push(tag.clone());
        Ok((tag, pause))
    }

    pub fn delete(&mut self, client: &mut Client, id: &str) -> Result<()> {
        self.sandboxes.retain(|made| made != id);
        client.delete(id)
    }

    pub fn delete_snapshot(&mut self, client: &mut Client, tag: &str) -> Result<()> {
        self.snapshots.retain(|made| made != tag);
        client.delete_snapshot(tag)
    }

    fn clean_up(&mut self) -> Result<()> {
        let mut client = Client::connect(self.target)?;
        let mut outcome = Ok(());
        for id in self.sandboxes.drain(..) {
            outcome = outcome.and(client.delete(&id));
        }
        outcome.and(self.snapshots.drain(..).rev().try_for_each(|tag| client.delete_snapshot(&tag)))
    }
}

pub fn timed<T>(step: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((step()?, start.elapsed().as_secs_f64() * 1000.0))
}

fn single_children(trial: &mut Trial) -> Result<()> {
    let mut samples = Vec::new();
    for _ in 0..SINGLE_CHILDREN {
        samples.extend(single_child(trial)?);
    }
    // No monitor stands by before a snapshot's third fork.
    let restore = samples.iter().find(|&&(figure, _)| figure == Figure::Restore);
    let whole = restore.filter(|_| trial.untouched_kib.is_some());
    trial.figures.extend(whole.map(|&(_, time)| (Figure::WholeRestore, time)));
    samples.sort_by_key(|&(figure, _)| figure);
    for alike in samples.chunk_by(|a, b| a.0 == b.0) {
        let values: Vec<_> = alike.iter().map(|&(_, value)| value).collect();
        trial.figures.push((alike[0].0, median(&values)));
    }
    if let Some(before) = trial.untouched_kib {
        trial.figures.push((Figure::Idle, (host::memory_kib()? as f64 - before as f64) / 1024.0));
    }
    Ok(())
}

fn single_child(trial: &mut Trial) -> Result<Vec<(Figure, f64)>> {
    let target = trial.target;
    let mut client = Client::connect(target)?;
    let phases_before = (target.name != PEER).then(|| client.fork_phases()).transpose()?;
    trial.settle()?;
    let (exits_before, faults_before) = (host::vm_exits(), host::page_faults()?);
    let cpu_before = host::cpu_ms();
    let (id, first) = timed(|| trial.first_answer(&mut client, &target.tag))?;
    let exits =
        host::vm_exits().zip(exits_before).and_then(|(now, before)| now.checked_sub(before));
    let faults = host::page_faults()? - faults_before;

    let ((), eval) = timed(|| client.expect(&id, QUESTION, ANSWER))?;
    let ((), exec) = timed(|| client.exec(&id, "true"))?;
    let ((), delete) = timed(|| trial.delete(&mut client, &id))?;
    // Its teardown and the preparing of the next are counted too.
    trial.settle()?;
    let cpu = host::cpu_ms().zip(cpu_before).map(|(now, before)| now - before);

    let mut figures = vec![
        (Figure::First, first),
        (Figure::Eval, eval),
        (Figure::Exec, exec),
        (Figure::Delete, delete),
        (Figure::Faults, faults as f64),
    ];
    if let Some(before) = phases_before {
        let after = client.fork_phases()?;
        let [restore, resume, renew] = [0, 1, 2].map(|phase| after[phase] - before[phase]);
        ensure!(restore > 0.0 && renew > 0.0, "its metrics do not show the fork");
        figures.extend([
            (Figure::Restore, restore),
            (Figure::Resume, resume),
            (Figure::Renew, renew),
            (Figure::Floor, restore + eval),
        ]);
    }
    figures.extend(exits.map(|exits| (Figure::Exits, exits as f64)));
    figures.extend(cpu.map(|cpu| (Figure::Cpu, cpu)));
    Ok(figures)
}

/// These children live until the host has settled, so work that a server puts off is done.
fn whole_lives_of_25(trial: &mut Trial) -> Result<()> {
    const COUNT: usize = 25;
    trial.settle()?;
    let (cpu_before, faults_before) = (host::cpu_ms(), host::page_faults()?);
    fan_out(trial, COUNT, [Figure::Fan25, Figure::Memory])?;
    trial.clean_up()?;
    trial.settle()?;
    let cpu = host::cpu_ms().zip(cpu_before).map(|(now, before)| now - before);
    let faults = host::page_faults()? - faults_before;
    trial.figures.push((Figure::Faults25, faults as f64 / COUNT as f64));
    trial.figures.extend(cpu.map(|cpu| (Figure::Cpu25, cpu / COUNT as f64)));
    Ok(())
}

fn fan_out(trial: &mut Trial, count: usize, [time, memory]: [Figure; 2]) -> Result<()> {
    let (target, connections) = (trial.target, count.min(MOST_CONNECTIONS));
    let mut clients =
        (0..connections).map(|_| Client::connect(target)).collect::<Result<Vec<_>>>()?;
    trial.settle()?;
    let before = host::memory_kib()?;
    let ((), all_answered) = timed(|| {
        let ids = trial.create(&mut clients[0], &target.tag, count)?;
        thread::scope(|scope| {
            let ask = |(client, ids): (&mut Client, &[String])| {
                ids.iter().try_for_each(|id| client.expect(id, QUESTION, ANSWER))
            };
            let shares = clients.iter_mut().zip(ids.chunks(count.div_ceil(connections)));
            let calls: Vec<_> = shares.map(|share| scope.spawn(move || ask(share))).collect();
            calls.into_iter().try_for_each(|call| call.join().expect("a call does not panic"))
        })
    })?;
    // Work that a server puts off until after the answers is counted too. Hundreds of idle
    // guests may well keep a host from going quiet, so that is not remarked on.
    trial.settled &= host::settle()? || count > 100;
    let growth_mib = (host::memory_kib()? as f64 - before as f64) / 1024.0;
    trial.figures.extend([(time, all_answered), (memory, growth_mib / count as f64)]);
    Ok(())
}
