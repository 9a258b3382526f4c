//! Forks children ahead of need, and offers them to the host. It never sees a snippet.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::stdio::stdin;
use warmfork_monty_wire::{Offer, SPARE_CHILDREN, frame};

use crate::confine::Confinement;
use crate::kill_timer::KillTimer;
use crate::{child, interpreter};

/// Returns when the host has gone. The children then die with this process.
pub fn serve() -> io::Result<()> {
    let expires_at = std::env::args().nth(1).and_then(|text| text.parse().ok());
    let expires_at = expires_at.ok_or_else(|| io::Error::other("no expiry was given"))?;
    KillTimer::new()?.fire_at(Duration::from_nanos(expires_at))?;
    rustix::thread::set_name(c"warmfork-monty")?;
    let confinement = Confinement::prepare()?;
    // SAFETY: no handler is installed; ignoring the signal makes the kernel reap the children.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    interpreter::warm();

    let mut wanted = SPARE_CHILDREN;
    while wanted > 0 {
        for _ in 0..wanted {
            if let Err(error) = offer_child(&confinement) {
                send(Err(&format!("a child cannot be forked: {error}")), &[])?;
            }
        }
        wanted = rustix::io::retry_on_intr(|| rustix::io::read(stdin(), &mut [0]))?;
    }
    Ok(())
}

pub fn refuse(error: &io::Error) {
    let _ = send(Err(&format!("the parent cannot be set up: {error}")), &[]);
}

fn offer_child(confinement: &Confinement) -> io::Result<()> {
    let (hosts_end, childs_end) = UnixStream::pair()?;
    let stdout = memfd_create("stdout", MemfdFlags::CLOEXEC)?;
    // SAFETY: this process has one thread, so the child inherits no lock that is held.
    let pid = unsafe { libc::fork() };
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    let Some(child) = Pid::from_raw(pid) else {
        drop(hosts_end);
        child::live(confinement, childs_end, stdout)
    };
    let pidfd = pidfd_open(child, PidfdFlags::empty())?;
    send(Ok(pid), &[hosts_end.as_fd(), pidfd.as_fd(), stdout.as_fd()])
}

fn send(offer: Offer, files: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(files));
    sendmsg(stdin(), &[IoSlice::new(&frame(&offer))], &mut ancillary, SendFlags::NOSIGNAL)?;
    Ok(())
}
