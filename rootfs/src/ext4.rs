//! Checks a user's root filesystem before a guest is booted on it.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use crate::Error;

const SUPERBLOCK: usize = 1024;
const EXT_MAGIC: (usize, &[u8]) = (SUPERBLOCK + 0x38, b"\x53\xef");
const INCOMPAT_64BIT: u32 = 0x80;

const CONVERT: &str = "`warmfork build --rootfs PATH` takes a folder, a tarball (plain, gzip, xz \
                       or zstd), an OCI layout, a `docker save` archive or an ext4 file";

/// What people give by mistake: an offset, the bytes there, and what that makes the file.
const OTHER_FORMATS: [(usize, &[u8], &str); 11] = [
    (257, b"ustar", "a tar archive"),
    (0, b"hsqs", "a squashfs filesystem"),
    (0, b"XFSB", "an XFS filesystem"),
    (1024, b"\xe2\xe1\xf5\xe0", "an EROFS filesystem"),
    (0, b"QFI\xfb", "a qcow2 disk"),
    (0, b"\x1f\x8b", "compressed with gzip"),
    (0, b"\xfd7zXZ\0", "compressed with xz"),
    (0, b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (0, b"BZh", "compressed with bzip2"),
    (0, b"07070", "a cpio archive"),
    (510, b"\x55\xaa", "a partitioned disk or a kernel"),
];

/// Succeeds if `path` is a readable regular file that holds a whole ext4 filesystem.
pub fn check_ext4(path: &Path) -> Result<(), Error> {
    filesystem_bytes(path).map(drop)
}

/// The size of the filesystem in `path`, which may be less than the file's.
pub(crate) fn filesystem_bytes(path: &Path) -> Result<u64, Error> {
    inspect(path).map_err(|why| Error::BadRootFilesystem { path: path.to_owned(), why })
}

fn inspect(path: &Path) -> Result<u64, String> {
    let unreadable = |cause| format!("{cause}. Check the path and its permissions");
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if metadata.is_dir() {
        return Err(format!("it is a folder; {CONVERT}"));
    }
    // Checked before opening, since opening a pipe would block.
    if !metadata.is_file() {
        return Err("it is a device, pipe or socket; copy the filesystem to a file".into());
    }
    let mut head = Vec::new();
    File::open(path).and_then(|file| file.take(2048).read_to_end(&mut head)).map_err(unreadable)?;
    let has = |(at, magic): (usize, &[u8])| head.get(at..at + magic.len()) == Some(magic);
    if !has(EXT_MAGIC) {
        return Err(match OTHER_FORMATS.iter().find(|(at, magic, _)| has((*at, magic))) {
            Some((.., what)) => format!("it is {what}, not ext4; {CONVERT}"),
            None if head.is_empty() => format!("it is empty; {CONVERT}"),
            None => format!("it has no ext4 superblock; {CONVERT}"),
        });
    }

    head.resize(2048, 0);
    let field = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| head[SUPERBLOCK + at + i]));
    let (blocks_low, log_block_kib, incompat) = (field(0x04), field(0x18), field(0x60));
    let blocks_high = if incompat & INCOMPAT_64BIT == 0 { 0 } else { field(0x150) };
    if log_block_kib > 6 || blocks_low | blocks_high == 0 {
        return Err("its superblock is damaged; repair it with `e2fsck -f`".into());
    }
    let size = (u128::from(blocks_high) << 32 | u128::from(blocks_low)) << (10 + log_block_kib);
    if u128::from(metadata.len()) < size {
        let length = metadata.len();
        return Err(format!("it is truncated, to {length} of {size} bytes; copy it again"));
    }
    Ok(size as u64)
}
