//! Undoes the compression of kernels and modules.

use std::io::{self, Read};

/// No kernel is larger, even with its debug information.
pub(super) const MAX_BYTES: u64 = 1 << 30;

const LZ4_LEGACY_MAGIC: &[u8] = b"\x02\x21\x4c\x18";
const LZ4_LEGACY_BLOCK: usize = 8 << 20;

/// Decodes one stream, and ignores what follows it: a bzImage's payload ends with its size.
pub(super) fn decompress(input: &[u8]) -> io::Result<Vec<u8>> {
    if input.starts_with(b"\x1f\x8b") {
        read_capped(flate2::bufread::GzDecoder::new(input))
    } else if input.starts_with(b"\xfd7zXZ\0") {
        read_capped(lzma_rust2::XzReader::new(input, false))
    } else if input.starts_with(b"\x28\xb5\x2f\xfd") {
        read_capped(ruzstd::decoding::StreamingDecoder::new(input).map_err(io::Error::other)?)
    } else if let Some(blocks) = input.strip_prefix(LZ4_LEGACY_MAGIC) {
        decode_legacy_lz4(blocks)
    } else {
        Err(io::Error::other("it is not gzip, lz4, xz or zstd"))
    }
}

fn read_capped(decoder: impl Read) -> io::Result<Vec<u8>> {
    let mut output = Vec::new();
    decoder.take(MAX_BYTES + 1).read_to_end(&mut output)?;
    check_size(&output)?;
    Ok(output)
}

fn check_size(output: &[u8]) -> io::Result<()> {
    if output.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("it expands to more than 1 GiB"));
    }
    Ok(())
}

/// The format has no end mark, so four last bytes with no block after them are the size.
fn decode_legacy_lz4(mut blocks: &[u8]) -> io::Result<Vec<u8>> {
    let mut output = Vec::new();
    while let Some((length, rest @ [_, ..])) = blocks.split_first_chunk() {
        let length = u32::from_le_bytes(*length) as usize;
        let (block, rest) = rest.split_at_checked(length).ok_or(io::ErrorKind::UnexpectedEof)?;
        let block = lz4_flex::block::decompress(block, LZ4_LEGACY_BLOCK);
        output.append(&mut block.map_err(io::Error::other)?);
        check_size(&output)?;
        blocks = rest;
    }
    Ok(output)
}
