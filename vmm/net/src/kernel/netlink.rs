//! The few requests of rtnetlink(7) that are needed. The kernel answers each at once.

use std::io;
use std::iter;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ipnet::Ipv4Net;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

const HEADER: usize = 16;
const ROUTE_HEADER: usize = 12;
const INET: u8 = libc::AF_INET as u8;
const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;

/// Acts on the namespace in which it was opened.
pub(super) struct Netlink(OwnedFd);

pub(super) struct Route {
    pub destination: Ipv4Net,
    pub gateway: Option<Ipv4Addr>,
    /// As against local, broadcast, and the kinds that reject.
    pub is_unicast: bool,
}

impl Netlink {
    pub fn open() -> Result<Self, Errno> {
        socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None).map(Self)
    }

    pub fn raise(&self, link: u32, mac: Option<[u8; 6]>) -> io::Result<()> {
        let up = libc::IFF_UP as u32;
        let header = [0, link, up, up].map(u32::to_ne_bytes).concat();
        let mac = mac.as_ref().map(|mac| (libc::IFLA_ADDRESS, &mac[..]));
        self.request(libc::RTM_SETLINK, 0, &header, mac.as_slice()).map(drop)
    }

    pub fn add_address(&self, link: u32, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
        let header = [[INET, prefix, 0, libc::RT_SCOPE_UNIVERSE], link.to_ne_bytes()].concat();
        let attributes = [(libc::IFA_LOCAL, &address.octets()[..])];
        self.request(libc::RTM_NEWADDR, CREATE, &header, &attributes).map(drop)
    }

    /// Permanent entries are exempt from the cap of 1,024 that all namespaces share.
    pub fn add_neighbour(&self, link: u32, address: Ipv4Addr, mac: [u8; 6]) -> io::Result<()> {
        let [low, high] = libc::NUD_PERMANENT.to_ne_bytes();
        let header = [[INET, 0, 0, 0], link.to_ne_bytes(), [low, high, 0, 0]].concat();
        let attributes = [(libc::NDA_DST, &address.octets()[..]), (libc::NDA_LLADDR, &mac[..])];
        self.request(libc::RTM_NEWNEIGH, CREATE, &header, &attributes).map(drop)
    }

    pub fn add_default_route(&self, gateway: Ipv4Addr) -> io::Result<()> {
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, 0, libc::RTN_UNICAST];
        let header = [[INET, 0, 0, 0], kind, [0; 4]].concat();
        let attributes = [(libc::RTA_GATEWAY, &gateway.octets()[..])];
        self.request(libc::RTM_NEWROUTE, CREATE, &header, &attributes).map(drop)
    }

    /// The route that a packet to `address` would take.
    pub fn route_to(&self, address: Ipv4Addr) -> io::Result<Route> {
        let header = [[INET, 32, 0, 0], [0; 4], [0; 4]].concat();
        let attributes = [(libc::RTA_DST, &address.octets()[..])];
        let replies = self.request(libc::RTM_GETROUTE, 0, &header, &attributes)?;
        replies.first().and_then(|reply| Route::parse(reply)).ok_or_else(malformed)
    }

    /// Those of every table.
    pub fn routes(&self) -> io::Result<Vec<Route>> {
        let header = [[INET, 0, 0, 0], [0; 4], [0; 4]].concat();
        let replies = self.request(libc::RTM_GETROUTE, libc::NLM_F_DUMP, &header, &[])?;
        Ok(replies.iter().filter_map(|reply| Route::parse(reply)).collect())
    }

    fn request(
        &self,
        kind: u16,
        flags: i32,
        header: &[u8],
        attributes: &[(u16, &[u8])],
    ) -> io::Result<Vec<Vec<u8>>> {
        let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let mut message =
            [&[0; 4][..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], header].concat();
        for (kind, value) in attributes {
            message.extend((4 + value.len() as u16).to_ne_bytes());
            message.extend(kind.to_ne_bytes());
            message.extend(*value);
            message.resize(message.len().next_multiple_of(4), 0);
        }
        let length = message.len() as u32;
        message[..4].copy_from_slice(&length.to_ne_bytes());
        retry_on_intr(|| rustix::io::write(&self.0, &message))?;
        self.replies()
    }

    fn replies(&self) -> io::Result<Vec<Vec<u8>>> {
        let (mut replies, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
        loop {
            let count = retry_on_intr(|| rustix::io::read(&self.0, &mut buffer[..]))?;
            let mut rest = &buffer[..count];
            while let Some(&[a, b, c, d, low, high]) = rest.first_chunk::<6>() {
                let length = u32::from_ne_bytes([a, b, c, d]) as usize;
                let body = rest.get(HEADER..length).ok_or_else(malformed)?;
                if let libc::NLMSG_ERROR | libc::NLMSG_DONE = u16::from_ne_bytes([low, high]).into()
                {
                    return match i32::from_ne_bytes(*body.first_chunk().ok_or_else(malformed)?) {
                        0 => Ok(replies),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                replies.push(body.to_vec());
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Route {
    fn parse(reply: &[u8]) -> Option<Self> {
        let (header, rest) = reply.split_first_chunk::<ROUTE_HEADER>()?;
        let address = |wanted| {
            let (_, value) = attributes(rest).find(|&(kind, _)| kind == wanted)?;
            <[u8; 4]>::try_from(value).ok().map(Ipv4Addr::from)
        };
        let destination = address(libc::RTA_DST).unwrap_or(Ipv4Addr::UNSPECIFIED);
        Some(Self {
            destination: Ipv4Net::new(destination, header[1]).ok()?,
            gateway: address(libc::RTA_GATEWAY),
            is_unicast: header[7] == libc::RTN_UNICAST,
        })
    }
}

fn attributes(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let &[a, b, c, d] = rest.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = rest.get(4..length)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]), value))
    })
}

fn malformed() -> io::Error {
    io::Error::other("a malformed netlink reply")
}
