//! Reads kernel files: an ELF `vmlinux`, or the bzImage that wraps one. The offsets are those of
//! Linux's x86 boot protocol.

use std::fs;
use std::path::Path;

use elf::ElfBytes;
use elf::abi::{EM_X86_64, ET_EXEC};
use elf::endian::LittleEndian;

use super::compression::{self, MAX_BYTES};
use crate::Error;

const SECTOR: usize = 512;
const SETUP_SECTS: usize = 0x1f1;
const HEADER_MAGIC: usize = 0x202;
const KERNEL_VERSION: usize = 0x20e;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

pub(super) fn refuse(path: &Path, why: impl ToString) -> Error {
    Error::BadKernel { path: path.to_owned(), why: why.to_string() }
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let metadata = fs::metadata(path).map_err(|cause| refuse(path, cause))?;
    if !metadata.is_file() {
        return Err(refuse(path, "it is not a regular file"));
    }
    if metadata.len() > MAX_BYTES {
        return Err(refuse(path, "it is larger than 1 GiB"));
    }
    fs::read(path).map_err(|cause| refuse(path, cause))
}

pub(super) fn is_elf(file: &[u8]) -> bool {
    file.starts_with(b"\x7fELF")
}

/// Checks that `file` is a kernel, and returns its release if it states one.
pub(super) fn release(file: &[u8]) -> Result<Option<String>, &'static str> {
    if is_elf(file) {
        check_elf(file)?;
        let banner = b"Linux version ";
        let mut banners = memchr::memmem::find_iter(file, banner);
        return Ok(banners.find_map(|at| release_at(file, at + banner.len())));
    }
    if file.get(HEADER_MAGIC..HEADER_MAGIC + 4) != Some(b"HdrS") {
        return Err("it is neither an ELF file nor a bzImage");
    }
    Ok(number(file, KERNEL_VERSION, 2).and_then(|pointer| release_at(file, pointer + SECTOR)))
}

/// The release names a folder of modules, so only what is safe in a path counts as one.
fn release_at(file: &[u8], at: usize) -> Option<String> {
    let word = file.get(at..)?.split(|byte| b" \0".contains(byte)).next()?;
    let is_release = word.first()?.is_ascii_digit()
        && word.len() <= 64
        && word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+-._~".contains(byte));
    is_release.then(|| String::from_utf8_lossy(word).into_owned())
}

fn check_elf(file: &[u8]) -> Result<(), &'static str> {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(file)
        .map_err(|_| "its ELF headers are damaged or truncated")?;
    if elf.ehdr.e_machine != EM_X86_64 {
        return Err("it is for another processor");
    }
    let Some(segments) = elf.segments().filter(|_| elf.ehdr.e_type == ET_EXEC) else {
        return Err("it is an ELF file, but no kernel");
    };
    if segments.iter().any(|segment| elf.segment_data(&segment).is_err()) {
        return Err("it is truncated");
    }
    // A kernel is linked in the upper half of the address space, and a program in the lower.
    if segments.iter().all(|segment| segment.p_vaddr >> 63 == 0) {
        return Err("it is an ELF file, but no kernel");
    }
    Ok(())
}

/// The ELF kernel inside `bzimage`, which was read from `path`.
pub(super) fn extract_elf(path: &Path, bzimage: &[u8]) -> Result<Vec<u8>, Error> {
    let payload = payload(bzimage).ok_or_else(|| refuse(path, "it is truncated"))?;
    let elf = compression::decompress(payload)
        .map_err(|cause| refuse(path, format!("its payload does not decompress ({cause})")))?;
    check_elf(&elf).map_err(|why| refuse(path, why))?;
    Ok(elf)
}

fn payload(bzimage: &[u8]) -> Option<&[u8]> {
    let setup_sectors = match number(bzimage, SETUP_SECTS, 1)? {
        0 => 4,
        stated => stated,
    };
    let start = (setup_sectors + 1) * SECTOR + number(bzimage, PAYLOAD_OFFSET, 4)?;
    bzimage.get(start..start + number(bzimage, PAYLOAD_LENGTH, 4)?)
}

fn number(file: &[u8], at: usize, width: usize) -> Option<usize> {
    let little_endian = file.get(at..at + width)?;
    Some(little_endian.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}
