//! Snapshots' files as objects, which a bucket holds and workers send each other.
//!
//! ```text
//! a file ──▶ its table: the hash of each 64 KiB that is not zero
//!       └──▶ parts: 128 of those chunks each, compressed one by one
//! ```
//!
//! Whoever knows a table's hash can check every object, wherever it came from.
//! `docs/fleet.md` states the formats.

pub mod blocks;
mod bucket;
mod part;
mod table;

use std::fmt;
use std::str::FromStr;

pub use bucket::{Bucket, Headers};
pub use part::MAX_PART_BYTES;
pub use table::{MAX_TABLE_BYTES, Table};

/// One of a file's objects.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Object {
    Table,
    Part(usize),
    /// The chunks from one row of the table up to another, within one part, and laid out as one.
    Span(usize, usize),
}

impl Object {
    pub fn max_bytes(self) -> usize {
        if self == Self::Table { MAX_TABLE_BYTES } else { MAX_PART_BYTES }
    }
}

impl fmt::Display for Object {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Table => formatter.write_str("table"),
            Self::Part(number) => number.fmt(formatter),
            Self::Span(start, end) => write!(formatter, "{start}-{end}"),
        }
    }
}

impl FromStr for Object {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('-') {
            Some((start, end)) => Ok(Self::Span(start.parse()?, end.parse()?)),
            None if text == "table" => Ok(Self::Table),
            None => text.parse().map(Self::Part),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} is not an object store's URL: write s3://BUCKET[/PREFIX], gs://BUCKET[/PREFIX] or file:///FOLDER"
    )]
    Url(String),
    #[error("the object store {url} failed: {cause}")]
    Store { url: String, cause: String },
    /// What came is not what was stored.
    #[error("it {0}")]
    Damaged(&'static str),
    #[error(transparent)]
    Local(#[from] std::io::Error),
}
