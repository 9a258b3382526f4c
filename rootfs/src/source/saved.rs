//! An image on disk, as an OCI layout or as `docker save` left it.

use std::io;
use std::path::Path;

use warmfork_ext4::Layer;
use warmfork_registry::{Descriptor, digest_of};

use super::bundle::{Bundle, read_document};
use super::manifest::{self, Documents};
use super::stream::{Verified, decompressed, wrong_digest};
use super::{Image, ImageConfig, Job, Source, docker, layer_name};
use crate::Error;

pub(super) const LAYOUT_MARK: &str = "oci-layout";

pub(super) struct Saved<'a> {
    pub job: &'a Job<'a>,
    pub bundle: Bundle,
}

pub(super) struct StoredLayer {
    pub path: String,
    pub digest: String,
    /// Whether the digest is of the layer once it is decompressed, or of the file as it is.
    pub digest_is_of_tar: bool,
    pub size: Option<u64>,
}

impl Saved<'_> {
    /// A root filesystem may have a `manifest.json` of its own, so the name is not enough.
    pub fn is_image(&self) -> bool {
        self.bundle.has(LAYOUT_MARK) || self.is_dockers()
    }

    fn is_dockers(&self) -> bool {
        docker::entries(self).is_ok_and(|entries| !entries.is_empty())
    }

    pub fn image(&self) -> Result<Image, Error> {
        let (layers, config) = match self.job.source {
            Source::DockerArchive { name, .. } => docker::resolve(self, name.as_deref())?,
            Source::OciLayout { tag, .. } | Source::OciArchive { tag, .. } => {
                self.resolve_layout(tag.as_deref())?
            }
            // Docker 25 writes both formats. Its index also lists platforms that it did not save.
            _ if self.is_dockers() => docker::resolve(self, None)?,
            _ => self.resolve_layout(None)?,
        };
        let identity = manifest::identity(layers.iter().map(|layer| &layer.digest));
        let lease = self.job.converted(&identity, |image| self.convert(&layers, image))?;
        Ok(Image::cached(lease, config))
    }

    fn resolve_layout(&self, tag: Option<&str>) -> Result<(Vec<StoredLayer>, ImageConfig), Error> {
        let index = self.document("index.json", None)?;
        let resolved = manifest::resolve_layout(self.job, self, &index, tag)?;
        let layers = resolved.layers.into_iter().map(|layer| StoredLayer {
            path: blob_path(&layer),
            digest: layer.digest,
            digest_is_of_tar: false,
            size: Some(layer.size),
        });
        Ok((layers.collect(), resolved.config))
    }

    pub fn document(&self, name: &str, digest: Option<&str>) -> Result<Vec<u8>, Error> {
        let content = self.bundle.open(name).and_then(read_document);
        let content = content.map_err(|cause| self.unreadable(name, cause))?;
        match (digest, digest_of(&content)) {
            (Some(expected), actual) if expected != actual => {
                Err(self.unreadable(name, wrong_digest(expected, &actual)))
            }
            _ => Ok(content),
        }
    }

    fn convert(&self, layers: &[StoredLayer], image: &Path) -> Result<(), Error> {
        for StoredLayer { path, size, .. } in layers {
            let length = self.bundle.open(path).map_err(|it| self.unreadable(path, it))?.remaining;
            if let Some(size) = size.filter(|size| *size != length) {
                let how = if length < size { "it is cut short" } else { "wrong size" };
                return Err(
                    self.unreadable(path, format!("{how}: it has {length} bytes, not {size}"))
                );
            }
        }
        let streams = layers.iter().enumerate().map(|(index, layer)| {
            let name = layer_name(index, layers.len(), &layer.digest);
            let announcement = format!("Unpacking {name}");
            Layer {
                name,
                open: Box::new(move || {
                    (self.job.progress)(&announcement);
                    Ok(Box::new(self.open(layer)?))
                }),
            }
        });
        let converted = self.job.write_layers(streams.collect(), image);
        converted
            .map_err(|error| layers.iter().find_map(|layer| self.damage(layer)).unwrap_or(error))
    }

    fn open(&self, layer: &StoredLayer) -> io::Result<Verified> {
        let stored = self.bundle.open(&layer.path)?;
        Ok(if layer.digest_is_of_tar {
            Verified::new(decompressed(stored)?, &layer.digest)
        } else {
            Verified::new(stored, &layer.digest)
        })
    }

    /// Damage may trip the converter long before the digest is known, and is the better reason.
    fn damage(&self, layer: &StoredLayer) -> Option<Error> {
        let limit = self.job.options.max_unpacked_bytes;
        let read = self
            .open(layer)
            .and_then(|it| io::copy(&mut io::Read::take(it, limit), &mut io::sink()));
        read.err().map(|cause| self.unreadable(&layer.path, cause))
    }

    fn unreadable(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        self.job.refuse(format!("{name:?} in it: {cause}. Check the path, or save the image again"))
    }
}

impl Documents for Saved<'_> {
    fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        self.document(&blob_path(descriptor), Some(&descriptor.digest))
    }

    fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        self.manifest(descriptor)
    }
}

fn blob_path(blob: &Descriptor) -> String {
    format!("blobs/{}", blob.digest.replace(':', "/"))
}
