//! A map with its layers.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::compressed::{self, ChunkCache};
use crate::supply::Supply;
use crate::{BLOCK_BYTES, Kind, Map, Piece, Runs, malformed, map, sparse};

const CHUNK_BYTES: u64 = 256 << 10;
/// Blocks of a chunk, with no common stride.
const SAMPLES: [u64; 4] = [0, 17, 38, 63];

/// Immutable, and cheap to clone.
#[derive(Debug, Clone)]
pub struct Stack {
    map: Arc<Map>,
    /// The encoded map, and then each layer.
    files: Vec<Arc<File>>,
    supply: Option<Arc<Supply>>,
}

impl Stack {
    /// `files` are the encoded `map`, and then each layer.
    pub fn new(map: Arc<Map>, files: Vec<Arc<File>>) -> Self {
        assert_eq!(files.len(), 1 + map.kinds().len());
        Self { map, files, supply: None }
    }

    /// For layers that are still being fetched: see [`crate::supply`]. One process may read them.
    pub fn supplied_by(self, socket: OwnedFd) -> Self {
        Self { supply: Some(Supply::new(socket).into()), ..self }
    }

    /// Whether only a [`Reader`] can tell what its layers hold.
    pub fn is_supplied(&self) -> bool {
        self.supply.is_some()
    }

    /// A stack whose map is stored nowhere.
    pub fn in_memory(map: Map, layers: Vec<Arc<File>>) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut encoded = File::from(memfd_create("warmfork-map", flags)?);
        encoded.write_all(&map.encode())?;
        // Every jail that it is sent to gets the same file.
        fcntl_add_seals(&encoded, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
        Ok(Self::new(map.into(), [encoded.into()].into_iter().chain(layers).collect()))
    }

    /// One plain file.
    pub fn flat(file: Arc<File>) -> io::Result<Self> {
        Self::in_memory(Map::flat(sparse::length(&file)?, Kind::Plain), vec![file])
    }

    /// Takes what [`Self::descriptors`] gave from the front of `files`.
    pub fn receive(files: &mut impl Iterator<Item = impl Into<File>>) -> io::Result<Self> {
        let mut next =
            || files.next().map(Into::into).ok_or_else(|| malformed("a layer is missing"));
        let (mut encoded, mut supply): (File, _) = (next()?, None);
        if sparse::length(&encoded).is_err_and(|error| error.kind() == io::ErrorKind::NotSeekable) {
            supply = Some(Supply::new(std::mem::replace(&mut encoded, next()?).into()).into());
        }
        let map = Self::read_map(&encoded)?;
        let layers = map.kinds().iter().map(|_| next());
        let files = [Ok(encoded)].into_iter().chain(layers).map(|file| file.map(Arc::new));
        Ok(Self { files: files.collect::<io::Result<_>>()?, map: map.into(), supply })
    }

    pub fn read_map(file: &File) -> io::Result<Map> {
        Map::decode(&sparse::read_whole(file, map::MAX_ENCODED_BYTES)?)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.supply.iter().map(AsFd::as_fd).chain(self.files.iter().map(AsFd::as_fd))
    }

    pub fn map(&self) -> &Map {
        &self.map
    }

    pub fn size(&self) -> u64 {
        self.map.size()
    }

    pub fn layer(&self, index: usize) -> &Arc<File> {
        &self.files[1 + index]
    }

    pub fn into_reader(self) -> Reader {
        Reader { stack: self, chunk: ChunkCache::default() }
    }

    /// All that may not be zero.
    pub fn data(&self) -> io::Result<Runs> {
        self.check_is_whole()?;
        let held = |(index, kind): (usize, &Kind)| match kind {
            Kind::Plain => sparse::extents(self.layer(index)),
            Kind::Compressed => compressed::extents(self.layer(index), self.size()),
        };
        let held: Vec<_> =
            self.map.kinds().iter().enumerate().map(held).collect::<Result<_, _>>()?;
        let pieces = self.map.pieces(0..self.size());
        Ok(pieces.flat_map(|piece| held[piece.layer].within(piece.range)).collect())
    }

