//! Opens descriptors inside another network namespace, where they then stay at home.
//!
//! A process with threads cannot enter a user namespace, and a fork would copy the daemon's page
//! tables. So the visitor is a process that shares our memory and descriptors, as after `vfork`.

use std::ffi::{c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::netlink::Netlink;

const STACK_BYTES: usize = 128 << 10;

#[derive(Clone, Copy)]
pub(super) enum Place<'a> {
    New,
    /// For those who may not make a network namespace in their own user namespace.
    NewWithOwner,
    Existing {
        owner: Option<BorrowedFd<'a>>,
        network: BorrowedFd<'a>,
    },
}

pub(super) struct Handles {
    pub netlink: Netlink,
    pub tcp: OwnedFd,
    /// Apart, because its failure has a fix of its own.
    pub tun: Result<OwnedFd, Errno>,
}

struct Errand<'a> {
    place: Place<'a>,
    outcome: Result<Handles, Errno>,
}

pub(super) fn visit(place: Place<'_>) -> io::Result<Handles> {
    let namespaces = match place {
        Place::New => libc::CLONE_NEWNET,
        Place::NewWithOwner => libc::CLONE_NEWNET | libc::CLONE_NEWUSER,
        Place::Existing { .. } => 0,
    };
    // With no exit signal, the daemon's other waits never see the visitor.
    let flags = namespaces | libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES;
    let mut errand = Errand { place, outcome: Err(Errno::CANCELED) };
    let mut stack = Box::<[u128]>::new_uninit_slice(STACK_BYTES / size_of::<u128>());
    let top = stack.as_mut_ptr_range().end.cast();
    without_signals(|| {
        // SAFETY: this thread is suspended until the visitor exits, so `stack` and `errand` outlive
        // it and are its alone. It takes no lock, allocates nothing and runs no signal handler.
        let pid = unsafe { libc::clone(run, top, flags, (&raw mut errand).cast()) };
        if pid == -1 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: a null status is allowed.
        unsafe { libc::waitpid(pid, ptr::null_mut(), libc::__WALL) };
        Ok(())
    })?;
    Ok(errand.outcome?)
}

extern "C" fn run(errand: *mut c_void) -> c_int {
    // SAFETY: `visit` passes its `Errand`, and does not run again before this returns.
    let errand = unsafe { &mut *errand.cast::<Errand<'_>>() };
    errand.outcome = open(errand.place);
    0
}

fn open(place: Place<'_>) -> Result<Handles, Errno> {
    if let Place::Existing { owner, network } = place {
        if let Some(owner) = owner {
            move_into_link_name_space(owner, Some(LinkNameSpaceType::User))?;
        }
        move_into_link_name_space(network, Some(LinkNameSpaceType::Network))?;
    }
    let socket_flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let tun_flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
    Ok(Handles {
        netlink: Netlink::open()?,
        tcp: socket_with(AddressFamily::INET, SocketType::STREAM, socket_flags, None)?,
        tun: rustix::fs::open(c"/dev/net/tun", tun_flags, Mode::empty()),
    })
}

fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
    // SAFETY: `all` is valid for writing.
    unsafe { libc::sigfillset(all.as_mut_ptr()) };
    // SAFETY: the call above filled `all`, and `before` is valid for writing.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr()) };
    let outcome = work();
    // SAFETY: the call above filled `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    outcome
}
