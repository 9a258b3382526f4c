//! Serves Firecracker a copy-on-write disk.
//!
//! The server lives in its VM's jail, under the same uid and cgroup, and ends with it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Barrier, Mutex, MutexGuard};
use std::thread;

use anyhow::{Context, Result, ensure};
use fuser::FopenFlags;
use warmfork_control::Channel;
use warmfork_control::servers::DiskCommand;
use warmfork_layers::{CowDisk, Stack};

use super::fuse_file::{self, Content};
use crate::jail::Owner;

/// Forks a server on the connection `fuse`. `files` are its lifeline, its control channel, and
/// then the disk.
pub fn spawn(fuse: OwnedFd, mut files: Vec<OwnedFd>, owner: Owner) -> Result<()> {
    // SAFETY: this process has one thread, so the child's copy of its memory is consistent.
    let pid = unsafe { libc::fork() };
    ensure!(pid >= 0, io::Error::last_os_error());
    if pid > 0 {
        return Ok(());
    }
    files.insert(0, fuse);
    super::become_server(c"warmfork-disk", files, |files| {
        let mut files = files.into_iter();
        let mut next = || files.next().context("a descriptor is missing");
        let (fuse, lifeline, control) = (next()?, next()?.into(), Channel::from(next()?));
        let disk = Arc::new(Mutex::new(CowDisk::receive(&mut files)?));
        let (size, shared) = (lock(&disk).size(), Arc::clone(&disk));
        // Starting a thread takes calls that the filter will forbid.
        static STARTED: Barrier = Barrier::new(2);
        thread::Builder::new().stack_size(128 << 10).spawn(move || {
            STARTED.wait();
            obey(&control, &shared)
        })?;
        STARTED.wait();
        fuse_file::serve(fuse, Disk { disk, lifeline }, size, owner)
    })
}

fn obey(control: &Channel, disk: &Mutex<CowDisk>) -> io::Result<()> {
    while let Some((command, files)) = control.receive()? {
        let mut files = files.into_iter();
        let done = match command {
            DiskCommand::Switch => (files.next().ok_or(io::ErrorKind::NotFound.into()))
                .and_then(|overlay| lock(disk).switch_to(overlay.into())),
            DiskCommand::Rebase => {
                Stack::receive(&mut files).and_then(|base| lock(disk).rebase(base))
            }
            DiskCommand::Mark(text) => Err(io::Error::other(text)),
        };
        control.send(&done.map_err(|error| error.to_string()), &[])?;
    }
    Ok(())
}

fn lock(disk: &Mutex<CowDisk>) -> MutexGuard<'_, CowDisk> {
    disk.lock().expect("a panic aborts this program")
}

struct Disk {
    disk: Arc<Mutex<CowDisk>>,
    lifeline: File,
}

impl Content for Disk {
    /// The guest has a page cache, and so have the files behind the disk.
    const OPEN_FLAGS: FopenFlags = FopenFlags::FOPEN_DIRECT_IO;

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        lock(&self.disk).read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        lock(&self.disk).write_at(bytes, offset)
    }

    fn give_up(&self, error: io::Error) -> ! {
        let _ = writeln!(&self.lifeline, ": the host's disk failed: {error}");
        // The monitor cannot die while its request is open, so leave once it has been killed.
        let _ = (&self.lifeline).read(&mut [0]);
        super::exit(1)
    }
}
