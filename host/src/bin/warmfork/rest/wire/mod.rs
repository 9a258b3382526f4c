//! The JSON of the REST API. The doc comments here are what `/openapi.json` says.

mod branch;
mod build;
mod cell;
mod execution;
mod file;
mod fleet;
mod lifetime;
mod network;
mod observation;
mod process;
mod sandbox;
mod snapshot;
mod snippet;
mod volume;
mod workspace;

use std::time::{SystemTime, UNIX_EPOCH};

pub use branch::*;
pub use build::*;
pub use cell::*;
pub use execution::*;
pub use file::*;
pub use fleet::*;
pub use lifetime::*;
pub use network::*;
pub use observation::*;
pub use process::*;
pub use sandbox::*;
use serde::{Deserialize, Serialize};
pub use snapshot::*;
pub use snippet::*;
use utoipa::ToSchema;
pub use volume::*;
pub use workspace::*;

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    /// The cause, for a person to read.
    pub error: String,
    /// A stable name for the kind of error.
    pub code: String,
    /// For `unavailable`, the rung or the class of isolation that it would take.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needs: Option<String>,
    /// For `operation_failed`, the kind of error behind it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_class: Option<String>,
    /// For `operation_failed`, what to look for in the daemon's log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub correlation_id: Option<String>,
}

impl ErrorBody {
    pub fn new(code: &str, text: impl Into<String>) -> Self {
        Self { error: text.into(), code: code.into(), ..Self::default() }
    }
}

impl From<&warmfork::Error> for ErrorBody {
    fn from(error: &warmfork::Error) -> Self {
        Self {
            needs: error.needs().map(Into::into),
            ..Self::new(error.code().as_str(), error.to_string())
        }
    }
}

pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
