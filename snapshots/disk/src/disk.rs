//! The stack of image, sealed layers and overlay that a guest sees as one disk.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use crate::layer::Layer;
use crate::{BLOCK_BYTES, sparse};

/// Reads come from the newest layer that holds a block; writes go to the overlay alone.
#[derive(Debug)]
pub struct CowDisk {
    image: File,
    /// Oldest first. The last is the overlay.
    layers: Vec<Layer>,
    size: u64,
}

impl CowDisk {
    /// Stacks `overlay` on `image` and its `sealed` layers, oldest first. An empty overlay file is
    /// made into a layer.
    ///
    /// After this call the disk uses only `pread64` and `pwrite64`.
    pub fn open(mut overlay: File, mut image: File, sealed: Vec<File>) -> io::Result<Self> {
        let size = image.seek(SeekFrom::End(0))?;
        let mut layers: Vec<Layer> =
            sealed.into_iter().map(|file| Layer::open(file, size)).collect::<io::Result<_>>()?;
        layers.push(match overlay.seek(SeekFrom::End(0))? {
            0 => Layer::create(overlay, size)?,
            _ => Layer::open(overlay, size)?,
        });
        Ok(Self { image, layers, size })
    }

    /// Opens the disk from descriptors in the order in which they travel: overlay, image, layers.
    pub fn from_files(files: impl IntoIterator<Item = impl Into<File>>) -> io::Result<Self> {
        let mut files = files.into_iter().map(Into::into);
        match (files.next(), files.next()) {
            (Some(overlay), Some(image)) => Self::open(overlay, image, files.collect()),
            _ => Err(io::Error::other("a disk needs an overlay and an image")),
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn read_at(&mut self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        let end = self.end_of(offset, buffer.len())?;
        while offset < end {
            let source = self.source_of(offset / BLOCK_BYTES)?;
            let mut run_end = (offset / BLOCK_BYTES + 1) * BLOCK_BYTES;
            while run_end < end && self.source_of(run_end / BLOCK_BYTES)? == source {
                run_end += BLOCK_BYTES;
            }
            let (run, rest) = buffer.split_at_mut((run_end.min(end) - offset) as usize);
            match source {
                Some(index) => self.layers[index].read_at(run, offset)?,
                None => self.image.read_exact_at(run, offset)?,
            }
            (buffer, offset) = (rest, run_end);
        }
        Ok(())
    }

    pub fn write_at(&mut self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let end = self.end_of(offset, bytes.len())?;
        if bytes.is_empty() {
            return Ok(());
        }
        for edge in [offset, end] {
            if edge % BLOCK_BYTES != 0 {
                self.copy_up(edge / BLOCK_BYTES)?;
            }
        }
        self.overlay().write_at(bytes, offset)?;
        self.overlay().mark(offset / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES))
    }

    /// Writes every block that differs from the image to `target`, an empty file, as one layer.
    pub fn merge_layers_into(&mut self, target: File) -> io::Result<()> {
        let mut merged = Layer::create(target, self.size)?;
        for block in self.changed_blocks()? {
            let bytes = self.read_block(block)?;
            if !sparse::is_zero(&bytes) {
                merged.write_at(&bytes, block * BLOCK_BYTES)?;
            }
            merged.mark(block..block + 1)?;
        }
        Ok(())
    }

    /// Writes the whole disk to `target`, an empty file. This costs as much as the disk holds,
    /// unless the filesystem has reflinks.
    pub fn flatten_into(&mut self, target: &File) -> io::Result<()> {
        if rustix::fs::ioctl_ficlone(target, &self.image).is_err() {
            sparse::copy(&self.image, target)?;
        }
        for block in self.changed_blocks()? {
            target.write_all_at(&self.read_block(block)?, block * BLOCK_BYTES)?;
        }
        Ok(())
    }

    /// Makes this disk equal to `flat`, a plain file of the same size.
    pub fn copy_changes_from(&mut self, flat: &File) -> io::Result<()> {
        let mut candidates = self.changed_blocks()?;
        for file in [flat, &self.image] {
            for extent in sparse::extents(file)? {
                candidates.extend(extent.start / BLOCK_BYTES..extent.end.div_ceil(BLOCK_BYTES));
            }
        }
        for &block in candidates.range(..self.size.div_ceil(BLOCK_BYTES)) {
            let ours = self.read_block(block)?;
            let mut theirs = vec![0; ours.len()];
            flat.read_exact_at(&mut theirs, block * BLOCK_BYTES)?;
            if theirs != ours {
                self.write_at(&theirs, block * BLOCK_BYTES)?;
            }
        }
        Ok(())
    }

    fn changed_blocks(&mut self) -> io::Result<BTreeSet<u64>> {
        let mut blocks = BTreeSet::new();
        for layer in &mut self.layers {
            blocks.extend(layer.blocks()?);
        }
        // A monitor can write its overlay's bitmap, so bits past the end are not believed.
        blocks.retain(|block| block * BLOCK_BYTES < self.size);
        Ok(blocks)
    }

    fn read_block(&mut self, block: u64) -> io::Result<Vec<u8>> {
        let offset = block * BLOCK_BYTES;
        let mut bytes = vec![0; BLOCK_BYTES.min(self.size - offset) as usize];
        self.read_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    /// Brings a block into the overlay, so that a partial write keeps the rest of it.
    fn copy_up(&mut self, block: u64) -> io::Result<()> {
        if self.overlay().holds(block)? {
            return Ok(());
        }
        let bytes = self.read_block(block)?;
        self.overlay().write_at(&bytes, block * BLOCK_BYTES)?;
        self.overlay().mark(block..block + 1)
    }

    /// The index of the newest layer that holds `block`, or `None` for the image.
    fn source_of(&mut self, block: u64) -> io::Result<Option<usize>> {
        for (index, layer) in self.layers.iter_mut().enumerate().rev() {
            if layer.holds(block)? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    fn overlay(&mut self) -> &mut Layer {
        self.layers.last_mut().expect("`open` always adds an overlay")
    }

    fn end_of(&self, offset: u64, length: usize) -> io::Result<u64> {
        offset
            .checked_add(length as u64)
            .filter(|end| *end <= self.size)
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "past the end of the disk"))
    }
}
