//! Tells a snippet's own errors from those that may come from a gap in Monty, and describes both.

use std::fmt::Write;

use monty_types::{ExcType, MontyException, StringRepr};
use ruff_python_parser::{ParseError, ParseErrorType};
use ruff_text_size::TextRange;
use warmfork_monty_wire::{Job, Outcome, Raised};

use crate::program::{Program, line_at};
use crate::scan::{Findings, is_known_to_cpython};
use crate::{allocator, bridge};

const MESSAGE_BYTES: usize = 16 << 10;
const SHOWN_LINE_BYTES: usize = 200;
const SHOWN_FRAMES: usize = 30;

/// How Monty words what it knows that it lacks.
const ADMISSIONS: [&str; 6] =
    ["not yet", "is not supported", "are not supported", "not implemented", "Monty", "in monty"];
/// Monty's compiler reports its own limits as `SyntaxError`s. These are CPython's too.
const TRUE_SYNTAX_ERRORS: [&str; 4] = ["outside", "not properly in loop", "nonlocal", "duplicate"];
/// Signs of an argument that CPython may take, such as `float('1_0')`.
const FALSE_VALUE_ERRORS: [&str; 4] = ["pow()", "format", "Format", "_"];

pub fn is_surely_gap(class: ExcType, message: &str) -> bool {
    match class {
        ExcType::NameError => message.split('\'').nth(1).is_some_and(is_known_to_cpython),
        ExcType::RuntimeError => message.starts_with("Internal error in monty"),
        ExcType::NotImplementedError | ExcType::TypeError | ExcType::ValueError => {
            ADMISSIONS.iter().any(|words| message.contains(words))
        }
        _ => false,
    }
}

pub fn may_be_gap(class: ExcType, message: &str) -> bool {
    is_surely_gap(class, message)
        || match class {
            ExcType::AssertionError
            | ExcType::BaseException
            | ExcType::Exception
            | ExcType::IndexError
            | ExcType::JsonDecodeError
            | ExcType::KeyError
            | ExcType::NameError
            | ExcType::StopIteration
            | ExcType::UnboundLocalError
            | ExcType::ZeroDivisionError => false,
            ExcType::RuntimeError => !message.starts_with("bridge_error:"),
            ExcType::SyntaxError => !TRUE_SYNTAX_ERRORS.iter().any(|words| message.contains(words)),
            ExcType::TypeError => !message.starts_with(bridge::NOT_JSON),
            ExcType::ValueError => {
                !message.is_ascii()
                    || FALSE_VALUE_ERRORS.iter().any(|words| message.contains(words))
            }
            _ => true,
        }
}

/// Monty keeps only a missing key's `str`, so `1` and `'1'` look alike.
pub fn looks_like_text(key: &str) -> bool {
    !key.starts_with('(')
        && key.parse::<f64>().is_err()
        && !["None", "True", "False"].contains(&key)
}

pub fn of_parsing(job: &Job, error: &ParseError) -> Outcome {
    let line = line_at(job.source.trim_end(), error.location.start());
    if matches!(error.error, ParseErrorType::RecursionLimitExceeded) {
        return Outcome::lacks("the depth for this code", Some(line));
    }
    let message = clip(&error.error.to_string(), MESSAGE_BYTES).to_owned();
    let class = if message.contains("indent") { "IndentationError" } else { "SyntaxError" };
    let mut raised = Raised::without_frames(class, message, Some(line));
    raised.traceback.insert_str(0, &show_frame(job, line, None));
    Outcome::Raised(raised)
}

pub fn of_running(
    job: &Job,
    program: &Program,
    found: &Findings,
    waiting_line: Option<u32>,
    error: &MontyException,
) -> Outcome {
    let lines = program.snippet_lines();
    let frames: Vec<(u32, &str)> = (error.traceback().iter())
        .filter_map(|frame| {
            let line = (*lines.get(frame.start.line as usize)?)?;
            Some((line, frame.frame_name.as_deref().unwrap_or("<module>")))
        })
        .collect();
    let covers = |range: TextRange, line: u32| {
        (line_at(job.source, range.start())..=line_at(job.source, range.end())).contains(&line)
    };

    let (kind, text) = (error.exc_type(), clip(error.message().unwrap_or(""), MESSAGE_BYTES));
    let full_class: &str = kind.into();
    let class = full_class.rsplit('.').next().unwrap_or(full_class);
    let is_explicit = frames.last().is_some_and(|(line, _)| {
        found.raises.iter().any(|(name, range)| *name == class && covers(*range, *line))
    });
    if kind == ExcType::MemoryError && !is_explicit {
        return allocator::out_of_memory();
    }
    let ran_too_far = (found.short_circuits.iter())
        .any(|range| frames.iter().any(|(line, _)| covers(*range, *line)));
    let is_gap = ran_too_far || !is_explicit && may_be_gap(kind, text);
    let message = match is_gap {
        true if is_surely_gap(kind, text) => format!("{text} (Monty lacks this)"),
        true => format!("{text} (or Monty lacks this)"),
        false if kind == ExcType::KeyError && looks_like_text(text) => StringRepr(text).to_string(),
        false => text.into(),
    };

    let mut traceback = String::from("Traceback (most recent call last):\n");
    for (line, name) in &frames[frames.len().saturating_sub(SHOWN_FRAMES)..] {
        traceback += &show_frame(job, *line, Some(name));
    }
    let _ =
        writeln!(traceback, "{full_class}{}{message}", if message.is_empty() { "" } else { ": " });
    let line = match frames.first() {
        Some((line, "<module>")) => Some(*line),
        first => waiting_line.or(first.map(|(line, _)| *line)),
    };
    let raised = Raised { class: class.into(), message, traceback, line };
    if is_gap { Outcome::Gap(raised) } else { Outcome::Raised(raised) }
}

fn show_frame(job: &Job, line: u32, function: Option<&str>) -> String {
    let place = function.map(|name| format!(", in {}", clip(name, SHOWN_LINE_BYTES)));
    let code = job.source.lines().nth(line as usize - 1).unwrap_or("").trim();
    let (file, code) = (job.file_name, clip(code, SHOWN_LINE_BYTES));
    format!("  File \"{file}\", line {line}{}\n    {code}\n", place.unwrap_or_default())
}

pub fn clip(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}
