//! A source on this machine: tells by its content what it is, and notices that it has not changed.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use warmfork_ext4::Layer;

use super::bundle::{Bundle, is_tar_header};
use super::saved::{LAYOUT_MARK, Saved};
use super::stream::{Compression, decompressed};
use super::{Image, ImageConfig, Job, Source, docker};
use crate::cache::write_whole;
use crate::check_ext4;
use crate::error::{During, Error};
use crate::fingerprint::Fingerprint;
use crate::prune::{CONVERTED, Lease, RESOLVED};

/// How much of a tar archive is searched for signs of an image. A saved image shows one at once.
const PREVIEW_BYTES: u64 = 1 << 20;

/// What an archive gave, so that it need not be opened again.
#[derive(Serialize, Deserialize)]
struct Record {
    converted: PathBuf,
    config: ImageConfig,
}

pub(super) fn image(job: &Job, path: &Path) -> Result<Image, Error> {
    let unreadable = |cause| job.refuse(format!("{cause}. Check the path and its permissions"));
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if metadata.is_dir() {
        let saved = Saved { job, bundle: Bundle::folder(path).map_err(unreadable)? };
        if saved.document("version", None).is_ok_and(|it| it.starts_with(b"Directory Transport")) {
            return Err(job.refuse("it is in skopeo's `dir:` format. Copy it to `oci:DIR`"));
        }
        return if is_declared(job) || saved.is_image() {
            saved.image()
        } else {
            folder(job, path)
        };
    }
    // Checked before opening, since opening a pipe would block.
    if !metadata.is_file() {
        return Err(job.refuse("it is a device, pipe or socket; copy its content to a file"));
    }
    let mut head = Vec::new();
    File::open(path).and_then(|file| file.take(512).read_to_end(&mut head)).map_err(unreadable)?;
    let is_plain_tar = is_tar_header(&head);
    if is_plain_tar || Compression::of(&head) != Compression::None {
        remembered_archive(job, path, is_plain_tar)
    } else if is_declared(job) {
        Err(job.refuse("it is not a tar archive"))
    } else {
        ext4_file(job, path)
    }
}

/// Whether the user said that the path holds a saved image.
fn is_declared(job: &Job) -> bool {
    !matches!(job.source, Source::Path(_))
}

fn ext4_file(job: &Job, path: &Path) -> Result<Image, Error> {
    check_ext4(path)?;
    let config = ImageConfig::default();
    match job.options.disk_bytes {
        Some(bytes) => {
            let lease = Lease::of(|| job.cache.resized(path, bytes, job.progress))?;
            Ok(Image::cached(lease, config))
        }
        None => Ok(Image { path: path.to_owned(), config, _lease: None }),
    }
}

fn folder(job: &Job, path: &Path) -> Result<Image, Error> {
    let path = path.canonicalize().during("open", path)?;
    let cache = job.cache.dir().ancestors().find_map(|dir| dir.canonicalize().ok());
    if cache.is_some_and(|cache| cache.starts_with(&path)) {
        return Err(job.refuse("warmfork's cache is inside it. Move that with WARMFORK_CACHE_DIR"));
    }
    let fingerprint = Fingerprint::of(&path)?;
    let lease = job.converted(&format!("folder {}", fingerprint.hex), |image| {
        fingerprint.settle();
        let written = warmfork_ext4::from_folder(&path, image, &job.options);
        written.map_err(|cause| job.not_converted(cause))
    })?;
    Ok(Image::cached(lease, ImageConfig::default()))
}

