//! What `docker save` writes: a `manifest.json` that lists each image's files.

use serde::Deserialize;
use warmfork_registry::{Reference, digest_hex};

use super::ImageConfig;
use super::config::ConfigFile;
use super::manifest::listed;
use super::saved::{Saved, StoredLayer};
use crate::Error;

pub(super) const MANIFEST: &str = "manifest.json";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Entry {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

pub(super) fn entries(saved: &Saved) -> Result<Vec<Entry>, Error> {
    serde_json::from_slice(&saved.document(MANIFEST, None)?)
        .map_err(|cause| saved.job.refuse(format!("its {MANIFEST} is not Docker's: {cause}")))
}

pub(super) fn resolve(
    saved: &Saved,
    name: Option<&str>,
) -> Result<(Vec<StoredLayer>, ImageConfig), Error> {
    let job = saved.job;
    let entries = entries(saved)?;
    let names = || listed(entries.iter().flat_map(|entry| entry.repo_tags.clone()).flatten());
    let entry = match (name, &entries[..]) {
        (None, [only]) => only,
        (None, []) => return Err(job.refuse("it holds no image")),
        (None, _) => {
            return Err(job.refuse(format!(
                "it holds several images. Choose one with docker-archive:FILE:NAME. Its names: {}",
                names()
            )));
        }
        (Some(name), _) => {
            let wanted: Reference = name.parse()?;
            let is_wanted = |tag: &String| tag.parse().is_ok_and(|tag: Reference| tag == wanted);
            let found =
                entries.iter().find(|entry| entry.repo_tags.iter().flatten().any(is_wanted));
            found.ok_or_else(|| {
                job.refuse(format!("it has no image {name}. Its names: {}", names()))
            })?
        }
    };

    let config = saved.document(&entry.config, digest_in(&entry.config).as_deref())?;
    let config = ConfigFile::parse(job, &config)?;
    let paths = entry.layers.as_deref().unwrap_or_default();
    if paths.len() != config.diff_ids().len() {
        return Err(
            job.refuse(format!("its {MANIFEST} and its configuration list different layers"))
        );
    }
    let layer = |(path, diff_id): (&String, &String)| {
        digest_hex(diff_id).map_err(|malformed| job.refuse(malformed))?;
        // Before Docker 25, a layer's folder has a name that says nothing of its content.
        let stored = digest_in(path).filter(|_| path.starts_with("blobs/"));
        Ok(StoredLayer {
            path: path.clone(),
            digest_is_of_tar: stored.is_none(),
            digest: stored.unwrap_or(diff_id.clone()),
            size: None,
        })
    };
    let layers = paths.iter().zip(config.diff_ids()).map(layer).collect::<Result<_, Error>>()?;
    Ok((layers, config.into_config()))
}

/// The digest that `HEX.json`, `sha256:HEX` or `blobs/sha256/HEX` is named after.
pub(super) fn digest_in(path: &str) -> Option<String> {
    let stem = path.rsplit(['/', ':']).next()?.split('.').next()?;
    Some(format!("sha256:{stem}")).filter(|digest| digest_hex(digest).is_ok())
}
