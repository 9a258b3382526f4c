//! Writes tar archives, with whatever a test wants in them.

use tar::{Builder, EntryType, Header};

/// `cap_net_raw+ep`, after a byte that is a newline.
pub const CAPABILITY: &[u8] = b"\x01\0\0\x02\x0a\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

pub struct Entry {
    header: Header,
    records: Vec<(String, Vec<u8>)>,
    data: Vec<u8>,
}

pub fn entry(kind: EntryType, path: impl AsRef<[u8]>) -> Entry {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mtime(1_500_000_000);
    let mut entry = Entry { header, records: Vec::new(), data: Vec::new() }.mode(0o750).owner(0, 0);
    match entry.header.as_old_mut().name.get_mut(..path.as_ref().len()) {
        Some(field) => field.copy_from_slice(path.as_ref()),
        None => return entry.pax("path", path),
    }
    entry
}

pub fn file(path: impl AsRef<[u8]>, data: impl Into<Vec<u8>>) -> Entry {
    Entry { data: data.into(), ..entry(EntryType::Regular, path) }
}

pub fn folder(path: impl AsRef<[u8]>) -> Entry {
    entry(EntryType::Directory, path)
}

pub fn symlink(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Entry {
    entry(EntryType::Symlink, path).pax("linkpath", target)
}

pub fn hard_link(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Entry {
    entry(EntryType::Link, path).pax("linkpath", target)
}

pub fn device(kind: EntryType, path: &str, major: u32, minor: u32) -> Entry {
    let mut device = entry(kind, path);
    device.header.set_device_major(major).unwrap();
    device.header.set_device_minor(minor).unwrap();
    device
}

impl Entry {
    pub fn mode(mut self, mode: u32) -> Self {
        self.header.set_mode(mode);
        self
    }

    pub fn owner(mut self, uid: u32, gid: u32) -> Self {
        self.header.set_uid(uid.into());
        self.header.set_gid(gid.into());
        self
    }

    pub fn pax(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.records.push((key.into(), value.as_ref().into()));
        self
    }

    pub fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.pax(&format!("SCHILY.xattr.{name}"), value)
    }

    /// With no end-of-archive mark, so entries can be joined.
    pub fn bytes(mut self) -> Vec<u8> {
        let mut archive = Builder::new(Vec::new());
        let records = self.records.iter().map(|(key, value)| (key.as_str(), value.as_slice()));
        archive.append_pax_extensions(records).unwrap();
        self.header.set_size(self.data.len() as u64);
        self.header.set_cksum();
        archive.append(&self.header, self.data.as_slice()).unwrap();
        std::mem::take(archive.get_mut())
    }
}

pub fn tar(entries: impl IntoIterator<Item = Entry>) -> Vec<u8> {
    let entries = entries.into_iter().map(Entry::bytes);
    entries.chain([vec![0; 1024]]).collect::<Vec<_>>().concat()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

/// Each entry is a tag, permissions and an id.
pub fn acl(entries: &[(u16, u16, u32)]) -> Vec<u8> {
    let words = entries.iter().flat_map(|&(tag, bits, id)| [tag as u32 | (bits as u32) << 16, id]);
    [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect()
}
