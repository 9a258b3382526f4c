//! Follows indexes to the manifest for this host, and checks that it describes an image.

use std::collections::BTreeSet;

use serde::Deserialize;
use warmfork_registry::media_type::{DOCKER_CONFIG, OCI_CONFIG};
use warmfork_registry::{Descriptor, MAX_MANIFEST_BYTES, digest_hex};

use super::config::{ConfigFile, runs_here, wrong_platform};
use super::{ImageConfig, Job};
use crate::Error;

const MAX_NESTED_INDEXES: usize = 8;
const LAYER_TYPES: [&str; 2] =
    ["application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs."];
/// Where a layout's index names its images.
const NAME_ANNOTATIONS: [&str; 2] =
    ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

/// Gives documents whose digests it has checked. It is asked only for small ones, by well-formed
/// digests.
pub(super) trait Documents {
    fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error>;
    fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error>;
}

pub(super) struct Resolved {
    /// The lowest first. Their digests are well-formed.
    pub layers: Vec<Descriptor>,
    pub config: ImageConfig,
}

/// A manifest or an index. Their fields tell them apart, as `mediaType` is optional.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    schema_version: Option<u32>,
    artifact_type: Option<String>,
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// Starts from a manifest or an index.
pub(super) fn resolve(
    job: &Job,
    documents: &dyn Documents,
    json: &[u8],
) -> Result<Resolved, Error> {
    descend(job, documents, parse(job, json)?)
}

/// Starts from a layout's `index.json`, which may list several images by name.
pub(super) fn resolve_layout(
    job: &Job,
    documents: &dyn Documents,
    json: &[u8],
    tag: Option<&str>,
) -> Result<Resolved, Error> {
    let mut index = parse(job, json)?;
    let entries = index.manifests.get_or_insert_default();
    let names =
        |entry: &Descriptor| NAME_ANNOTATIONS.map(|key| entry.annotations.get(key).cloned());
    let tags: BTreeSet<String> =
        entries.iter().filter_map(|it| names(it).into_iter().flatten().next()).collect();
    match tag {
        Some(tag) => {
            entries.retain(|entry| names(entry).contains(&Some(tag.into())));
            if entries.is_empty() {
                return Err(
                    job.refuse(format!("it has no tag {tag:?}. Its tags: {}", listed(tags)))
                );
            }
        }
        None if tags.len() > 1 && entries.iter().any(|it| it.digest != entries[0].digest) => {
            return Err(job.refuse(format!(
                "it holds several images. Choose one with oci:DIR:TAG or oci-archive:FILE:TAG. \
                 Its tags: {}",
                listed(tags)
            )));
        }
        None => {}
    }
    descend(job, documents, index)
}

fn descend(
    job: &Job,
    documents: &dyn Documents,
    mut document: Document,
) -> Result<Resolved, Error> {
    for _ in 0..=MAX_NESTED_INDEXES {
        if let Some(kind) = document.artifact_type.as_deref().filter(|kind| !is_image_type(kind)) {
            return Err(not_an_image(job, kind));
        }
        match (document.manifests, document.config) {
            (Some(entries), None) => {
                let chosen = choose(job, &entries)?;
                document = parse(job, &documents.manifest(small(job, chosen)?)?)?;
            }
            (None, Some(config)) => {
                return read_image(job, documents, &config, document.layers.unwrap_or_default());
            }
            _ if document.schema_version == Some(1) => {
                return Err(job.refuse(
                    "it has Docker's retired schema 1. Convert it with `skopeo copy --format oci`",
                ));
            }
            _ => return Err(job.refuse("its manifest is neither an image's nor an index")),
        }
    }
    Err(job.refuse(format!("its indexes are nested over {MAX_NESTED_INDEXES} deep")))
}

fn read_image(
    job: &Job,
    documents: &dyn Documents,
    config: &Descriptor,
    layers: Vec<Descriptor>,
) -> Result<Resolved, Error> {
    if !is_image_type(&config.media_type) {
        return Err(not_an_image(job, &config.media_type));
    }
    let config = ConfigFile::parse(job, &documents.config(small(job, config)?)?)?.into_config();
    for Descriptor { media_type, digest, size, .. } in &layers {
        digest_hex(digest).map_err(|malformed| job.refuse(malformed))?;
        if media_type.ends_with("+encrypted") {
            return Err(job.refuse("it is encrypted. Copy it with `skopeo copy --decryption-key`"));
        }
        if !LAYER_TYPES.iter().any(|start| media_type.starts_with(start)) {
            return Err(not_an_image(job, media_type));
        }
        if *size > job.options.max_unpacked_bytes {
            return Err(job.too_large(&format!("the layer {digest}")));
        }
    }
    Ok(Resolved { layers, config })
}

fn choose<'a>(job: &Job, entries: &'a [Descriptor]) -> Result<&'a Descriptor, Error> {
    let images = || entries.iter().filter(|entry| !is_attachment(entry));
    // Of amd64/v3 and plain amd64, the plain one runs on every host that gets the snapshot.
    let fitting = images()
        .filter(|entry| entry.platform.as_ref().is_some_and(runs_here))
        .min_by_key(|entry| entry.platform.as_ref().map(|platform| &platform.variant));
    // An entry may leave its platform to its configuration, or to the index that it is.
    if let Some(entry) = fitting.or_else(|| images().find(|entry| entry.platform.is_none())) {
        return Ok(entry);
    }
    let offered: BTreeSet<_> =
        images().flat_map(|it| &it.platform).map(|it| it.to_string()).collect();
    Err(match entries.iter().find_map(|entry| entry.artifact_type.as_deref()) {
        _ if !offered.is_empty() => wrong_platform(job, &listed(offered)),
        Some(kind) => not_an_image(job, kind),
        None => job.refuse("its index lists no image"),
    })
}

/// A signature, a bill of materials or the like.
fn is_attachment(entry: &Descriptor) -> bool {
    entry.annotations.contains_key("vnd.docker.reference.type")
        || entry.platform.as_ref().is_some_and(|platform| platform.os == "unknown")
        || entry.artifact_type.as_deref().is_some_and(|kind| !is_image_type(kind))
}

fn is_image_type(kind: &str) -> bool {
    // Early versions of Docker pushed a configuration as plain bytes.
    [OCI_CONFIG, DOCKER_CONFIG, "application/octet-stream", ""].contains(&kind)
}

fn not_an_image(job: &Job, kind: &str) -> Error {
    if kind.starts_with("application/vnd.warmfork") {
        return job
            .refuse("it is a snapshot, not an image. Get it with `warmfork pull`, or `unpack`");
    }
    job.refuse(format!("it is an artifact of the type {kind:?}, not a container image"))
}

fn small<'a>(job: &Job, document: &'a Descriptor) -> Result<&'a Descriptor, Error> {
    digest_hex(&document.digest).map_err(|malformed| job.refuse(malformed))?;
    if document.size > MAX_MANIFEST_BYTES {
        let digest = &document.digest;
        return Err(
            job.refuse(format!("its document {digest} is over {MAX_MANIFEST_BYTES} bytes long"))
        );
    }
    Ok(document)
}

fn parse(job: &Job, json: &[u8]) -> Result<Document, Error> {
    serde_json::from_slice(json)
        .map_err(|cause| job.refuse(format!("its manifest is malformed: {cause}")))
}

pub(super) fn listed(names: impl IntoIterator<Item = String>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| name.escape_debug().to_string()).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

/// Stands for the tree that layers of these digests make.
pub(super) fn identity<'a>(digests: impl Iterator<Item = &'a String>) -> String {
    digests.fold("layers".into(), |text, digest| text + " " + digest)
}
