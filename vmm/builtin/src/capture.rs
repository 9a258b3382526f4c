//! Sends the pages that have changed, nearly all of them while the guest runs.
//!
//! A page that is written while it is under way is logged again, and sent again. What is left at
//! the pause is copied aside if it is little. A guest that never settles leaves more, and then a
//! `fork` of this process holds it still, at the cost of copying page tables and not pages.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use kvm_ioctls::VmFd;
use vm_memory::MmapRegion;
use warmfork_layers::Runs;

use crate::error::{During, Result};
use crate::memory::{self, Memory, Span};

/// Commands and vsock streams wait while a batch is sent.
const BATCH_BYTES: u64 = 4 << 20;
/// The most that is copied while the guest stands still.
const MAX_ASIDE_BYTES: u64 = 4 << 20;
/// For what the guest writes between the last look and the pause.
const SLACK_BYTES: u64 = 512 << 10;

pub struct Changes {
    vm: Arc<VmFd>,
    memory: Arc<Memory>,
    /// Every page written since the last capture that was stored.
    uncommitted: Runs,
    /// Those that this capture has yet to send.
    unsent: Runs,
    aside: Option<Aside>,
    has_captured: bool,
}

/// Pages from the instant of a pause, back to back, and the pipe that awaits them.
struct Aside {
    runs: Runs,
    room: MmapRegion,
    pipe: File,
}

impl Changes {
    pub fn new(vm: &Arc<VmFd>, memory: Arc<Memory>) -> Self {
        let (uncommitted, unsent) = Default::default();
        Self { vm: Arc::clone(vm), memory, uncommitted, unsent, aside: None, has_captured: false }
    }

    /// Sends a batch. If that ends the round, returns how many bytes the next would have.
    pub fn precopy(&mut self, is_first: bool, pipe: &File) -> Result<Option<u64>> {
        self.has_captured = true;
        if is_first {
            (self.unsent, self.aside) = (self.uncommitted.clone(), None);
            self.look()?;
        }
        let mut total = 0;
        let batch: Runs = (self.unsent.chunks(BATCH_BYTES))
            .take_while(|run| {
                total += run.end - run.start;
                total <= BATCH_BYTES
            })
            .collect();
        self.unsent = self.unsent.without(&batch);
        let sent = (&*pipe).write_all(&heading(&batch));
        sent.and_then(|()| self.spans(&batch).try_for_each(|span| lend(pipe, span)))
            .during("sending pages")?;
        self.unsent.is_empty().then(|| self.look().map(|()| self.unsent.bytes())).transpose()
    }

    /// Memory to copy the rest into, mapped ahead so that the pause takes no page faults.
    pub fn make_room(&mut self) -> Result<Option<MmapRegion>> {
        self.has_captured = true;
        self.look()?;
        let bytes = self.unsent.bytes() + SLACK_BYTES;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
        let map = || MmapRegion::build(None, bytes as _, libc::PROT_READ | libc::PROT_WRITE, flags);
        (bytes <= MAX_ASIDE_BYTES).then(map).transpose().during("making room for pages")
    }

    /// Keeps the unsent pages of a paused guest as they are now.
    pub fn keep_rest(&mut self, room: Option<MmapRegion>, pipe: File) -> Result<()> {
        self.look()?;
        let runs = std::mem::take(&mut self.unsent);
        let Some(room) = room.filter(|room| runs.bytes() <= room.size() as u64) else {
            return self.send_from_fork(&runs, &pipe).during("forking the monitor");
        };
        let mut next = room.as_ptr();
        for Span { pointer, length, .. } in self.spans(&runs) {
            // SAFETY: nothing writes to a paused guest, and `room` holds all the spans together.
            unsafe { next.copy_from_nonoverlapping(pointer, length) };
            next = next.wrapping_add(length);
        }
        self.aside = Some(Aside { runs, room, pipe });
        Ok(())
    }

    /// Sends what was copied aside.
    pub fn flush(&mut self) -> Result<()> {
        let Some(Aside { runs, room, mut pipe }) = self.aside.take() else { return Ok(()) };
        let all = Span { offset: 0, pointer: room.as_ptr(), length: runs.bytes() as usize };
        pipe.write_all(&heading(&runs)).and_then(|()| lend(&pipe, all)).during("sending pages")
    }

    /// Every page that has been written. `None` once a capture has begun, since what is taken from
    /// the logs between a pause and its commit would be lost.
    pub fn all(&mut self) -> Result<Option<&Runs>> {
        if self.has_captured {
            return Ok(None);
        }
        self.look().map(|()| Some(&self.uncommitted))
    }

    pub fn commit(&mut self) {
        self.uncommitted = Runs::default();
    }

    fn look(&mut self) -> Result<()> {
        let mut written = Runs::default();
        // Even after a failure, what was taken from a log is in no other place.
        let taken = memory::take_written(&self.memory, &self.vm, &mut written);
        self.unsent = self.unsent.union(&written);
        self.uncommitted = self.uncommitted.union(&written);
        taken
    }

    fn spans(&self, runs: &Runs) -> impl Iterator<Item = Span> {
        runs.iter().flat_map(|run| memory::spans(&self.memory, run.clone()))
    }

    fn send_from_fork(&self, runs: &Runs, mut pipe: &File) -> io::Result<()> {
        let heading = heading(runs);
        // SAFETY: the child has one thread, takes no lock and allocates nothing.
        match unsafe { libc::syscall(libc::SYS_fork) } {
            -1 => return Err(io::Error::last_os_error()),
            0 => {}
            _ => return Ok(()),
        }
        let sent = pipe.write_all(&heading).and_then(|()| {
            self.spans(runs).try_for_each(|Span { pointer, length, .. }| {
                // SAFETY: no guest or device writes to this process's copy of the memory.
                pipe.write_all(unsafe { std::slice::from_raw_parts(pointer, length) })
            })
        });
        // SAFETY: `_exit` runs none of the monitor's clean-up, whose copy this process is.
        unsafe { libc::_exit(sent.is_err().into()) }
    }
}

fn heading(runs: &Runs) -> Vec<u8> {
    let edges = runs.iter().flat_map(|run| [run.start, run.end]);
    [runs.len() as u64].into_iter().chain(edges).flat_map(u64::to_le_bytes).collect()
}

/// Puts the pages themselves in the pipe, so that the reader's is the only copy.
fn lend(pipe: &File, Span { mut pointer, mut length, .. }: Span) -> io::Result<()> {
    while length > 0 {
        let part = libc::iovec { iov_base: pointer.cast(), iov_len: length };
        // SAFETY: the span is mapped, and the kernel only takes references to its pages.
        match usize::try_from(unsafe { libc::vmsplice(pipe.as_raw_fd(), &part, 1, 0) }) {
            Ok(count) => (pointer, length) = (pointer.wrapping_add(count), length - count),
            Err(_) if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
            Err(_) => return Err(io::Error::last_os_error()),
        }
    }
    Ok(())
}
