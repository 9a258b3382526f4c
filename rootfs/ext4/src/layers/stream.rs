//! Decompresses a layer on a thread of its own, while the caller writes what came before.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::{panic, thread};

use crate::Refusal;
use crate::error::Fault;

const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_AHEAD: usize = 16;

/// Hands the plain tar in `source` to `consume`, which reads all of it or fails.
pub(super) fn decompress(
    source: impl Read + Send,
    max_bytes: u64,
    consume: impl FnOnce(Chunks) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut source = Source { inner: source, failure: None, ended: false };
    let (sender, receiver) = mpsc::sync_channel(CHUNKS_AHEAD);
    let (consumed, produced) = thread::scope(|scope| {
        let producer = scope.spawn(|| produce(&mut source, sender));
        let consumed = consume(Chunks { receiver, chunk: Vec::new(), position: 0 });
        (consumed, producer.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    });
    let outcome = match (consumed, produced) {
        (Ok(()) | Err(Fault::Refused(Refusal::Cut)), Err(error)) => match error.kind() {
            ErrorKind::UnexpectedEof => Err(Refusal::Cut),
            _ => Err(Refusal::Damaged(error.to_string())),
        },
        (Err(Fault::Refused(why @ (Refusal::Cut | Refusal::Damaged(_)))), _) => Err(why),
        (Err(fault), _) => return Err(fault),
        (Ok(()), Ok(())) => Ok(()),
    };
    // A digest is checked at the very end, and a wrong one explains damage better than we can.
    let rest = io::copy(&mut source.by_ref().take(max_bytes), &mut io::sink());
    match source.failure {
        Some(cause) => Err(Fault::Read(cause)),
        None if outcome.is_ok() && rest.is_ok() && !source.ended => {
            Err(Refusal::TooManyBytes(max_bytes).into())
        }
        None => Ok(outcome?),
    }
}

fn produce(source: &mut impl Read, sender: SyncSender<Vec<u8>>) -> io::Result<()> {
    let mut magic = Vec::new();
    source.take(6).read_to_end(&mut magic)?;
    let input = BufReader::with_capacity(CHUNK_BYTES, magic.as_slice().chain(source));
    let mut tar: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        // The second is a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(input)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] => Box::new(lzma_rust2::XzReader::new(input, true)),
        [b'B', b'Z', b'h', _, 0x31, 0x41] => {
            return Err(io::Error::other("it is compressed with bzip2; use gzip, zstd or xz"));
        }
        _ => Box::new(input),
    };
    loop {
        let mut chunk = vec![0; CHUNK_BYTES];
        let length = tar.read(&mut chunk)?;
        chunk.truncate(length);
        if length == 0 || sender.send(chunk).is_err() {
            return Ok(());
        }
    }
}

/// Keeps the caller's own error, which a decompressor could reword or swallow.
struct Source<R> {
    inner: R,
    failure: Option<io::Error>,
    ended: bool,
}

impl<R: Read> Read for Source<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.ended && !buffer.is_empty() {
            match self.inner.read(buffer) {
                Ok(0) => self.ended = true,
                Ok(length) => return Ok(length),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => (self.failure, self.ended) = (Some(error), true),
            }
        }
        Ok(0)
    }
}

pub(super) struct Chunks {
    receiver: Receiver<Vec<u8>>,
    chunk: Vec<u8>,
    position: usize,
}

impl BufRead for Chunks {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position == self.chunk.len() {
            (self.chunk, self.position) = (self.receiver.recv().unwrap_or_default(), 0);
        }
        Ok(&self.chunk[self.position..])
    }

    fn consume(&mut self, length: usize) {
        self.position += length;
    }
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}
