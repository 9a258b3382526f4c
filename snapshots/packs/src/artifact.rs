//! The OCI artifact: a manifest, a config that lists the files, the snapshot's own manifest as the
//! first layer, and then each file's parts.

use std::collections::HashSet;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use warmfork_registry::media_type::{DOCKER_CONFIG, OCI_CONFIG, OCI_MANIFEST};
use warmfork_registry::{Descriptor, digest_hex};
use warmfork_snapshots::Portable;

use crate::{Error, part};

pub(crate) const ARTIFACT_TYPE: &str = "application/vnd.warmfork.snapshot.v1";
const ANY_VERSION: &str = "application/vnd.warmfork.snapshot.v";
const CONFIG_TYPE: &str = "application/vnd.warmfork.snapshot.config.v1+json";
const SNAPSHOT_TYPE: &str = "application/vnd.warmfork.snapshot.manifest.v1";
const PART_TYPE: &str = "application/vnd.warmfork.snapshot.part.v1+zstd";

/// Keeps a manifest under the 4 MB that registries accept.
pub(crate) const MAX_PARTS: usize = 16_384;
/// Of the config, and of the snapshot's manifest.
const MAX_METADATA_BYTES: u64 = 1 << 20;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Manifest {
    schema_version: u32,
    media_type: String,
    artifact_type: String,
    pub config: Descriptor,
    layers: Vec<Descriptor>,
    /// Only an index of images has these.
    #[serde(skip_serializing)]
    manifests: Option<serde::de::IgnoredAny>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Config {
    pub tag: String,
    /// In the order of their names, which is that of their parts.
    pub files: Vec<Listed>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub name: String,
    /// In its blocks that are not all zero.
    pub data_bytes: u64,
}

/// One of a snapshot's files, as it is packed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Packed {
    pub data_bytes: u64,
    pub parts: Vec<Descriptor>,
}

pub(crate) fn check_tag(tag: &str) -> Result<(), Error> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    match (1..=64).contains(&tag.len()) && tag.bytes().all(is_allowed) {
        true => Ok(()),
        false => Err(Error::BadTag(tag.chars().take(80).collect())),
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("it is plain data")
}

pub(crate) fn from_json<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes)
        .map_err(|error| Error::Damaged(format!("its {what} is unreadable: {error}")))
}

pub(crate) fn describe_part(bytes: &[u8]) -> Descriptor {
    Descriptor::of(PART_TYPE, bytes)
}

/// The digits of a checked digest.
pub(crate) fn hex_of(blob: &Descriptor) -> &str {
    blob.digest.trim_start_matches("sha256:")
}

/// A digest becomes a path, and a size an allocation.
pub(crate) fn check(blob: &Descriptor, media_type: &str, most_bytes: u64) -> Result<(), Error> {
    let Descriptor { media_type: found, digest, size, .. } = blob;
    Err(Error::Damaged(if let Err(error) = digest_hex(digest) {
        error.to_string()
    } else if found != media_type {
        format!("{digest} is {found:?}, not {media_type}")
    } else if *size > most_bytes {
        format!("{digest} has {size} bytes, over the limit of {most_bytes}")
    } else {
        return Ok(());
    }))
}

impl Manifest {
    pub fn new(config: &[u8], snapshot: &[u8], parts: impl Iterator<Item = Descriptor>) -> Self {
        Self {
            schema_version: 2,
            media_type: OCI_MANIFEST.into(),
            artifact_type: ARTIFACT_TYPE.into(),
            config: Descriptor::of(CONFIG_TYPE, config),
            layers: [Descriptor::of(SNAPSHOT_TYPE, snapshot)].into_iter().chain(parts).collect(),
            manifests: None,
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let manifest: Self = from_json("OCI manifest", bytes)?;
        let Self { artifact_type, config, layers, manifests, .. } = &manifest;
        // A tool that knows only OCI 1.0 may drop `artifactType`, and keeps the config's type.
        match if artifact_type.is_empty() { &config.media_type } else { artifact_type }.as_str() {
            ARTIFACT_TYPE | CONFIG_TYPE => {}
            later if later.starts_with(ANY_VERSION) => return Err(Error::TooNew(later.into())),
            kind if manifests.is_some() || [OCI_CONFIG, DOCKER_CONFIG].contains(&kind) => {
                return Err(Error::ContainerImage);
            }
            other => return Err(Error::NotAPack(format!("it is an artifact of type {other:?}"))),
        }
        if !(1..=1 + MAX_PARTS).contains(&layers.len()) {
            return Err(Error::Damaged(format!("it has no layers, or over {MAX_PARTS} parts")));
        }
        check(config, CONFIG_TYPE, MAX_METADATA_BYTES)?;
        check(manifest.snapshot(), SNAPSHOT_TYPE, MAX_METADATA_BYTES)?;
        manifest.parts().iter().try_for_each(|it| check(it, PART_TYPE, part::MAX_BYTES))?;
        let mut seen = HashSet::new();
        match layers.iter().find(|layer| !seen.insert(&layer.digest)) {
            Some(twice) => Err(Error::Damaged(format!("it lists {} twice", twice.digest))),
            None => Ok(manifest),
        }
    }

    pub fn snapshot(&self) -> &Descriptor {
        &self.layers[0]
    }

    pub fn parts(&self) -> &[Descriptor] {
        &self.layers[1..]
    }

    /// Deals the parts out to the snapshot's files, in the order of their names.
    pub fn files(&self, config: &Config, portable: &Portable) -> Result<Vec<Packed>, Error> {
        let misfit = || Error::Damaged("its parts are not those of its snapshot's files".into());
        let (lengths, mut left) = (portable.files(), self.parts());
        if !config.files.iter().map(|file| file.name.as_str()).eq(lengths.keys().copied()) {
            return Err(misfit());
        }
        // These may go into our own pushes, and a stranger's annotations must not.
        let bare = |part: &Descriptor| Descriptor {
            digest: part.digest.clone(),
            size: part.size,
            ..describe_part(&[])
        };
        let deal = |(&Listed { data_bytes, .. }, &length): (&Listed, &u64)| {
            let parts = left.split_off(..data_bytes.div_ceil(part::DATA_BYTES) as usize)?;
            let parts = parts.iter().map(bare).collect();
            (data_bytes <= length).then_some(Packed { data_bytes, parts })
        };
        let files: Option<_> = config.files.iter().zip(lengths.values()).map(deal).collect();
        files.filter(|_| left.is_empty()).ok_or_else(misfit)
    }
}
