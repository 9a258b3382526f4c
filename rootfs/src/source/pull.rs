//! An image in a registry: resolves its name, and converts its layers while they arrive.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::thread;

use warmfork_ext4::Layer;
use warmfork_registry::Error::Unreachable;
use warmfork_registry::{Descriptor, Repository, digest_hex, digest_of};

use super::manifest::{self, Documents};
use super::stream::{Stream, Verified};
use super::{Image, Job, layer_name, size_text};
use crate::cache::write_whole;
use crate::error::{During, Error};
use crate::fingerprint::key;
use crate::prune::{BLOBS, RESOLVED};

const PARALLEL_DOWNLOADS: usize = 4;
const REPORT_EVERY: u64 = 64 << 20;

pub(super) fn image(job: &Job, repository: &Repository) -> Result<Image, Error> {
    let pull = Pull { job, repository };
    let resolved = manifest::resolve(job, &pull, &pull.top_manifest()?)?;
    let layers = &resolved.layers;
    let lease =
        job.converted(&manifest::identity(layers.iter().map(|it| &it.digest)), |image| match pull
            .convert(layers, image)
        {
            Err(Error::Conversion { .. }) if pull.discard_damaged(layers)? => {
                let _ = fs::remove_file(image);
                pull.convert(layers, image)
            }
            outcome => outcome,
        })?;
    Ok(Image::cached(lease, resolved.config))
}

struct Pull<'a> {
    job: &'a Job<'a>,
    repository: &'a Repository,
}

/// A layer's file in the cache.
struct Fetched {
    file: File,
    /// Whether the download has just hashed it.
    is_verified: bool,
}

