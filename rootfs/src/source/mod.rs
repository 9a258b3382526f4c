//! Turns what a user has, such as a name in a registry or an archive, into a cached ext4 file.

mod bundle;
mod config;
mod docker;
mod local;
mod manifest;
mod name;
mod pull;
mod saved;
mod stream;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use warmfork_registry::Client;

use crate::error::{During, Error};
use crate::fingerprint::key;
use crate::prune::{CONVERTED, Lease};
use crate::{Cache, Progress};
pub use config::ImageConfig;
pub use name::Source;

/// Part of each converted image's name. Raise it when the same source would give another image.
const CONVERSION_VERSION: u32 = 1;

#[derive(Debug, Clone, Default)]
pub struct ImageOptions {
    /// The size of the filesystem. Without it, the content decides.
    pub disk_bytes: Option<u64>,
    /// How far the source may expand. Without it, the converter's own limit holds.
    pub max_unpacked_bytes: Option<u64>,
}

/// [`Cache::prune`] spares the file for as long as this value lives.
#[derive(Debug, Clone)]
pub struct Image {
    /// An ext4 file. It never changes, unless it is the user's own.
    pub path: PathBuf,
    pub config: ImageConfig,
    _lease: Option<Arc<Lease>>,
}

impl Image {
    fn cached(lease: Lease, config: ImageConfig) -> Self {
        Self { path: lease.path.clone(), config, _lease: Some(lease.into()) }
    }
}

impl Cache {
    /// Fetches and converts `source`, or finds that this was done. The environment says how
    /// registries are reached.
    pub fn image(
        &self,
        source: &Source,
        options: &ImageOptions,
        progress: Progress,
    ) -> Result<Image, Error> {
        Job::new(self, source, options, progress).run(|| Ok(Client::from_env()?))
    }

    /// Like [`Cache::image`], with the caller's own registry settings.
    pub fn image_through(
        &self,
        client: &Client,
        source: &Source,
        options: &ImageOptions,
        progress: Progress,
    ) -> Result<Image, Error> {
        Job::new(self, source, options, progress).run(|| Ok(client.clone()))
    }
}

/// One request for an image.
struct Job<'a> {
    cache: &'a Cache,
    source: &'a Source,
    options: warmfork_ext4::Options,
    progress: Progress<'a>,
}

impl<'a> Job<'a> {
    fn new(
        cache: &'a Cache,
        source: &'a Source,
        asked: &ImageOptions,
        progress: Progress<'a>,
    ) -> Self {
        let defaults = warmfork_ext4::Options::default();
        let options = warmfork_ext4::Options {
            disk_bytes: asked.disk_bytes,
            max_unpacked_bytes: asked.max_unpacked_bytes.unwrap_or(defaults.max_unpacked_bytes),
            ..defaults
        };
        Self { cache, source, options, progress }
    }

    fn run(&self, client: impl FnOnce() -> Result<Client, Error>) -> Result<Image, Error> {
        match self.source {
            Source::Registry(reference) => pull::image(self, &client()?.repository(reference)),
            Source::OciLayout { path, .. }
            | Source::OciArchive { path, .. }
            | Source::DockerArchive { path, .. }
            | Source::Path(path) => local::image(self, path),
        }
    }

    /// Names the result of this job's options on the content that `identity` stands for.
    fn key(&self, identity: &str) -> String {
        let warmfork_ext4::Options { disk_bytes, max_unpacked_bytes, .. } = self.options;
        key(&format!("{CONVERSION_VERSION} {disk_bytes:?} {max_unpacked_bytes} {identity}"))
    }

    /// The cached image of `identity`. If there is none, `write` makes it at the path that it gets.
    fn converted(
        &self,
        identity: &str,
        write: impl Fn(&Path) -> Result<(), Error>,
    ) -> Result<Lease, Error> {
        let name = format!("{CONVERTED}/{}.ext4", self.key(identity));
        Lease::of(|| {
            self.cache.entry(&name, self.progress, |work| {
                (self.progress)(&format!("Converting {}; later builds reuse it", self.source));
                let image = work.join("image.ext4");
                write(&image)?;
                fs::set_permissions(&image, Permissions::from_mode(0o444))
                    .during("protect", &image)?;
                Ok(image)
            })
        })
    }

    fn write_layers(&self, layers: Vec<warmfork_ext4::Layer>, image: &Path) -> Result<(), Error> {
        let written = warmfork_ext4::from_layers(layers, image, &self.options);
        written.map_err(|cause| self.not_converted(cause))
    }

    fn not_converted(&self, cause: warmfork_ext4::Error) -> Error {
        Error::Conversion { name: self.source.to_string(), cause }
    }

    fn refuse(&self, why: impl ToString) -> Error {
        Error::BadImage { name: self.source.to_string(), why: why.to_string() }
    }

    fn too_large(&self, what: &str) -> Error {
        self.refuse(format!(
            "{what} expands past the limit of {}. If you trust it, raise --max-unpacked",
            size_text(self.options.max_unpacked_bytes)
        ))
    }
}

/// As in `layer 2 of 5 (3f4a9c01b2de)`. `digest` is well-formed.
fn layer_name(index: usize, count: usize, digest: &str) -> String {
    format!("layer {} of {count} ({:.12})", index + 1, digest.trim_start_matches("sha256:"))
}

fn size_text(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{} KiB", bytes.div_ceil(1 << 10)),
        _ => format!("{} MiB", bytes >> 20),
    }
}
