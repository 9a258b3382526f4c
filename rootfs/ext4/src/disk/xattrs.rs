//! Extended attributes: in the spare bytes of the inode, and the rest in one block.
//!
//! Values larger than that would need the `ea_inode` feature, which `ext4-view` cannot read.

use std::collections::BTreeMap;

use rustix::fs::FileType;

use super::{BLOCK, EXTRA_INODE_BYTES, Fields, INODE};
use crate::Refusal;

/// A name and a value, as `getxattr` gives them.
pub(crate) type Xattr = (Vec<u8>, Vec<u8>);

pub(super) const INODE_OFFSET: usize = 128 + EXTRA_INODE_BYTES as usize;
const MAGIC: u32 = 0xea02_0000;
const INODE_HEADER: usize = 4;
const BLOCK_HEADER: usize = 32;
const END_MARK: usize = 4;

const USER: u8 = 1;
const ACCESS_ACL: u8 = 2;
const DEFAULT_ACL: u8 = 3;
const TRUSTED: u8 = 4;
const SECURITY: u8 = 6;

/// As on disk. Either part may be empty.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Xattrs {
    pub in_inode: Box<[u8]>,
    pub block: Box<[u8]>,
}

struct Stored {
    namespace: u8,
    name: Vec<u8>,
    value: Vec<u8>,
}

impl Stored {
    fn entry_length(&self) -> usize {
        16 + self.name.len().next_multiple_of(4)
    }

    fn length(&self) -> usize {
        self.entry_length() + self.value.len().next_multiple_of(4)
    }
}

impl Xattrs {
    /// Leaves out what Linux would not set on such a file. An ACL decides `permissions`.
    pub fn encode(
        xattrs: Vec<Xattr>,
        kind: FileType,
        permissions: &mut u16,
    ) -> Result<Option<Self>, Refusal> {
        // Linux searches a block in this order.
        let mut sorted = BTreeMap::new();
        for (name, value) in xattrs {
            let Some((namespace, suffix)) = split_name(&name, kind) else { continue };
            if name.len() > 255 || name.contains(&0) {
                return Err(Refusal::BeyondExt4("the name of one of its extended attributes"));
            }
            let value = match namespace {
                ACCESS_ACL => encode_acl(&value, Some(permissions))?,
                DEFAULT_ACL => encode_acl(&value, None)?,
                _ => Some(value),
            };
            sorted.extend(value.map(|value| ((namespace, suffix.len(), suffix.to_vec()), value)));
        }
        if sorted.is_empty() {
            return Ok(None);
        }
        let mut room = INODE - INODE_OFFSET - INODE_HEADER - END_MARK;
        let (near, far): (Vec<_>, Vec<_>) = sorted
            .into_iter()
            .map(|((namespace, _, name), value)| Stored { namespace, name, value })
            .partition(|xattr| room.checked_sub(xattr.length()).map(|left| room = left).is_some());
        if BLOCK_HEADER + far.iter().map(Stored::length).sum::<usize>() + END_MARK > BLOCK {
            return Err(Refusal::BeyondExt4("over 4 KiB of extended attributes on one file"));
        }
        let mut encoded = Self { in_inode: [].into(), block: [].into() };
        if !near.is_empty() {
            encoded.in_inode = vec![0; INODE - INODE_OFFSET].into();
            write_entries(&mut encoded.in_inode.set32(0, MAGIC)[INODE_HEADER..], 0, &near);
        }
        if !far.is_empty() {
            encoded.block = vec![0; BLOCK].into();
            let (users, blocks) = (1, 1);
            encoded.block.set32(0, MAGIC).set32(4, users).set32(8, blocks);
            write_entries(&mut encoded.block, BLOCK_HEADER, &far);
        }
        Ok(Some(encoded))
    }
}

fn split_name(name: &[u8], kind: FileType) -> Option<(u8, &[u8])> {
    let within = |prefix: &[u8], namespace| {
        name.strip_prefix(prefix).filter(|rest| !rest.is_empty()).map(|rest| (namespace, rest))
    };
    let holds_data = matches!(kind, FileType::RegularFile | FileType::Directory);
    match name {
        b"system.posix_acl_access" if kind != FileType::Symlink => Some((ACCESS_ACL, b"")),
        b"system.posix_acl_default" if kind == FileType::Directory => Some((DEFAULT_ACL, b"")),
        // A label belongs to the policy of the host that made the layer.
        b"security.selinux" => None,
        _ => (within(b"user.", USER).filter(|_| holds_data))
            .or_else(|| within(b"trusted.", TRUSTED))
            .or_else(|| within(b"security.", SECURITY)),
    }
}

/// Entries grow from `at`, and their values down from the end.
fn write_entries(area: &mut [u8], mut at: usize, xattrs: &[Stored]) {
    let mut value_at = area.len();
    for xattr in xattrs {
        let padded = xattr.value.len().next_multiple_of(4);
        value_at -= padded;
        area.set(value_at, &xattr.value);
        let hash = xattr.name.iter().fold(0u32, |hash, &byte| hash.rotate_left(5) ^ byte as u32);
        let words = area[value_at..][..padded].as_chunks().0.iter();
        let hash = words.fold(hash, |hash, &word| hash.rotate_left(16) ^ u32::from_le_bytes(word));
        area.set(at, &[xattr.name.len() as u8, xattr.namespace])
            .set16(at + 2, if padded == 0 { 0 } else { value_at as u16 })
            .set32(at + 8, xattr.value.len() as u32)
            .set32(at + 12, hash)
            .set(at + 16, &xattr.name);
        at += xattr.entry_length();
    }
}

/// On disk, only the entries for a named user or group have an id. An access ACL sets the
/// `permissions`, and is not stored if they say it all.
fn encode_acl(acl: &[u8], permissions: Option<&mut u16>) -> Result<Option<Vec<u8>>, Refusal> {
    const OWNER: u8 = 0x01;
    const NAMED_USER: u8 = 0x02;
    const GROUP: u8 = 0x04;
    const NAMED_GROUP: u8 = 0x08;
    const MASK: u8 = 0x10;
    const OTHERS: u8 = 0x20;
    let malformed = || Refusal::Damaged("its ACL is malformed".into());
    let entries = match acl.strip_prefix(&2u32.to_le_bytes()).map(<[u8]>::as_chunks::<8>) {
        _ if acl.is_empty() => return Ok(None),
        Some(([], [])) => return Ok(None),
        Some((entries, [])) => entries,
        _ => return Err(malformed()),
    };
    let mut stored = 1u32.to_le_bytes().to_vec();
    for entry in entries {
        match entry {
            [NAMED_USER | NAMED_GROUP, 0, 0..8, 0, ..] => stored.extend(entry),
            [OWNER | GROUP | MASK | OTHERS, 0, 0..8, 0, ..] => stored.extend(&entry[..4]),
            _ => return Err(malformed()),
        }
    }
    let bits = |tag| entries.iter().find(|entry| entry[0] == tag).map(|entry| u16::from(entry[2]));
    let (Some(owner), Some(group), Some(others)) = (bits(OWNER), bits(GROUP), bits(OTHERS)) else {
        return Err(malformed());
    };
    let Some(permissions) = permissions else { return Ok(Some(stored)) };
    *permissions = *permissions & !0o777 | owner << 6 | bits(MASK).unwrap_or(group) << 3 | others;
    Ok((entries.len() > 3).then_some(stored))
}
