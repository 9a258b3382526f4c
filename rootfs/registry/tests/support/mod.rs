//! What the client's tests share.

#![allow(dead_code, reason = "each test program uses a part")]

pub mod registry;
pub mod tokens;

use std::time::Duration;

use warmfork_registry::{Client, Descriptor, Error, Repository, Settings, media_type};

/// Settings that read nothing from the environment, and hardly wait.
pub fn quick() -> Settings {
    Settings { first_backoff: Duration::from_millis(1), ..Settings::default() }
}

pub fn open(settings: Settings, address: &str) -> Repository {
    Client::new(settings).repository(&format!("{address}/team/app:v1").parse().unwrap())
}

pub fn content() -> Vec<u8> {
    (0..75_000u32).flat_map(u32::to_le_bytes).collect()
}

pub fn blob() -> Descriptor {
    Descriptor::of("application/octet-stream", &content())
}

/// Pushes [`content`] and a manifest of it, and returns the manifest's digest.
pub fn push(repository: &Repository) -> Result<String, Error> {
    repository.put_blob(&blob().digest, &content())?;
    let manifest = serde_json::json!({"schemaVersion": 2, "config": blob(), "layers": [blob()]});
    repository.put_manifest(media_type::OCI_MANIFEST, manifest.to_string().as_bytes())
}

/// Pulls what [`push`] pushed, and checks it.
pub fn pull(repository: &Repository) -> Result<(), Error> {
    let dir = tempfile::tempdir().unwrap();
    repository.manifest()?;
    repository.download(&blob(), &dir.path().join("blob"))?;
    assert!(std::fs::read(dir.path().join("blob")).unwrap() == content());
    Ok(())
}
