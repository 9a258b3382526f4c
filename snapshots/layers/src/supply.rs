//! Layers that are still being fetched. Their reader asks a socket before it first reads a chunk.
//!
//! Each [`Want`] is answered by [`HERE`], or by a reason and the end of the stream. [`WHOLE`] may
//! come at any time, and ends all asking.

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, recv};

/// The unit in which a file is fetched and checked.
pub const CHUNK_BYTES: u64 = 64 << 10;
pub const HERE: u8 = 0;
pub const WHOLE: u8 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Want {
    pub layer: u32,
    pub chunk: u32,
}

impl Want {
    pub fn decode([a, b, c, d, chunk @ ..]: [u8; 8]) -> Self {
        Self { layer: u32::from_le_bytes([a, b, c, d]), chunk: u32::from_le_bytes(chunk) }
    }

    fn encode(self) -> [u8; 8] {
        (u64::from(self.chunk) << 32 | u64::from(self.layer)).to_le_bytes()
    }
}

#[derive(Debug)]
pub(crate) struct Supply {
    socket: OwnedFd,
    /// `None` once all is here.
    here: Mutex<Option<HashSet<Want>>>,
}

impl Supply {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, here: Some(HashSet::new()).into() }
    }

    /// It makes no system call but `write` and `recvfrom`, which every jail allows.
    pub fn await_bytes(&self, layer: usize, bytes: Range<u64>) -> io::Result<()> {
        let here = &mut *self.here.lock().unwrap_or_else(PoisonError::into_inner);
        for chunk in bytes.start / CHUNK_BYTES..bytes.end.div_ceil(CHUNK_BYTES) {
            let want = Want { layer: layer as u32, chunk: chunk as u32 };
            let Some(known) = here.as_mut().filter(|known| !known.contains(&want)) else {
                continue;
            };
            // A supplier that has gone may have left its last word.
            let _ = retry_on_intr(|| rustix::io::write(&self.socket, &want.encode()));
            let mut answer = [0; 512];
            let received = retry_on_intr(|| recv(&self.socket, &mut answer, RecvFlags::empty()));
            match &answer[..received.map_or(0, |(length, _)| length)] {
                [HERE] => drop(known.insert(want)),
                [WHOLE] | [HERE, WHOLE] => *here = None,
                [] => return Err(io::Error::other("the daemon ended before its download did")),
                reason => return Err(io::Error::other(String::from_utf8_lossy(reason))),
            }
        }
        Ok(())
    }
}

impl AsFd for Supply {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
