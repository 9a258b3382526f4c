//! Builds the uncompressed `newc` cpio archive that Linux unpacks at boot.

const DIRECTORY: u32 = 0o040_000;
const REGULAR: u32 = 0o100_000;
const SYMLINK: u32 = 0o120_000;
const CHAR_DEVICE: u32 = 0o020_000;

/// An initramfs in the making. Every entry is root's, with time zero, so the same calls give the
/// same bytes. Add a directory before what is in it: the kernel creates none by itself.
#[derive(Debug, Default)]
pub struct Initramfs {
    bytes: Vec<u8>,
    entries: u32,
}

impl Initramfs {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn directory(&mut self, path: &str) -> &mut Self {
        self.entry(path, DIRECTORY | 0o755, (0, 0), &[])
    }

    /// # Panics
    /// If `content` is 4 GiB or more, which the format cannot hold.
    pub fn file(&mut self, path: &str, mode: u32, content: &[u8]) -> &mut Self {
        self.entry(path, REGULAR | mode & 0o7777, (0, 0), content)
    }

    pub fn symlink(&mut self, path: &str, target: &str) -> &mut Self {
        self.entry(path, SYMLINK | 0o777, (0, 0), target.as_bytes())
    }

    pub fn char_device(&mut self, path: &str, major: u32, minor: u32) -> &mut Self {
        self.entry(path, CHAR_DEVICE | 0o600, (major, minor), &[])
    }

    /// Returns the archive, and leaves the builder empty.
    pub fn finish(&mut self) -> Vec<u8> {
        self.entry("TRAILER!!!", 0, (0, 0), &[]);
        std::mem::take(self).bytes
    }

    fn entry(&mut self, path: &str, mode: u32, device: (u32, u32), content: &[u8]) -> &mut Self {
        let name = [path.trim_start_matches('/').as_bytes(), b"\0"].concat();
        let length = |bytes: &[u8]| u32::try_from(bytes.len()).expect("cpio holds under 4 GiB");
        self.entries += 1;
        let (inode, owner, links, time, checksum) = (self.entries, 0, 1, 0, 0);
        let file = [inode, mode, owner, owner, links, time, length(content)];
        let devices = [0, 0, device.0, device.1];
        self.bytes.extend(b"070701");
        for field in file.into_iter().chain(devices).chain([length(&name), checksum]) {
            self.bytes.extend(format!("{field:08x}").as_bytes());
        }
        for part in [&name, content] {
            self.bytes.extend_from_slice(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
        self
    }
}
