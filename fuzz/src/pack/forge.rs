//! Makes a pack from the inside out. Each level is spoiled before the next takes its digest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use warmfork_layers::{BLOCK_BYTES, Kind, Map, Runs, sparse};
use warmfork_registry::digest_of;
use warmfork_registry::media_type::OCI_MANIFEST;

use crate::script::Splice;
use crate::{layers, manifest};

const MEMORY_BYTES: u64 = 64 << 10;
const TYPE_PREFIX: &str = "application/vnd.warmfork.snapshot";

#[derive(Serialize, Deserialize)]
pub enum Step {
    Spoil(Level, Splice),
    /// Cuts one of the snapshot's files short, or pads it with a hole.
    Resize {
        file: u8,
        length: u64,
    },
}

/// Those that there are several of have an index.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Level {
    File(u8),
    Part(u8),
    CompressedPart(u8),
    Snapshot,
    Config,
    OciManifest,
    Index,
    TarHeader(u8),
    Tar,
}

/// One of a snapshot's files: `start`, and then zeros.
pub struct Content {
    pub start: Vec<u8>,
    pub length: u64,
}

pub struct Forge<'a> {
    steps: &'a [Step],
    entries: Vec<(String, Vec<u8>)>,
}

impl<'a> Forge<'a> {
    /// The pack, and its snapshot's files by name.
    pub fn pack(steps: &'a [Step]) -> (Vec<u8>, BTreeMap<String, Content>) {
        let mut forge = Self { steps, entries: Vec::new() };
        let mut files = BTreeMap::new();
        let references = forge.contents().map(|content| {
            let reference = json!({ "name": content.name(), "bytes": content.length });
            files.insert(content.name(), content);
            reference
        });
        let snapshot = forge.json(Level::Snapshot, manifest::naming(references));
        let snapshot = manifest::with_checksum(&snapshot);
        let mut layers = vec![forge.blob(&format!("{TYPE_PREFIX}.manifest.v1"), snapshot)];
        let mut listed = Vec::new();
        for (index, (name, content)) in (0..).zip(&files) {
            listed.push(json!({ "name": name, "data_bytes": content.start.len() }));
            layers.extend((!content.start.is_empty()).then(|| forge.part(index, name, content)));
        }
        let config = forge.json(Level::Config, json!({ "tag": "forged", "files": listed }));
        let config = forge.blob(&format!("{TYPE_PREFIX}.config.v1+json"), config);
        let kind = format!("{TYPE_PREFIX}.v1");
        let oci = json!({ "artifactType": kind, "config": config, "layers": layers });
        let oci = forge.blob(OCI_MANIFEST, forge.json(Level::OciManifest, oci));
        let index = forge.json(Level::Index, json!({ "manifests": [oci] }));
        forge.entries.push(("index.json".into(), index));
        (forge.tar(), files)
    }

    /// In the order of [`manifest::naming`].
    fn contents(&self) -> [Content; 7] {
        let changed = Runs::of_blocks([0, 9]);
        let map = Map::flat(MEMORY_BYTES, Kind::Compressed).with_layer(&changed).0;
        let originals = [
            (b"state".into(), 0),
            (map.encode(), 0),
            (layers::compressed_sample(MEMORY_BYTES), 0),
            (b"changes".into(), MEMORY_BYTES),
            (Map::flat(BLOCK_BYTES + 512, Kind::Plain).encode(), 0),
            (b"image".into(), BLOCK_BYTES + 512),
            (changed.encode(), 0),
        ];
        let mut indices = 0..;
        originals.map(|(start, least)| {
            let index = indices.next().unwrap();
            let mut start = self.spoiled(Level::File(index), start);
            let resized = self.steps.iter().find_map(|step| match *step {
                Step::Resize { file, length } if file == index => Some(length),
                _ => None,
            });
            let length = resized.unwrap_or(least.max(start.len() as u64));
            start
                .resize(length.min((start.len() as u64).next_multiple_of(BLOCK_BYTES)) as usize, 0);
            Content { start, length }
        })
    }

    fn part(&mut self, index: u8, name: &str, content: &Content) -> Value {
        let length = (content.start.len() as u32).to_le_bytes();
        let plain = [b"WFPART\r\n\x01\0\0\0", name.as_bytes(), &[0; 8], &length, &content.start];
        let frame = zstd::bulk::compress(&self.spoiled(Level::Part(index), plain.concat()), 1);
        let frame = self.spoiled(Level::CompressedPart(index), frame.unwrap());
        self.blob(&format!("{TYPE_PREFIX}.part.v1+zstd"), frame)
    }

    fn blob(&mut self, media_type: &str, bytes: Vec<u8>) -> Value {
        let digest = digest_of(&bytes);
        let descriptor = json!({ "mediaType": media_type, "digest": digest, "size": bytes.len() });
        self.entries.push((digest.replace("sha256:", "blobs/sha256/"), bytes));
        descriptor
    }

    fn tar(&self) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (index, (path, bytes)) in (0..).zip(&self.entries) {
            let mut header = tar::Header::new_ustar();
            header.set_path(path).unwrap();
            header.set_size(bytes.len() as u64);
            let mut record = self.spoiled(Level::TarHeader(index), header.as_bytes().into());
            record.resize(size_of::<tar::Header>(), 0);
            header.as_mut_bytes().copy_from_slice(&record);
            header.set_cksum();
            archive.append(&header, &bytes[..]).unwrap();
        }
        self.spoiled(Level::Tar, archive.into_inner().unwrap())
    }

    fn json(&self, level: Level, value: Value) -> Vec<u8> {
        self.spoiled(level, value.to_string().into())
    }

    fn spoiled(&self, level: Level, mut bytes: Vec<u8>) -> Vec<u8> {
        for step in self.steps {
            match step {
                Step::Spoil(chosen, splice) if *chosen == level => splice.apply(&mut bytes),
                _ => {}
            }
        }
        bytes
    }
}

impl Content {
    /// As `docs/storage.md` defines it.
    fn name(&self) -> String {
        let (mut data, mut offsets) = (Vec::<u8>::new(), Vec::new());
        let blocks =
            (0_u64..).step_by(BLOCK_BYTES as usize).zip(self.start.chunks(BLOCK_BYTES as usize));
        for (offset, block) in blocks.filter(|(_, block)| !sparse::is_zero(block)) {
            data.extend(block);
            offsets.extend(offset.to_le_bytes());
        }
        let hashes = [data, offsets].map(|bytes| *blake3::hash(&bytes).as_bytes());
        let whole = [&self.length.to_le_bytes(), hashes.as_flattened()].concat();
        blake3::hash(&whole).to_hex().to_string()
    }
}
