//! A FUSE filesystem that is one file, because Firecracker takes only plain files.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Once;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use fuser::{
    Config, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, INodeNo, KernelConfig,
    LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyOpen, ReplyWrite, Request,
    Session, SessionACL, WriteFlags,
};
use warmfork_layers::BLOCK_BYTES;

use crate::jail::Owner;

/// A guest's first touches are scattered, so most of a longer read would be wasted.
const READAHEAD_BYTES: u32 = 16 << 10;

pub trait Content: Send + Sync + 'static {
    const OPEN_FLAGS: FopenFlags;

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// The host has failed. The request is left unanswered, so that no guest sees an I/O error.
    fn give_up(&self, error: io::Error) -> !;
}

pub fn serve(fuse: OwnedFd, content: impl Content, size: u64, owner: Owner) -> Result<()> {
    let file = FuseFile { content, size, owner, confined: Once::new() };
    Ok(Session::from_fd(file, fuse, SessionACL::All, Config::default())?.run()?)
}

struct FuseFile<C> {
    content: C,
    size: u64,
    owner: Owner,
    confined: Once,
}

impl<C: Content> FuseFile<C> {
    /// A range past the end is the asker's mistake. Any other failure is the host's.
    fn refusal(&self, error: io::Error) -> Errno {
        match error.kind() {
            io::ErrorKind::InvalidInput => Errno::EINVAL,
            _ => self.content.give_up(error),
        }
    }
}

impl<C: Content> Filesystem for FuseFile<C> {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let _ = config.set_max_readahead(READAHEAD_BYTES);
        Ok(())
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let size = self.size;
        let attributes = FileAttr {
            ino,
            size,
            blocks: size.div_ceil(512),
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: FileType::RegularFile,
            perm: 0o600,
            nlink: 1,
            uid: self.owner.0.as_raw(),
            gid: self.owner.1.as_raw(),
            rdev: 0,
            blksize: BLOCK_BYTES as u32,
            flags: 0,
        };
        reply.attr(&Duration::from_secs(u32::MAX.into()), &attributes);
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        // The session has made its thread by now, and no guest has run yet.
        self.confined
            .call_once(|| super::install_filter(&[]).expect("installing the seccomp filter"));
        reply.opened(FileHandle(0), C::OPEN_FLAGS);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let mut bytes = vec![0; self.size.saturating_sub(offset).min(size.into()) as usize];
        match self.content.read_at(&mut bytes, offset) {
            Ok(()) => reply.data(&bytes),
            Err(error) => reply.error(self.refusal(error)),
        }
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        match self.content.write_at(data, offset) {
            Ok(()) => reply.written(data.len() as u32),
            Err(error) => reply.error(self.refusal(error)),
        }
    }

    /// An overlay does not outlive its VM, so there is nothing to make durable.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }
}
