//! The few calls of etcd that a fleet makes. Values are JSON, and keys lie under one prefix.
//!
//! They go through etcd's JSON gateway, since its gRPC clients need `protoc` wherever they are built.

mod client;
mod transaction;
mod watch;
mod wire;

pub use client::{Etcd, Listing, connector};
pub use transaction::{MAX_OPERATIONS, Transaction};
pub use watch::{Change, Watch};
pub use wire::Entry;

/// Its message names the cause, and the endpoint if there is one.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a cluster's URL: write etcd://HOST:PORT[,HOST:PORT...][/NAME]")]
    Url(String),
    #[error("cannot reach etcd at {endpoint}: {cause}")]
    Unreachable { endpoint: String, cause: String },
    #[error("etcd at {endpoint} refused a call: {reason}")]
    Refused { endpoint: String, reason: String },
    #[error("etcd's {0} is unreadable, and may be a later release's")]
    Unreadable(String),
}

/// Ties keys to a client's life: they are deleted when it is not renewed.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Lease(i64);

/// When a key last changed. That of a missing key is 0.
pub type Revision = i64;

/// An error's own message, and those of its causes.
pub fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