impl Pull<'_> {
    fn top_manifest(&self) -> Result<Vec<u8>, Error> {
        let reference = self.repository.reference();
        if let Some(digest) = reference.digest() {
            return self.manifest_by_digest(digest);
        }
        let record = self.job.cache.dir().join(RESOLVED).join(key(&reference.to_string()));
        let known = fs::read_to_string(&record).unwrap_or_default();
        if let Some(manifest) = self.cached_document(&known) {
            match self.repository.current_digest() {
                Ok(Some(current)) if current == known => return Ok(manifest),
                Err(Unreachable { registry, why }) => {
                    (self.job.progress)(&format!(
                        "Cannot reach {registry} ({why}); using {reference} as it was last seen, \
                         {known:.19}"
                    ));
                    return Ok(manifest);
                }
                // The full request says more, of a new image and of a refusal.
                _ => {}
            }
        }
        (self.job.progress)(&format!("Resolving {reference}"));
        let (Descriptor { digest, .. }, manifest) = self.repository.manifest()?;
        if digest != known || self.cached_document(&known).is_none() {
            write_whole(&self.blob_path(&digest)?, &manifest)?;
            write_whole(&record, digest.as_bytes())?;
        }
        Ok(manifest)
    }

    fn manifest_by_digest(&self, digest: &str) -> Result<Vec<u8>, Error> {
        if let Some(manifest) = self.cached_document(digest) {
            return Ok(manifest);
        }
        let (_, manifest) = self.repository.manifest_by_digest(digest)?;
        write_whole(&self.blob_path(digest)?, &manifest)?;
        Ok(manifest)
    }

    fn cached_document(&self, digest: &str) -> Option<Vec<u8>> {
        let file = File::open(self.blob_path(digest).ok()?).ok()?;
        super::bundle::read_document(file).ok().filter(|content| digest_of(content) == digest)
    }

    fn blob_path(&self, digest: &str) -> Result<PathBuf, Error> {
        Ok(self.job.cache.dir().join(BLOBS).join(digest_hex(digest)?))
    }

    fn convert(&self, layers: &[Descriptor], image: &Path) -> Result<(), Error> {
        let name = |index: usize| layer_name(index, layers.len(), &layers[index].digest);
        let arrivals: Vec<OnceLock<Option<Fetched>>> =
            layers.iter().map(|_| OnceLock::new()).collect();
        let (next, given_up) = (AtomicUsize::new(0), AtomicBool::new(false));
        let first_failure = Mutex::new(None);
        let download_layers = || {
            loop {
                let index = next.fetch_add(1, Relaxed);
                let Some(layer) = layers.get(index) else { break };
                let fetch = || self.fetch(layer, &name(index), &given_up);
                let fetched = (!given_up.load(Relaxed)).then(fetch).and_then(|outcome| {
                    // Later failures are only the other downloads breaking off.
                    let note = |error| {
                        if !given_up.swap(true, Relaxed) {
                            *first_failure.lock().expect("no holder panics") = Some(error);
                        }
                    };
                    outcome.map_err(note).ok()
                });
                let _ = arrivals[index].set(fetched);
            }
        };
        let open = |index: usize| -> io::Result<Stream> {
            let fetched = arrivals[index].wait().as_ref();
            let fetched = fetched.ok_or_else(|| io::Error::other("it was not downloaded"))?;
            (self.job.progress)(&format!("Unpacking {}", name(index)));
            let file = fetched.file.try_clone()?;
            Ok(if fetched.is_verified {
                Box::new(file)
            } else {
                Box::new(Verified::new(file, &layers[index].digest))
            })
        };
        let converted = thread::scope(|scope| {
            for _ in 0..PARALLEL_DOWNLOADS.min(layers.len()) {
                scope.spawn(download_layers);
            }
            let open = &open;
            let layer = |index| Layer { name: name(index), open: Box::new(move || open(index)) };
            let converted = self.job.write_layers((0..layers.len()).map(layer).collect(), image);
            given_up.store(true, Relaxed);
            converted
        });
        first_failure.into_inner().expect("no holder panics").map_or(converted, Err)
    }

    fn fetch(
        &self,
        layer: &Descriptor,
        name: &str,
        given_up: &AtomicBool,
    ) -> Result<Fetched, Error> {
        let progress = self.job.progress;
        let cached = File::open(self.blob_path(&layer.digest)?);
        if let Ok(file) = cached
            && file.metadata().is_ok_and(|stat| stat.len() == layer.size)
        {
            progress(&format!("Found {name} in the cache"));
            return Ok(Fetched { file, is_verified: false });
        }
        let total = size_text(layer.size);
        progress(&format!("Downloading {name}, {total}"));
        let mut reported = 0;
        let file = self.download(layer, |received| {
            if received >= reported + REPORT_EVERY {
                reported = received;
                progress(&format!("Downloading {name}, {} of {total}", size_text(received)));
            }
            if given_up.load(Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        Ok(Fetched { file, is_verified: true })
    }

    fn download(
        &self,
        blob: &Descriptor,
        mut watch: impl FnMut(u64) -> ControlFlow<()>,
    ) -> Result<File, Error> {
        let path = self.blob_path(&blob.digest)?;
        loop {
            self.repository.download_watched(blob, &path, &mut watch)?;
            match File::open(&path) {
                // It was pruned just now.
                Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                opened => return opened.during("open", &path),
            }
        }
    }

    /// Damage may trip the decompressor long before the digest is known, so after any failed
    /// conversion each cached layer is checked. Returns whether another try may go better.
    fn discard_damaged(&self, layers: &[Descriptor]) -> Result<bool, Error> {
        let mut found_damage = false;
        for (index, Descriptor { digest, .. }) in layers.iter().enumerate() {
            let path = self.blob_path(digest)?;
            if let Ok(file) = File::open(&path)
                && io::copy(&mut Verified::new(file, digest), &mut io::sink()).is_err()
            {
                let name = layer_name(index, layers.len(), digest);
                (self.job.progress)(&format!("The cached {name} is damaged; fetching it again"));
                let _ = fs::remove_file(&path);
                found_damage = true;
            }
        }
        Ok(found_damage)
    }
}

impl Documents for Pull<'_> {
    fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        self.manifest_by_digest(&descriptor.digest)
    }

    fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        if let Some(config) = self.cached_document(&descriptor.digest) {
            return Ok(config);
        }
        let file = self.download(descriptor, |_| ControlFlow::Continue(()))?;
        super::bundle::read_document(file).during("read", &self.blob_path(&descriptor.digest)?)
    }
}
