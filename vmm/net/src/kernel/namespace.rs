//! The namespaces at both ends of a sandbox's link. Each has a tap, and a default route through it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{fstat, stat};
use rustix::io::Errno;
use rustix::net::sockopt::{set_socket_recv_buffer_size, set_socket_send_buffer_size};
use tokio::net::TcpListener;

use super::netlink::Netlink;
use super::visit::{Handles, Place, visit};
use super::{NamespaceOf, Tap, is_same_file};
use crate::frames::{LISTENER_PORT, STAND_INS};
use crate::{Error, GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC, Result, SUBNET};

const LOOPBACK: u32 = 1;
/// Fixed, as the guest could otherwise grow each of its connections' to megabytes.
const SOCKET_BUFFER: usize = 256 << 10;
const BACKLOG: i32 = 512;

type End = (Ipv4Addr, [u8; 6]);
const GATEWAY: End = (GATEWAY_ADDRESS, GATEWAY_MAC);
const GUEST: End = (GUEST_ADDRESS, GUEST_MAC);

/// Where a sandbox's connections end. It has no name and no process: these two keep it alive.
pub(crate) struct Namespace {
    pub tap: Tap,
    pub listener: TcpListener,
}

impl Namespace {
    pub fn create() -> Result<Self> {
        let Handles { netlink, tcp, tun } = match visit(Place::New) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => visit(Place::NewWithOwner),
            outcome => outcome,
        }
        .map_err(explain("making a network namespace"))?;
        let tap = plug(&netlink, usable(tun)?, "tap0", GATEWAY, GUEST)
            .map_err(explain("setting up a tap"))?;
        // On loopback, an address makes its whole prefix local.
        let listener = netlink
            .add_address(LOOPBACK, STAND_INS.addr(), STAND_INS.prefix_len())
            .and_then(|()| listen(tcp))
            .map_err(explain("listening in a network namespace"))?;
        Ok(Self { tap, listener })
    }
}

/// Gives the network namespace of a process the `eth0` that a guest has.
pub(crate) fn join(pidfd: &OwnedFd) -> Result<Tap> {
    let handles = enter(pidfd).map_err(Error::during("entering the sandbox's namespace"))?;
    plug(&handles.netlink, usable(handles.tun)?, "eth0", GUEST, GATEWAY)
        .map_err(Error::during("giving the sandbox its eth0"))
}

fn enter(pidfd: &OwnedFd) -> io::Result<Handles> {
    let network = network_of(pidfd)?;
    if is_same_file(&fstat(&network)?, &stat("/proc/thread-self/ns/net")?) {
        return Err(io::Error::other("the process is in the host's own network namespace"));
    }
    let network = network.as_fd();
    match visit(Place::Existing { owner: None, network }) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            // Not the process's own user namespace, which may lie below the owner.
            let owner = NamespaceOf::Namespace.open(network)?;
            visit(Place::Existing { owner: Some(owner.as_fd()), network })
        }
        outcome => outcome,
    }
}

fn network_of(pidfd: &OwnedFd) -> io::Result<File> {
    let facts = fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd()))?;
    let pid = facts.lines().find_map(|line| line.strip_prefix("Pid:")).ok_or(Errno::BADF)?;
    let network = File::open(format!("/proc/{}/ns/net", pid.trim()));
    // If the process has ended, the number may have been another's.
    match poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default()))? {
        0 => network,
        _ => Err(Errno::SRCH.into()),
    }
}

fn plug(netlink: &Netlink, tun: OwnedFd, name: &str, own: End, peer: End) -> io::Result<Tap> {
    let tap = Tap::create(tun, name)?;
    let link = rustix::net::netdevice::name_to_index(netlink, name)?;
    netlink.raise(LOOPBACK, None)?;
    netlink.raise(link, Some(own.1))?;
    netlink.add_address(link, own.0, SUBNET.prefix_len())?;
    netlink.add_neighbour(link, peer.0, peer.1)?;
    netlink.add_default_route(peer.0)?;
    Ok(tap)
}

fn listen(socket: OwnedFd) -> io::Result<TcpListener> {
    set_socket_recv_buffer_size(&socket, SOCKET_BUFFER)?;
    set_socket_send_buffer_size(&socket, SOCKET_BUFFER)?;
    rustix::net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, LISTENER_PORT))?;
    rustix::net::listen(&socket, BACKLOG)?;
    TcpListener::from_std(socket.into())
}

fn usable(tun: Result<OwnedFd, Errno>) -> Result<OwnedFd> {
    tun.map_err(|cause| {
        let fix = match cause {
            Errno::NOENT | Errno::NODEV => "run `modprobe tun`, or give the container that device",
            Errno::ACCESS | Errno::PERM => "give it its usual mode, 0666, or run as root",
            _ => return Error::during("opening /dev/net/tun")(cause),
        };
        Error::Unavailable(format!("a sandbox's network needs /dev/net/tun: {cause}; {fix}"))
    })
}

fn explain(action: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| {
        let fix = match Errno::from_io_error(&cause) {
            Some(Errno::PERM | Errno::ACCESS) => {
                "run as root with CAP_SYS_ADMIN and CAP_NET_ADMIN, or allow user namespaces (on \
                 Ubuntu, see the sysctl kernel.apparmor_restrict_unprivileged_userns)"
            }
            Some(Errno::NOSPC) => {
                "raise the sysctls user.max_net_namespaces and user.max_user_namespaces"
            }
            _ => return Error::Io { action, cause },
        };
        Error::Unavailable(format!("{action}: {cause}; {fix}"))
    }
}
