//! A cell's plots and tables.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::Value;

const IMAGE_TYPES: [&str; 3] = ["image/png", "image/jpeg", "image/svg+xml"];

/// Something that a cell showed. It is the code's own, and so untrusted.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Display {
    /// A figure, or a value that can draw itself.
    #[non_exhaustive]
    Image {
        /// `image/png`, `image/jpeg` or `image/svg+xml`.
        mime: &'static str,
        /// The image's file.
        data: Vec<u8>,
    },
    /// A pandas frame or series.
    Table(Table),
    /// What a value's `_repr_html_` gave.
    Html(String),
}

/// The first 100 rows and columns of a table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[non_exhaustive]
pub struct Table {
    /// The columns' names.
    pub columns: Vec<String>,
    /// The rows' labels.
    pub index: Vec<Value>,
    /// Numbers, booleans, texts, and null for what is missing.
    pub rows: Vec<Vec<Value>>,
    /// How many rows the whole table has.
    pub total_rows: u64,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Line {
    Image { mime: String, data: String },
    Table(Table),
    Html { text: String },
}

impl Display {
    /// Leaves out a line that was cut at the limit, or is not ours.
    pub(crate) fn read_lines(lines: &[u8]) -> Vec<Self> {
        let read = |line| {
            Some(match serde_json::from_slice(line).ok()? {
                Line::Image { mime, data } => Self::Image {
                    mime: IMAGE_TYPES.into_iter().find(|known| *known == mime)?,
                    data: STANDARD.decode(data).ok()?,
                },
                Line::Table(table) => Self::Table(table),
                Line::Html { text } => Self::Html(text),
            })
        };
        lines
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.is_empty())
            .filter_map(read)
            .collect()
    }
}
