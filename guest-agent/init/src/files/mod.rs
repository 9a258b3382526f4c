//! File tasks. Each runs in a process of its own, as its user, so that the kernel checks its
//! rights and a slow disk stalls nothing else.

mod archive;
mod relocate;
mod tasks;

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use warmfork_protocol::{Ending, FileTask, MAX_PIECE_BYTES, Reply};

use crate::environment::Surroundings;
use crate::launch::Entrance;
use crate::process::{Process, keep_only};
use crate::workload::Workload;

/// ext4 keeps this many blocks from everyone, root included.
const RESERVED_BLOCKS: &str = "/sys/fs/ext4/vda/reserved_clusters";

/// Gives the process, and the socket to it, which does not block.
pub fn start(
    task: &FileTask,
    bypass: Option<UnixStream>,
    surroundings: &Surroundings,
    workload: &mut Workload,
) -> io::Result<(Process, OwnedFd)> {
    let (near, far) = UnixStream::pair()?;
    near.set_nonblocking(true)?;
    for socket in [&near, &far] {
        rustix::net::sockopt::set_socket_send_buffer_size(socket, MAX_PIECE_BYTES)?;
    }
    let worker = Process::fork("a file task", workload, |[_, stderr]| {
        // With no bypass the socket is read to its end twice, and the second time gives nothing.
        let first = bypass.as_ref().unwrap_or(&far).as_fd();
        let [socket, stderr, first] = keep_only([far.as_fd(), stderr, first])?;
        let socket = UnixStream::from(socket);
        let input = UnixStream::from(first).chain(&socket);
        let done =
            Entrance::new(surroundings).and_then(|it| Ok(it.enter(&[])?)).map_err(Into::into);
        let Err(error) = done.and_then(|()| tasks::carry_out(task, input, &socket)) else {
            return Ok(0);
        };
        let cause = error.chain().find_map(|cause| errno_of(cause.downcast_ref()?));
        // What is written must fit in the pipe, which is read only after the exit.
        let _ = std::fs::File::from(stderr)
            .write_all(format!("{:.1000}", format!("{error:#}")).as_bytes());
        Ok(cause.unwrap_or(libc::EINVAL))
    })?;
    Ok((worker, near.into()))
}

/// How a task's pipe ends. Its exit status is an `errno`.
pub fn verdict(worker: &mut Process, status: ExitStatus) -> Reply {
    let mut reason = String::new();
    worker.pipes.drain(|_, bytes| reason += &String::from_utf8_lossy(bytes));
    if let Ending::NotStarted(reason) = worker.ending(status) {
        return Reply::Refused(libc::EAGAIN, reason);
    }
    match status.code() {
        Some(0) => Reply::Bytes(Vec::new()),
        Some(errno) => Reply::Refused(errno, reason),
        None if worker.job.ran_out_of_memory() => {
            Reply::Refused(libc::ENOMEM, "the sandbox ran out of memory".into())
        }
        None => {
            Reply::Refused(libc::EINTR, format!("the task was ended in the sandbox ({status})"))
        }
    }
}

/// The tar crate keeps only the kind of an error.
fn errno_of(error: &io::Error) -> Option<i32> {
    error.raw_os_error().or(match error.kind() {
        io::ErrorKind::NotFound => Some(libc::ENOENT),
        io::ErrorKind::PermissionDenied => Some(libc::EACCES),
        io::ErrorKind::StorageFull => Some(libc::ENOSPC),
        _ => None,
    })
}

/// Leaves this much of the disk free to use.
pub fn limit_disk(bytes: u64) -> Result<()> {
    let disk = rustix::fs::statvfs("/")?;
    let reserved = disk.f_bfree.saturating_sub(bytes / disk.f_bsize);
    std::fs::write(RESERVED_BLOCKS, reserved.to_string()).context("limiting the disk")
}
