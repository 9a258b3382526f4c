//! Ending the TCP connections whose other ends stayed with a branch's source. Their next segment
//! would be reset anyway, but a program that only reads sends none.

use std::io;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, netlink};

use super::ADDRESS;

const SOCK_DESTROY: u16 = 21;
const HEADER_BYTES: u32 = 16;
/// `struct inet_diag_req_v2`.
const REQUEST_BYTES: u32 = 56;
const ESTABLISHED: &str = "01";
const ANY_COOKIE: [u8; 8] = [0xff; 8];

/// An address, as the four words of an IPv6 one or the first of them, and a port.
type End = ([u8; 16], u16);

pub fn reset_all() -> io::Result<()> {
    for (family, table) in [(libc::AF_INET, "/proc/net/tcp"), (libc::AF_INET6, "/proc/net/tcp6")] {
        let table = std::fs::read_to_string(table).unwrap_or_default();
        for (local, remote) in table.lines().filter_map(outward) {
            crate::modules::load("tcp_diag")?;
            destroy(family as u8, local, remote)?;
        }
    }
    Ok(())
}

/// The ends of the connection in a line of the kernel's table, if that leaves the guest.
fn outward(line: &str) -> Option<(End, End)> {
    let mut fields = line.split_whitespace().skip(1);
    let (local, remote) = (read_end(fields.next()?)?, read_end(fields.next()?)?);
    let is_ours =
        |(address, _): &End| [0, 12].iter().any(|at| address[*at..at + 4] == ADDRESS.octets());
    (fields.next()? == ESTABLISHED && is_ours(&local) && !is_ours(&remote))
        .then_some((local, remote))
}

fn read_end(text: &str) -> Option<End> {
    let ((words, port), mut address) = (text.split_once(':')?, [0; 16]);
    for (word, place) in words.as_bytes().chunks(8).zip(address.chunks_mut(4)) {
        let word = u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok()?;
        place.copy_from_slice(&word.to_ne_bytes());
    }
    Some((address, u16::from_str_radix(port, 16).ok()?))
}

fn destroy(family: u8, local: End, remote: End) -> io::Result<()> {
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
    let message = [
        &(HEADER_BYTES + REQUEST_BYTES).to_ne_bytes()[..],
        &SOCK_DESTROY.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &[family, libc::IPPROTO_TCP as u8, 0, 0],
        &u32::MAX.to_ne_bytes(),
        &local.1.to_be_bytes(),
        &remote.1.to_be_bytes(),
        &local.0,
        &remote.0,
        &[0; 4],
        &ANY_COOKIE,
    ];
    let socket = net::socket(AddressFamily::NETLINK, SocketType::DGRAM, Some(netlink::SOCK_DIAG))?;
    net::send(&socket, &message.concat(), SendFlags::empty())?;
    // It may have closed meanwhile, so what the answer says is of no matter.
    net::recv(&socket, &mut [0; 256], RecvFlags::empty())?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_established_connections_to_the_outside_are_chosen() {
        let ports = |line| outward(line).map(|(local, remote)| (local.1, remote.1, remote.0[0]));
        assert_eq!(ports("0: 02002A0A:C000 0A7100CB:0050 01 0:0"), Some((0xc000, 80, 203)));
        let mapped =
            "0: 0000000000000000FFFF000002002A0A:0001 0000000000000000FFFF00000A7100CB:0002 01";
        assert_eq!(ports(mapped), Some((1, 2, 0)));
        assert_eq!(ports("0: 0100007F:C000 0100007F:0050 01"), None);
        assert_eq!(ports("0: 02002A0A:C000 02002A0A:0050 01"), None);
        assert_eq!(ports("0: 02002A0A:0050 00000000:0000 0A"), None);
    }
}
