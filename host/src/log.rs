//! A build's log: our own lines, and what its commands print.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::lock;

const TAIL_LINES: usize = 20;
const MAX_LINE_BYTES: usize = 2048;

pub(crate) type Progress = Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Log {
    progress: Progress,
    output: Arc<Mutex<Output>>,
}

#[derive(Default)]
struct Output {
    unfinished: Vec<u8>,
    tail: VecDeque<String>,
}

impl Log {
    pub fn new(progress: Progress) -> Self {
        Self { progress, output: Arc::default() }
    }

    pub fn silent() -> Self {
        Self::new(Arc::new(|_| {}))
    }

    /// A line of our own. What was printed before it is no longer the tail.
    pub fn say(&self, line: &str) {
        let mut output = lock(&self.output);
        self.end_line(&mut output);
        output.tail.clear();
        (self.progress)(&plain(line.as_bytes()));
    }

    pub fn output(&self, bytes: &[u8]) {
        let mut output = lock(&self.output);
        for &byte in bytes {
            if !b"\n\r".contains(&byte) {
                output.unfinished.push(byte);
            }
            if b"\n\r".contains(&byte) || output.unfinished.len() >= MAX_LINE_BYTES {
                self.end_line(&mut output);
            }
        }
    }

    /// `failure`, with the last lines that were printed.
    pub fn explain(&self, failure: &str) -> String {
        let mut output = lock(&self.output);
        self.end_line(&mut output);
        match output.tail.make_contiguous() {
            [] => failure.into(),
            tail => format!("{failure}. Its log ends:\n{}", tail.join("\n")),
        }
    }

    fn end_line(&self, output: &mut Output) {
        if !output.unfinished.is_empty() {
            let line = format!("  | {}", plain(&std::mem::take(&mut output.unfinished)));
            (self.progress)(&line);
            output.tail.push_back(line);
            output.tail.drain(..output.tail.len().saturating_sub(TAIL_LINES));
        }
    }
}

/// A guest's bytes as text that cannot steer a terminal. Colours are dropped.
pub(crate) fn plain(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let mut parts = text.split("\x1b[");
    let first = parts.next();
    let rest = parts.map(|part| {
        let after = part.trim_start_matches(|it: char| it.is_ascii_digit() || it == ';');
        after.strip_prefix(['m', 'K']).unwrap_or(part)
    });
    let shown = |it: char| if it.is_control() && !"\n\t".contains(it) { '\u{fffd}' } else { it };
    first.into_iter().chain(rest).flat_map(str::chars).map(shown).collect()
}
