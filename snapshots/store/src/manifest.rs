//! What a snapshot is made of, and what it needs of a host.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::blob::{BlobRef, is_blob_name};

const MAGIC: &[u8; 8] = b"WFSNAP\r\n";
const VERSION: u32 = 2;
const MAX_BYTES: usize = 1 << 20;

/// Tells this run of the host's kernel, and so its page cache, from any other.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| {
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
    });
    ID.trim()
}

/// It names every file that its snapshot needs, so no snapshot depends on another's tag.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    #[serde(flatten)]
    pub summary: Summary,
    pub state: BlobRef,
    pub memory: StackRef,
    pub disk: StackRef,
    pub working_set: Option<BlobRef>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub edits: Vec<BlobRef>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StackRef {
    pub map: BlobRef,
    pub layers: Vec<BlobRef>,
    pub grown_bytes: u64,
}

/// All of a snapshot but its files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// Tells it from any other snapshot, and stays when its layers are compacted.
    pub id: String,
    pub origin: Origin,
    pub machine: Machine,
    /// How much of memory, and of the disk, it added to its base.
    pub memory_changed_bytes: u64,
    pub disk_changed_bytes: u64,
    /// Until it is durable, the boot whose page cache holds it.
    pub(crate) unsynced_in_boot: Option<String>,
}

impl Summary {
    /// Whether it would survive a power loss. Any snapshot survives its process.
    pub fn is_durable(&self) -> bool {
        self.unsynced_in_boot.is_none()
    }

    pub(crate) fn set_durable(&mut self, is_durable: bool) {
        self.unsynced_in_boot = (!is_durable).then(|| boot_id().into());
    }

    pub(crate) fn check_survived(&self, tag: &str) -> Result<(), Error> {
        let reason = "the host restarted before it was durable";
        match self.unsynced_in_boot.as_ref().is_none_or(|boot| boot == boot_id()) {
            true => Ok(()),
            false => Err(Error::Damaged { tag: tag.into(), reason: reason.into() }),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub created_at_unix: u64,
    /// The sandbox that it is a branch of, or `compact:` and the tag that it is a copy of.
    pub branched_from: Option<String>,
    /// How the branch was taken: `full`, `diff` or `live`.
    pub mode: Option<String>,
    pub pause_micros: Option<u64>,
    /// How long the changes took to capture, if the caller wanted to know.
    pub diff_micros: Option<u64>,
    /// Whatever its maker needs to take it up again.
    pub note: Option<serde_json::Value>,
    /// If a build in this store made it, the keys of that build's stages. The last is its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<String>,
    /// What its sandbox hands down to its children. A copy keeps it, and a pack does not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heritage: Option<serde_json::Value>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub engine: String,
    pub engine_version: String,
    pub agent_protocol: u32,
    pub host_kernel: String,
    pub cpu: Cpu,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub preload: Vec<String>,
    /// How programs are started in it, which is its builder's business.
    #[serde(default, skip_serializing_if = "serde_json::Value::is_null")]
    pub launch: serde_json::Value,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    pub vendor: String,
    pub features: Vec<u32>,
    pub tsc_khz: u32,
}

impl Manifest {
    /// Each file, with the word that messages use for it.
    pub fn parts(&self) -> Vec<(&'static str, &BlobRef)> {
        let mut parts = vec![("state", &self.state)];
        parts.extend([("memory map", &self.memory.map), ("disk map", &self.disk.map)]);
        parts.extend(self.memory.layers.iter().map(|layer| ("memory", layer)));
        let roles = ["image"].into_iter().chain(std::iter::repeat("disk"));
        parts.extend(roles.zip(&self.disk.layers));
        parts.extend(self.working_set.iter().map(|blob| ("working set", blob)));
        parts.extend(self.edits.iter().map(|blob| ("edits", blob)));
        parts
    }

    pub fn names(&self) -> BTreeSet<&str> {
        self.parts().into_iter().map(|(_, part)| part.name.as_str()).collect()
    }

    pub fn encode(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).expect("a manifest is plain data");
        [&MAGIC[..], &VERSION.to_le_bytes(), blake3::hash(&json).as_bytes(), &json].concat()
    }

    pub fn decode(tag: &str, bytes: &[u8]) -> Result<Self, Error> {
        let damaged = |reason: &str| Error::Damaged {
            tag: tag.into(),
            reason: format!("its manifest {reason}"),
        };
        let split = || {
            let (version, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
            Some((u32::from_le_bytes(*version), rest.split_first_chunk::<32>()?))
        };
        let (version, (checksum, json)) = split().ok_or_else(|| damaged("is not a manifest"))?;
        if version > VERSION {
            return Err(Error::TooNew(format!("snapshot {tag}")));
        }
        if bytes.len() > MAX_BYTES || version != VERSION || blake3::hash(json) != *checksum {
            return Err(damaged("does not match its checksum"));
        }
        let manifest: Self = serde_json::from_slice(json)
            .map_err(|error| damaged(&format!("is unreadable: {error}")))?;
        // A name becomes a path.
        match manifest.parts().iter().all(|(_, part)| is_blob_name(&part.name)) {
            true => Ok(manifest),
            false => Err(damaged("names a file outside the store")),
        }
    }
}
