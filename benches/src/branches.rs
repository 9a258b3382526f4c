//! The measures of one branch.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::api::Client;
use crate::measures::{Trial, timed};
use crate::report::{Figure, median};

/// How many sources the pause of a quiet guest is the median of.
const PAUSES: usize = 3;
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
/// One word of each page, which dirties them far faster than they can be copied.
const START_REWRITING: &str = r#"exec('''
import threading, numpy
def rewrite():
    while True:
        numpy.bench_dirty[::512] += 1
threading.Thread(target=rewrite, daemon=True).start()
''', {})"#;

pub fn pause(trial: &mut Trial) -> Result<()> {
    let mut client = Client::connect(trial.target)?;
    let source = dirty_source(trial, &mut client, DIRTY_WORDS)?;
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

pub fn branch(trial: &mut Trial) -> Result<()> {
    let mut client = Client::connect(trial.target)?;
    let source = dirty_source(trial, &mut client, DIRTY_WORDS)?;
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

pub fn pause_by_dirty_size(trial: &mut Trial) -> Result<()> {
    let mut client = Client::connect(trial.target)?;
    let cases = [
        (Figure::Pause16, 16),
        (Figure::Pause256, 256),
        (Figure::Busy16, 16),
        (Figure::Busy256, 256),
    ];
    for (figure, mib) in cases {
        let mut pauses = Vec::new();
        let is_busy = matches!(figure, Figure::Busy16 | Figure::Busy256);
        for _ in 0..if is_busy { 1 } else { PAUSES } {
            let source = dirty_source(trial, &mut client, mib << 17)?;
            trial.settle()?;
            if is_busy {
                client.expect(&source, START_REWRITING, "None")?;
            }
            let (tag, pause) = trial.branch(&mut client, &source)?;
            pauses.push(pause);
            trial.delete(&mut client, &source)?;
            trial.delete_snapshot(&mut client, &tag)?;
        }
        trial.figures.push((figure, median(&pauses)));
    }
    Ok(())
}

fn dirty_source(trial: &mut Trial, client: &mut Client, words: u64) -> Result<String> {
    let id = trial.first_answer(client, &trial.target.tag)?;
    let dirty = format!("setattr(numpy, 'bench_dirty', numpy.arange({words}, dtype='u8'))");
    client.expect(&id, &dirty, "None")?;
    Ok(id)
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
