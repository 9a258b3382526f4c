//! Making `eth0`, with its address and its default route.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::{io, mem};

use rustix::net::{AddressFamily, SocketType};

use super::{ADDRESS, GATEWAY};

const HARDWARE_ADDRESS: [u8; 6] = [0x02, 0x57, 0x46, 0, 0, 2];
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);

/// Its descriptor does not block, and the device ends with it.
pub fn create() -> io::Result<OwnedFd> {
    crate::modules::load("tun")?;
    let mut options = File::options();
    let tap = options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    let kind = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
    set(&tap, libc::TUNSETIFF, |request| request.ifr_ifru.ifru_flags = kind)?;
    let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4);
    // SAFETY: this request takes its argument by value.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) })?;
    // The host carries only IPv4, and discovery would wake the guest for nothing.
    let _ = std::fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");

    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let hardware = socket_address(libc::ARPHRD_ETHER, &HARDWARE_ADDRESS);
    set(&socket, libc::SIOCSIFHWADDR, |request| request.ifr_ifru.ifru_hwaddr = hardware)?;
    set(&socket, libc::SIOCSIFADDR, |request| request.ifr_ifru.ifru_addr = internet(ADDRESS))?;
    set(&socket, libc::SIOCSIFNETMASK, |request| request.ifr_ifru.ifru_addr = internet(NETMASK))?;
    let up = (libc::IFF_UP | libc::IFF_BROADCAST | libc::IFF_RUNNING | libc::IFF_MULTICAST) as _;
    set(&socket, libc::SIOCSIFFLAGS, |request| request.ifr_ifru.ifru_flags = up)?;

    // SAFETY: `rtentry` is plain data, for which zeros are valid.
    let mut route: libc::rtentry = unsafe { mem::zeroed() };
    let anywhere = internet(Ipv4Addr::UNSPECIFIED);
    (route.rt_dst, route.rt_genmask, route.rt_gateway) = (anywhere, anywhere, internet(GATEWAY));
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: SIOCADDRT reads one `rtentry`, which outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &route) })?;
    Ok(tap.into())
}

fn set(
    target: impl AsFd,
    what: libc::Ioctl,
    fill: impl FnOnce(&mut libc::ifreq),
) -> io::Result<()> {
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name[..4].copy_from_slice(&b"eth0".map(|byte| byte as _));
    fill(&mut request);
    // SAFETY: each request that is passed takes one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(target.as_fd().as_raw_fd(), what, &mut request) })
}

fn internet(address: Ipv4Addr) -> libc::sockaddr {
    let [a, b, c, d] = address.octets();
    socket_address(libc::AF_INET as _, &[0, 0, a, b, c, d])
}

fn socket_address(sa_family: libc::sa_family_t, bytes: &[u8; 6]) -> libc::sockaddr {
    let sa_data = std::array::from_fn(|index| bytes.get(index).map_or(0, |byte| *byte as _));
    libc::sockaddr { sa_family, sa_data }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
