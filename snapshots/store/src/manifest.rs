//! What a snapshot is made of, and what it needs of a host.

use serde::{Deserialize, Serialize};

use crate::Error;

const MAGIC: &[u8; 8] = b"WFSNAP\r\n";
const VERSION: u32 = 1;
const MAX_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub origin: Origin,
    pub machine: Machine,
    /// The engine's own record of vCPUs and devices.
    pub state: BlobRef,
    pub memory: BlobRef,
    pub image: BlobRef,
    /// The disk blocks that differ from the image.
    pub disk: BlobRef,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub created_at_unix: u64,
    /// The sandbox that it is a branch of.
    pub branched_from: Option<String>,
    pub pause_micros: Option<u64>,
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
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    pub vendor: String,
    pub features: Vec<u32>,
    pub tsc_khz: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BlobRef {
    pub digest: String,
    pub bytes: u64,
}

impl Manifest {
    /// Each file, with the word that messages use for it.
    pub fn parts(&self) -> [(&'static str, &BlobRef); 4] {
        [
            ("state", &self.state),
            ("memory", &self.memory),
            ("image", &self.image),
            ("disk", &self.disk),
        ]
    }

    /// Tells this snapshot from any other that has borne its tag.
    pub fn digest(&self) -> String {
        blake3::hash(&self.encode()).to_hex().to_string()
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).expect("a manifest is plain data");
        [&MAGIC[..], &VERSION.to_le_bytes(), blake3::hash(&json).as_bytes(), &json].concat()
    }

    pub(crate) fn decode(tag: &str, bytes: &[u8]) -> Result<Self, Error> {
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
        // A digest becomes a file name.
        match manifest.parts().iter().all(|(_, part)| is_digest(&part.digest)) {
            true => Ok(manifest),
            false => Err(damaged("names a file outside the store")),
        }
    }
}

pub(crate) fn is_digest(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
