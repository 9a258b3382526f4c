//! The JSON of the REST API. The doc comments here are what `/openapi.json` says.

mod branch;
mod execution;
mod sandbox;
mod snapshot;
mod workspace;

use std::time::{SystemTime, UNIX_EPOCH};

pub use branch::*;
pub use execution::*;
pub use sandbox::*;
use serde::{Deserialize, Serialize};
pub use snapshot::*;
use utoipa::ToSchema;
pub use workspace::*;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    /// The cause, for a person to read.
    pub error: String,
    /// A stable name for the kind of error.
    pub code: String,
}

impl From<&warmfork::Error> for ErrorBody {
    fn from(error: &warmfork::Error) -> Self {
        Self { error: error.to_string(), code: error.code().as_str().into() }
    }
}

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
