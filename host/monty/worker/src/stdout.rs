//! Printing, into a file that the host can read however this process ends.

use std::borrow::Cow;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr, slice};

use monty_types::{MontyException, PrintWriterCallback};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use warmfork_monty_wire::STDOUT_HEADER_BYTES;

pub struct Stdout {
    printed: &'static AtomicU64,
    kept: &'static mut [u8],
}

impl Stdout {
    pub fn map(file: &OwnedFd, limit: usize) -> io::Result<Self> {
        let size = STDOUT_HEADER_BYTES + limit;
        rustix::fs::ftruncate(file, size as u64)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no other mapping is replaced.
        let start = unsafe { mmap(ptr::null_mut(), size, access, MapFlags::SHARED, file, 0) }?;
        // SAFETY: the mapping is page-aligned and never unmapped, and the host only reads the file.
        let printed = unsafe { AtomicU64::from_ptr(start.cast()) };
        let after_header = start.wrapping_byte_add(STDOUT_HEADER_BYTES);
        // SAFETY: this is the rest of that mapping, to which nothing else refers.
        let kept = unsafe { slice::from_raw_parts_mut(after_header.cast(), limit) };
        Ok(Self { printed, kept })
    }
}

impl PrintWriterCallback for Stdout {
    fn stdout_write(&mut self, text: Cow<'_, str>) -> Result<(), MontyException> {
        let printed = self.printed.load(Ordering::Relaxed);
        if let Some(room) = self.kept.get_mut(printed as usize..) {
            let count = room.len().min(text.len());
            room[..count].copy_from_slice(&text.as_bytes()[..count]);
        }
        self.printed.store(printed + text.len() as u64, Ordering::Release);
        Ok(())
    }

    fn stdout_push(&mut self, end: char) -> Result<(), MontyException> {
        self.stdout_write(Cow::Borrowed(end.encode_utf8(&mut [0; 4])))
    }
}
