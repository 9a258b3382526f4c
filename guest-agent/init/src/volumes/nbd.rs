//! The kernel's NBD driver, as `linux/nbd.h` describes it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use warmfork_protocol::{BlockRequest, MAX_TRANSFER_BYTES};

const SET_SOCK: libc::Ioctl = 0xab00;
const SET_BLKSIZE: libc::Ioctl = 0xab01;
const DO_IT: libc::Ioctl = 0xab03;
const SET_SIZE_BLOCKS: libc::Ioctl = 0xab07;
const SET_FLAGS: libc::Ioctl = 0xab0a;
/// Has flags, takes flushes and takes trims.
const FLAGS: u64 = 1 | 1 << 2 | 1 << 5;
const BLOCK_BYTES: u64 = 4096;
const REPLY_MAGIC: u32 = 0x6744_6698;
const DEVICES: u8 = 16;

pub struct Device(u8);

impl Device {
    /// One that was abandoned is busy for as long as a file of it is open.
    pub fn find_free() -> Result<Self> {
        crate::modules::load("nbd").context("volumes need the guest kernel's NBD driver")?;
        let is_free = |device: &Self| {
            File::options().read(true).custom_flags(libc::O_EXCL).open(device.path()).is_ok()
                && !fs::exists(device.attribute("pid")).unwrap_or(true)
        };
        (0..DEVICES).map(Self).find(is_free).context("the guest has no free NBD device")
    }

    pub fn open(&self) -> io::Result<File> {
        File::options().read(true).write(true).open(self.path())
    }

    /// Its path, once its pump has started it. Nothing announces that.
    pub fn await_start(&self) -> Result<String> {
        for _ in 0..10_000 {
            if fs::read(self.attribute("size"))? != b"0\n" {
                let most = (MAX_TRANSFER_BYTES >> 10).to_string();
                // A kernel that refuses this has a lower limit already.
                let _ = fs::write(self.attribute("queue/max_sectors_kb"), most);
                return Ok(self.path());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        bail!("{} did not start", self.path())
    }

    fn path(&self) -> String {
        format!("/dev/nbd{}", self.0)
    }

    fn attribute(&self, name: &str) -> String {
        format!("/sys/block/nbd{}/{name}", self.0)
    }
}

/// With no timeout set, the kernel waits for an answer for as long as it takes.
pub fn attach(device: &File, socket: &UnixStream, bytes: u64) -> io::Result<()> {
    control(device, SET_SOCK, socket.as_raw_fd() as u64)?;
    control(device, SET_BLKSIZE, BLOCK_BYTES)?;
    control(device, SET_SIZE_BLOCKS, bytes / BLOCK_BYTES)?;
    control(device, SET_FLAGS, FLAGS)
}

/// Returns when the device has been disconnected.
pub fn run(device: &File) -> io::Result<()> {
    control(device, DO_IT, 0)
}

fn control(device: &File, request: libc::Ioctl, value: u64) -> io::Result<()> {
    // SAFETY: each of these requests takes a number, and no pointer.
    match unsafe { libc::ioctl(device.as_raw_fd(), request, value) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// A request, and the handle that its reply must bear.
pub fn receive(kernel: &mut UnixStream) -> io::Result<(BlockRequest, [u8; 8])> {
    let (mut head, mut handle, mut offset, mut length) = ([0; 8], [0; 8], [0; 8], [0; 4]);
    for field in [&mut head[..], &mut handle, &mut offset, &mut length] {
        kernel.read_exact(field)?;
    }
    let (offset, length) = (u64::from_be_bytes(offset), u32::from_be_bytes(length));
    Ok((BlockRequest { kind: head[7].into(), length, offset, changes: 0 }, handle))
}

pub fn reply(kernel: &mut UnixStream, handle: [u8; 8], errno: u32, data: &[u8]) -> io::Result<()> {
    kernel.write_all(&[&REPLY_MAGIC.to_be_bytes()[..], &errno.to_be_bytes(), &handle].concat())?;
    kernel.write_all(data)
}
