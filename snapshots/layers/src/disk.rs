//! The overlays and the stack that a guest sees as one disk.

use std::fs::File;
use std::io;

use crate::stack::end_within;
use crate::{BLOCK_BYTES, Overlay, Reader, Stack, malformed};

/// Reads come from the newest overlay that holds a block; writes go to the last alone.
///
/// Once open, it makes no system call but `lseek`, `pread64`, `pwrite64`, `close` and a sleep.
#[derive(Debug)]
pub struct CowDisk {
    base: Reader,
    /// Oldest first. All but the last are being captured, and no longer change.
    overlays: Vec<Overlay>,
}

impl CowDisk {
    /// `overlay` is from [`Overlay::create`].
    pub fn open(overlay: File, base: Stack) -> io::Result<Self> {
        Ok(Self { overlays: vec![Overlay::open(overlay, base.size())?], base: base.into_reader() })
    }

    /// Opens the disk from descriptors in the order in which they travel: overlay, then stack.
    pub fn receive(files: &mut impl Iterator<Item = impl Into<File>>) -> io::Result<Self> {
        let overlay = files.next().ok_or_else(|| malformed("the overlay is missing"))?;
        Self::open(overlay.into(), Stack::receive(files)?)
    }

    pub fn size(&self) -> u64 {
        self.base.size()
    }

    /// Sends later writes to `overlay`, so that earlier ones can be copied at leisure.
    pub fn switch_to(&mut self, overlay: File) -> io::Result<()> {
        Overlay::open(overlay, self.size()).map(|overlay| self.overlays.push(overlay))
    }

    /// Lets go of every overlay but the last. `base` must hold what the disk did at the switch.
    pub fn rebase(&mut self, base: Stack) -> io::Result<()> {
        if base.size() != self.size() {
            return Err(malformed("the new base is of another size"));
        }
        self.base = base.into_reader();
        self.overlays.drain(..self.overlays.len() - 1);
        Ok(())
    }

    pub fn read_at(&mut self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        let end = end_within(self.size(), offset, buffer.len())?;
        while offset < end {
            let source = self.source_of(offset / BLOCK_BYTES)?;
            let mut run_end = (offset / BLOCK_BYTES + 1) * BLOCK_BYTES;
            while run_end < end && self.source_of(run_end / BLOCK_BYTES)? == source {
                run_end += BLOCK_BYTES;
            }
            let (run, rest) = buffer.split_at_mut((run_end.min(end) - offset) as usize);
            match source {
                Some(index) => self.overlays[index].read_at(run, offset)?,
                None => self.base.read_at(run, offset)?,
            }
            (buffer, offset) = (rest, run_end);
        }
        Ok(())
    }

    pub fn write_at(&mut self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let end = end_within(self.size(), offset, bytes.len())?;
        if bytes.is_empty() {
            return Ok(());
        }
        for edge in [offset, end] {
            if edge % BLOCK_BYTES != 0 {
                self.copy_up(edge / BLOCK_BYTES)?;
            }
        }
        self.overlay().write_at(bytes, offset)
    }

    /// Brings a block into the overlay, so that a partial write keeps the rest of it.
    fn copy_up(&mut self, block: u64) -> io::Result<()> {
        if self.overlay().holds(block)? {
            return Ok(());
        }
        let offset = block * BLOCK_BYTES;
        let mut bytes = vec![0; BLOCK_BYTES.min(self.size() - offset) as usize];
        self.read_at(&mut bytes, offset)?;
        self.overlay().write_at(&bytes, offset)
    }

    /// The index of the newest overlay that holds `block`, or `None` for the base.
    fn source_of(&mut self, block: u64) -> io::Result<Option<usize>> {
        for (index, overlay) in self.overlays.iter_mut().enumerate().rev() {
            if overlay.holds(block)? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    fn overlay(&mut self) -> &mut Overlay {
        self.overlays.last_mut().expect("there is always an overlay")
    }
}