fn remembered_archive(job: &Job, path: &Path, is_plain: bool) -> Result<Image, Error> {
    let fingerprint = Fingerprint::of(path)?;
    let name = job.key(&format!("archive {} {}", fingerprint.hex, job.source));
    let record_path = job.cache.dir().join(RESOLVED).join(name);
    if let Ok(json) = fs::read(&record_path)
        && let Ok(Record { converted, config }) = serde_json::from_slice(&json)
        && let Some(lease) = Lease::take(job.cache.dir().join(CONVERTED).join(converted))?
    {
        return Ok(Image::cached(lease, config));
    }
    fingerprint.settle();
    let image = archive(job, path, is_plain, &fingerprint)?;
    let converted = image.path.file_name().unwrap_or_default().into();
    let json = serde_json::to_vec(&Record { converted, config: image.config.clone() });
    write_whole(&record_path, &json.during("write", &record_path)?)?;
    Ok(image)
}

fn archive(
    job: &Job,
    path: &Path,
    is_plain: bool,
    fingerprint: &Fingerprint,
) -> Result<Image, Error> {
    let mut preview = Vec::new();
    let previewed = File::open(path)
        .and_then(decompressed)
        .and_then(|tar| tar.take(PREVIEW_BYTES).read_to_end(&mut preview));
    previewed.map_err(|cause| damaged(job, cause))?;
    if !is_tar_header(&preview) {
        return Err(job.refuse("it is compressed, but no tar archive. Decompress it first"));
    }
    if is_declared(job) || shows_an_image(&preview) {
        let file =
            if is_plain { File::open(path).during("open", path)? } else { unpacked(job, path)? };
        let saved =
            Saved { job, bundle: Bundle::archive(file).map_err(|cause| job.refuse(cause))? };
        if is_declared(job) || saved.is_image() {
            return saved.image();
        }
        if saved.bundle.has("repositories") {
            return Err(
                job.refuse("it lacks a sound manifest.json. Save it with Docker 1.10 or later")
            );
        }
    }
    let lease = job.converted(&format!("tarball {}", fingerprint.hex), |image| {
        let open = Box::new(|| Ok(Box::new(File::open(path)?) as _));
        job.write_layers(vec![Layer { name: "the tarball".into(), open }], image)
    })?;
    Ok(Image::cached(lease, ImageConfig::default()))
}

/// Whether the start of an archive has a name that saved images have, and root filesystems lack.
fn shows_an_image(preview: &[u8]) -> bool {
    let mut archive = tar::Archive::new(preview);
    let Ok(entries) = archive.entries() else { return false };
    entries.map_while(Result::ok).any(|entry| {
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let name = name.trim_start_matches("./");
        let top = name.split('/').next().unwrap_or(name);
        let is_dockers_manifest = top == docker::MANIFEST && {
            let content = preview.get(entry.raw_file_position() as usize..).unwrap_or_default();
            content.trim_ascii_start().starts_with(b"[")
                && memchr::memmem::find(content, br#""Layers""#).is_some()
        };
        top == LAYOUT_MARK
            || name.starts_with("blobs/sha256/")
            || docker::digest_in(top).is_some()
            || is_dockers_manifest
    })
}

/// A compressed image cannot be read in place, as its manifest comes last. The copy has no name,
/// so a killed build leaves nothing.
fn unpacked(job: &Job, path: &Path) -> Result<File, Error> {
    (job.progress)(&format!("Decompressing {}", path.display()));
    let dir = job.cache.dir();
    let mut copy = fs::create_dir_all(dir)
        .and_then(|()| tempfile::tempfile_in(dir))
        .during("write in", dir)?;
    let mut tar = File::open(path).and_then(decompressed).during("open", path)?;
    let mut buffer = vec![0; 1 << 18];
    let mut length = 0;
    loop {
        let count = tar.read(&mut buffer).map_err(|cause| damaged(job, cause))?;
        length += count as u64;
        if length > job.options.max_unpacked_bytes {
            return Err(job.too_large("it"));
        }
        if count == 0 {
            return Ok(copy);
        }
        copy.write_all(&buffer[..count]).during("write in", dir)?;
    }
}

fn damaged(job: &Job, cause: io::Error) -> Error {
    job.refuse(format!("it is damaged or cut short ({cause}). Copy it again"))
}
