//! Readers that decompress a stream, or check its digest as it passes.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use sha2::{Digest, Sha256};

const CHUNK_BYTES: u64 = 256 << 10;
const CHUNKS_AHEAD: usize = 8;

pub(super) type Stream = Box<dyn Read + Send>;

/// Fails in place of its end if what passed has another digest. A thread of its own reads ahead
/// and hashes, so that the reader waits for neither.
pub(super) struct Verified {
    /// An empty chunk is the verified end.
    chunks: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
    ended: bool,
}

impl Verified {
    pub fn new(source: impl Read + Send + 'static, digest: &str) -> Self {
        let (sender, chunks) = sync_channel(CHUNKS_AHEAD);
        let digest = digest.to_owned();
        thread::spawn(move || {
            sender.send(hash_and_send(source, &digest, &sender).map(|()| Vec::new()))
        });
        Self { chunks, current: Cursor::default(), ended: false }
    }
}

fn hash_and_send(
    mut source: impl Read,
    expected: &str,
    sender: &SyncSender<io::Result<Vec<u8>>>,
) -> io::Result<()> {
    let mut hash = Sha256::new();
    loop {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES as usize);
        if source.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)? == 0 {
            break;
        }
        hash.update(&chunk);
        sender.send(Ok(chunk)).map_err(|_| ErrorKind::BrokenPipe)?;
    }
    match format!("sha256:{}", hex::encode(hash.finalize())) {
        actual if actual == expected => Ok(()),
        actual => Err(io::Error::new(ErrorKind::InvalidData, wrong_digest(expected, &actual))),
    }
}

pub(super) fn wrong_digest(expected: &str, actual: &str) -> String {
    format!("wrong digest: the content is {actual}, not {expected}")
}

impl Read for Verified {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.ended && self.current.fill_buf()?.is_empty() {
            let chunk = self.chunks.recv().map_err(|_| io::Error::other("it failed before"))??;
            self.ended = chunk.is_empty();
            self.current = Cursor::new(chunk);
        }
        self.current.read(buffer)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Compression {
    None,
    Gzip,
    Xz,
    Zstd,
}

impl Compression {
    pub fn of(head: &[u8]) -> Self {
        match head {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            // The second is a skippable frame, with which pzstd starts.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            _ => Self::None,
        }
    }
}

pub(super) fn decompressed(source: impl Read + Send + 'static) -> io::Result<Stream> {
    let mut source = BufReader::with_capacity(CHUNK_BYTES as usize, source);
    Ok(match Compression::of(source.fill_buf()?) {
        Compression::None => Box::new(source),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        Compression::Xz => Box::new(lzma_rust2::XzReader::new(source, true)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(source)?),
    })
}
