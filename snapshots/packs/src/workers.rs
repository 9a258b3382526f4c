//! Work on several cores, with results in order.

use std::sync::mpsc;
use std::thread;

use crate::Error;

/// Each holds a part in memory.
const MAX_WORKERS: usize = 4;

/// Gives `take` each job's index and result. A worker waits until its result is taken, which
/// bounds memory, and stops at its first result after an error.
pub(crate) fn in_order<Job: Sync, Done: Send>(
    jobs: &[Job],
    work: impl Fn(&Job) -> Result<Done, Error> + Sync,
    mut take: impl FnMut(usize, Done) -> Result<(), Error>,
) -> Result<(), Error> {
    let count = thread::available_parallelism().map_or(1, usize::from).clamp(2, MAX_WORKERS);
    thread::scope(|scope| {
        let start = |first| {
            let ((sender, results), work) = (mpsc::sync_channel(0), &work);
            let mut own = jobs.iter().skip(first).step_by(count);
            scope.spawn(move || own.all(|job| sender.send(work(job)).is_ok()));
            results
        };
        let results: Vec<_> = (0..count).map(start).collect();
        (0..jobs.len()).try_for_each(|index| {
            take(
                index,
                results[index % count].recv().expect("a worker ends early only by a panic")?,
            )
        })
    })
}
