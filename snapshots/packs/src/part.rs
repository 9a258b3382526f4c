//! A part: some of the blocks of one file that are not zero, as one zstd frame.
//!
//! A header, which names the file; then for each run its offset, its length and its bytes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use warmfork_layers::{BLOCK_BYTES, Runs, sparse};

use crate::error::{Error, failed_to};

/// Of a file's data, in each of its parts but the last.
pub(crate) const DATA_BYTES: u64 = 64 << 20;
/// Leaves room for data that does not compress, in runs of one block.
pub(crate) const MAX_BYTES: u64 = DATA_BYTES + (1 << 20);
const MAGIC: &[u8; 12] = b"WFPART\r\n\x01\0\0\0";
const MAX_RUN_BYTES: u64 = 1 << 20;
const LEVEL: i32 = 1;
/// Bounds the memory that a frame can ask of its reader.
const MAX_WINDOW_LOG: u32 = 23;

/// What each part of `file` holds. It follows from the bytes alone, wherever the holes are.
pub(crate) fn cut(file: &File) -> io::Result<Vec<Runs>> {
    let zeros = sparse::for_each_run(file, |_, _| Ok(()))?;
    let (mut parts, mut room) = (Vec::<Vec<_>>::new(), 0);
    for mut run in sparse::extents(file)?.without(&zeros).iter().cloned() {
        while !run.is_empty() {
            if room == 0 {
                parts.push(Vec::new());
                room = DATA_BYTES;
            }
            let end = run.end.min(run.start + room);
            room -= end - run.start;
            parts.last_mut().expect("one was added").push(run.start..end);
            run.start = end;
        }
    }
    Ok(parts.into_iter().map(Runs::from_iter).collect())
}

pub(crate) fn encode(name: &str, file: &File, runs: &Runs) -> io::Result<Vec<u8>> {
    let mut frame = zstd::Encoder::new(Vec::new(), LEVEL)?;
    frame.write_all(&header(name))?;
    let mut buffer = vec![0; MAX_RUN_BYTES.min(runs.bytes()) as usize];
    for run in runs.chunks(MAX_RUN_BYTES) {
        let bytes = &mut buffer[..(run.end - run.start) as usize];
        file.read_exact_at(bytes, run.start)?;
        frame.write_all(&run.start.to_le_bytes())?;
        frame.write_all(&(bytes.len() as u32).to_le_bytes())?;
        frame.write_all(bytes)?;
    }
    frame.finish()
}

/// Where a part goes, and how much it must hold.
pub(crate) struct Target<'a> {
    pub name: &'a str,
    pub file: &'a File,
    pub folder: &'a Path,
    pub length: u64,
    pub data_bytes: u64,
}

/// Writes no more than the target expects, whatever `part` would expand to.
pub(crate) fn decode(part: &[u8], target: &Target) -> Result<(), Error> {
    let damaged = |fault: &str| Error::Damaged(format!("a part of {} {fault}", target.name));
    let unreadable = |error: io::Error| damaged(&format!("is unreadable: {error}"));
    let mut frame = zstd::Decoder::with_buffer(part).map_err(unreadable)?;
    frame.window_log_max(MAX_WINDOW_LOG).map_err(unreadable)?;
    let expected = header(target.name);
    let mut buffer = vec![0; expected.len()];
    frame.read_exact(&mut buffer).map_err(unreadable)?;
    if buffer != expected {
        return Err(damaged("is not a version 1 part of that file"));
    }
    let (mut left, mut end) = (target.data_bytes, 0);
    while left > 0 {
        let mut entry = [0; 12];
        frame.read_exact(&mut entry).map_err(unreadable)?;
        let [start @ .., a, b, c, d] = entry;
        let (start, bytes) = (u64::from_le_bytes(start), u32::from_le_bytes([a, b, c, d]).into());
        let follows = start >= end && start.is_multiple_of(BLOCK_BYTES);
        end = start.saturating_add(bytes);
        // Whole blocks, so that it takes no more of the disk than it declared.
        let ends_well = end == target.length || (end < target.length && end % BLOCK_BYTES == 0);
        if !(follows && ends_well && (1..=MAX_RUN_BYTES.min(left)).contains(&bytes)) {
            return Err(damaged("has a run that is out of place"));
        }
        buffer.resize(bytes as usize, 0);
        frame.read_exact(&mut buffer).map_err(unreadable)?;
        target.file.write_all_at(&buffer, start).map_err(failed_to("write to", target.folder))?;
        left -= bytes;
    }
    match frame.read(&mut [0]).map_err(unreadable)? {
        0 => Ok(()),
        _ => Err(damaged("expands past its stated size")),
    }
}

fn header(name: &str) -> Vec<u8> {
    [MAGIC, name.as_bytes()].concat()
}
