//! Packs that are taken apart, changed, and put together with digests that match.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use warmfork_registry::digest_of;

use crate::Host;

/// Before the JSON of a snapshot's manifest: its magic, its version and its checksum.
const HEAD_BYTES: usize = 44;

pub struct Forged {
    /// Its config and its layers are filled in anew.
    pub manifest: Value,
    pub config: Value,
    pub snapshot_version: u32,
    pub snapshot: Value,
    /// Uncompressed.
    pub parts: Vec<Vec<u8>>,
}

impl Forged {
    pub fn open(file: &Path) -> Self {
        let mut entries = HashMap::new();
        for entry in tar::Archive::new(File::open(file).unwrap()).entries().unwrap() {
            let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut bytes).unwrap();
            entries.insert(entry.path().unwrap().into_owned(), bytes);
        }
        let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
        let blob = |descriptor: &Value| &entries[Path::new(&path_of(descriptor))][..];
        let manifest = parse(blob(&parse(&entries[Path::new("index.json")])["manifests"][0]));
        let layers = manifest["layers"].as_array().unwrap();
        Self {
            config: parse(blob(&manifest["config"])),
            snapshot_version: 2,
            snapshot: parse(&blob(&layers[0])[HEAD_BYTES..]),
            parts: layers[1..].iter().map(|it| zstd::decode_all(blob(it)).unwrap()).collect(),
            manifest,
        }
    }

    /// The first part of the file that the snapshot's manifest names at `pointer`.
    pub fn part(&mut self, pointer: &str) -> &mut Vec<u8> {
        let name = self.snapshot.pointer(pointer).unwrap()["name"].as_str().unwrap();
        self.parts.iter_mut().find(|part| part[12..].starts_with(name.as_bytes())).unwrap()
    }

    /// With the metadata last, as other tools have it.
    pub fn write(&self, host: &Host) -> PathBuf {
        let (mut entries, mut manifest) = (Vec::new(), self.manifest.clone());
        let mut add = |like: &Value, bytes: Vec<u8>| {
            let digest = digest_of(&bytes);
            let made =
                json!({ "mediaType": like["mediaType"], "digest": digest, "size": bytes.len() });
            entries.push((path_of(&made), bytes));
            made
        };
        let (json, version) = (self.snapshot.to_string(), self.snapshot_version.to_le_bytes());
        let checksum = blake3::hash(json.as_bytes());
        let snapshot = [b"WFSNAP\r\n", &version[..], checksum.as_bytes(), json.as_bytes()].concat();
        let mut layers = vec![add(&manifest["layers"][0], snapshot)];
        for part in &self.parts {
            layers.push(add(&manifest["layers"][1], zstd::encode_all(&part[..], 1).unwrap()));
        }
        manifest["layers"] = layers.into();
        manifest["config"] = add(&manifest["config"], self.config.to_string().into());
        let index = json!({ "manifests": [add(&manifest, manifest.to_string().into())] });
        entries.push(("index.json".into(), index.to_string().into()));
        write_tar(host, entries)
    }
}

pub fn write_tar(host: &Host, entries: Vec<(String, Vec<u8>)>) -> PathBuf {
    let file = host.path("forged.pack");
    let mut archive = tar::Builder::new(File::create(&file).unwrap());
    for (path, bytes) in entries {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, path, &bytes[..]).unwrap();
    }
    archive.finish().unwrap();
    file
}

fn path_of(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"))
}
