//! Showing that slow work goes on: by a spinner on a terminal, and by plain lines in a pipe.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

const QUIET_TIME: Duration = Duration::from_secs(2);
const LINE_PERIOD: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(100);

static SPINNER: Mutex<Option<ProgressBar>> = Mutex::new(None);
static IS_OVER: AtomicBool = AtomicBool::new(false);

/// Shown until it is dropped.
pub struct Progress(Option<(Sender<()>, JoinHandle<()>)>);

impl Progress {
    /// `work` is a phrase such as "building".
    pub fn of(work: &'static str) -> Self {
        Self::shown(work, true)
    }

    /// For work that may be the user's code, whose standard error a pipe should get unmixed.
    pub fn on_a_terminal(work: &'static str) -> Self {
        Self::shown(work, false)
    }

    fn shown(work: &'static str, uses_pipes: bool) -> Self {
        let ((stop, stopped), started) = (mpsc::channel(), Instant::now());
        let goes_on = move |wait| stopped.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
        let show = thread::spawn(move || {
            let mut wait = QUIET_TIME;
            while goes_on(wait) {
                let mut spinner = spinner();
                if IS_OVER.load(Ordering::Relaxed) {
                    break;
                } else if has_terminal() {
                    spinner.get_or_insert_with(|| new_spinner(work, started)).tick();
                    wait = TICK;
                } else if uses_pipes {
                    let seconds = started.elapsed().as_secs();
                    let _ = writeln!(io::stderr(), "warmfork: still {work}, after {seconds} s");
                    wait = LINE_PERIOD;
                }
            }
            spinner().take().inspect(ProgressBar::finish_and_clear);
        });
        Self(Some((stop, show)))
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((stop, show)) = self.0.take() {
            drop(stop);
            let _ = show.join();
        }
    }
}

/// For good, since the user's code may leave a line unfinished.
pub fn end() {
    if !IS_OVER.swap(true, Ordering::Relaxed) {
        spinner().take().inspect(ProgressBar::finish_and_clear);
    }
}

/// Keeps any spinner out of what `write` prints.
pub fn around<T>(write: impl FnOnce() -> T) -> T {
    match &*spinner() {
        Some(spinner) => spinner.suspend(write),
        None => write(),
    }
}

/// Standard error, for the log.
pub struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        around(|| io::stderr().write_all(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn has_terminal() -> bool {
    io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|name| name != "dumb")
}

fn new_spinner(work: &'static str, started: Instant) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg}, {elapsed}");
    let spinner = ProgressBar::new_spinner().with_style(style.expect("it is a constant"));
    spinner.with_message(work).with_elapsed(started.elapsed())
}

fn spinner() -> MutexGuard<'static, Option<ProgressBar>> {
    crate::lock(&SPINNER)
}
