//! A snapshot as it travels between stores: its manifest, without what only its own store may say.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::blob::{BlobRef, is_blob_name};
use crate::manifest::Manifest;
use crate::{Blob, Contents, Draft, Error, Snapshot, Store, Summary};

/// Stands where the id was, which each store works out for itself.
const NO_ID: &str = "0000000000000000000000000000000000000000000000000000000000000000";
/// Twice the largest map's size, as a compressed layer can be longer than its map.
const MAX_FILE_BYTES: u64 = 1 << 44;
/// Each is held open during an import.
const MAX_FILES: usize = 512;
/// Far enough below the end of a `u64` that adding to a count cannot overflow.
const MAX_COUNT: u64 = 1 << 60;
/// The end of the year 9999.
const MAX_UNIX_TIME: u64 = 253_402_300_799;

/// A checked manifest. It names each file by its content, so its hash stands for all of them.
#[derive(Debug)]
pub struct Portable {
    pub(crate) manifest: Manifest,
    encoded: Vec<u8>,
}

impl Portable {
    /// Trusts nothing in `encoded`. `tag` is for messages.
    pub fn decode(tag: &str, encoded: Vec<u8>) -> Result<Self, Error> {
        let Self { mut manifest, encoded } = Self::decode_trusted(tag, encoded)?;
        let id = blake3::derive_key("warmfork imported snapshot id 1", &encoded);
        manifest.summary = impersonal(manifest.summary, &blake3::Hash::from_bytes(id).to_hex());
        Ok(Self { manifest, encoded })
    }

    /// For the manifest of a [sealed](Store::sealed) snapshot from a store of one's own. It keeps
    /// its id, and all that it grants.
    pub fn decode_trusted(tag: &str, encoded: Vec<u8>) -> Result<Self, Error> {
        let manifest = Manifest::decode(tag, &encoded)?;
        match fault_of(&manifest) {
            Some(fault) => {
                Err(Error::Damaged { tag: tag.into(), reason: format!("its manifest {fault}") })
            }
            None => Ok(Self { manifest, encoded }),
        }
    }

    pub fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    /// Its id is the one that its first tag in any store gets.
    pub fn summary(&self) -> &Summary {
        &self.manifest.summary
    }

    /// The length of each file, by name.
    pub fn files(&self) -> BTreeMap<&str, u64> {
        let parts = self.manifest.parts().into_iter();
        parts.map(|(_, part)| (part.name.as_str(), part.bytes)).collect()
    }

    /// The word that messages use for a file.
    pub fn role_of(&self, name: &str) -> &'static str {
        let part = self.manifest.parts().into_iter().find(|(_, part)| part.name == name);
        part.map_or("unknown", |(role, _)| role)
    }

    pub(crate) fn encode(snapshot: &Snapshot) -> Vec<u8> {
        snapshot.contents.manifest(impersonal(snapshot.summary.clone(), NO_ID)).encode()
    }
}

impl Store {
    /// Makes a snapshot durable, with all its files named by their content.
    pub fn sealed(&self, tag: &str) -> Result<Snapshot, Error> {
        self.background().await_compaction(&self.summary(tag)?.id);
        let mut snapshot = self.make_durable(tag)?;
        // The tag may have passed to a newer snapshot meanwhile.
        snapshot.contents.seal(self.blobs())?;
        snapshot.summary.set_durable(true);
        Ok(snapshot)
    }

    /// It checks nothing.
    pub fn has_blob(&self, name: &str) -> bool {
        is_blob_name(name) && self.blob_directory().join(name).exists()
    }

    /// `None` if it is missing or damaged.
    pub fn blob(&self, name: &str, bytes: u64) -> Result<Option<Arc<Blob>>, Error> {
        if !is_blob_name(name) {
            return Ok(None);
        }
        Ok(self.blobs().open(&BlobRef { name: name.into(), bytes })?.ok())
    }

    /// A draft for the file `name`, and the same as a blob that is not whole until the draft is
    /// [sealed](Self::seal_draft). No snapshot that has it can be [reopened](Self::reopen) before.
    pub fn partial(&self, name: &str, bytes: u64) -> Result<(Draft, Arc<Blob>), Error> {
        let draft = self.draft(bytes)?;
        let blob = self.blobs().foresee(&draft, BlobRef { name: name.into(), bytes })?;
        Ok((draft, blob))
    }

    /// A snapshot of `blobs`, which this store does not list. Publish nothing on it until all are whole.
    pub fn untagged(
        &self,
        tag: String,
        Portable { manifest, .. }: &Portable,
        blobs: &[Arc<Blob>],
    ) -> Result<Snapshot, Error> {
        let find = |part: &BlobRef| {
            let found = blobs.iter().find(|blob| blob.reference == *part);
            Ok(found.cloned().ok_or_else(|| "is missing".into()))
        };
        let contents = Contents::of(&tag, manifest, find)?;
        Ok(Snapshot { tag, summary: manifest.summary.clone(), contents })
    }

    /// Names it by its content. It is collected once it is let go, unless a tag needs it by then.
    pub fn seal_draft(&self, draft: Draft) -> Result<Arc<Blob>, Error> {
        self.blobs().seal(&self.blobs().stage(draft)?)
    }

    /// Makes a snapshot durable, and gives its manifest and its files, in the order of their names.
    pub fn export(&self, tag: &str) -> Result<(Portable, Vec<Arc<Blob>>), Error> {
        let snapshot = self.sealed(tag)?;
        let portable = Portable::decode(tag, Portable::encode(&snapshot))?;
        let Contents { state, memory, disk, working_set, edits } = snapshot.contents;
        let singles = [state, memory.map_blob, disk.map_blob].into_iter().chain(working_set);
        let mut blobs: Vec<_> =
            singles.chain(memory.layers).chain(disk.layers).chain(edits).collect();
        blobs.sort_by(|one, other| one.name().cmp(other.name()));
        blobs.dedup_by(|one, other| one.name() == other.name());
        Ok((portable, blobs))
    }
}

/// The build cache believes `stages`, workspaces believe `note`, and `heritage` grants a network.
fn impersonal(mut summary: Summary, id: &str) -> Summary {
    (summary.id, summary.origin.note, summary.origin.stages) = (id.into(), None, Vec::new());
    // The mark of secrets grants nothing, and they do travel.
    let has_secrets = summary.origin.heritage.is_some_and(|it| it["has_secrets"] == true);
    summary.origin.heritage = has_secrets.then(|| serde_json::json!({"has_secrets": true}));
    summary.set_durable(true);
    summary
}

fn fault_of(manifest: &Manifest) -> Option<String> {
    let is_hash = |text: &str| {
        text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    let Manifest { summary, memory, disk, .. } = manifest;
    if !is_hash(&summary.id) {
        return Some("has an id that is not 64 hex digits".into());
    }
    let changed = [summary.memory_changed_bytes, summary.disk_changed_bytes];
    if changed.into_iter().chain([memory.grown_bytes, disk.grown_bytes]).any(|it| it > MAX_COUNT)
        || summary.origin.created_at_unix > MAX_UNIX_TIME
    {
        return Some("has an impossible size or date".into());
    }
    let mut lengths = BTreeMap::new();
    for (role, part) in manifest.parts() {
        if !is_hash(&part.name) {
            return Some(format!("does not name its {role} file by content"));
        }
        if part.bytes > MAX_FILE_BYTES
            || *lengths.entry(&part.name).or_insert(part.bytes) != part.bytes
        {
            return Some(format!("gives its {role} file an impossible length"));
        }
    }
    (lengths.len() > MAX_FILES).then(|| format!("names more than {MAX_FILES} files"))
}
