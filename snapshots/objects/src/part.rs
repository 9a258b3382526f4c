//! A part: a header with the length of each of its chunks, and then those, each a zstd frame. So
//! one chunk can be read without the rest.

use std::fs::File;
use std::os::unix::fs::FileExt;

use warmfork_layers::sparse;
use warmfork_layers::supply::CHUNK_BYTES;
use zstd::bulk::{Compressor, Decompressor};

use crate::table::PART_CHUNKS;
use crate::{Error, Object, Table};

/// Leaves room for data that does not compress.
pub const MAX_PART_BYTES: usize = PART_CHUNKS * (CHUNK_BYTES as usize + 1024);
pub(crate) const MAGIC: &[u8; 12] = b"WFCHNK\r\n\x01\0\0\0";
const LEVEL: i32 = 1;

impl Table {
    /// Fails if `file` no longer holds what this table says.
    pub fn pack(&self, file: &File, part: Object) -> Result<Vec<u8>, Error> {
        let (mut header, mut frames) = (MAGIC.to_vec(), Vec::new());
        let (mut compressor, mut buffer) = (Compressor::new(LEVEL)?, vec![0; CHUNK_BYTES as usize]);
        for chunk in self.chunks_of(part)? {
            let place = self.place_of(chunk);
            let bytes = &mut buffer[..(place.end - place.start) as usize];
            file.read_exact_at(bytes, place.start)?;
            if blake3::hash(bytes) != chunk.hash {
                return Err(Error::Damaged("has changed on this disk"));
            }
            let frame = compressor.compress(bytes)?;
            header.extend((frame.len() as u32).to_le_bytes());
            frames.extend(frame);
        }
        header.append(&mut frames);
        Ok(header)
    }

    /// Writes a part's chunks where they belong in `file`, each only once it has been checked.
    pub fn unpack(&self, packed: &[u8], part: Object, file: &File) -> Result<(), Error> {
        let (chunks, damaged) =
            (self.chunks_of(part)?, || Error::Damaged("does not match its checksums"));
        let split = packed.strip_prefix(MAGIC).and_then(|it| it.split_at_checked(4 * chunks.len()));
        let (lengths, mut frames) = split.ok_or(Error::Damaged("is not a part of version 1"))?;
        let (mut decompressor, mut buffer) = (Decompressor::new()?, vec![0; CHUNK_BYTES as usize]);
        for (chunk, length) in chunks.iter().zip(lengths.as_chunks().0) {
            let frame =
                frames.split_off(..u32::from_le_bytes(*length) as usize).ok_or_else(damaged)?;
            let filled =
                decompressor.decompress_to_buffer(frame, &mut buffer[..]).map_err(|_| damaged())?;
            if blake3::hash(&buffer[..filled]) != chunk.hash {
                return Err(damaged());
            }
            let write = |offset, run: &[u8]| file.write_all_at(run, offset);
            sparse::for_each_filled(&buffer[..filled], self.place_of(chunk).start, write)?;
        }
        Ok(())
    }
}
