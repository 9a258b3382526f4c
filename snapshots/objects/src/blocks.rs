//! A volume as objects, none of which ever changes.
//!
//! ```text
//! a root ──▶ up to 8,192 pages ──▶ up to 512 blocks each, of 256 KiB
//! ```
//!
//! A root and a page are each an *index*: a row of names, with zeros for what is all zeros.

use std::fmt;
use std::str::FromStr;

use crate::Error;

pub const BLOCK_BYTES: usize = 256 << 10;
pub const PAGE_BLOCKS: u32 = 512;
pub const MAX_VOLUME_BYTES: u64 = 1 << 40;
/// Packed or not.
pub const MAX_OBJECT_BYTES: usize = 512 << 10;
const MAGIC: &[u8; 12] = b"WFBLOK\r\n\x01\0\0\0";
const NAME_BYTES: usize = 48;

/// The volume that wrote an object, the commit in which it did, and the hash of what is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name([u8; NAME_BYTES]);

impl Name {
    /// The ids of the volume and of the commit.
    pub fn origin(&self) -> (u64, u64) {
        let word = |index: usize| u64::from_be_bytes(self.0.as_chunks().0[index]);
        (word(0), word(1))
    }

    /// Where it lies, in the folder of all volumes.
    pub fn path(&self) -> String {
        format!("{}/{}", hex::encode(&self.0[..8]), hex::encode(&self.0[8..]))
    }

    pub fn of_path(path: &str) -> Option<Self> {
        let mut parts = path.rsplit('/');
        let (rest, volume) = (parts.next()?, parts.next()?);
        format!("{volume}{rest}").parse().ok()
    }

    pub fn unpack(&self, packed: &[u8]) -> Result<Vec<u8>, Error> {
        if blake3::hash(packed) != self.0[16..] {
            return Err(Error::Damaged("does not match its checksum"));
        }
        let frame = packed.strip_prefix(MAGIC);
        let plain = frame.and_then(|frame| zstd::bulk::decompress(frame, MAX_OBJECT_BYTES).ok());
        plain.ok_or(Error::Damaged("is not a volume's object of version 1"))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

impl FromStr for Name {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = [0; NAME_BYTES];
        hex::decode_to_slice(text, &mut bytes).map(|()| Self(bytes))
    }
}

/// `None` if it is all zeros.
pub fn pack((volume, commit): (u64, u64), plain: &[u8]) -> Result<Option<(Name, Vec<u8>)>, Error> {
    if warmfork_layers::sparse::is_zero(plain) {
        return Ok(None);
    }
    let packed = [&MAGIC[..], &zstd::bulk::compress(plain, 1)?].concat();
    let hash = blake3::hash(&packed);
    let name = [&volume.to_be_bytes()[..], &commit.to_be_bytes(), hash.as_bytes()].concat();
    Ok(Some((Name(name.try_into().expect("the lengths add up")), packed)))
}

pub fn entries(index: &[u8]) -> impl Iterator<Item = Name> {
    index.as_chunks().0.iter().filter(|name| **name != [0; NAME_BYTES]).copied().map(Name)
}

pub fn entry(index: &[u8], at: u32) -> Option<Name> {
    entries(index.as_chunks::<NAME_BYTES>().0.get(at as usize)?).next()
}

/// Returns the name that was there.
pub fn replace_entry(index: &mut Vec<u8>, at: u32, name: Option<Name>) -> Option<Name> {
    let (old, start) = (entry(index, at), at as usize * NAME_BYTES);
    index.resize(index.len().max(start + NAME_BYTES), 0);
    index[start..][..NAME_BYTES].copy_from_slice(&name.map_or([0; NAME_BYTES], |name| name.0));
    old
}
