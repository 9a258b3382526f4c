//! Shows a snapshot's layers of memory as the one file that its Firecracker children map.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use anyhow::Context;
use fuser::FopenFlags;
use warmfork_layers::{Reader, Stack};

use super::fuse_file::{self, Content};
use crate::jail::Owner;

/// `files` are a stack, and then the FUSE connection.
pub fn run(files: Vec<OwnedFd>, owner: Owner) -> ! {
    super::become_server(c"warmfork-memory", files, |files| {
        let mut files = files.into_iter();
        let stack = Stack::receive(&mut files)?;
        let (fuse, size) = (files.next().context("the connection is missing")?, stack.size());
        fuse_file::serve(fuse, Memory(stack.into_reader().into()), size, owner)
    })
}

struct Memory(Mutex<Reader>);

impl Content for Memory {
    /// Or each new child would drop the pages that its siblings share.
    const OPEN_FLAGS: FopenFlags = FopenFlags::FOPEN_KEEP_CACHE;

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.lock().expect("a panic aborts this program").read_at(buffer, offset)
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::InvalidInput.into())
    }

    fn give_up(&self, error: io::Error) -> ! {
        eprintln!("the host's disk failed: {error}");
        super::exit(1)
    }
}
