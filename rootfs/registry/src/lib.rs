//! A client of OCI registries.
//!
//! Every call blocks, and retries what may pass. Content is checked against its digest before a
//! caller sees it. `docs/images.md` describes the settings.

mod auth;
mod client;
mod credentials;
mod descriptor;
mod download;
mod endpoint;
mod error;
mod location;
mod reference;
mod repository;
mod retry;
mod settings;

pub use client::Client;
pub use descriptor::{Descriptor, MAX_MANIFEST_BYTES, Platform, digest_hex, digest_of, media_type};
pub use error::Error;
pub use reference::Reference;
pub use repository::Repository;
pub use settings::{Mirror, Settings};
