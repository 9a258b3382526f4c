//! Serves a copy-on-write disk as one FUSE file, because Firecracker takes only a plain file.
//!
//! The server lives in its VM's jail, under the same uid and cgroup, and ends with it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, ensure};
use fuser::{
    Config, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, INodeNo, LockOwner,
    OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyOpen, ReplyWrite, Request, Session,
    SessionACL, WriteFlags,
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};
use warmfork_disk::{BLOCK_BYTES, CowDisk};

use crate::jail::Owner;

const ALLOWED_CALLS: &[libc::c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_getrandom,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_read,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_sched_yield,
    libc::SYS_sigaltstack,
    libc::SYS_write,
    libc::SYS_writev,
];

/// Forks a server on the connection `fuse`. `files` are its lifeline, and then the disk.
pub fn spawn(fuse: OwnedFd, mut files: Vec<OwnedFd>, owner: Owner) -> Result<()> {
    let mut kept: Vec<RawFd> = files.iter().chain([&fuse]).map(AsRawFd::as_raw_fd).collect();
    let lifeline = File::from(files.remove(0));
    let disk = CowDisk::from_files(files)?;
    // SAFETY: this process has one thread, so the child's copy of its memory is consistent.
    let pid = unsafe { libc::fork() };
    ensure!(pid >= 0, io::Error::last_os_error());
    if pid > 0 {
        return Ok(());
    }
    kept.push(libc::STDERR_FILENO);
    close_all_but(kept);
    let _ = rustix::thread::set_name(c"warmfork-disk");
    // The first byte in a large buffer would otherwise cost 2 MiB.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    let file = DiskFile { disk: Mutex::new(disk), lifeline, owner, confined: Once::new() };
    let served =
        Session::from_fd(file, fuse, SessionACL::All, Config::default()).and_then(Session::run);
    if let Err(error) = &served {
        eprintln!("warmfork-disk: {error}");
    }
    // SAFETY: `_exit` runs none of the launcher's clean-up, whose copy this process is.
    unsafe { libc::_exit(served.is_err().into()) }
}

/// With no `exec` to do it, this is what drops the launcher's descriptors, other jails' included.
fn close_all_but(mut kept: Vec<RawFd>) {
    kept.sort_unstable();
    let mut first = 0;
    for end in kept.into_iter().map(|descriptor| descriptor as u32).chain([u32::MAX]) {
        if first < end {
            // SAFETY: the owners of these descriptors are in frames that are never returned to.
            unsafe { libc::close_range(first, end - 1, 0) };
        }
        first = end.saturating_add(1);
    }
}

fn install_filter() -> Result<()> {
    let mut rules: BTreeMap<_, _> = ALLOWED_CALLS.iter().map(|call| (*call, Vec::new())).collect();
    let not_executable = SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64);
    for call in [libc::SYS_mmap, libc::SYS_mprotect] {
        let condition =
            SeccompCondition::new(2, SeccompCmpArgLen::Dword, not_executable.clone(), 0)?;
        rules.insert(call, vec![SeccompRule::new(vec![condition])?]);
    }
    let (otherwise, allow) = (SeccompAction::KillProcess, SeccompAction::Allow);
    let program: BpfProgram =
        SeccompFilter::new(rules, otherwise, allow, TargetArch::x86_64)?.try_into()?;
    Ok(seccompiler::apply_filter_all_threads(&program)?)
}

struct DiskFile {
    disk: Mutex<CowDisk>,
    lifeline: File,
    owner: Owner,
    confined: Once,
}

impl DiskFile {
    /// A range past the end is the guest's mistake. Any other failure is the host's, and is left
    /// unanswered: the controller ends the VM, and no code is blamed for an I/O error.
    fn refusal(&self, error: io::Error) -> Errno {
        if error.kind() != io::ErrorKind::InvalidInput {
            let _ = writeln!(&self.lifeline, ": the host's disk failed: {error}");
            // The monitor cannot die while its request is open, so leave once it has been killed.
            let _ = (&self.lifeline).read(&mut [0]);
            // SAFETY: `_exit` runs none of the launcher's clean-up, whose copy this process is.
            unsafe { libc::_exit(1) }
        }
        Errno::EINVAL
    }

    fn disk(&self) -> MutexGuard<'_, CowDisk> {
        self.disk.lock().expect("a panic aborts this program")
    }
}

impl Filesystem for DiskFile {
    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let size = self.disk().size();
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
        self.confined.call_once(|| install_filter().expect("installing the seccomp filter"));
        // The guest has a page cache, and so have the files behind the disk.
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO);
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
        let mut disk = self.disk();
        let mut bytes = vec![0; disk.size().saturating_sub(offset).min(size.into()) as usize];
        match disk.read_at(&mut bytes, offset) {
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
        match self.disk().write_at(data, offset) {
            Ok(()) => reply.written(data.len() as u32),
            Err(error) => reply.error(self.refusal(error)),
        }
    }

    /// An overlay does not outlive its VM, so there is nothing to make durable.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }
}
