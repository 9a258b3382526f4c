//! Walking and copying files in time that follows their data, not their length.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::BLOCK_BYTES;

const CHUNK_BYTES: u64 = 256 * 1024;

pub fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; BLOCK_BYTES as usize] = [0; BLOCK_BYTES as usize];
    bytes.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// The parts of `file` that are not holes, widened to whole blocks.
pub fn extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let length = file.metadata()?.len();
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
    Ok(extents)
}

/// Calls `visit` with the offset and bytes of each run of blocks that are not all zero, in order.
pub fn for_each_run(
    file: &File,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_BYTES as usize];
    for extent in extents(file)? {
        for offset in extent.clone().step_by(CHUNK_BYTES as usize) {
            let chunk = &mut buffer[..CHUNK_BYTES.min(extent.end - offset) as usize];
            file.read_exact_at(chunk, offset)?;
            let filled: Vec<bool> =
                chunk.chunks(BLOCK_BYTES as usize).map(|block| !is_zero(block)).collect();
            let mut start = 0;
            for run in filled.chunk_by(|left, right| left == right) {
                let end = chunk.len().min(start + run.len() * BLOCK_BYTES as usize);
                if run[0] {
                    visit(offset + start as u64, &chunk[start..end])?;
                }
                start = end;
            }
        }
    }
    Ok(())
}

/// Copies `source` to `target`, an empty file, leaving holes for zeros.
pub fn copy(source: &File, target: &File) -> io::Result<()> {
    target.set_len(source.metadata()?.len())?;
    for_each_run(source, |offset, bytes| target.write_all_at(bytes, offset))
}
