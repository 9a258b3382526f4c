//! Text in from users' files, and out to their terminals.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};

use crate::progress;

/// A file's text, without the byte-order mark that some editors add.
pub fn read_file(path: &Path, what: &str) -> Result<String> {
    let bytes =
        std::fs::read(path).with_context(|| format!("cannot read {what} {}", path.display()))?;
    decode(bytes)
        .with_context(|| format!("{what} {} is not UTF-8 text; save it as UTF-8", path.display()))
}

pub fn decode(bytes: Vec<u8>) -> Option<String> {
    let text = String::from_utf8(bytes).ok()?;
    Some(text.strip_prefix('\u{feff}').map(Into::into).unwrap_or(text))
}

/// A line of our own, on standard error.
pub fn note(message: impl Display) {
    let _ = progress::around(|| writeln!(io::stderr(), "warmfork: {message}"));
}

/// A line of results. Unlike `println!`, it does not panic when the reader has left.
pub fn line(text: impl Display) {
    let _ = progress::around(|| writeln!(io::stdout(), "{text}"));
}

pub fn json(value: &impl serde::Serialize) -> Result<()> {
    serde_json::to_string_pretty(value).map(line).map_err(Into::into)
}

/// `value` as JSON, or else the one line that names it.
pub fn json_or_line(as_json: bool, value: &impl serde::Serialize, name: &str) -> Result<()> {
    if !as_json {
        line(name);
        return Ok(());
    }
    json(value)
}

pub fn bytes(count: u64) -> String {
    match count {
        ..0x10_0000 => format!("{} KiB", count.div_ceil(1024)),
        _ => format!("{:.1} MiB", count as f64 / f64::from(1 << 20)),
    }
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    for row in &rows {
        let cells: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        line(cells.trim_end());
    }
}