    /// Copies `runs` to the same offsets of `target`, where there are holes so far.
    pub fn copy_into(&self, runs: &Runs, target: &File) -> io::Result<()> {
        self.check_is_whole()?;
        let (mut reader, mut buffer) = (self.clone().into_reader(), vec![0; CHUNK_BYTES as usize]);
        for Piece { range, layer } in runs.iter().flat_map(|run| self.map.pieces(run.clone())) {
            if self.map.kinds()[layer] == Kind::Plain
                && sparse::reflink(self.layer(layer), range.start, target, range.clone())
            {
                continue;
            }
            for chunk in Runs::from(range).chunks(CHUNK_BYTES) {
                let bytes = &mut buffer[..(chunk.end - chunk.start) as usize];
                reader.read_at(bytes, chunk.start)?;
                sparse::for_each_filled(bytes, chunk.start, |at, run| {
                    target.write_all_at(run, at)
                })?;
            }
        }
        Ok(())
    }

    /// Writes all of it to `target`, an empty file. This costs as much as it holds, unless the
    /// filesystem has reflinks.
    pub fn flatten_into(&self, target: &File) -> io::Result<()> {
        target.set_len(self.size())?;
        self.copy_into(&self.data()?, target)
    }

    /// Those blocks among `candidates` in which `file` differs from this.
    pub fn differences(&self, file: &File, candidates: &Runs) -> io::Result<Runs> {
        let (mut reader, mut blocks) = (self.clone().into_reader(), Vec::new());
        let [mut ours, mut theirs] = [(); 2].map(|()| vec![0; CHUNK_BYTES as usize]);
        for chunk in Runs::from_iter(candidates.within(0..self.size())).chunks(CHUNK_BYTES) {
            let length = (chunk.end - chunk.start) as usize;
            reader.read_at(&mut ours[..length], chunk.start)?;
            file.read_exact_at(&mut theirs[..length], chunk.start)?;
            let [ours, theirs] = [&ours, &theirs].map(|all| all[..length].chunks(BLOCK_BYTES as _));
            let pairs = (chunk.start / BLOCK_BYTES..).zip(ours.zip(theirs));
            blocks.extend(pairs.filter(|(_, (ours, theirs))| ours != theirs).map(|pair| pair.0));
        }
        Ok(Runs::of_blocks(blocks).within(0..self.size()).collect())
    }

    /// All the [`Self::differences`], and perhaps more: a long run is taken whole if its samples
    /// all differ, since comparing takes half as long as capturing.
    pub fn likely_differences(&self, file: &File, candidates: &Runs) -> io::Result<Runs> {
        let mut long = Vec::from_iter(candidates.chunks(CHUNK_BYTES));
        long.retain(|chunk| chunk.end - chunk.start == CHUNK_BYTES);
        let samples_of = |chunk: &Range<u64>| SAMPLES.map(|it| chunk.start / BLOCK_BYTES + it);
        let samples = Runs::of_blocks(long.iter().flat_map(samples_of));
        let alike = samples.without(&self.differences(file, &samples)?);
        long.retain(|chunk| alike.within(chunk.clone()).next().is_none());
        let taken = Runs::from_iter(long);
        Ok(self.differences(file, &candidates.without(&taken))?.union(&taken))
    }

    fn check_is_whole(&self) -> io::Result<()> {
        if self.is_supplied() { Err(io::Error::other("it is still being fetched")) } else { Ok(()) }
    }

    fn read_layer(&self, layer: usize, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        if let Some(supply) = &self.supply {
            supply.await_bytes(layer, offset..offset.saturating_add(buffer.len() as u64))?;
        }
        self.layer(layer).read_exact_at(buffer, offset)
    }
}

/// Reads a stack, with no system call but `pread64` and those of any supply.
#[derive(Debug)]
pub struct Reader {
    stack: Stack,
    chunk: ChunkCache,
}

impl Reader {
    pub fn size(&self) -> u64 {
        self.stack.size()
    }

    pub fn read_at(&mut self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let end = end_within(self.size(), offset, buffer.len())?;
        for Piece { range, layer } in self.stack.map.pieces(offset..end) {
            let part = &mut buffer[(range.start - offset) as usize..(range.end - offset) as usize];
            let read = |buffer: &mut [u8], offset| self.stack.read_layer(layer, buffer, offset);
            match self.stack.map.kinds()[layer] {
                Kind::Plain => read(part, range.start)?,
                Kind::Compressed => self.chunk.read_at(layer, &read, part, range.start)?,
            }
        }
        Ok(())
    }
}

pub(crate) fn end_within(size: u64, offset: u64, length: usize) -> io::Result<u64> {
    let end = offset.checked_add(length as u64).filter(|end| *end <= size);
    end.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "past the end"))
}
