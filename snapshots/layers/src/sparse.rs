//! Walking and copying files in time that follows their data, not their length.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek, sendfile};
use rustix::io::{Errno, retry_on_intr};
use rustix::pipe::{SpliceFlags, splice};

use crate::{BLOCK_BYTES, Runs, malformed};

const CHUNK_BYTES: u64 = 256 << 10;
/// A reflink waits for its source to reach the disk, so fewer bytes than this are copied.
const LEAST_REFLINK_BYTES: u64 = 128 << 10;

pub fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; BLOCK_BYTES as usize] = [0; BLOCK_BYTES as usize];
    bytes.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// By `lseek`, which a confined monitor may call.
pub fn length(file: &File) -> io::Result<u64> {
    Ok(seek(file, SeekFrom::End(0))?)
}

pub fn read_whole(file: &File, most_bytes: u64) -> io::Result<Vec<u8>> {
    let length = length(file)?;
    if length > most_bytes {
        return Err(malformed(format!("it has {length} bytes, over the limit of {most_bytes}")));
    }
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}

/// The parts of `file` that are not holes, widened to whole blocks.
pub fn extents(file: &File) -> io::Result<Runs> {
    let length = length(file)?;
    let mut extents = Vec::new();
    let mut offset = 0;
    while offset < length {
        let start = match seek(file, SeekFrom::Data(offset)) {
            Ok(start) => start,
            Err(Errno::NXIO) => break,
            Err(error) => return Err(error.into()),
        };
        offset = seek(file, SeekFrom::Hole(start))?.next_multiple_of(BLOCK_BYTES).min(length);
        extents.push(start - start % BLOCK_BYTES..offset);
    }
    Ok(extents.into_iter().collect())
}

/// Calls `visit` with the offset and bytes of each run of blocks that are not all zero, in order.
/// Returns the zeros that are not holes.
pub fn for_each_run(
    file: &File,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<Runs> {
    let (extents, mut filled) = (extents(file)?, Vec::new());
    let mut buffer = vec![0; CHUNK_BYTES.min(extents.bytes()) as usize];
    for chunk in extents.chunks(CHUNK_BYTES) {
        let bytes = &mut buffer[..(chunk.end - chunk.start) as usize];
        file.read_exact_at(bytes, chunk.start)?;
        for_each_filled(bytes, chunk.start, |offset, run| {
            filled.push(offset..offset + run.len() as u64);
            visit(offset, run)
        })?;
    }
    Ok(extents.without(&filled.into_iter().collect()))
}

/// Like [`for_each_run`], over `bytes`, which lie at `offset`.
pub fn for_each_filled(
    bytes: &[u8],
    offset: u64,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let empty: Vec<bool> = bytes.chunks(BLOCK_BYTES as usize).map(is_zero).collect();
    let mut start = 0;
    for run in empty.chunk_by(PartialEq::eq) {
        let end = bytes.len().min(start + run.len() * BLOCK_BYTES as usize);
        if !run[0] {
            visit(offset + start as u64, &bytes[start..end])?;
        }
        start = end;
    }
    Ok(())
}

/// Makes holes of `runs`, where the filesystem can.
pub fn punch(file: &File, runs: &Runs) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    match runs.iter().try_for_each(|run| fallocate(file, flags, run.start, run.end - run.start)) {
        Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Fills `runs` of `target` from `source`, in which each lies `shift` bytes further on.
pub fn copy_runs(source: &File, shift: u64, target: &File, runs: &Runs) -> io::Result<()> {
    for run in runs.iter().filter(|&run| !reflink(source, run.start + shift, target, run.clone())) {
        seek(target, SeekFrom::Start(run.start))?;
        let mut from = run.start + shift;
        in_steps(run.end - run.start, |left| sendfile(target, source, Some(&mut from), left))?;
    }
    Ok(())
}

/// Fills `range` of `target` from a pipe, with one copy.
pub fn fill_from_pipe(pipe: BorrowedFd<'_>, target: &File, range: Range<u64>) -> io::Result<()> {
    let mut to = range.start;
    in_steps(range.end - range.start, |left| {
        splice(pipe, None, target, Some(&mut to), left, SpliceFlags::empty())
    })
}

fn in_steps(mut left: u64, mut step: impl FnMut(usize) -> Result<usize, Errno>) -> io::Result<()> {
    while left > 0 {
        match retry_on_intr(|| step(left as usize))? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => left -= count as u64,
        }
    }
    Ok(())
}

/// Whether `range` of `target` now shares the blocks of `source` that start at `from`.
pub(crate) fn reflink(source: &File, from: u64, target: &File, range: Range<u64>) -> bool {
    let request = libc::file_clone_range {
        src_fd: source.as_raw_fd().into(),
        src_offset: from,
        src_length: range.end - range.start,
        dest_offset: range.start,
    };
    request.src_length >= LEAST_REFLINK_BYTES
        // SAFETY: the call only reads the request, which outlives it, as both descriptors do.
        && unsafe { libc::ioctl(target.as_raw_fd(), libc::FICLONERANGE, &request) } == 0
}
