//! Generates an OCI layout that is shaped like a real image: gzip layers, 40,000 files to a
//! gigabyte, most of them small and most of the bytes in a few large ones.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::thread;

use anyhow::Result;
use fastrand::Rng;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

pub const TAG: &str = "bench";
/// Each layer's percentage of the bytes.
const SHARES: [u64; 5] = [12, 25, 45, 15, 3];
const CORPUS_BYTES: usize = 32 << 20;
const FILES_PER_FOLDER: u64 = 12;

pub struct Summary {
    pub entries: u64,
    pub packed_bytes: u64,
}

pub fn generate(layout: &Path, bytes: u64) -> Result<Summary> {
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let corpus = &corpus();
    let layers: Vec<Layer> = thread::scope(|scope| {
        let start = |(index, share)| {
            scope.spawn(move || write_layer(layout, index, bytes / 100 * share, corpus))
        };
        let writers: Vec<_> = (0..).zip(SHARES).map(start).collect();
        writers.into_iter().map(|it| it.join().expect("a layer's writer")).collect::<Result<_>>()
    })?;

    let document = |kind: &str, content: Value| -> Result<Value> {
        let text = content.to_string();
        let digest = hex::encode(Sha256::digest(&text));
        fs::write(layout.join("blobs/sha256").join(&digest), &text)?;
        Ok(descriptor(&format!("{kind}.v1+json"), &digest, text.len() as u64))
    };
    let diff_ids: Vec<_> = layers.iter().map(|it| format!("sha256:{}", it.tar_digest)).collect();
    let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
    let config =
        document("config", json!({"architecture": "amd64", "os": "linux", "rootfs": rootfs}))?;
    let blobs: Vec<_> =
        layers.iter().map(|it| descriptor("layer.v1.tar+gzip", &it.digest, it.bytes)).collect();
    let mut manifest =
        document("manifest", json!({"schemaVersion": 2, "config": config, "layers": blobs}))?;
    manifest["annotations"] = json!({"org.opencontainers.image.ref.name": TAG});
    let index = json!({"schemaVersion": 2, "manifests": [manifest]});
    fs::write(layout.join("index.json"), index.to_string())?;
    fs::write(layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
    Ok(Summary {
        entries: layers.iter().map(|it| it.entries).sum(),
        packed_bytes: layers.iter().map(|it| it.bytes).sum(),
    })
}

fn descriptor(kind: &str, digest: &str, size: u64) -> Value {
    let media_type = format!("application/vnd.oci.image.{kind}");
    json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": size})
}

/// Words of which some are far more common than others. gzip packs it about 2.5 to 1.
fn corpus() -> Vec<u8> {
    let mut rng = Rng::with_seed(0);
    let mut word = |_| (0..rng.usize(3..12)).map(|_| rng.u8(32..127)).collect();
    let words: Vec<Vec<u8>> = (0..1 << 12).map(&mut word).collect();
    let mut corpus = Vec::new();
    while corpus.len() < CORPUS_BYTES {
        let rarity = rng.u32(3..=12);
        corpus.extend(&words[rng.usize(..1 << rarity)]);
    }
    corpus
}

fn file_size(rng: &mut Rng) -> usize {
    match rng.u32(..2000) {
        0 => rng.usize(4 << 20..24 << 20),
        1..21 => rng.usize(100_000..1_500_000),
        21..400 => rng.usize(8000..70_000),
        _ => rng.usize(..5000),
    }
}

struct Layer {
    digest: String,
    tar_digest: String,
    bytes: u64,
    entries: u64,
}

fn write_layer(layout: &Path, index: u64, bytes: u64, corpus: &[u8]) -> Result<Layer> {
    let unnamed = layout.join(format!("layer-{index}"));
    let blob = Hashed(BufWriter::new(File::create(&unnamed)?), Sha256::new());
    let mut tar = Builder::new(Hashed(GzEncoder::new(blob, Compression::default()), Sha256::new()));
    let mut entries = 0;
    let mut add = |kind: EntryType, path: String, data: &[u8]| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() { 0o755 } else { 0o644 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(1_700_000_000);
        header.set_size(data.len() as u64);
        entries += 1;
        tar.append_data(&mut header, path, data)
    };
    let folder = |layer, n: u64| {
        let number = n / FILES_PER_FOLDER;
        format!("usr/share/layer{layer}/package-{}/module_{number}", number / 20)
    };
    if index > 0 {
        add(EntryType::Regular, format!("usr/share/layer{}/.wh.package-1", index - 1), &[])?;
    }
    let (mut rng, mut left) = (Rng::with_seed(index), bytes as usize);
    for n in 0.. {
        if n % FILES_PER_FOLDER == 0 {
            add(EntryType::Directory, folder(index, n), &[])?;
        }
        let size = file_size(&mut rng).min(left);
        let data = &corpus[rng.usize(..CORPUS_BYTES - size)..][..size];
        add(EntryType::Regular, format!("{}/source_file_{n}.dat", folder(index, n)), data)?;
        left -= size;
        if left == 0 {
            break;
        }
    }
    let Hashed(gzip, tar_hash) = tar.into_inner()?;
    let Hashed(mut file, hash) = gzip.finish()?;
    file.flush()?;
    let (digest, bytes) = (hex::encode(hash.finalize()), fs::metadata(&unnamed)?.len());
    fs::rename(unnamed, layout.join("blobs/sha256").join(&digest))?;
    Ok(Layer { digest, tar_digest: hex::encode(tar_hash.finalize()), bytes, entries })
}

struct Hashed<W>(W, Sha256);

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&length| self.1.update(&bytes[..length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
