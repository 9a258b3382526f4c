//! Finds in the syntax tree what Monty lacks, while CPython can still be given the snippet.

mod iterators;
mod known;
mod regex;
mod uses;
mod walk;

use std::collections::HashSet;

pub use known::is_known_to_cpython;
use ruff_python_ast::{ExceptHandlerExceptHandler, Stmt};
use ruff_text_size::{Ranged, TextRange, TextSize};

use crate::program::RESERVED_PREFIX;

const LAZY: &str = "lazy iterators";

pub struct Gap {
    pub feature: String,
    pub at: TextSize,
}

impl Gap {
    fn new(feature: impl Into<String>, node: &impl Ranged) -> Self {
        Self { feature: feature.into(), at: node.start() }
    }
}

/// What running a snippet, and judging its errors, needs to know of it.
#[derive(Default)]
pub struct Findings<'a> {
    pub names: HashSet<&'a str>,
    /// The names that it reads and never binds.
    pub unbound: HashSet<&'a str>,
    pub handlers: Vec<&'a ExceptHandlerExceptHandler>,
    /// Each `raise`, with the class that it names.
    pub raises: Vec<(&'a str, TextRange)>,
    /// Each `any` and `all` whose items Monty makes to the end, where CPython may stop.
    pub short_circuits: Vec<TextRange>,
    /// Each `await` and `asyncio.run` outside a function.
    pub top_level_waits: Vec<TextRange>,
    /// Each power whose exponent is written as a fraction.
    pub roots: Vec<TextRange>,
    pub has_eager_iterators: bool,
}

pub fn gap_in_text(source: &str) -> Option<&'static str> {
    if source.contains(RESERVED_PREFIX) {
        Some("room for names like its own")
    } else if source.starts_with([' ', '\t', '\u{feff}']) {
        // The CPython rungs take an indented expression.
        Some("a way to run code that starts with a space")
    } else if source.split('\r').skip(1).any(|rest| !rest.starts_with('\n')) {
        Some("lines that end in a carriage return")
    } else {
        None
    }
}

/// `given` holds the names of the variables and the callbacks.
pub fn scan<'a>(body: &'a [Stmt], given: HashSet<&'a str>) -> Result<Findings<'a>, Gap> {
    walk::Walk::new(given).over(body)
}
